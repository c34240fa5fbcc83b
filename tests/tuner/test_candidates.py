"""Every candidate of the CPU's tuner gives the reference backend's results."""

import gradloom as gl
import numpy as np
import pytest
from gradloom import _core
from support.instruction_sets import FLOAT_ISAS
from support.layouts import stored_as
from support.tuning import with_every_candidate


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "f") / 4


def fed(ctx, array):
    tensor = ctx.input(array.shape, array.dtype)
    tensor.set(array)
    return tensor


def matrices(ctx):
    """Every orientation; with no epilogue, one in registers, and a map."""
    results = []
    for index, (left, right) in enumerate(["NN", "NT", "TN", "TT"]):
        product = stored_as(ctx, normal(101 + index, 139), left) @ stored_as(ctx, normal(139, 71), right)
        results.append([product, gl.relu(product + fed(ctx, normal(71))), gl.tanh(product), product][index])
    return [*results, fed(ctx, normal(3, 2, 19, 45)) @ fed(ctx, normal(2, 45, 70))]


def long_sides(ctx):
    """Beyond the largest block along each axis."""
    shapes = [(1000, 9, 20), (18, 2100, 33), (18, 9, 4200), (300, 70, 280)]
    return [abs(fed(ctx, normal(m, k)) @ fed(ctx, normal(k, n))) for m, k, n in shapes]


def few_rows(ctx):
    results = []
    for m, k, n, layout in [
        (1, 300, 70, "N"),
        (3, 21, 500, "T"),
        (16, 70, 90, "N"),
        (12, 500, 9, "T"),
        (300, 50, 1, "T"),
    ]:
        product = stored_as(ctx, normal(m, k), "N") @ stored_as(ctx, normal(k, n), layout)
        results.append(gl.tanh(product) if m % 2 else product)
    return results


def narrow_and_packed(ctx):
    wide, sparse = normal(260, 270).astype("float16"), normal(270, 260) * (normal(270, 260) > 0.5)
    return [
        fed(ctx, normal(5, 260)) @ fed(ctx, wide),
        gl.linear(fed(ctx, normal(20, 270)), fed(ctx, wide)),
        fed(ctx, wide) @ fed(ctx, normal(270, 20)),
        gl.relu(gl.linear(fed(ctx, normal(50, 130)), ctx.constant(normal(100, 130)))),
        fed(ctx, sparse) @ ctx.constant(normal(260, 240)),
    ]


def convolutions(ctx):
    results = []
    for images, filters, options in [
        ((1, 48, 5, 6), (50, 48, 3, 3), {"padding": 1}),
        ((2, 3, 13, 11), (20, 3, 5, 5), {"padding": 2, "stride": 2}),
        ((1, 12, 9, 9), (40, 6, 3, 2), {"groups": 2, "dilation": 2}),
        ((1, 35, 9, 8), (35, 1, 3, 3), {"groups": 35, "padding": 1}),
    ]:
        x, w = fed(ctx, normal(*images)), ctx.param(normal(*filters))
        y = gl.conv2d(x, w, **options)
        results += [y, *gl.grad(gl.sum(y * fed(ctx, normal(*y.shape))), [x, w])]
    return results


def winograd(ctx):
    x, w = fed(ctx, normal(1, 26, 21, 18)), ctx.constant(normal(70, 26, 3, 3))
    return [gl.relu(gl.conv2d(x, w, ctx.constant(normal(70)), padding=1))]


def training(ctx):
    """Slices of the batch, weights that are packed on each run, and an update inside a product."""
    weights = [ctx.param(normal(*shape)) for shape in [(20, 3, 3, 3), (9, 20, 3, 3), (70, 9 * 36)]]
    hidden = gl.tanh(gl.conv2d(gl.tanh(gl.conv2d(fed(ctx, normal(6, 3, 10, 10)), weights[0])), weights[1]))
    loss = gl.mean(gl.tanh(gl.linear(gl.flatten(hidden, 1), weights[2])))
    ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(10, momentum=0.5)).run()
    return weights


def fast_training(ctx):
    """Winograd in all three convolutions, and bfloat16 products where the CPU has them."""
    x, w, head = ctx.param(normal(1, 24, 24, 20)), ctx.param(normal(28, 24, 3, 3) / 4), ctx.param(normal(40, 480) / 8)
    images = x + fed(ctx, normal(24, 20))  # Without a feed, all the work would move to the setup.
    loss = gl.mean(gl.tanh(gl.linear(gl.tanh(gl.conv2d(images, w, padding=1)).reshape(28, 480), head)))
    ctx.graph(loss).backward(loss).run()
    return [x.grad, w.grad, head.grad]


# These run under fast math. bfloat16 keeps 8 bits of each factor.
TOLERANCES = {winograd: 1e-4, fast_training: 2**-6}
CASES = {
    matrices: ["shares b", "packs a"],
    long_sides: ["shares b"],
    few_rows: ["skinny by dots", "skinny by rows", "tile"],
    narrow_and_packed: ["skinny", "packed by"],
    convolutions: ["conv_input_grad", "conv_filter_grad", "packs a", "pads a window"],
    winograd: ["winograd 2", "winograd 4"],
    training: ["in a slice"],
    fast_training: ["in training: winograd"],
}


@pytest.mark.parametrize("build", CASES)
def test_every_candidate_gives_the_reference_result(build, monkeypatch):
    def results(ctx):
        return ctx.graph(*build(ctx), ctx.zeros(1)).run()[:-1]

    expected, seen, best = results(gl.Context("reference")), set(), _core.default_isa()
    for isa, threads in [(best, 1), (best, 16), *((isa, 3) for isa in FLOAT_ISAS if not best.startswith(isa))]:
        monkeypatch.setenv("GRADLOOM_ISA", isa)

        def run(threads=threads):
            """The log runs all tasks on this thread, which spares starting a pool for each candidate."""
            ctx, got = gl.Context(threads=threads, fast_math=build in TOLERANCES, tune="rapid"), []
            _core.log_tasks(lambda: got.extend(results(ctx)))
            return got

        for got, ran in with_every_candidate(run):
            seen |= {f"{key}: {description}" for key, description in ran.items()}
            for mine, wanted in zip(got, expected, strict=True):
                error = np.abs(mine.astype(float) - wanted).max() / np.abs(wanted).max()
                assert error < TOLERANCES.get(build, 1e-5), (isa, threads, ran)
    for wanted in CASES[build]:
        assert any(wanted in text for text in seen), wanted
