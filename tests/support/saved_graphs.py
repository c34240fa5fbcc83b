"""Small graphs to save. `python -m support.saved_graphs` records those that the fixtures lack, and with a folder as its
argument writes a fuzzer's seeds there."""

import shutil
import sys
from pathlib import Path

import gradloom as gl
import numpy as np

from . import FIXTURES
from .quantized import FORMATS, block_length, random_blocks

RECORDED = FIXTURES / "saved-graphs-v1"


def _params(ctx, **shapes):
    rng = np.random.default_rng(1)
    return [ctx.param(rng.normal(0, 0.5, shape), name=name) for name, shape in shapes.items()]


def _with_gradients(ctx, outputs, tensors):
    return ctx.graph(*outputs, *gl.grad(sum(gl.sum(y * y) for y in outputs), tensors))


def classifier(ctx):
    points, labels = ctx.input((64, 2), name="points"), ctx.input(64, "int64", name="labels")
    first, bias, second = _params(ctx, first=(16, 2), bias=16, second=(2, 16))
    loss = gl.cross_entropy(gl.linear(gl.relu(gl.linear(points, first, bias)), second), labels)
    loss.name = "loss"
    return ctx.graph(loss).backward(loss).optimize(gl.optim.AdamW(0.03))


def convolutional(ctx):
    images, labels = ctx.input((2, 2, 6, 6), name="images"), ctx.input(2, "int64", name="labels")
    layers = [gl.nn.Conv2d(ctx, 2, 4, 3, padding=1), gl.nn.BatchNorm2d(ctx, 4), gl.nn.ReLU(), gl.nn.MaxPool2d(2)]
    layers += [gl.nn.Dropout(0.2), gl.nn.Conv2d(ctx, 4, 2, 3, groups=2)]
    loss = gl.cross_entropy(gl.flatten(gl.nn.Sequential(*layers)(images), 1), labels)
    optimizer = gl.optim.SGD(0.1, momentum=0.9, weight_decay=0.01, max_grad_norm=1)
    return ctx.graph(loss).backward(loss, accumulate=True, memory_budget=1e6).optimize(optimizer)


def windows(ctx):
    x, [kernel] = ctx.input((1, 2, 5, 4), name="x"), _params(ctx, kernel=(2, 3, 2, 2))
    [slope] = gl.grad(gl.sum(gl.max_pool2d(x, 3, stride=2, padding=1) ** 2), [x])
    outputs = [slope, gl.avg_pool2d(x, 2, padding=1), gl.conv_transpose2d(x, kernel, stride=2, dilation=2)]
    return _with_gradients(ctx, outputs, [x, kernel])


def attention(ctx):
    x, end = ctx.input((1, 2, 3, 4), name="x"), ctx.input(3, "int64", name="end")
    gain, angles = _params(ctx, gain=4, angles=(3, 2))
    query = gl.rotary_embedding(gl.rms_norm(x, 4, gain), gl.cos(angles), gl.sin(angles))
    y = gl.scaled_dot_product_attention(query, x[:, :1], x[:, 1:], enable_gqa=True, key_end=end + 1)
    return _with_gradients(ctx, [y], [x, gain])


def rows(ctx):
    x = ctx.input((3, 5), name="x")
    outputs = [gl.softmax(x), gl.log_softmax(x, axis=0), gl.layer_norm(x, 5), gl.cumulative_sum(x, axis=1)]
    outputs += [gl.prod(x, axis=0), gl.max(x), gl.min(x, axis=1), gl.argmax(x, axis=1), gl.argsort(x)]
    return ctx.graph(*outputs, gl.searchsorted(ctx.constant([-1.0, 0, 1]), x), gl.stop_gradient(x)[::-1, 1::2].T)


def lookups(ctx):
    ids, cache = ctx.input(2, "int64", name="ids"), ctx.state(np.zeros((4, 3), np.float16), name="cache")
    [table] = _params(ctx, table=(5, 3))
    picked = gl.embedding(ids, table)
    updated = gl.update_slice(cache, picked, ids[0], axis=0)
    loss = gl.sum(gl.concat([picked, updated.astype("float32")]) ** 2)
    return ctx.graph(loss, updated).assign({cache: updated}).backward(loss, accumulate=True)


