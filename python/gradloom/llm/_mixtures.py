"""The types that a model is converted to. As in llama-quantize, the tensors that suffer most get more bits."""

from __future__ import annotations

import re

from .._files._weights import FLOATS
from .._quantized import fitting_type

TYPES = (*FLOATS, "q8_0", "q4_0", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k")
_ALIASES = {"q4_k": "q4_k_m", "q5_k": "q5_k_m"} | {dtype: name for name, dtype in FLOATS.names.items()}


def mixture_named(name: str) -> str:
    if (mixture := _ALIASES.get(name.lower(), name.lower())) not in TYPES:
        raise ValueError(f"unknown type {name!r}: use one of {', '.join(TYPES)}")
    return mixture


def _in_layer(mixture: str, part: str, layer: int, layers: int) -> str | None:
    """The larger type that a layer's value or down projection gets, if any."""
    is_at_an_end = layer < layers // 8 or layer >= 7 * layers // 8
    if mixture.endswith("_m") and (is_at_an_end or (layer - layers // 8) % 3 == 2):
        return "q6_k"
    if mixture == "q4_k_s" and layer < (4 if part == "attn_v" else layers // 8):
        return "q5_k"
    # The 70B models share each value head among eight queries, which makes this cheap.
    return "q5_k" if mixture.startswith("q4_k") and part == "attn_v" and layers == 80 else None


def type_in(mixture: str, name: str, row_length: int, layers: int, is_tied: bool) -> str:
    """The type of the matrix that GGUF calls `name`."""
    if mixture in FLOATS.names:
        return mixture
    kind = mixture.removesuffix("_s").removesuffix("_m")
    if name == ("token_embd.weight" if is_tied else "output.weight"):
        kind = "q6_k" if kind != "q8_0" and row_length % 256 == 0 else "q8_0"
    elif match := re.fullmatch(r"blk\.(\d+)\.(attn_v|ffn_down)\.weight", name):
        kind = _in_layer(mixture, match[2], int(match[1]), layers) or kind
    return fitting_type(kind, row_length) or "f16"
