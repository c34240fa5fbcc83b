"""Mistakes raise the right exception, at the line that made them, with a message that says what was wrong."""

import inspect
import itertools

import gradloom as gl
import numpy as np
import pytest
from support.op_cases import OPS

# An expression, its exception, and parts of the message.
MISTAKES = [
    ("x + w", ValueError, "add", '"x" float32(2, 3)', '"w" float32(4, 5)'),
    ("x @ w", ValueError, "matmul", '"x" float32(2, 3)', '"w" float32(4, 5)'),
    ("gl.linear(x, w)", ValueError, "linear", "(2, 3)", "(4, 5)"),
    ("gl.reshape(x, (4, -1))", ValueError, "reshape", "(2, 3)", "(4, -1)"),
    ("gl.sum(x, 2)", ValueError, "sum", "axis 2", "(2, 3)"),
    ("gl.max(x[:0], 0)", ValueError, "max", "no elements"),
    ("gl.concat([x, w])", ValueError, "concat", "(2, 3)", "(4, 5)"),
    ("gl.conv2d(images, ctx.ones((8, 4, 3, 3)))", ValueError, "conv2d", "(1, 3, 5, 5)", "(8, 4, 3, 3)"),
    ("gl.max_pool2d(images, 6)", ValueError, "max_pool2d", "(1, 3, 5, 5)"),
    ("gl.max_pool2d(images, 2, 0)", ValueError, "max_pool2d", "stride"),
    ("gl.cross_entropy(w, labels)", ValueError, "cross_entropy", "(4, 5)", '"labels" int64(2,)'),
    ("gl.mse_loss(x[:, :1], x[:, 0])", ValueError, "mse_loss", "(2, 1)", "(2,)"),
    ("gl.layer_norm(x, 4)", ValueError, "layer_norm", "(2, 3)"),
    ("gl.top_k(x, 4)", ValueError, "top_k", "(2, 3)"),
    ("gl.softmax(labels)", TypeError, "softmax", "int64(2,)"),
    ("gl.take(x, x)", TypeError, "take", "integers"),
    ("gl.where(x, x, x)", TypeError, "where", "bool"),
    ("gl.cross_entropy(x, x[:, 0])", TypeError, "cross_entropy", "integers"),
    ("ctx.input((2,), 'complex64')", TypeError, "complex64"),
    ("ctx.param([1], 'int32')", TypeError, "param", "int32"),
    ("ctx.constant([1j], 'float32')", TypeError, "complex128"),
    ("bool(x)", TypeError, "truth value"),
    ("gl.cross_entropy(x, labels).item()", IndexError, "label 7", "3 classes"),
    ("gl.take(x, labels, 1).numpy()", IndexError, "index 7", "size 3"),
    ("gl.embedding(-labels - 1, ctx.ones((9, 2))).numpy()", IndexError, "index -"),
    ("gl.one_hot(labels, 7).numpy()", IndexError, "index 7"),
    ("x[2]", IndexError, "index 2", "(2, 3)"),
    ("gl.grad(x, [x])", ValueError, "one element", "(2, 3)"),
    ("gl.grad(gl.mean(gl.argsort(x)), [x])", ValueError, "argsort", "no gradient"),
    ("gl.grad(gl.mean(gl.argmax(x, 0)), [x])", ValueError, "argmax", "no gradient"),
    ("ctx.graph().backward(gl.mean(x > 0))", ValueError, "greater"),
    ("ctx.graph(x).optimize(gl.optim.SGD(1))", ValueError, "backward"),
    ("ctx.graph(images * 2).run()", ValueError, '"images"', "no value"),
    ("ctx.graph(images * 2).run({'image': 0})", ValueError, '"image"', '"images"'),
    ("ctx.graph(images * 2).run({images: np.ones((3, 5, 5))})", ValueError, "(1, 3, 5, 5)", "(3, 5, 5)"),
    ("ctx.graph(images * 2).run(np.ones((1, 3, 5, 5)))", TypeError, "feeds"),
    ("labels.set([0.5, 1])", TypeError, '"labels"', "float64"),
    ("ctx.input((1,), 'uint8').set([256])", ValueError, "256"),
    ("(x * 2).set(np.ones((2, 3)))", ValueError, "multiply"),
    ("gl.Context('gpu')", ValueError, "gpu", "cpu"),
    ("gl.Context(threads=0)", ValueError, "threads"),
    ("gl.Context(threads='2')", TypeError, "Context: threads must be an integer, not '2'"),
    ("gl.softmax(x, 'last')", TypeError, "softmax: axis must be an integer, not 'last'"),
    ("gl.relu(np.ones(2))", TypeError, "relu: x must be a Tensor", "ndarray"),
    ("gl.dropout(x, None)", TypeError, "dropout: p must be a number, not None"),
    ("gl.max_pool2d(images, 2.0)", TypeError, "max_pool2d: kernel_size must be an integer or a sequence"),
    ("x.reshape(3.0, 2)", TypeError, "reshape: shape must be an integer"),
    ("gl.one_hot(labels, 2**70)", ValueError, "one_hot: num_classes does not fit 64 bits"),
    ("ctx.graph([x, w])", TypeError, "graph: outputs must be a Tensor"),
    ("gl.conv2d(images, images, None, None)", TypeError, "conv2d: stride must be an integer"),
    ("gl.conv2d(images, images, padding=(1, 0.5))", TypeError, "conv2d: each item of padding", "0.5"),
    ("gl.concat([x, 'w'])", TypeError, "concat: each item of arrays must be a Tensor"),
    ("gl.stack(None)", TypeError, "stack: arrays must be a sequence"),
    ("gl.split(x, 1, '0')", TypeError, "split: axis must be an integer"),
    ("gl.mean(x, dim=0)", TypeError, "mean() got an unexpected keyword argument 'dim'"),
    ("x[: labels[0]]", TypeError, "tensor", "slice bound", "fixed when a graph is built", "gl.take"),
    ("x[:, labels[0] :]", TypeError, "slice bound"),
    ("x[:: ctx.constant(2)]", TypeError, "slice bound"),
    ("range(labels[0])", TypeError, "a count", "int(tensor)"),
    ("x.reshape(labels)", TypeError, "reshape: shape", "not Tensor", "fixed when a graph is built"),
    ("ctx.zeros((2, labels[1]))", TypeError, "zeros: shape", "fixed when a graph is built"),
    ("gl.sum(x, labels[0])", TypeError, "sum: axis", "fixed when a graph is built"),
    ("ctx.input((2,), name=3)", TypeError, "name must be a string"),
]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[0])
def test_mistakes(backend, mistake):
    expression, error, *parts = mistake
    ctx = gl.Context(backend, threads=2)
    names = {
        "x": ctx.param(np.ones((2, 3)), name="x"),
        "w": ctx.param(np.ones((4, 5)), name="w"),
        "images": ctx.input((1, 3, 5, 5), name="images"),
        "labels": ctx.state([0, 7], name="labels"),
    }
    with pytest.raises(error) as raised:
        eval(expression, {"gl": gl, "np": np, "ctx": ctx, **names})
    assert [part for part in parts if part not in str(raised.value)] == [], str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_tensor_that_can_change_serves_as_a_setting_with_a_warning():
    ctx = gl.Context()
    with pytest.warns(UserWarning, match='keeps the value that "slope"'):
        assert gl.leaky_relu(ctx.constant(-4.0), ctx.param(0.5, name="slope")).item() == -2
    with pytest.warns(UserWarning, match="fixed when a graph is built"):
        assert gl.one_hot(ctx.constant([0]), ctx.state(3)).shape == (1, 3)