def elementwise(ctx):
    x, n = ctx.input((2, 3), name="x"), ctx.input(3, "int32", name="n")
    small, flags = gl.tanh(x) * 0.5, ctx.constant([True, False, True])
    floats = "abs sign floor ceil round trunc exp expm1 log1p sin cos tan asin acos atan erf sigmoid softplus"
    outputs = [getattr(gl, name)(small) for name in floats.split()] + [gl.log(x * x), gl.sqrt(x * x), gl.atan2(x, 2)]
    outputs += [x // 0.3, x % 0.3, gl.minimum(x, n), n & 1, n | 2, n ^ 1, x <= 0, x > n, x >= n, x != n]
    outputs += [gl.logical_not(flags), gl.logical_xor(flags, x < 0), gl.logical_or(flags, n == 0)]
    return ctx.graph(*outputs, x.astype("bfloat16").astype("float32"), ctx.constant(np.uint8([1, 200, 3])) + n)


def quantized(ctx):
    x, outputs = ctx.input((2, 256), name="x"), []
    for name in FORMATS:
        weight = ctx.constant(gl.QuantizedArray(random_blocks(name, 2, block_length(name))[0], name), name=name)
        outputs.append(gl.linear(x[:, : block_length(name)], weight))
    return ctx.graph(gl.stack(outputs), gl.embedding(ctx.input(2, "int64", name="ids"), weight)).freeze()


def loops(ctx):
    x, [w], norm = ctx.input((3, 4, 2), name="x"), _params(ctx, w=(2, 2)), gl.nn.BatchNorm1d(ctx, 2)

    def step(h, item):
        total, _ = gl.scan(lambda total, row: (total + row * h[0], None), gl.zeros_like(h[0]), item, reverse=True)
        h = gl.tanh(norm(gl.dropout(item, 0.25) + h @ w) + total)
        return h, h.sum()

    last, sums = gl.scan(step, x[0], x)
    loss = gl.sum(last * last) + gl.sum(sums)
    return ctx.graph(loss, sums).backward(loss).optimize(gl.optim.SGD(0.1))


GRAPHS = {
    build.__name__: build
    for build in (classifier, convolutional, windows, attention, rows, lookups, elementwise, quantized, loops)
}


def feeds_for(graph, step=0):
    rng = np.random.RandomState(step)  # Its numbers are the same in every NumPy.
    return {
        x.name: (rng.normal(size=x.shape) if x.dtype.kind == "f" else rng.randint(0, 2, x.shape)).astype(x.dtype)
        for x in graph.inputs
    }


def results_of(graph, steps=range(3)):
    """Each output of each run."""
    results = {}
    for step in steps:
        outputs = graph.run(feeds_for(graph, step))
        for place, output in enumerate(outputs if isinstance(outputs, tuple) else [outputs]):
            results[f"{step}.{place}"] = output
    return results


def graph_of_case(case, ctx, **options):
    """A row of the op table with its gradients, and the feeds for it."""
    from .op_cases.harness import case_graph

    graph = case_graph(case, ctx, **options)[1]
    for place, tensor in enumerate(graph.inputs):
        tensor.name = f"input {place}"
    return graph, {tensor.name: tensor.numpy() for tensor in graph.inputs}


def record():
    RECORDED.mkdir(exist_ok=True)
    for name, build in GRAPHS.items():
        if not (path := RECORDED / f"{name}.gguf").exists():
            graph = build(gl.Context("reference"))
            graph.run(feeds_for(graph, 9))  # So that there is state to keep.
            graph.save(path)
            gl.save(path.with_suffix(".safetensors"), results_of(graph))


def write_seeds(folder):
    from .op_cases import CASES

    folder.mkdir(parents=True, exist_ok=True)
    for path in RECORDED.glob("*.gguf"):
        shutil.copy(path, folder)
    for place, case in enumerate(CASES):
        if case.size < 400:
            graph_of_case(case, gl.Context("reference"))[0].save(folder / f"{place}.gguf")


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1])) if sys.argv[1:] else record()
