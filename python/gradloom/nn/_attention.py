"""Multi-head attention."""

from __future__ import annotations

import math

from .._frontend import Context, Tensor, TensorLike, handle_of
from .._ops.elementwise import where
from .._ops.neural import linear, scaled_dot_product_attention, softmax
from .._ops.shapes import concat, expand_dims, split, swapaxes, triu
from ._linear import Linear
from ._module import OwningModule, frozen_leaf
from ._parameters import uniform, zeros

_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


def _additive(ctx: Context, mask: TensorLike, name: str, *shapes: tuple[int, ...]) -> Tensor:
    tensor = mask if isinstance(mask, Tensor) else ctx.constant(mask)
    if tensor.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"MultiheadAttention: {name} must have the shape {wanted}, not {tensor._handle}")
    if tensor.dtype.kind in "iu":
        raise TypeError(f"MultiheadAttention: {name} must be bool or float, not {tensor._handle}")
    return where(tensor, ctx.full((), -math.inf), ctx.zeros(())) if tensor.dtype.kind == "b" else tensor


class MultiheadAttention(OwningModule):
    """Takes (batch, steps, features) unless `batch_first` is false, and returns `outputs, weights`.

    A boolean mask is true where attention is forbidden; a float one is added to the scores. The weights are from
    before dropout, and cost nothing unless a graph uses them.
    """

    def __init__(
        self,
        ctx: Context,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"MultiheadAttention: {embed_dim} features do not divide into {num_heads} heads")
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = embed_dim, num_heads, dropout, batch_first
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim

        def xavier(rows: int, columns: int) -> Tensor:
            return uniform(ctx, (rows, columns), (rows + columns) / 6)

        self.in_proj_weight = xavier(3 * embed_dim, embed_dim) if self.kdim == self.vdim == embed_dim else None
        if self.in_proj_weight is None:
            self.q_proj_weight = xavier(embed_dim, embed_dim)
            self.k_proj_weight = xavier(embed_dim, self.kdim)
            self.v_proj_weight = xavier(embed_dim, self.vdim)
        self.in_proj_bias = zeros(ctx, 3 * embed_dim) if bias else None
        self.out_proj = Linear(ctx, embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            self.out_proj.bias.set([0.0] * embed_dim)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if {len(handle_of(tensor).shape) for tensor in (query, key, value)} not in ({2}, {3}):
            given = f"{query._handle}, {key._handle} and {value._handle}"
            raise ValueError(f"MultiheadAttention: {given} must all have 3 axes, or all 2")
        ctx, is_batched = query.context, query.ndim == 3
        q, k, v = map(
            self._heads, map(self._adapted, _PROJECTIONS, self._project(query, key, value), (query, key, value))
        )
        batch, heads, queries, width = q.shape
        keys = k.shape[2]

        masks = []
        if attn_mask is not None:
            added = _additive(ctx, attn_mask, "attn_mask", (queries, keys), (batch * heads, queries, keys))
            masks.append(added.reshape(batch, heads, queries, keys) if added.ndim == 3 else added)
        if key_padding_mask is not None:
            added = _additive(ctx, key_padding_mask, "key_padding_mask", (batch, keys) if is_batched else (keys,))
            masks.append(added.reshape(batch, 1, 1, keys))
        mask = sum(masks[1:], masks[0]) if masks else None

        attended = scaled_dot_product_attention(q, k, v, mask, self.dropout if self.training else 0.0, is_causal)
        order = (2, 0, 1, 3) if is_batched and not self.batch_first else (0, 2, 1, 3)
        outputs = self.out_proj(attended.transpose(order).reshape(query.shape))
        if not need_weights:
            return outputs, None
        scores = q @ k.mT / math.sqrt(width)
        if is_causal:
            mask = sum(masks, triu(ctx.full((queries, keys), -math.inf), 1))
        if mask is None or not keys:
            weights = softmax(scores)
        else:
            weights = where(mask.max(axis=-1, keepdims=True) == -math.inf, 0, softmax(scores + mask))
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return outputs, weights if is_batched else weights[0]

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if self.in_proj_weight is not None and query is key is value:
            return split(linear(query, self.in_proj_weight, self.in_proj_bias), 3, axis=-1)
        biases = (None,) * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        return list(map(linear, (query, key, value), self._linear_weights().values(), biases))

    def _linear_weights(self) -> dict[str, Tensor]:
        if self.in_proj_weight is None:
            return {name: getattr(self, f"{name}_weight") for name in _PROJECTIONS}
        return dict(zip(_PROJECTIONS, split(self.in_proj_weight, 3), strict=True))

    def _merge_adapters(self) -> None:
        merged = self._merged_weights()
        if self.in_proj_weight is not None:
            self.in_proj_weight = frozen_leaf(concat(list(merged.values())), self.in_proj_weight)
            return
        for name in self._adapters:
            setattr(self, f"{name}_weight", frozen_leaf(merged[name], getattr(self, f"{name}_weight")))

    def _heads(self, x: Tensor) -> Tensor:
        """Rearranges to (batch, heads, steps, features of a head)."""
        x = expand_dims(x, 0) if x.ndim == 2 else x if self.batch_first else swapaxes(x, 0, 1)
        return swapaxes(x.reshape(x.shape[:2], self.num_heads, self.embed_dim // self.num_heads), 1, 2)
