"""Feeding a model a text piece by piece, with a cache of the keys and values so far."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np

from .. import _ops as ops
from .._arrays import Array
from .._frontend import Graph, Tensor
from ._decoder import CausalLM

# The most tokens that go through the model at once. It bounds the arena.
CHUNK = 256
# Fewer are padded to the next of these sizes, as each size needs a graph.
_SIZES = (1, 8, 16, 32, 64, CHUNK // 2, CHUNK * 3 // 4, CHUNK)


class Cache:
    """Each layer's keys and values, and the graphs that extend them. It outlives a session, to serve the next."""

    def __init__(self, model: CausalLM, length: int) -> None:
        config, ctx = model.config, model.context
        self.length = length
        # A padded chunk may reach past the context. What is never written takes no memory.
        shape = (1, config.kv_heads, length + max(map(operator.sub, _SIZES[1:], _SIZES)), config.head_dim)
        dtype = "float16" if ctx.fast_math else "float32"
        self._layers = [[ctx._leaf("state", shape, dtype, None) for _ in "kv"] for _ in range(config.layers)]
        for leaf in itertools.chain(*self._layers):
            leaf._handle.prefer_small_pages()
        self._graphs: dict[int, tuple[Graph, Tensor, Tensor]] = {}
        self._built_from: list[object] = []

    def follow(self, model: CausalLM) -> None:
        """Drops the graphs if a layer was replaced or changed since they were built, as by an adapter."""
        modules = [module for child in model.children() for module in child.modules()]
        parts = [part for module in modules for part in (module, type(module), *vars(module).values())]
        if len(parts) != len(self._built_from) or not all(map(operator.is_, parts, self._built_from)):
            self._graphs, self._built_from = {}, parts

    def extend(self, model: CausalLM, ids: list[int], start: int) -> Array:
        """Writes a chunk's keys and values from position `start` on, and returns the logits after it."""
        size = next(size for size in _SIZES if size >= len(ids))
        if size not in self._graphs:
            self._graphs[size] = self._build(model, size)
        graph, ids_input, positions_input = self._graphs[size]
        padding = [0] * (size - len(ids))  # At position 0, it attends to one key only.
        positions = [*range(start, start + len(ids)), *padding]
        logits: Array = graph.run({ids_input: np.array(ids + padding), positions_input: np.array(positions)})
        return logits

    def _build(self, model: CausalLM, size: int) -> tuple[Graph, Tensor, Tensor]:
        ids, positions = model.context.input(size, "int64"), model.context.input(size, "int64")
        start, key_end = positions[0], (positions + 1)[None, None]
        updated: dict[Tensor, Tensor] = {}

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            keys, values = self._layers[layer]
            k = updated[keys] = ops.update_slice(keys, k, start, axis=2)
            v = updated[values] = ops.update_slice(values, v, start, axis=2)
            return ops.scaled_dot_product_attention(q, k, v, key_end=key_end, **options)

        def last_token(x: Tensor) -> Tensor:
            return ops.take(x, ops.argmax(positions)[None], axis=1)

        hidden = model.model(ids[None], positions[None], attend, last_token if size > 1 else None)
        return model.context.graph(model._logits(hidden).reshape(-1)).assign(updated), ids, positions


class Session:
    """One text in progress. `model.session()` makes it."""

    def __init__(self, model: CausalLM, context_length: int, idle: dict[int, Cache]) -> None:
        """It takes its cache from `idle`, where they are kept by length, and leaves it there when it is dropped."""
        self._model, self._vocab_size = model, model.config.vocab_size
        used = idle.pop(context_length, None)
        self._cache = used or Cache(model, context_length)
        self._ids: list[int] = []
        weakref.finalize(self, idle.setdefault, context_length, self._cache)

    @property
    def ids(self) -> list[int]:
        """The tokens that it has been fed."""
        return list(self._ids)

    @property
    def position(self) -> int:
        return len(self._ids)

    @property
    def context_length(self) -> int:
        return self._cache.length

    def feed(self, ids: Iterable[SupportsIndex]) -> Array:
        """Appends tokens, and returns the logits for the one after them. A call that raises appends nothing."""
        tokens, start = self._checked(ids, len(self._ids)), len(self._ids)
        if len(tokens) > 1 or not start:  # It takes too long to do for every token.
            self._cache.follow(self._model)
        for first in range(0, len(tokens), CHUNK):
            logits = self._cache.extend(self._model, tokens[first : first + CHUNK], start + first)
        self._ids += tokens
        return logits

    def rewind(self, position: int = 0) -> None:
        """Forgets all tokens but the first `position`."""
        if not 0 <= operator.index(position) <= len(self._ids):
            raise ValueError(f"cannot rewind to position {position} of {len(self._ids)} tokens")
        del self._ids[position:]

    def read(self, ids: Iterable[SupportsIndex]) -> Array:
        """Like `feed` on a new session, but computes only from where `ids` differ from the tokens that it holds."""
        tokens = self._checked(ids, 0)
        most = min(len(self._ids), len(tokens) - 1)  # The last one is fed in any case, for its logits.
        self.rewind(next((index for index in range(most) if tokens[index] != self._ids[index]), most))
        return self.feed(tokens[len(self._ids) :])

    def _checked(self, ids: Iterable[SupportsIndex], start: int) -> list[int]:
        try:
            tokens = list(map(operator.index, ids))
        except TypeError as error:
            raise TypeError(f"expected a flat sequence of token ids: {error}") from None
        if not tokens:
            raise ValueError("there are no tokens to feed")
        if start + len(tokens) > self._cache.length:
            parts = f" ({start} so far and {len(tokens)} new)" if start else ""
            raise ValueError(f"{start + len(tokens)} tokens{parts} do not fit in the context of {self._cache.length}")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self._vocab_size:
                raise ValueError(f"the token id {token} is outside the vocabulary of {self._vocab_size}")
        return tokens
