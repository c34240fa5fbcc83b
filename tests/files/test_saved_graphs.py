"""graph.save and gl.load_graph."""

import os
from pathlib import Path

import gguf
import gradloom as gl
import numpy as np
import pytest
from support.quantized import random_blocks
from support.saved_graphs import GRAPHS, RECORDED, classifier, convolutional, feeds_for, results_of


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reloaded(graph, backend="cpu"):
    graph.save("graph.gguf")
    return gl.load_graph(gl.Context(backend, threads=1, seed=99), "graph.gguf")


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if actual[name].tobytes() != expected[name].tobytes()] == []


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_goes_on_bit_for_bit(name, backend):
    graph = GRAPHS[name](gl.Context(backend, threads=1))
    results_of(graph, range(2))
    loaded = reloaded(graph, backend)
    assert_same_bits(results_of(loaded, range(2, 6)), results_of(graph, range(2, 6)))
    graph.save("original.gguf")
    loaded.save("loaded.gguf")
    assert Path("loaded.gguf").read_bytes() == Path("original.gguf").read_bytes()


@pytest.mark.parametrize("path", sorted(RECORDED.glob("*.gguf")), ids=lambda path: path.stem)
def test_files_of_version_1_keep_their_meaning(path):
    results, expected = (
        results_of(gl.load_graph(gl.Context(threads=1), path)),
        gl.load(path.with_suffix(".safetensors")),
    )
    assert results.keys() == expected.keys()
    for name, array in expected.items():
        tolerance = 1e-3 if array.dtype == "float16" else 1e-4
        np.testing.assert_allclose(results[name], array, tolerance, 1e-5, err_msg=name, strict=True)


def test_every_graph_is_recorded():
    assert {path.stem for path in RECORDED.glob("*.gguf")} >= GRAPHS.keys()


def test_names_and_roles():
    ctx = gl.Context(threads=1)
    graph = classifier(ctx)
    ctx["bias"].requires_grad = False
    loaded = reloaded(graph)
    assert [(x.name, x.shape, x.dtype) for x in loaded.inputs] == [("points", (64, 2), "f4"), ("labels", (64,), "i8")]
    assert [y.name for y in loaded.outputs] == ["loss"]
    assert [(p.name, p.requires_grad) for p in loaded.parameters] == [
        ("first", True),
        ("bias", False),
        ("second", True),
    ]
    np.testing.assert_array_equal(loaded.context["first"].numpy(), ctx["first"].numpy())


def test_the_values_of_inputs_are_kept_only_if_the_graph_writes_them():
    ctx = gl.Context(threads=1)
    x, total = ctx.input(2, name="x"), ctx.input(2, name="total")
    graph = ctx.graph(total + x).assign({total: total + x})
    graph.run({"x": [1, 2], "total": [10, 20]})
    loaded = reloaded(graph)
    with pytest.raises(ValueError, match=r'"x".* has no value'):
        loaded.run()
    assert loaded.run({"x": [1, 1]}).tolist() == [12, 23]


def test_gradients_that_have_accumulated_count_in_the_next_step():
    ctx = gl.Context(threads=1)
    x, w = ctx.input(2, name="x"), ctx.param([1.0, 1.0], name="w")
    backward = ctx.graph().backward(gl.sum(x * w), accumulate=True)
    backward.run({x: [1, 2]})
    for step in (reloaded(backward.optimize(gl.optim.SGD(0.5))), reloaded(backward).optimize(gl.optim.SGD(0.5))):
        assert step.context["w"].grad.numpy().tolist() == [1, 2]
        step.run({"x": [3, 4]})
        assert step.context["w"].numpy().tolist() == [-1, -2]
        assert step.context["w"].grad.numpy().tolist() == [0, 0]


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Lion", "Muon"])
def test_every_optimizer_goes_on_and_takes_a_new_rate(name):
    ctx, optimizer = gl.Context(threads=1), getattr(gl.optim, name)(lr=0.25)
    layer = gl.nn.Linear(ctx, 3, 2)
    group = optimizer.add_param_group({"params": [layer.bias], "lr": 0.125})
    gl.optim.EMA(optimizer)
    loss = gl.sum(layer(ctx.input((4, 3), name="x")) ** 2)
    graph = ctx.graph(loss).backward(loss).optimize(optimizer)
    results_of(graph)
    loaded = reloaded(graph)
    optimizer.lr, group["lr"] = 0.01, 0.02
    loaded.context["optimizer.lr"].set(0.01)
    loaded.context["optimizer.groups.1.lr"].set(0.02)
    assert_same_bits(results_of(loaded), results_of(graph))


def test_transformed_functions_are_saved_as_their_ops():
    ctx = gl.Context(threads=1)
    x, w = ctx.input((3, 4), name="x"), ctx.param(np.arange(8.0).reshape(4, 2) / 8)

    def f(row):
        return gl.sum(gl.softmax(gl.dropout(row, 0.5) @ w) ** 2)

    graph = ctx.graph(gl.vmap(f)(x), gl.hessian(lambda row: gl.sum(gl.tanh(row @ w)))(x[0]))
    assert_same_bits(results_of(reloaded(graph)), results_of(graph))


def test_the_optimizer_of_a_loaded_graph_can_be_reset():
    graph = classifier(gl.Context(threads=1))
    results_of(graph)
    loaded = reloaded(graph)
    graph.reset_optimizer()
    loaded.reset_optimizer()
    assert_same_bits(results_of(loaded), results_of(graph))


