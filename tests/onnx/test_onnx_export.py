"""Exported graphs pass onnx's checker, and give the same values in ONNX Runtime and back in gradloom."""

import gradloom as gl
import numpy as np
import onnx
import pytest
from gradloom import nn
from support.onnx_models import run_both, runtime_session
from support.op_cases import CASES, assert_close
from support.op_cases.harness import operand_arrays

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def check_file(path, arrays, wanted, tolerance=1e-5, floor=None):
    onnx.checker.check_model(path, full_check=True)
    for runner, results in zip(("gradloom", "ONNX Runtime"), run_both(path, arrays), strict=True):
        for got, value in zip(results, wanted, strict=True):
            assert_close(got, value, tolerance, floor, runner)


def is_portable(case, arrays):
    """ONNX leaves NaN's order open. ONNX Runtime sums integers as doubles, and its Python API takes no bfloat16."""
    if any(array.dtype.name == "bfloat16" or (case.op == "sum" and (array > 2**53).any()) for array in arrays):
        return False
    if case.label.startswith("range") and case.op in ("avg_pool1d", "layer_norm", "group_norm"):
        return False  # ONNX Runtime's own kernels overflow.
    if case.op == "update_slice" and not arrays[1].size:
        return False  # The file then has no use for the start, and does not take it.
    return case.size < 3000 and all(np.isfinite(array).all() for array in arrays)


@pytest.mark.filterwarnings("ignore:save")
@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_the_table_of_op_cases(op, tmp_path):
    failures, checked, ctx = [], 0, gl.Context("reference")
    for case in (case for case in CASES if case.op == op):
        arrays = operand_arrays(case)
        if not is_portable(case, arrays):
            continue
        inputs = [ctx.input(array.shape, array.dtype, f"x{place}") for place, array in enumerate(arrays)]
        graph = ctx.graph(*as_list(case.ours(*inputs)))
        if any(node._handle.op in ("random", "update_state") or node.dtype.name == "bfloat16" for node in graph.nodes):
            continue
        feeds = {x.name: array for x, array in zip(inputs, arrays, strict=True) if any(x is n for n in graph.nodes)}
        wanted = as_list(graph.run(feeds))
        tolerance = 2e-3 if any(value.dtype == np.float16 for value in wanted) else 1e-5
        checked += 1
        try:
            gl.onnx.save(tmp_path / "op.onnx", graph)
            check_file(tmp_path / "op.onnx", feeds, wanted, max(tolerance, case.tolerance))
        except Exception as error:
            failures.append(f"{case.id}: {type(error).__name__}: {str(error)[:300]}")
    assert checked or op in ("normal", "categorical", "multinomial")  # Each runtime has its own random numbers.
    assert not failures, "\n".join(failures)


def convolutional(ctx):
    norm = nn.BatchNorm2d(ctx, 4)
    norm.running_mean.set(normal(4))
    pool = [lambda x: gl.max_pool2d(x, 2), lambda x: gl.avg_pool2d(x, 3, 1, 1, count_include_pad=False)]
    head = [lambda x: gl.flatten(x, 1), nn.Dropout(0.5), nn.Linear(ctx, 36, 4), gl.softmax]
    return nn.Sequential(nn.Conv2d(ctx, 2, 4, 3, padding=1), norm, gl.relu, *pool, *head).eval(), (2, 6, 6)


def recurrent(ctx):
    lstm = nn.LSTM(ctx, 4, 4, num_layers=2)

    def model(x):
        outputs, (h, _) = lstm(x)
        return outputs, h[-1]

    return model, (4, 4)


def attention(ctx):
    table, project = ctx.param(normal(4, 8)), nn.Linear(ctx, 8, 24)

    def model(x):
        tokens = gl.layer_norm(gl.embedding(gl.argmax(x, -1), table), 8)
        q, k, v = (part.reshape(len(x), 4, 2, 4).transpose(0, 2, 1, 3) for part in gl.split(project(tokens), 3, -1))
        return gl.scaled_dot_product_attention(q, k, v, is_causal=True).mean(2)

    return model, (4, 4)


