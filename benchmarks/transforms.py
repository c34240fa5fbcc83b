"""The transforms: per-sample gradients by vmap against torch.func's, and an LSTM by scan against the unrolled one."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Iterator

import gradloom as gl
import numpy as np

from . import measure
from .measure import Row

THREADS = int(os.environ.get("OMP_NUM_THREADS", measure.cores()))
# One thread is timed by the processor time that it uses, which holds on a busy machine too.
CLOCK = time.process_time if THREADS == 1 else time.perf_counter


def _seconds(function: Callable[[], object]) -> float:
    start = CLOCK()
    function()
    return CLOCK() - start


def _in_turns(*functions: Callable[[], object], rounds: int = 7) -> list[float]:
    def turn(function: Callable[[], object]) -> float:
        time.sleep(measure.SETTLE_SECONDS)
        return statistics.median(_seconds(function) for _ in range(3))

    return list(map(statistics.median, zip(*([*map(turn, functions)] for _ in range(rounds)), strict=True)))


def _mnist_cnn(nn: object, *context: gl.Context) -> object:
    return nn.Sequential(
        *(nn.Conv2d(*context, 1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(*context, 8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(*context, 16 * 7 * 7, 10)),
    )


def _per_sample_times(batch: int) -> list[float]:
    import torch

    torch.set_num_threads(THREADS)
    rng, ctx = np.random.default_rng(0), gl.Context(threads=THREADS)
    images, labels = rng.random((batch, 1, 28, 28), np.float32), rng.integers(0, 10, batch)
    ours, theirs = _mnist_cnn(gl.nn, ctx), _mnist_cnn(torch.nn)
    weights = {name: torch.tensor(value.numpy()) for name, value in ours.named_parameters()}

    def our_gradients(image: gl.Tensor, label: gl.Tensor) -> list[gl.Tensor]:
        return gl.grad(gl.cross_entropy(ours(image[None]), label[None]), ours.parameters())

    def their_loss(weights: dict[str, torch.Tensor], image: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(torch.func.functional_call(theirs, weights, image[None]), label[None])

    x, y = ctx.input(images.shape), ctx.input(batch, "int64")
    graph, their_gradients = (
        ctx.graph(*gl.vmap(our_gradients)(x, y)),
        torch.vmap(torch.func.grad(their_loss), (None, 0, 0)),
    )
    run_ours = lambda: graph.run({x: images, y: labels})  # noqa: E731
    run_theirs = lambda: their_gradients(weights, torch.from_numpy(images), torch.from_numpy(labels))  # noqa: E731
    for got, wanted in zip(run_ours(), run_theirs().values(), strict=True):
        # Rounding may tip a ReLU or a max pool the other way in a few samples.
        assert np.isclose(got, wanted, 1e-4, 1e-5).reshape(batch, -1).all(axis=1).mean() > 0.97
    return _in_turns(run_ours, run_theirs)


def per_sample() -> Iterator[Row]:
    for batch in (64, 512):
        ours, theirs = _per_sample_times(batch)
        value = f"{1e3 * ours:.1f} ms, {theirs / ours:.1f}x"
        yield f"MNIST CNN, {batch} per-sample gradients; speed over torch.func", value, "at least 1x"


def _training_lstm(steps: int, batch: int, width: int, by_scan: bool) -> gl.Graph:
    ctx = gl.Context(threads=THREADS)
    layer, x = gl.nn.LSTM(ctx, width, width, batch_first=False), ctx.input((steps, batch, width), name="x")

    def step(state: tuple[gl.Tensor, gl.Tensor], projected: gl.Tensor) -> tuple[object, gl.Tensor]:
        write, keep, candidate, show = gl.split(projected + gl.linear(state[0], layer.weight_hh_l0), 4, axis=1)
        c = gl.sigmoid(keep) * state[1] + gl.sigmoid(write) * gl.tanh(candidate)
        h = gl.sigmoid(show) * gl.tanh(c)
        return (h, c), h

    if by_scan:
        zeros = ctx.zeros((batch, width))
        outputs = gl.scan(step, (zeros, zeros), gl.linear(x, layer.weight_ih_l0, layer.bias_ih_l0 + layer.bias_hh_l0))[
            1
        ]
    else:
        outputs = layer(x)[0]
    loss = gl.mean(outputs * outputs)
    graph = ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.01))
    assert graph.arena_bytes  # Asking for it plans the graph.
    return graph


def building() -> Iterator[Row]:
    seconds = statistics.median(_seconds(lambda: _training_lstm(10_000, 8, 64, True)) for _ in range(5))
    yield "Build and plan a training LSTM of 10,000 steps by scan", f"{1e3 * seconds:.1f} ms", "under 500 ms"


def running() -> Iterator[Row]:
    for steps, batch, width in ((1000, 1, 32), (1000, 8, 64), (100, 32, 256)):
        graphs = [_training_lstm(steps, batch, width, by_scan) for by_scan in (True, False)]
        feeds = {"x": np.random.default_rng(0).standard_normal((steps, batch, width), np.float32)}
        np.testing.assert_allclose(*([graph.run(feeds) for _ in range(3)] for graph in graphs), rtol=1e-4)
        looped, unrolled = _in_turns(*(graph.compute for graph in graphs))
        label = f"LSTM of {steps} steps, {batch} x {width}; time over unrolled"
        yield label, f"{1e3 * looped:.1f} ms, {looped / unrolled:.2f}x", "near 1x"


def main() -> None:
    measure.run_parts("benchmarks.transforms", __doc__, [per_sample, building, running])


if __name__ == "__main__":
    main()
