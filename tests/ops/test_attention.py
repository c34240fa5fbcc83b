"""What the table of op cases cannot show of attention and update_slice: memory, caches and errors."""

import gradloom as gl
import numpy as np
import pytest
from gradloom import _core


def attention(q, k, v):
    """Of (heads, queries, width) over all of (groups, keys, width), in float64."""
    k, v = (x.astype(float).repeat(len(q) // len(k), 0) for x in (k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def test_attention_and_its_gradient_take_memory_linear_in_the_length():
    def arena(length, **options):
        ctx = gl.Context()
        q, k, v = (ctx.param(np.zeros((1, 2, length, 16))) for _ in "qkv")
        loss = gl.sum(gl.scaled_dot_product_attention(q, k, v, **options) ** 2)
        return ctx.graph(loss).backward(loss).arena_bytes

    for options in ({}, {"is_causal": True}, {"is_causal": True, "window": 100}):
        assert arena(8192, **options) <= 8.1 * arena(1024, **options) < 8192 * 2 * 16 * 4 * 10


@pytest.mark.parametrize("isa", _core.available_isas())
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("tokens", "window"), [(1, None), (2, 70), (29, None), (29, 5)])
def test_one_graph_decodes_at_every_position(isa, dtype, tokens, window, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", isa)
    ctx, rng, size = gl.Context(threads=2), np.random.default_rng(0), 203
    # What lies past a query's keys must not be read.
    caches = [ctx.state(np.full((3, size, 72), np.nan, dtype)) for _ in "kv"]
    q, k, v = (ctx.input((heads, tokens, 72)) for heads in (15, 3, 3))
    start = ctx.input((), "int64")
    updated = [gl.update_slice(cache, new, start, axis=1) for cache, new in zip(caches, (k, v), strict=True)]
    ends = start + ctx.arange(tokens) + 1
    result = gl.scaled_dot_product_attention(q, *updated, enable_gqa=True, key_end=ends, window=window)
    graph = ctx.graph(result).assign(dict(zip(caches, updated, strict=True)))
    queries = 3 * rng.standard_normal((15, size, 72), np.float32)
    keys, values = rng.standard_normal((2, 3, size, 72)).astype(dtype)
    for first in range(0, size - tokens + 1, tokens):
        new = slice(first, first + tokens)
        got = graph.run({q: queries[:, new], k: keys[:, new], v: values[:, new], start: first})
        for at in (first, first + tokens - 1):
            seen = slice(max(at + 1 - (window or size), 0), at + 1)
            wanted = attention(queries[:, [at]], keys[:, seen], values[:, seen])
            np.testing.assert_allclose(got[:, [at - first]], wanted, atol=2e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_update_that_is_assigned_back_needs_no_copy(backend):
    ctx = gl.Context(backend)
    cache, row, start = ctx.state(np.zeros((5000, 8))), ctx.input((1, 8)), ctx.input((), "int32")
    updated = gl.update_slice(cache, row, start)
    graph = ctx.graph(updated[:3].sum(1)).assign({cache: updated})
    assert graph.run({row: np.ones((1, 8)), start: 2}).tolist() == [0, 0, 8]
    assert graph.run({row: np.full((1, 8), 2), start: 0}).tolist() == [16, 0, 8]
    assert graph.arena_bytes < 1000
    for bad in (-1, 5000):
        with pytest.raises(IndexError, match=f"start {bad} is out of range: the update fits from 0 to 4999"):
            graph.run({start: bad})
    assert cache.numpy().sum() == 24


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_other_readers_of_an_updated_leaf_see_its_old_value(backend):
    ctx = gl.Context(backend)
    cache, other = ctx.state(np.zeros(4)), ctx.state(np.zeros(4))
    once = gl.update_slice(cache, [1.0], 1)
    twice = gl.update_slice(once, [2.0], 2)
    assert ctx.graph(once * 2 + cache).assign({cache: once}).run().tolist() == [0, 2, 0, 0]
    cache.set(np.zeros(4))
    assert ctx.graph(cache).assign({cache: twice}).run().tolist() == [0, 0, 0, 0]
    assert cache.numpy().tolist() == [0, 1, 2, 0]
    cache.set(np.full(4, 7))
    assert ctx.graph(twice, once).assign({cache: once, other: once}).run()[1].tolist() == [7, 1, 7, 7]
    assert cache.numpy().tolist() == other.numpy().tolist() == [7, 1, 7, 7]


def test_mistakes_are_named():
    ctx = gl.Context()
    q, k, attend = ctx.input((1, 6, 5, 8)), ctx.input((1, 2, 7, 8)), gl.scaled_dot_product_attention
    for error, message, build in [
        (ValueError, "grouped heads need enable_gqa", lambda: attend(q, k, k)),
        (ValueError, "do not divide those of the query", lambda: attend(q[:, :5], k, k, enable_gqa=True)),
        (ValueError, "a window needs is_causal or key_end", lambda: attend(q, q, q, window=3)),
        (ValueError, "window must be positive", lambda: attend(q, q, q, is_causal=True, window=0)),
        (ValueError, r"does not broadcast to \(1, 1, 5\)", lambda: attend(q, q, q, key_end=[1, 2])),
        (TypeError, "must be integers", lambda: attend(q, q, q, key_start=1.5)),
        (ValueError, "at most half of its last axis", lambda: gl.rotary_embedding(q, np.ones(8), np.ones(8))),
        (ValueError, "is not a part of", lambda: gl.update_slice(q, k, 0, axis=1)),
        (ValueError, "must be one number", lambda: gl.update_slice(q, q, [0, 0])),
        (TypeError, "cannot hold the update", lambda: gl.update_slice(q.astype("int32"), q, 0)),
    ]:
        with pytest.raises(error, match=message):
            build()
