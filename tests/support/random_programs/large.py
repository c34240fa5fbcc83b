"""Products and layers large enough for several cache blocks, and for several slices of the batch per thread.

All values are small whole numbers, so float32 is exact in any order of summation: no tolerance is needed, and a relu or
a pool takes the same branch in both libraries, even at a tie. Winograd convolution rounds, so with `fast_math` the
programs have no branches, and there is a tolerance.
"""

import math
import random

import gradloom as gl
import numpy as np
import torch

from support.op_cases.harness import assert_close, to_torch

from .oracle import TorchAsGradloom, evaluate

MAX_ELEMENTS, MAX_PRODUCTS = 700_000, 40_000_000  # In one layer.
SIZES = (1, 2, 5, 8, 10, 16, 31, 64, 100, 256, 500, 784, 1024, 2100)
CHANNELS = (1, 3, 8, 16, 20, 33, 64, 130, 256)


class Program:
    def __init__(self, seed, is_exact):
        self.is_exact = is_exact
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.leaves, self.lines = {}, []
        self.random.choice([self.products, self.convolutions] if is_exact else [self.winograd_layers])()

    def leaf(self, *shape, terms=1):
        """A sum of `terms` products with these values is only a few times as large as its other factor."""
        name = f"x{len(self.leaves)}"
        kept = self.rng.random(shape, np.float32) < 4 / terms
        self.leaves[name] = (self.rng.integers(-1, 2, shape, np.int8) * kept).astype(np.float32)
        return name

    def matrix(self, *shape, terms=1):
        *batch, rows, columns = shape
        kind = self.random.randrange(5)
        if kind < 2:
            return self.leaf(*batch, columns, rows, terms=terms) + ".mT"
        return (
            self.leaf(*shape, terms=terms)
            if kind < 4
            else self.leaf(*batch, rows, columns + 3, terms=terms) + "[..., 3:]"
        )

    def size(self, choices, most):
        fitting = [size for size in choices if size <= most] or [1]
        return self.random.choice([self.random.choice(fitting), self.random.randint(1, fitting[-1])])

    def add(self, text):
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def with_epilogue(self, product, shape, bias_shape):
        if self.random.random() < 0.7:
            product += f" + {self.leaf(*bias_shape)}"
        if self.random.random() < 0.25:
            product += f" {self.random.choice('+-*')} {self.leaf(*shape)}"
        branching = ["gl.relu({})"] * 4 + ["gl.abs({})", "gl.leaky_relu({}, 2.0)"]
        return self.add(
            self.random.choice(["{}", *(branching if self.is_exact else ["gl.tanh(({}) / 8)"])]).format(product)
        )

    def products(self):
        batch = self.random.choice([[], [], [], [2], [5]])
        rows = self.size((*SIZES, 5000), 5000 // math.prod(batch))
        count = rows * math.prod(batch)
        inner = self.size((*SIZES, 20_000), MAX_ELEMENTS // count)
        x = self.matrix(*batch, rows, inner)
        for _ in range(self.random.randint(1, 3)):
            own = batch if self.random.random() < 0.5 else []
            outer = self.size(SIZES, min(MAX_ELEMENTS // max(count, inner), MAX_PRODUCTS // (count * inner)))
            x = self.with_epilogue(
                f"{x} @ {self.matrix(*own, inner, outer, terms=inner)}", [*batch, rows, outer], [outer]
            )
            inner = outer

    def convolutions(self):
        batch = self.size((1, 2, 8, 32, 70, 300), 300)
        sides = [self.size((4, 7, 14, 28, 56), math.isqrt(MAX_ELEMENTS // 8 // batch)) for _ in range(2)]
        inputs = self.size(CHANNELS, self.random.choice([3, MAX_ELEMENTS // batch // math.prod(sides)]))
        x = self.leaf(batch, inputs, *sides)
        for _ in range(self.random.randint(1, 3)):
            kernel, stride = self.random.choice([1, 3, 3, 3, 5]), self.random.choice([1, 1, 1, 2])
            sides = [(side - 1) // stride + 1 for side in sides]
            pixels, taps = batch * math.prod(sides), inputs * kernel**2
            outputs = self.size(CHANNELS, min(MAX_ELEMENTS // max(pixels, taps), MAX_PRODUCTS // (pixels * taps)))
            groups = self.random.choice([1] * 6 + [math.gcd(inputs, outputs), inputs])
            outputs = inputs if groups == inputs > 1 else outputs
            filters = self.leaf(outputs, inputs // groups, kernel, kernel, terms=taps // groups)
            convolution = f"gl.conv2d({x}, {filters}, None, {stride}, {kernel // 2}, 1, {groups})"
            x, inputs = self.with_epilogue(convolution, [batch, outputs, *sides], [outputs, 1, 1]), outputs
            if min(sides) > 1 and self.random.random() < 0.5:
                kernel, padding = self.random.choice([(2, 0), (2, 0), (3, 1)])
                x, sides = (
                    self.add(f"gl.max_pool2d({x}, {kernel}, 2, {padding})"),
                    [(side + padding) // 2 for side in sides],
                )
        if self.random.random() < 0.6:
            features = inputs * math.prod(sides)
            self.add(f"gl.linear(gl.flatten({x}, 1), {self.leaf(10, features, terms=features)})")

    def winograd_layers(self):
        batch, inputs = self.size((1, 2, 8), 8), self.random.randint(24, 70)
        sides = [self.random.randint(5, 30) for _ in range(2)]
        x = self.leaf(batch, inputs, *sides)
        for _ in range(self.random.randint(1, 2)):
            outputs, padding = self.random.randint(24, 70), self.random.choice([0, 1, 1, 2])
            sides = [side + 2 * padding - 2 for side in sides]
            convolution = f"gl.conv2d({x}, {self.leaf(outputs, inputs, 3, 3, terms=9 * inputs)}, None, 1, {padding})"
            x, inputs = self.with_epilogue(convolution, [batch, outputs, *sides], [outputs, 1, 1]), outputs


def check(seed, contexts, log):
    program = Program(seed, not any(ctx.fast_math for ctx in contexts.values()))
    tolerance = 0 if program.is_exact else 1e-4
    mode = program.random.choice(["forward", "frozen", "backward", "accumulate", "step", "step"])
    if not program.is_exact and mode not in ("forward", "frozen") and any("avx512_vnni" in name for name in contexts):
        tolerance = 2**-6  # Rounding both operands to bfloat16 gives errors of about 2**-9, and this is 8 times that.
    trains_input, last = program.random.random() < 0.3, f"v{len(program.lines) - 1}"
    log += [f"{mode}; x0 is trained: {trains_input}", str({name: x.shape for name, x in program.leaves.items()})]
    log += program.lines
    theirs = evaluate(program.lines, TorchAsGradloom(), {name: to_torch(x) for name, x in program.leaves.items()})
    trained = list(program.leaves)[not trains_input :]
    incoming = program.rng.integers(-1, 2, theirs[last].shape).astype(np.float32)
    if mode not in ("forward", "frozen"):
        torch.autograd.backward(theirs[last], torch.tensor(incoming), inputs=[theirs[name] for name in trained])

    for label, ctx in contexts.items():
        if ctx.backend == "reference":  # Too slow at these sizes.
            continue
        leaves = {name: ctx.param(x) if name in trained else ctx.input(x.shape) for name, x in program.leaves.items()}
        y = evaluate(program.lines, gl, leaves)[last]
        graph, feeds = ctx.graph(y), {leaves[name]: x for name, x in program.leaves.items()}
        if mode == "frozen":
            graph = graph.freeze()
        elif mode != "forward":
            graph = graph.backward(gl.sum(y * ctx.state(incoming)), accumulate=mode == "accumulate")
            graph = graph.optimize(gl.optim.SGD(1, momentum=0.5)) if mode == "step" else graph
        for _ in range(2):  # The feeds put the weights back, so both runs have the same gradients.
            assert_close(graph.run(feeds), theirs[last].numpy(force=True), tolerance, None, f"{last} on {label}")
        for name in trained if mode not in ("forward", "frozen") else ():
            got = program.leaves[name] - leaves[name].numpy() if mode == "step" else leaves[name].grad.numpy()
            times = {"backward": 1, "accumulate": 2, "step": 1.5}[mode]
            assert_close(got, theirs[name].grad.numpy() * times, tolerance, None, f"the gradient of {name} on {label}")