def resampling(ctx):
    def model(x):
        larger = gl.interpolate(gl.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)]), scale_factor=2, mode="bilinear")
        return gl.top_k(gl.flatten(larger, 1), 4)[0]

    return model, (1, 3, 3)


@pytest.mark.parametrize("built_at", [1, 4])  # 4 is also the size of other axes.
@pytest.mark.parametrize("build", [convolutional, recurrent, attention, resampling])
def test_the_file_takes_any_batch_size(build, built_at, tmp_path):
    ctx = gl.Context()
    model, sample = build(ctx)
    gl.onnx.save(
        tmp_path / "m.onnx", ctx.graph(*as_list(model(ctx.input((built_at, *sample), name="x")))), any_batch=True
    )
    for batch in (1, 3, 8):
        x = normal(batch, *sample)
        check_file(tmp_path / "m.onnx", {"x": x}, [y.numpy() for y in as_list(model(ctx.constant(x)))])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0),
        lambda x: x @ x.T,
        lambda x: x[::-1],
        lambda x: x[:2],
        lambda x: x + np.arange(16, dtype=np.float32).reshape(4, 4),
        lambda x: gl.softmax(x, 0),
        lambda x: x.reshape(2, 8),
        lambda x: x + x.T,
        lambda x: x[[1, 0, 3, 2]],
    ],
)
def test_a_graph_that_mixes_samples_keeps_its_batch_size(function, tmp_path):
    ctx, data = gl.Context(), normal(4, 4)
    graph = ctx.graph(function(ctx.input((4, 4), name="x")))
    with pytest.warns(UserWarning, match=r"ties the graph to one batch size.*gl\.onnx\.export"):
        gl.onnx.save(tmp_path / "m.onnx", graph)
    assert gl.onnx.load(ctx, tmp_path / "m.onnx").inputs[0].shape == (4, 4)
    check_file(tmp_path / "m.onnx", {"x": data}, [graph.run({"x": data})])
    with pytest.raises(ValueError, match="ties the graph to one batch size"):
        gl.onnx.save(tmp_path / "m.onnx", graph, any_batch=True)


@pytest.mark.filterwarnings("error")
def test_only_a_guess_about_the_batch_gives_a_warning(tmp_path):
    ctx, path = gl.Context(), tmp_path / "m.onnx"
    one, two, scalar = (ctx.graph(ctx.input(shape, name=f"x{len(shape)}") * 2) for shape in [(1, 3), (2,), ()])
    with pytest.warns(UserWarning, match="a batch of one cannot show"):
        gl.onnx.save(path, one)
    for graph, any_batch, shape in [(one, True, ["batch", 3]), (one, False, [1, 3]), (two, None, ["batch"])]:
        gl.onnx.save(path, graph, any_batch=any_batch)
        assert runtime_session(path).get_inputs()[0].shape == shape
    gl.onnx.save(path, scalar)


def test_an_input_without_a_batch_and_a_state_with_the_batch_second(tmp_path):
    ctx = gl.Context()
    x, matrix, state = ctx.input((3, 3), name="x"), ctx.input((3, 2), name="m"), ctx.input((3, 3, 2), name="h")
    gl.onnx.save(tmp_path / "m.onnx", ctx.graph(x @ matrix + state))
    feeds = {"x": normal(5, 3), "m": normal(3, 2), "h": normal(3, 5, 2)}
    check_file(tmp_path / "m.onnx", feeds, [feeds["x"] @ feeds["m"] + feeds["h"]])


def test_gradients_with_respect_to_an_input(tmp_path):
    ctx, data = gl.Context(), normal(2, 2, 7, 7)
    x = ctx.input(data.shape, name="x")
    y = gl.avg_pool2d(gl.relu(gl.conv2d(x, ctx.param(normal(3, 2, 2, 2)), stride=2)), 2)[..., ::2, :]
    graph = ctx.graph(*gl.grad(gl.take(y * y, [0, 0, 2], 1).sum(), x))
    gl.onnx.save(tmp_path / "m.onnx", graph)
    check_file(tmp_path / "m.onnx", {"x": data}, [graph.run({"x": data})])