@pytest.mark.filterwarnings("error")
def test_a_tensor_that_cannot_change_serves_as_a_setting():
    labels = gl.Context().constant([0, 2])
    assert gl.one_hot(labels, labels.max() + 1).numpy().tolist() == [[1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("accumulate", [False, True])
def test_a_bad_label_stops_a_step_before_it_changes_anything(backend, accumulate):
    ctx = gl.Context(backend, threads=3)
    w, labels = ctx.param(np.ones((10, 3, 4, 4))), ctx.input((200,), "int64")
    loss = gl.cross_entropy(gl.conv2d(ctx.state(np.ones((200, 3, 8, 8))), w).mean((2, 3)), labels)
    update = ctx.graph().backward(loss, accumulate).optimize(gl.optim.AdamW(0.5, weight_decay=1))
    with pytest.raises(IndexError, match="label 10"):
        update.run({labels: [0] * 199 + [10]})
    assert (w.numpy() == 1).all() and not w.grad.numpy().any()
    update.run({labels: [0] * 200})
    np.testing.assert_allclose(w.numpy()[:2, 0, 0, 0], [1, 0], atol=1e-5)


def test_any_value_in_any_place_of_any_op_works_or_raises_a_short_message():
    """Starts from calls that work, and swaps one argument at a time."""
    ctx, faults = gl.Context(threads=1), []
    images, indices = ctx.state(np.ones((2, 2, 2, 2))), ctx.state(np.zeros((2, 2, 2, 2), int))
    plain = [
        images,
        images[0],
        images[0, 0],
        images[0, 0, 0],
        indices,
        indices[0],
        2,
        1,
        (0, 1, 2, 3),
        (2, 8),
        (2,) * 4,
    ]
    plain += [[images], images > 0, "int32"]
    odd = [
        None,
        "x",
        "\ud800",
        b"x",
        1.5,
        -1,
        0,
        -(2**63),
        2**31,
        2**62,
        2**70,
        float("nan"),
        1j,
        (),
        [None],
        {},
        np.ones(2),
    ]
    odd += [
        (2**62, 2**62),
        object(),
        ctx.zeros(()),
        ctx.zeros((0, 2, 2, 2)),
        ctx.zeros((2,), "bool"),
        gl.Context().ones(2),
    ]
    volumes, lengths = ctx.state(np.ones((2,) * 5)), ctx.state(np.ones(2, int))
    given = {name: {"input": volumes} for name in OPS if name.endswith("3d")}
    given |= {name: {"input": volumes, "weight": volumes} for name in ("conv3d", "conv_transpose3d")}
    given |= {"interpolate": {"size": 3}, "cumulative_sum": {"axis": 0}, "einsum": {"equation": "ab,bc"}}
    given |= {"ctc_loss": {"targets": lengths[:, None], "input_lengths": lengths, "target_lengths": lengths}}
    given |= {"rotary_embedding": {"cos": images[..., :1], "sin": images[..., :1]}}
    given |= {"linear_cross_entropy": {"labels": indices[0]}, "update_slice": {"start": 0}}
    for name in OPS:
        op, signature = getattr(gl, name), inspect.signature(getattr(gl, name))
        required = [key for key, parameter in signature.parameters.items() if parameter.default is parameter.empty]
        sized = given.get(name, {})
        required = [key for key in required if key not in sized]
        calls = (
            dict(zip(required, values, strict=True)) | sized
            for values in itertools.product(plain, repeat=len(required))
        )
        if name == "einsum":
            op = lambda equation, operands: gl.einsum(equation, operands, images[0, 0])  # noqa: E731
        working = next((call for call in calls if _outcome(op, call) is None), None)
        assert working is not None, f"no call of {name} works"
        for key, value in itertools.product(signature.parameters, odd):
            error = _outcome(op, working | {key: value})
            is_clear = isinstance(error, TypeError | ValueError | IndexError | MemoryError) and "\n" not in str(error)
            if error and not is_clear:
                faults.append(f"{name}({key}={value!r}): {error!r}"[:200])
    assert not faults, "\n".join(faults)


def _outcome(op, arguments):
    try:
        results = op(**arguments)
        for result in results if isinstance(results, list | tuple) else [results]:
            if result.size < 1000:
                result.numpy()
    except Exception as error:
        return error
    return None
