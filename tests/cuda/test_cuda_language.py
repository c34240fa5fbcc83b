"""The kernels of language models, beyond what the op table reaches."""

import copy

import gguf
import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom._cuda import attention, quantized
from support.op_cases.harness import assert_close

FORMATS = gl._core.quantized_formats()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def random_weight(type, rows, blocks_in_row):
    """With what the gguf package expands it to."""
    blocks = np.random.default_rng(rows).integers(0, 256, (rows, blocks_in_row * FORMATS[type][1]), np.uint8)
    blocks[:, 1::2] &= 0xBF  # No float16 is infinite.
    return gl.QuantizedArray(blocks, type), gguf.dequantize(blocks, gguf.GGMLQuantizationType[type.upper()])


def names_of(gpu):
    return " ".join(kernel.name for kernel in getattr(gpu, "kernels", ()))


def test_every_format_is_expanded_and_looked_up(gpu):
    ctx, pairs = gl.Context("cuda"), [random_weight(type, 5, 3) for type in FORMATS]
    weights, picks = [ctx.constant(array) for array, _ in pairs], ctx.state([4, 0, 4])
    results = ctx.graph(*weights, *(gl.embedding(picks, weight) for weight in weights)).run()
    for found, wanted in zip(results, [it for _, it in pairs] + [it[[4, 0, 4]] for _, it in pairs], strict=True):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("tokens", [1, quantized.FEW_TOKENS, 67])
def test_products_with_blocks_and_their_gradient(gpu, tokens):
    """The weights of one width make one step."""
    ctx, outputs, expected = gl.Context("cuda"), [], []
    for length, blocks_in_row in [(32, 9), (256, 2)]:
        values = normal(1 + tokens * length * blocks_in_row)
        start = int(tokens > 1)  # Which misaligns it.
        x, wanted_gradient, loss = ctx.state(values)[start:][: values.size - 1].reshape(tokens, -1), 0, 0
        for rows, type in enumerate([type for type in FORMATS if FORMATS[type][0] == length][:: 1 + start], 63):
            (array, matrix), incoming = random_weight(type, rows, blocks_in_row), normal(tokens, rows)
            outputs.append(gl.linear(x, array))
            expected.append(values[start:][: values.size - 1].reshape(tokens, -1).astype(float) @ matrix.T)
            loss += gl.sum(outputs[-1] * ctx.state(incoming))
            wanted_gradient += incoming.astype(float) @ matrix
        outputs += gl.grad(loss, x)
        expected.append(wanted_gradient)
    for found, wanted in zip(ctx.graph(*outputs).run(), expected, strict=True):
        assert_close(found, wanted)
    assert "dequantize" not in names_of(gpu)


def torch_attention(q, k, v, start, end):
    key = torch.arange(k.shape[2])
    seen = (torch.tensor(start)[:, None] <= key) & (key < torch.tensor(end)[:, None])
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


@pytest.mark.parametrize(("queries", "width", "value_width"), [(1, 16, 24), (2, 6, 260), (70, 68, 132)])
def test_attention_reads_only_its_part_of_a_float16_cache(gpu, queries, width, value_width):
    ctx, end = gl.Context("cuda"), 400 + np.arange(queries)
    start = end - (300 if queries <= attention.FEW_QUERIES else 70)
    q = 3 * normal(1, 2, queries, width)
    k, v = (normal(1, 1, 500, size, seed=1).astype("float16") for size in (width, value_width))
    wanted = torch_attention(*(torch.tensor(it).double() for it in (q, k, v)), start, end)
    for cache in (k, v):
        cache[:, :, : start[0]] = cache[:, :, end[-1] :] = np.nan
    bounds = {"key_start": ctx.state(start), "key_end": ctx.state(end)}
    found = gl.scaled_dot_product_attention(*map(ctx.state, (q, k, v)), enable_gqa=True, **bounds)
    assert_close(found.numpy(), wanted.numpy())


