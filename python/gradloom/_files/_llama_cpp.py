"""What llama.cpp asks of a GGUF file beyond the format, for the architectures that it runs."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from .._arrays import Array

LEAST_ALIGNMENT = 32
# It refuses a key whose number has another type than it expects. The first pattern that matches decides.
_KEY_TYPES = {
    r"epsilon|[._](scale|softcapping|scores)$|freq_base|alibi_bias|clamp_kqv|lora\.alpha$": "float32",
    r"\.scaling\.(\w*factor|alpha|yarn)": "float32",
    r"^split\.(no|count)$": "uint16",
    r"^split\.tensors\.count$|\.token_type$": "int32",
    r"\.precompiled_charsmap$": "uint8",
    r"_(length|count|count_kv|token_id)$|\.(vocab_size|file_type|quantization_version)$": "uint32",
}
# Weights that it adds, scales by or convolves with, and routers, which are too sensitive to round.
_NOT_PRODUCTS = re.compile(
    r"norm|conv|_gate_inp|position_embd|token_types|attn_rel_b|patch_embd|altup|laurel"
    r"|time_mix_(?!(key|value|receptance|gate|output)\.)|channel_mix_lerp"
)


def runs(metadata: dict[str, Any]) -> bool:
    import gguf

    return str(metadata.get("general.architecture")) in gguf.MODEL_ARCH_NAMES.values()


def needs_float32(name: str, shape: tuple[int, ...]) -> bool:
    """Only its matrix products and row lookups take other types."""
    is_matrix = len(shape) <= 3 and math.prod(shape[:-1]) > 1
    return not (is_matrix and name.endswith((".weight", ".lora_a", ".lora_b"))) or bool(_NOT_PRODUCTS.search(name))


def retyped(key: str, numbers: Array, architecture: str) -> Array:
    """The value of a key in the type that it expects. Keys that are not its own stay as they are."""
    if key.partition(".")[0] not in (architecture, "general", "tokenizer", "adapter", "split") or numbers.dtype == bool:
        return numbers
    dtype = next((dtype for pattern, dtype in _KEY_TYPES.items() if re.search(pattern, key)), None)
    if dtype is None and key.startswith(f"{architecture}.") and numbers.itemsize == 8:  # It has no 64-bit settings.
        dtype = "float32" if numbers.dtype.kind == "f" else "uint32"
    if dtype == "uint32" and numbers.ndim:
        dtype = "uint32" if numbers.dtype == dtype else "int32"  # Lists, with an item for each layer, may be signed.
    with np.errstate(all="ignore"):
        result = numbers.astype(dtype or numbers.dtype)
    return result if dtype == "float32" or np.array_equal(result, numbers) else numbers
