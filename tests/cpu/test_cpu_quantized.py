"""The kernels of every quantized format, on every instruction set, against gguf-py's expansion."""

import gradloom as gl
import numpy as np
import pytest
from gradloom import _core
from support.quantized import FORMATS, block_length, quantized_tensor, random_blocks

every_format = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(params=_core.available_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("GRADLOOM_ISA", request.param)


def sizes(name):
    """Tokens, outputs and inputs: each job, with ragged tiles, strips and depths."""
    inputs = (32, 96, 576, 1568) if block_length(name) == 32 else (256, 256, 768, 1792)
    return [
        (1, 1, inputs[0]),
        (1, 301, inputs[2]),
        (3, 37, inputs[1]),
        (4, 33, inputs[0]),
        (13, 803, inputs[1]),
        (25, 70, inputs[3]),
    ]


def bytes_that_round_to_themselves(rng, rows, columns):
    x = rng.integers(-127, 128, (rows, columns)).astype(np.float32)
    x[:, ::32] = 127
    return x * np.exp2(rng.integers(-8, 0, (rows, -(-columns // 32)))).repeat(32, 1)[:, :columns].astype(np.float32)


def rounded(x):
    """To 8 bits, with a scale for every 32 columns."""
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], 32), 1).repeat(32, 1)[:, : x.shape[1]]
    step = np.maximum(peaks, 1e-30).astype(float) / 127
    return np.round(x / step) * step


def run(ctx, function, x):
    """Also checks that the weights are not expanded."""
    fed = ctx.input(x.shape, x.dtype)
    graph = ctx.graph(function(fed))
    result = graph.run({fed: x})
    names = [step.name for step in graph.profile(repeats=1)]
    assert ctx.backend == "reference" or "quantized_matmul" in names or names == ["gather", "dequantize"]
    return result


def assert_product(got, x, matrix, tolerance=1e-6):
    assert np.all(np.abs(got - x.astype(float) @ matrix) <= tolerance * (np.abs(x) @ np.abs(matrix)))


@every_format
def test_expansion_and_lookup_are_exact(name, isa):
    blocks, values = random_blocks(name, 9, 7 * block_length(name))
    picks = np.array([[8, 0], [3, 8]])
    for ctx in (gl.Context(threads=2), gl.Context("reference")):
        table = quantized_tensor(ctx, name, blocks)
        assert np.array_equal(table.numpy(), values)
        assert np.array_equal(run(ctx, lambda ids, table=table: gl.embedding(ids, table), picks), values[picks])
        with pytest.raises(IndexError, match="index 9"):
            gl.embedding([9], table).numpy()


@every_format
def test_exact_products(name, isa):
    rng, ctx = np.random.default_rng(0), gl.Context(threads=3)
    for tokens, outputs, inputs in sizes(name):
        blocks, values = random_blocks(name, outputs, inputs)
        w = quantized_tensor(ctx, name, blocks)
        x, g = rng.standard_normal((tokens, inputs), np.float32), rng.standard_normal((tokens, outputs), np.float32)
        assert_product(run(ctx, lambda x, w=w: gl.linear(x, w), x), x, values.T)
        at = ctx.input(x.shape)
        assert_product(run(ctx, lambda g, w=w, at=at: gl.grad(gl.sum(gl.linear(at, w) * g), [at])[0], g), g, values)


@every_format
def test_fast_math_rounds_to_8_bits(name, isa):
    rng, ctx = np.random.default_rng(0), gl.Context(threads=3, fast_math=True)
    for tokens, outputs, inputs in sizes(name):
        blocks, values = random_blocks(name, outputs, inputs)
        w, x = quantized_tensor(ctx, name, blocks), bytes_that_round_to_themselves(rng, tokens, inputs)
        assert_product(run(ctx, lambda x, w=w: gl.linear(x, w), x), x, values.T, 3e-6)
        x, g = rng.standard_normal((tokens, inputs), np.float32), rng.standard_normal((tokens, outputs), np.float32)
        # A value at a tie may round either way, which shows in the norm at most a little.
        for got, wanted in [
            (run(ctx, lambda x, w=w: gl.linear(x, w), x), rounded(x) @ values.T),
            (run(ctx, lambda g, w=w: g @ w, g), rounded(g) @ rounded(values.T).T if tokens > 3 else g @ values),
        ]:
            assert np.linalg.norm(got - wanted) <= 1e-3 * np.linalg.norm(wanted)


@every_format
def test_integer_sums_do_not_saturate(name, isa):
    ctx = gl.Context(threads=1, fast_math=True)
    for fill in (0, 0x7F, 0x80, 0xFF):
        blocks, values = random_blocks(name, 3, 256, fill=fill)
        w = quantized_tensor(ctx, name, blocks)
        for tokens in (2, 8):
            x = np.full((tokens, 256), 127, np.float32) * np.resize([[1], [-1]], (tokens, 1)).astype(np.float32)
            assert_product(run(ctx, lambda x, w=w: gl.linear(x, w), x), x, values.T, 1e-4)


@pytest.mark.parametrize("tokens", [3, 20])
def test_unusual_values_stay_in_their_row(tokens, isa):
    ctx = gl.Context(fast_math=True)
    blocks, _ = random_blocks("q4_0", 40, 96)
    blocks[7, :2] = np.array([np.nan], np.float16).view(np.uint8)
    x = np.ones((tokens, 96), np.float32)
    x[0, 70], x[1] = np.nan, 0
    x[2] = 1e-42
    got = run(ctx, lambda x: gl.linear(x, quantized_tensor(ctx, "q4_0", blocks)), x)
    assert np.array_equal(np.isnan(got), (np.arange(tokens) == 0)[:, None] | (np.arange(40) == 7))
    assert np.nanmax(np.abs(got[1:3])) < 1e-30


@pytest.mark.parametrize("tokens", [1, 2, 600])
@pytest.mark.parametrize("fast_math", [False, True])
def test_products_of_one_input_are_one_step(tokens, fast_math):
    ctx = gl.Context(threads=2, fast_math=fast_math)
    kinds = {"q4_k": 130, "q8_0": 7, "q6_k": 64}
    weights = {name: random_blocks(name, rows, 512) for name, rows in kinds.items()}
    x, fed = bytes_that_round_to_themselves(np.random.default_rng(0), tokens, 512), ctx.input((1, tokens, 512))
    graph = ctx.graph(*(gl.linear(fed, quantized_tensor(ctx, name, blocks)) for name, (blocks, _) in weights.items()))
    for got, (_, values) in zip(graph.run({fed: x[None]}), weights.values(), strict=True):
        assert_product(got[0], x, values.T, 3e-6)
    assert [step.name for step in graph.profile(repeats=1)] == ["quantized_matmul"]


def test_views_of_whole_rows_stay_quantized():
    ctx, rng = gl.Context(), np.random.default_rng(0)
    blocks, values = random_blocks("q5_0", 12, 64)
    experts, x = quantized_tensor(ctx, "q5_0", blocks.reshape(3, 4, -1)), rng.standard_normal((5, 64), np.float32)
    assert_product(run(ctx, lambda x: gl.linear(x, experts[1]), x), x, values[4:8].T)
    assert_product(run(ctx, lambda x: (experts[2, ::-2] @ x.T).T, x), x, values[8:][::-2].T)
    assert_product(gl.linear(x[:, 5:9], experts[0, :, 5:9]).numpy(), x[:, 5:9], values[:4, 5:9].T)
    assert np.array_equal(gl.take(experts, [63, 1], axis=2).numpy().reshape(12, 2), values[:, [63, 1]])
    assert gl.linear(x[:0], experts[0]).numpy().shape == (0, 4)
