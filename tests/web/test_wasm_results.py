"""The WebAssembly module computes what the native library does."""

import itertools
import shutil

import gradloom as gl
import numpy as np
import pytest
from gradloom_examples.mnist import digits, models
from support.op_cases import CASES, assert_close, assert_same, run_case
from support.op_cases.harness import case_graph
from support.quantized import FORMATS, random_blocks
from support.saved_graphs import GRAPHS, RECORDED, feeds_for
from support.wasm import Node, needs_wasm

pytestmark = needs_wasm


@pytest.fixture(scope="module")
def node():
    with Node() as process:
        yield process


@pytest.fixture
def in_node(node, tmp_path):
    """A graph's outputs, for the values that its inputs have."""

    def run(graph):
        for place, tensor in enumerate(graph.inputs):
            tensor.name = f"input {place}"
        graph.save(tmp_path / "graph.gguf")
        [outputs] = node.run(tmp_path / "graph.gguf", [{tensor.name: tensor.numpy() for tensor in graph.inputs}])
        return outputs

    return run


def fed(ctx, array):
    tensor = ctx.input(array.shape, array.dtype)
    tensor.set(array)
    return tensor


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_every_op_and_gradient(op, in_node):
    for case in (case for case in CASES if case.op == op):
        names, graph = case_graph(case, gl.Context("reference"))
        assert_same(case, dict(zip(names, in_node(graph), strict=True)), run_case(case, gl.Context("reference")))


@pytest.mark.parametrize("name", GRAPHS)
def test_recorded_graphs_give_their_recorded_results(name, node, tmp_path):
    path = shutil.copy(RECORDED / f"{name}.gguf", tmp_path)
    graph = gl.load_graph(gl.Context(), path)
    runs = node.run(path, [feeds_for(graph, step) for step in range(3)])
    for key, wanted in gl.load(RECORDED / f"{name}.safetensors").items():
        step, place = map(int, key.split("."))
        assert_close(runs[step][place], wanted, label=key)


@pytest.mark.parametrize("zeros", [0, 0.9])
def test_products_of_every_tile(zeros, in_node):
    rng, ctx = np.random.default_rng(0), gl.Context("reference")
    sizes = [*itertools.product((1, 17, 19, 23), (5, 64), (1, 3, 18, 22, 25, 31)), (301, 515, 131)]
    pairs = [
        (np.float32(rng.normal(size=(m, k)) * (rng.random((m, k)) >= zeros)), rng.standard_normal((k, n), np.float32))
        for m, k, n in sizes
    ]
    results = in_node(ctx.graph(*(fed(ctx, a) @ ctx.param(b) for a, b in pairs)))
    for result, (a, b) in zip(results, pairs, strict=True):
        np.testing.assert_allclose(result, np.float64(a) @ b, atol=1e-4)


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_quantized_weights(kind, fast_math, in_node):
    blocks, values = random_blocks(kind, 37, 512)
    ctx, rng = gl.Context(threads=1, fast_math=fast_math), np.random.default_rng(1)
    weight = ctx.constant(gl.QuantizedArray(blocks, kind))
    rows = [rng.standard_normal((count, 512), np.float32) for count in (1, 3, 21)]
    graph = ctx.graph(weight[fed(ctx, np.array([36, 0]))], *(gl.linear(fed(ctx, x), weight) for x in rows))
    picked, *products = in_node(graph)
    np.testing.assert_allclose(picked, values[[36, 0]], rtol=1e-6, atol=1e-7)
    for product, x in zip(products, rows, strict=True):
        wanted = np.float64(x) @ values.T
        np.testing.assert_allclose(product, wanted, atol=(2e-2 if fast_math else 1e-5) * np.abs(wanted).max())


@pytest.mark.parametrize("architecture", list(models.SHAPES))
def test_training_moves_from_python_to_node_and_back(architecture, node, tmp_path):
    ctx = gl.Context(threads=1, seed=3)
    network = models.Network(ctx, architecture)
    images, labels = ctx.input((100, 28, 28), "uint8", name="images"), ctx.input(100, "int64", name="labels")
    logits = network(gl.dropout(digits.scaled(images), 0.2))
    loss = gl.cross_entropy(logits, labels)
    step = ctx.graph(loss, logits).backward(loss).optimize(gl.optim.AdamW(1e-3, eps=1e-4))
    sample = digits.sample("train")
    batches = [{"images": sample.images[i::40], "labels": np.int64(sample.labels[i::40])} for i in range(9)]

    wanted = [step.run(batch) for batch in batches[:2]]
    step.save(tmp_path / "step.gguf")
    results = wanted + node.run(tmp_path / "step.gguf", batches[2:7])
    (tmp_path / "step.gguf.after").rename(tmp_path / "back.gguf")
    back = gl.load_graph(gl.Context(threads=1), tmp_path / "back.gguf")
    results += [back.run(batch) for batch in batches[7:]]
    wanted += [step.run(batch) for batch in batches[2:]]

    assert wanted[-1][0] < wanted[0][0] - 0.1
    for (got_loss, got_logits), (wanted_loss, wanted_logits) in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got_loss, wanted_loss, rtol=1e-4)
        np.testing.assert_allclose(got_logits, wanted_logits, atol=1e-3)
    for name, tensor in network.tensors.items():
        np.testing.assert_allclose(back.context[name].numpy(), tensor.numpy(), atol=1e-4)