def test_the_gradient_of_attention_over_packed_examples(gpu):
    ctx, end = gl.Context("cuda"), 1 + np.arange(134)
    start = np.where(end > 128, 128, np.where(end > 20, 20, 0))
    arrays, incoming = (
        [normal(1, 1, 134, 4), normal(1, 1, 134, 4, seed=1), normal(1, 1, 134, 130)],
        normal(1, 1, 134, 130),
    )
    ours, theirs = list(map(ctx.state, arrays)), [torch.tensor(it).double().requires_grad_() for it in arrays]
    result = gl.scaled_dot_product_attention(*ours, is_causal=True, enable_gqa=True, key_start=ctx.state(start))
    torch_attention(*theirs, start, end).backward(torch.tensor(incoming).double())
    for found, wanted in zip(ctx.graph(*gl.grad(gl.sum(result * incoming), ours)).run(), theirs, strict=True):
        assert_close(found, wanted.grad.numpy())


def test_attention_takes_linear_memory(gpu):
    ctx = gl.Context("cuda")
    x = ctx.input((1, 1, 8192, 8))
    (gradient,) = gl.grad(gl.sum(gl.scaled_dot_product_attention(x, x, x, is_causal=True)), x)
    assert ctx.graph(gradient).arena_bytes < 20 * 4 * x.size


def test_a_cache_is_updated_in_place_before_it_is_read(gpu):
    """Later runs are captured, and then only the schedule orders the work."""
    ctx, expected = gl.Context("cuda"), np.zeros((2, 2, 3000, 3), "float16")
    caches, table = [ctx.state(it) for it in expected], normal(4, 2, 3)
    position, picks = ctx.input((), "int64"), ctx.input(2, "int64")
    rows = gl.take(ctx.state(table), picks, axis=0).transpose(1, 0, 2)
    updated = [gl.update_slice(cache, rows * (i + 1), position, axis=1) for i, cache in enumerate(caches)]
    graph = ctx.graph(gl.stack([it[:, :8] for it in updated])).assign(dict(zip(caches, updated, strict=True)))
    assert graph.arena_bytes < expected[0].nbytes
    for at, chosen in [(0, [1, 2]), (1, [3, 0]), (5, [2, 2]), (2998, [0, 1])]:
        expected[:, :, at : at + 2] = [table[chosen].transpose(1, 0, 2) * factor for factor in (1, 2)]
        np.testing.assert_array_equal(graph.run({position: at, picks: chosen}), expected[:, :, :8])
    for at, chosen, message in [
        (2999, [1, 1], "start 2999 is out of range: the update fits from 0 to 2998"),
        (-1, [1, 1], "start -1 is out of range"),
        (2**63 - 1, [1, 1], "is out of range"),
        (0, [1, 4], "index 4 is out of range"),
    ]:
        with pytest.raises(IndexError, match=message):
            graph.run({position: at, picks: chosen})
    np.testing.assert_array_equal([cache.numpy() for cache in caches], expected)
    with pytest.raises(IndexError, match="start 3000 is out of range"):
        ctx.graph(updated[0]).run({position: 3000, picks: [0, 0]})


def test_a_mapped_file_is_uploaded(gpu, tmp_path):
    array, matrix = random_weight("q6_k", 2, 1)
    gl.save(tmp_path / "model.gguf", {"blocks": array, "floats": matrix})
    ctx = gl.Context("cuda")
    for weight in gl.load(tmp_path / "model.gguf", quantized=True).values():
        np.testing.assert_array_equal(ctx.constant(weight).numpy(), matrix)


@pytest.mark.parametrize(("name", "fast_math", "tolerance"), [("gemma3", False, 1e-3), ("llama", True, 0.03)])
def test_a_quantized_model_decodes(gpu, tmp_path, name, fast_math, tolerance):
    """With fast math its cache is float16."""
    pytest.importorskip("transformers")
    from support.decoders import logits_of, random_ids, reference, write_gguf

    weights = gl.load(write_gguf(tmp_path / "f32.gguf", reference(name)))
    gl.save(tmp_path / "q4_0.gguf", weights, weights.metadata, type="q4_0")
    rounded, kind = copy.deepcopy(reference(name)), gguf.GGMLQuantizationType.Q4_0
    for matrix in (parameter.detach().numpy() for parameter in rounded.parameters() if parameter.ndim == 2):
        matrix[:] = gguf.dequantize(gguf.quantize(matrix, kind), kind)
    ids = random_ids(14)
    session = gl.llm.load(gl.Context("cuda", fast_math=fast_math), tmp_path / "q4_0.gguf").session()
    found = [session.feed(ids[:11]), *(session.feed([token]) for token in ids[11:])]
    np.testing.assert_allclose(found, logits_of(rounded, ids[None])[0, 10:], atol=tolerance)
