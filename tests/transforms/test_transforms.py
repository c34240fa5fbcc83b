"""What JAX has no word for: modules, random ops, contexts, and the errors."""

import gradloom as gl
import numpy as np
import pytest
import torch
from support.op_cases import assert_close


@pytest.fixture
def ctx():
    return gl.Context(threads=2)


def cnn(nn, *ctx):
    return nn.Sequential(
        *(nn.Conv2d(*ctx, 1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(*ctx, 8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(*ctx, 16 * 7 * 7, 10)),
    )


def test_per_sample_gradients_of_the_mnist_cnn(ctx):
    rng, ours, theirs = np.random.default_rng(0), cnn(gl.nn, ctx), cnn(torch.nn)
    images, labels = rng.random((6, 1, 28, 28), np.float32), rng.integers(0, 10, 6)
    weights = {name: torch.tensor(value.numpy()) for name, value in ours.named_parameters()}

    def our_gradients(image, label):
        return gl.grad(gl.cross_entropy(ours(image[None]), label[None]), ours.parameters())

    def their_loss(weights, image, label):
        return torch.nn.functional.cross_entropy(torch.func.functional_call(theirs, weights, image[None]), label[None])

    wanted = torch.vmap(torch.func.grad(their_loss), (None, 0, 0))(weights, torch.tensor(images), torch.tensor(labels))
    for got, name in zip(gl.compile(gl.vmap(our_gradients))(images, labels), wanted, strict=True):
        assert_close(got, wanted[name].numpy(), label=name)


def test_each_example_draws_its_own_numbers_and_its_gradient_sees_them(ctx):
    outside = ctx.random(100)

    def f(x):
        dropped = gl.dropout(x, 0.5)
        return dropped, gl.grad(gl.sum(dropped), x)[0], outside, gl.jvp(lambda x: gl.dropout(x, 0.5), [x], [x])

    dropped, gradient, same, (value, derivative) = gl.compile(gl.vmap(f))(np.ones((3, 100), np.float32))
    assert (dropped == gradient).all() and (value == derivative).all() and (same == same[0]).all()
    assert 0.3 < (dropped[0] == dropped[1]).mean() < 0.7


def test_an_op_without_an_axis_rule_runs_on_each_example(ctx):
    norm = gl.numpy_op(lambda x, k: k * np.linalg.norm(x), lambda g, y, x, k: (g * k * k * x / y, g * y / k), shape=())
    xs, k = ctx.param([[3, 4], [5, 12]]), ctx.param(2.0)
    norms = gl.vmap(norm, (0, None))(xs, k)
    values, at_xs, at_k = ctx.graph(norms, *gl.grad(gl.sum(norms), [xs, k])).run()
    assert values.tolist() == [10, 26] and at_k == 18
    assert_close(at_xs, np.array([[6 / 5, 8 / 5], [10 / 13, 24 / 13]]))


def test_vmap_keeps_index_errors(ctx):
    written = gl.vmap(lambda start: gl.update_slice(ctx.zeros(3), ctx.ones(2), start, axis=0))
    with pytest.raises(IndexError, match="start 2"):
        written(ctx.constant([0, 2])).numpy()


def test_arrays_and_numbers_join_the_context_of_what_the_function_uses(ctx):
    w, newer = ctx.param([1, 2]), gl.Context(threads=1)
    assert gl.vmap(lambda x: x @ w)(np.eye(2)).numpy().tolist() == [1, 2]
    assert gl.scan(lambda c, _: (c + w[1], None), 1, length=3)[0].item() == 7
    assert gl.jvp(lambda x: w[1] ** x, (3.0,), (1.0,))[1].item() == pytest.approx(8 * np.log(2))
    with pytest.raises(ValueError, match="different context"):
        gl.vmap(lambda x: w)(newer.ones(2))


def test_a_custom_gradient_leaves_the_parameters_that_it_closes_over_their_own(ctx):
    w, x = ctx.param(3.0), ctx.param(0.4)

    @gl.custom_gradient
    def rounded(x, *, slope):
        return gl.round(x * 10) * w, lambda g: g * slope

    assert ctx.graph(*gl.grad(rounded(x * w, slope=5), [x, w])).run() == (15, 12 + 2)


def test_a_rule_may_call_its_own_function(ctx):
    @gl.custom_gradient
    def exp(x):
        return gl.stop_gradient(gl.exp(x)), lambda g: 2 * g * exp(x)

    third = gl.vmap(gl.jacobian(gl.hessian(exp)))(ctx.constant([0.0, 1.0]))
    assert_close(third.numpy(), 8 * np.exp([0.0, 1.0]))
    assert gl.jvp(exp, (ctx.zeros(()),), (1,))[1].item() == 2


def test_a_rule_sees_the_random_numbers_of_its_function(ctx):
    @gl.custom_gradient
    def noise(x):
        drawn = ctx.random(x.shape)
        return drawn, lambda g: g * drawn

    xs = ctx.param(np.zeros((3, 4, 5)))
    ys = gl.scan(lambda _, x: (None, gl.vmap(noise)(x)), None, xs)[1]
    drawn, gradient = ctx.graph(ys, *gl.grad(gl.sum(ys), xs)).run()
    assert (drawn == gradient).all() and np.unique(drawn).size == drawn.size


def test_a_graph_of_transforms_can_be_saved(ctx, tmp_path):
    model, images = cnn(gl.nn, ctx), ctx.input((2, 1, 1, 28, 28), name="images")
    halved = gl.custom_gradient(lambda x: (x, lambda g: g / 2))

    def f(image):
        gradients = gl.grad(gl.sum(halved(model(image)) ** 2), model.parameters())
        return *gradients, gl.jvp(model, [image], [image])[1], gl.hessian(gl.softmax)(image[0, 0, 0, :3])

    graph, feeds = ctx.graph(*gl.vmap(f)(images)), {"images": np.random.default_rng(0).random(images.shape)}
    graph.save(tmp_path / "graph.gguf")
    for got, wanted in zip(gl.load_graph(ctx, tmp_path / "graph.gguf").run(feeds), graph.run(feeds), strict=True):
        np.testing.assert_array_equal(got, wanted)


def same(x, *_):
    return x


def keep(carry, x):
    return carry, x


MISTAKES = [
    (lambda x: gl.vmap(3), TypeError, "vmap: expected a function, not int"),
    (lambda x: gl.vmap(same)(x, x.T), ValueError, r"must have one size, and they have \[2, 3\]"),
    (lambda x: gl.vmap(same, axis_size=4)(x), ValueError, r"\[2, 4\], the last of them axis_size"),
    (lambda x: gl.vmap(same, None)(x), ValueError, "it needs axis_size"),
    (lambda x: gl.vmap(same, None, axis_size=-1)(x), ValueError, "axis_size cannot be -1"),
    (lambda x: gl.vmap(same, 2)(x), ValueError, r"in_axes names axis 2, which float32\(2, 3\) does not have"),
    (lambda x: gl.vmap(same, 0.5)(x), TypeError, "in_axes must be an integer, not 0.5"),
    (lambda x: gl.vmap(same, (0, 0))(x), ValueError, r"in_axes must have the form \(\*,\), not \(\*, \*\)"),
    (lambda x: gl.vmap(same, 0, None)(x), ValueError, "out_axes is None for"),
    (lambda x: gl.vmap(same)("text"), TypeError, "must hold tensors, arrays or numbers, not str"),
    (lambda x: gl.vmap(lambda row: row[0].item())(x), ValueError, "under vmap, scan or custom_gradient"),
    (lambda x: gl.vmap(gl.nn.BatchNorm1d(x.context, 1))(x[..., None]), ValueError, "each example would update"),
    (lambda x: gl.jvp(same, x, x), TypeError, "must be tuples or lists"),
    (lambda x: gl.jvp(same, [x], [x.T]), ValueError, "does not have the shape of its primal"),
    (lambda x: gl.jvp(same, [x], [x.astype("float16")]), TypeError, "does not have the dtype of its primal"),
    (lambda x: gl.jvp(same, [{"a": x}], [{"b": x}]), TypeError, "tangents must have the form"),
    (lambda x: gl.jvp(same, [x], [x], has_aux=True), TypeError, r"a pair \(output, aux\), not a Tensor"),
    (lambda x: gl.jacobian(same)(x > 0), TypeError, "jacobian: only floats have derivatives"),
    (lambda x: gl.jacobian(gl.argmax)(x), TypeError, "the function must give floats"),
    (lambda x: gl.hessian(same, 1)(x), TypeError, "hessian: argnums is 1, but the call has 1"),
    (lambda x: gl.jacobian(same, (0, -1))(x), ValueError, "names an argument twice"),
    (lambda x: gl.scan(keep, x), ValueError, "it needs length"),
    (lambda x: gl.scan(keep, x, length=-1), ValueError, "length cannot be -1"),
    (lambda x: gl.scan(keep, x, x[0, 0]), ValueError, "has no axis to go through"),
    (lambda x: gl.scan(keep, x, x, length=3), ValueError, "the last of them length"),
    (lambda x: gl.scan(same, x, x), TypeError, r"a pair \(carry, y\)"),
    (lambda x: gl.scan(lambda c, x: (x, x), x, x), TypeError, r"float32\(2, 3\) becomes float32\(3"),
    (lambda x: gl.scan(lambda c, x: (c[0], x), (x, x), x), TypeError, "the carry must have the form"),
    (lambda x: gl.custom_gradient(lambda x: (gl.nn.BatchNorm1d(x.context, 3)(x), same))(x), ValueError, "call eval"),
    (lambda x: gl.custom_gradient(same)(x), TypeError, r"same: the function must return a pair \(result, rule\)"),
    (lambda x: gl.custom_gradient(lambda a, b: (a, same))(x, x), TypeError, "the gradients must have the form"),
    (lambda x: gl.jacobian(gl.custom_gradient(lambda a: (a, lambda g: g.T)))(x), ValueError, "its gradient gave"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_mistakes_are_named(ctx, mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(ctx.ones((2, 3)))