def test_dropout_in_training_stays_random(tmp_path):
    ctx = gl.Context()
    gl.onnx.save(tmp_path / "m.onnx", ctx.graph(gl.dropout(ctx.input((2, 500), name="x"), 0.25)))
    for (y,) in run_both(tmp_path / "m.onnx", {"x": np.full((20, 500), 3, np.float32)}):
        assert set(y.round(4).flat) == {0, 4}
        assert 0.2 < (y == 0).mean() < 0.3


def test_bfloat16_weights(tmp_path):
    ctx, data = gl.Context(), normal(3, 4)
    weight = ctx.param(normal(2, 4), "bfloat16", "w")
    graph = ctx.graph(gl.linear(ctx.input((3, 4), name="x"), gl.pad(weight * 2, [(1, 0), (0, 0)])))
    gl.onnx.save(tmp_path / "m.onnx", graph)
    check_file(tmp_path / "m.onnx", {"x": data}, [graph.run({"x": data})])
    assert gl.onnx.load(ctx, tmp_path / "m.onnx").state_dict()["w"].dtype.name == "bfloat16"


def test_names_metadata_and_parameters_survive(tmp_path):
    ctx = gl.Context()
    model, sample = convolutional(ctx)
    images, gain, unnamed = ctx.input((2, *sample), name="images"), ctx.param(2.0, name="gain"), ctx.input((2, 1))
    logits = unnamed + model(images) * gain
    logits.name = "logits"
    gl.onnx.save(tmp_path / "m.onnx", ctx.graph(logits, logits, images), {"classes": "a,b,ç"})
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    loaded = gl.onnx.load(gl.Context(), tmp_path / "m.onnx")
    assert [(x.name, x.shape) for x in loaded.inputs] == [("images", ("batch", *sample)), ("input", ("batch", 1))]
    assert loaded.outputs[0] == ("logits", ("batch", 4), np.float32)
    assert len({output.name for output in runtime_session(tmp_path / "m.onnx").get_outputs()}) == 3
    assert loaded.metadata == {"classes": "a,b,ç"}
    assert dict(loaded.named_parameters()).keys() == {"gain", *dict(model.named_parameters())}


def test_external_data(tmp_path):
    ctx, data = gl.Context(), normal(3, 100)
    graph = ctx.graph(nn.Linear(ctx, 100, 300)(ctx.input((3, 100), name="x")) * ctx.constant(normal(300)))
    gl.onnx.save(tmp_path / "m.onnx", graph, external_data=True)
    assert (tmp_path / "m.onnx").stat().st_size < 1000 < (tmp_path / "m.onnx.data").stat().st_size
    check_file(tmp_path / "m.onnx", {"x": data}, [graph.run({"x": data})])


def test_what_cannot_be_exported_is_named_and_the_old_file_stays(tmp_path):
    ctx, path = gl.Context(), tmp_path / "m.onnx"
    path.write_bytes(b"old")
    x = ctx.input((2, 2, 4, 4))
    loss = gl.max_pool2d(nn.BatchNorm2d(ctx, 2)(x), 2).sum()
    with pytest.raises(gl.onnx.UnsupportedError, match=r"max_pool_grad, update_state .*eval\(\)"):
        gl.onnx.save(path, ctx.graph(loss, *gl.grad(loss, x)))
    with pytest.raises(ValueError, match="forward graph"):
        gl.onnx.save(path, ctx.graph(loss).backward(loss))
    with pytest.raises(TypeError, match="forward graph"):
        gl.onnx.save(path, loss)
    with pytest.raises(OSError, match="missing"):
        gl.onnx.save(tmp_path / "missing" / "m.onnx", ctx.graph(x))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
