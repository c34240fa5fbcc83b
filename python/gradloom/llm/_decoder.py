"""The decoder of Llama, Qwen 2, Qwen 3 and Gemma 3, with Hugging Face's names for its modules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from .. import _ops as ops, nn
from .._frontend import Tensor, TensorLike
from ._config import Config
from ._rotary import Rotary

Weights = Mapping[str, Tensor]
Rotation = tuple[Tensor, Tensor]
# Attention, given a layer's index and then scaled_dot_product_attention's arguments. It decides which keys are seen.
Attend = Callable[..., Tensor]
# Picks, from (batch, tokens, width), the tokens whose result is wanted.
Pick = Callable[[Tensor], Tensor]


class _Given(nn.Module):
    """A layer over weights that exist already, and so needs no Context."""

    def __new__(cls, *_: object) -> Self:
        return object.__new__(cls)


class Linear(_Given, nn.Linear):
    def __init__(self, weights: Weights, name: str) -> None:
        self.out_features, self.in_features = weights[f"{name}.weight"].shape
        self.weight, self.bias = weights[f"{name}.weight"], weights.get(f"{name}.bias")


class Embedding(_Given, nn.Embedding):
    def __init__(self, weights: Weights, name: str) -> None:
        self.num_embeddings, self.embedding_dim = weights[f"{name}.weight"].shape
        self.weight, self.padding_idx = weights[f"{name}.weight"], None


class RMSNorm(_Given, nn.RMSNorm):
    def __init__(self, weights: Weights, name: str, eps: float) -> None:
        self.normalized_shape, self.eps = weights[f"{name}.weight"].shape, eps
        self.weight = weights[f"{name}.weight"]


class Attention(nn.Module):
    def __init__(self, config: Config, weights: Weights, name: str, index: int) -> None:
        self._config, self._index = config, index
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (Linear(weights, f"{name}.{x}_proj") for x in "qkvo")
        self.q_norm, self.k_norm = (
            RMSNorm(weights, f"{name}.{x}_norm", config.eps) if f"{name}.{x}_norm.weight" in weights else None
            for x in "qk"
        )

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        config, (batch, tokens, _) = self._config, x.shape
        q, k, v = (
            project(x).reshape(batch, tokens, -1, config.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = (ops.rotary_embedding(heads, *rotation, interleaved=config.is_interleaved) for heads in (q, k))
        q, k, v = (ops.swapaxes(heads, 1, 2) for heads in (q, k, v))
        window = config.window if self._index in config.sliding_layers else None
        mixed = attend(self._index, q, k, v, scale=config.attention_scale, enable_gqa=True, window=window)
        result: Tensor = self.o_proj(ops.swapaxes(mixed, 1, 2).reshape(batch, tokens, -1))
        return result


class MLP(nn.Module):
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self._is_gemma = config.is_gemma
        self.gate_proj, self.up_proj, self.down_proj = (
            Linear(weights, f"{name}.{x}_proj") for x in ("gate", "up", "down")
        )

    def forward(self, x: Tensor) -> Tensor:
        gate = ops.gelu(self.gate_proj(x), "tanh") if self._is_gemma else ops.silu(self.gate_proj(x))
        result: Tensor = self.down_proj(gate * self.up_proj(x))
        return result


class Layer(nn.Module):
    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        name = f"model.layers.{index}"
        self.self_attn = Attention(config, weights, f"{name}.self_attn", index)
        self.mlp = MLP(config, weights, f"{name}.mlp")
        self.input_layernorm = RMSNorm(weights, f"{name}.input_layernorm", config.eps)
        self.post_attention_layernorm = RMSNorm(weights, f"{name}.post_attention_layernorm", config.eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, pick: Pick) -> Tensor:
        x = pick(x + self.self_attn(self.input_layernorm(x), rotation, attend))
        result: Tensor = x + self.mlp(self.post_attention_layernorm(x))
        return result


class GemmaLayer(Layer):
    """It normalizes each branch's result too."""

    def __init__(self, config: Config, weights: Weights, index: int) -> None:
        super().__init__(config, weights, index)
        name = f"model.layers.{index}"
        self.pre_feedforward_layernorm = RMSNorm(weights, f"{name}.pre_feedforward_layernorm", config.eps)
        self.post_feedforward_layernorm = RMSNorm(weights, f"{name}.post_feedforward_layernorm", config.eps)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend, pick: Pick) -> Tensor:
        x = pick(x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rotation, attend)))
        result: Tensor = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return result


