"""What decides a decoder's shape and arithmetic, whichever format it came from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ._rotary import Rotary

ARCHITECTURES = ("llama", "qwen2", "qwen3", "gemma3")
ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")


@dataclass(frozen=True)
class Config:
    architecture: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_length: int
    eps: float
    attention_scale: float
    rotary: Rotary
    local_rotary: Rotary | None  # For the layers that slide, if they have their own.
    window: int | None
    sliding_layers: frozenset[int]
    biases: frozenset[str]  # The names, from ATTENTION and MLP, of the projections that have one, and "lm_head".
    is_tied: bool
    is_interleaved: bool  # Whether rotation pairs neighbours, or a head's two halves.
    logit_cap: float | None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} key-value heads")
        if self.head_dim % 2:
            raise ValueError(f"heads of {self.head_dim} values cannot be rotated in pairs")

    @property
    def is_gemma(self) -> bool:
        return self.architecture == "gemma3"

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Every tensor of the model, under Hugging Face's name."""
        width, wide = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = [(queries, width), (keys, width), (keys, width), (width, queries)]
        matrices += [(wide, width), (wide, width), (width, wide)]
        layer: dict[str, tuple[int, ...]] = dict(zip(ATTENTION + MLP, matrices, strict=True))
        layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))
        if self.architecture in ("qwen3", "gemma3"):
            layer |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (self.head_dim,))
        if self.is_gemma:
            layer |= dict.fromkeys(["pre_feedforward_layernorm", "post_feedforward_layernorm"], (width,))

        yield "model.embed_tokens.weight", (self.vocab_size, width)
        for index in range(self.layers):
            for name, shape in layer.items():
                yield f"model.layers.{index}.{name}.weight", shape
                if name in self.biases:
                    yield f"model.layers.{index}.{name}.bias", shape[:1]
        yield "model.norm.weight", (width,)
        if not self.is_tied:
            yield "lm_head.weight", (self.vocab_size, width)
        if "lm_head" in self.biases:
            yield "lm_head.bias", (self.vocab_size,)


def sliding_by_period(period: int, layers: int) -> frozenset[int]:
    """The last layer of each period sees the whole text."""
    return frozenset(index for index in range(layers) if (index + 1) % period)


class Settings:
    """A file's settings, checked as they are read. Null stands for the default, and without one a key is required."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values, self._prefix = values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(self._prefix + key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        if (value := self.get(key, default)) is None:
            raise ValueError(f"the setting {self._prefix}{key} is missing")
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{self._prefix}{key} must be a positive number, not {value!r}")
        return float(value)

    def count(self, key: str, default: int | None = None, most: int = 2**31) -> int:
        if (value := self.number(key, default)) % 1 or value > most:
            raise ValueError(f"{self._prefix}{key} must be a whole number up to {most:,}, not {self.get(key)!r}")
        return int(value)

    def expect(self, key: str, *supported: object) -> None:
        """For a setting that would change the results in a way that the decoder does not follow."""
        if self.get(key) not in (None, *supported):
            raise ValueError(f"{self._prefix}{key} is {self.get(key)!r}, which is not supported")
