"""Corners of the CPU's fused elementwise loops."""

import math

import gradloom as gl
import numpy as np
import pytest
from support.instruction_sets import FLOAT_ISAS


@pytest.fixture(params=FLOAT_ISAS)
def ctx(request, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", request.param)
    return gl.Context()


@pytest.mark.parametrize(
    ("value", "chain"),
    [
        (np.float32(0.3), lambda ops, x: ops.log(ops.exp(ops.sin(x + 1)) + 2)),
        (np.int64(17), lambda ops, x: (-((x + 1) * 3 // 4) % 5 + 1) * 2),
        (np.uint8(200), lambda ops, x: (x + x + x) * x),
    ],
)
def test_a_chain_on_a_broadcast_scalar_fills_every_element(ctx, value, chain):
    scalar, offsets = ctx.input((), value.dtype), ctx.input(100, value.dtype)
    graph = ctx.graph(chain(gl, gl.broadcast_to(scalar, 100)) + offsets)
    numbers = np.arange(100, dtype=value.dtype)
    np.testing.assert_allclose(
        graph.run({scalar: value, offsets: numbers}), chain(np, np.full(100, value)) + numbers, rtol=1e-6
    )


def test_remainders_are_exact(ctx):
    rng = np.random.default_rng(0)
    b = (rng.standard_normal(4000) * 10.0 ** rng.integers(-3, 4, 4000)).astype("f")
    # Near multiples of b the quotient rounds to a whole number.
    a = np.nextafter(b * rng.integers(-1000, 1000, 4000).astype("f"), rng.choice([-np.inf, np.inf], 4000).astype("f"))
    a[::97] *= 1e12
    x, y = ctx.input(4000), ctx.input(4000)
    np.testing.assert_array_equal(ctx.graph(x % y).run({x: a, y: b}), a % b)


def test_gelu_keeps_its_tail(ctx):
    values = np.linspace(-6, -2, 2001, dtype="f")
    x = ctx.input(values.shape)
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in values.tolist()]
    # What one unit in the last place of erf, near -1, becomes.
    assert (np.abs(ctx.graph(gl.gelu(x)).run({x: values}) - expected) <= 2.0**-24 * np.abs(values)).all()