def _every(x: Tensor) -> Tensor:
    return x


class Decoder(nn.Module):
    """From ids and their positions, both (batch, tokens), to what the output layer takes."""

    def __init__(self, config: Config, weights: Weights) -> None:
        self._config, layer = config, GemmaLayer if config.is_gemma else Layer
        self.embed_tokens = Embedding(weights, "model.embed_tokens")
        self.layers = nn.ModuleList(layer(config, weights, index) for index in range(config.layers))
        self.norm = RMSNorm(weights, "model.norm", config.eps)

    def forward(self, ids: Tensor, positions: Tensor, attend: Attend, pick: Pick | None = None) -> Tensor:
        config = self._config
        rotation = self._rotation(config.rotary, positions)
        local = self._rotation(config.local_rotary, positions) if config.local_rotary else rotation
        x: Tensor = self.embed_tokens(ids).astype("float32")
        if config.is_gemma:
            x = x * math.sqrt(config.hidden_size)
        for index, layer in enumerate(self.layers):
            # After the last attention, no token depends on another.
            wanted = pick if pick and index == len(self.layers) - 1 else _every
            x = layer(x, local if index in config.sliding_layers else rotation, attend, wanted)
        result: Tensor = self.norm(x)
        return result

    def _rotation(self, rotary: Rotary, positions: Tensor) -> Rotation:
        angles = ops.multiply(positions.astype("float32")[..., None, None], rotary.frequencies(self._config.head_dim))
        return ops.cos(angles) * rotary.magnitude, ops.sin(angles) * rotary.magnitude


class CausalLM(nn.Module):
    """The decoder and its output layer.

    `starts`, where it is taken, packs several examples in a row: `starts[b, t]` is the index of the first token of the
    example that holds token `t`. Each example then gives what it would give alone.
    """

    _unadapted = ("lm_head",)

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.context = config, weights["model.norm.weight"].context
        self.model = Decoder(config, weights)
        self.lm_head = Linear({"lm_head.weight": weights["model.embed_tokens.weight"], **weights}, "lm_head")

    def forward(self, x: TensorLike, starts: TensorLike | None = None) -> Tensor:
        """From ids of shape (batch, tokens) to logits of shape (batch, tokens, vocabulary)."""
        return self._logits(self._hidden(self._integers("x", x), starts))

    def loss(
        self, x: TensorLike, labels: TensorLike, starts: TensorLike | None = None, *, reduction: str = "mean"
    ) -> Tensor:
        """The cross-entropy of `labels[b, t]` as the token that follows `x[b, t]`. Labels of -100 are left out."""
        ids = self._integers("x", x)
        return self._loss(self._hidden(ids, starts), self._integers("labels", labels, ids), reduction)

    def _hidden(self, ids: Tensor, starts: TensorLike | None = None, pick: Pick | None = None) -> Tensor:
        positions, key_start = self.context.arange(ids.shape[1])[None], None
        if starts is not None:
            starts = self._integers("starts", starts, ids)
            positions, key_start = positions - starts, starts[:, None]

        def attend(_: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            return ops.scaled_dot_product_attention(q, k, v, is_causal=True, key_start=key_start, **options)

        hidden: Tensor = self.model(ids, positions, attend, pick)
        return hidden

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(hidden)
        return ops.tanh(logits / cap) * cap if (cap := self.config.logit_cap) else logits

    def _loss(self, hidden: Tensor, labels: Tensor, reduction: str) -> Tensor:
        # This is `linear_cross_entropy`'s graph, for which the logits are never held whole, with the layer as a module.
        loss = ops.cross_entropy(self._logits(hidden).reshape(labels.size, -1), labels.reshape(-1), reduction=reduction)
        return loss.reshape(labels.shape) if reduction == "none" else loss

    def _integers(self, name: str, value: TensorLike, like: Tensor | None = None) -> Tensor:
        tensor = value if isinstance(value, Tensor) else self.context.constant(value)
        if tensor.ndim != 2 or not tensor.size or (like is not None and tensor.shape != like.shape):
            wanted = "(batch, tokens)" if like is None else f"{like.shape}, as x has"
            raise ValueError(f"{name} has shape {tensor.shape}, and must have shape {wanted}")
        if tensor.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
        return tensor