def test_each_loaded_graph_has_its_own_random_state():
    ctx = gl.Context(threads=1)
    graph = ctx.graph(ctx.random(4))
    graph.save("noise.gguf")
    first, second = gl.load_graph(ctx, "noise.gguf"), gl.load_graph(ctx, "noise.gguf")
    draws = [[each.run().tolist() for _ in range(2)] for each in (first, graph, second)]
    assert draws[0] == draws[1] == draws[2] and draws[0][0] != draws[0][1]
    ctx["random_state"].set([7, 0])
    seeded = gl.Context(threads=1, seed=7)
    assert second.run().tolist() == seeded.graph(seeded.random(4)).run().tolist()


def test_gguf_py_reads_the_file():
    ctx = gl.Context(threads=1)
    blocks, values = random_blocks("q4_k", 3, 256)
    matrix = ctx.constant(gl.QuantizedArray(blocks, "q4_k"), name="matrix")
    odd = {"five axes": np.ones((1, 2, 1, 2, 1), "f4"), "scalar": np.float32(3), "empty": np.zeros((0, 3), "i4")}
    ctx.graph(matrix, *(ctx.state(array, name=name) for name, array in odd.items())).save("graph.gguf")
    reader = gguf.GGUFReader("graph.gguf")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert list(tensors) == ["matrix", *odd] and reader.fields["gradloom.graph.version"].contents() == 1
    np.testing.assert_array_equal(gguf.dequantize(tensors["matrix"].data, tensors["matrix"].tensor_type), values)
    np.testing.assert_array_equal(gl.load("graph.gguf")["matrix"], values)
    assert tensors["five axes"].data.tolist() == [1] * 4


def test_filters_are_stored_in_their_logical_order():
    graph = convolutional(gl.Context(threads=1))
    graph.parameters[0].name = "kernel"
    graph.run(feeds_for(graph))
    graph.save("graph.gguf")
    np.testing.assert_array_equal(gl.load("graph.gguf")["kernel"], graph.parameters[0].numpy())


def test_any_names_and_numbers_survive():
    ctx = gl.Context(threads=1)
    names = ["a" * 200, "twice", "twice", "#0", "a # b = c", "größe 重み", " ", "line\nbreak", "random_state"]
    leaves = [ctx.state(np.float32([place]), name=name) for place, name in enumerate(names)]
    numbers = [ctx.full((), value) for value in (np.nan, -np.inf, -0.0, 1e-45, 2**63 - 1, True)]
    graph = ctx.graph(*leaves, *numbers, ctx.random(2))
    loaded = reloaded(graph)
    assert [y.name for y in loaded.outputs[: len(names)]] == names
    assert_same_bits(results_of(loaded), results_of(graph))


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="only Linux lists its mappings there")
def test_large_constants_stay_in_the_file_and_outlive_its_replacement():
    ctx = gl.Context(threads=1)
    blocks, values = random_blocks("q8_0", 256, 512)
    y = gl.linear(ctx.input((1, 512), name="x"), ctx.constant(gl.QuantizedArray(blocks, "q8_0")))
    loaded = reloaded(ctx.graph(y))
    assert os.path.abspath("graph.gguf") in Path("/proc/self/maps").read_text()
    assert os.path.getsize("graph.gguf") < blocks.size + 1000
    loaded.save("graph.gguf")
    np.testing.assert_allclose(loaded.run({"x": np.ones((1, 512))})[0], values.sum(axis=1), atol=1e-3)


def test_a_long_chain_needs_no_deep_stack():
    ctx = gl.Context("reference")
    y = ctx.input((), name="x")
    for _ in range(30_001):
        y = -y
    assert reloaded(ctx.graph(y), "reference").run({"x": 2}) == -2


def test_a_loaded_graph_can_be_differentiated_but_for_custom_rules():
    ctx = gl.Context(threads=1)
    w = ctx.param([1.0, 2.0], name="w")
    loaded = reloaded(ctx.graph(gl.sum(w * w), gl.mean(w)))
    assert gl.grad(loaded.outputs[0], [loaded.context["w"]])[0].numpy().tolist() == [2, 4]
    with pytest.raises(ValueError, match="call backward before saving"):
        loaded.backward(loaded.outputs[1])


def test_what_cannot_be_saved_leaves_the_old_file():
    ctx = gl.Context(threads=1)
    x, w = ctx.input(2, name="x"), ctx.param([1.0, 2.0])
    frozen = ctx.graph(x * w).freeze()
    frozen.save("graph.gguf")
    old = Path("graph.gguf").read_bytes()
    w.set([3, 4])
    refused = {
        r"the input float32\(3,\) has no name": ctx.graph(-ctx.input(3)),
        '"x".* shares its name': ctx.graph(x + ctx.input(2, name="x")),
        "NumPy op": ctx.graph(gl.numpy_op(np.sinh)(x)),
        "changed since it was frozen": frozen,
    }
    for message, graph in refused.items():
        with pytest.raises(ValueError, match=f"graph.gguf: .*{message}"):
            graph.save("graph.gguf")
    assert os.listdir() == ["graph.gguf"] and Path("graph.gguf").read_bytes() == old


def test_errors_of_the_system_name_the_file():
    ctx = gl.Context(threads=1)
    with pytest.raises(FileNotFoundError, match=r"missing/graph\.gguf"):
        ctx.graph().save("missing/graph.gguf")
    with pytest.raises(FileNotFoundError, match=r"missing\.gguf"):
        gl.load_graph(ctx, "missing.gguf")
    with pytest.raises(TypeError, match="a Context and then a path"):
        gl.load_graph("graph.gguf", ctx)
