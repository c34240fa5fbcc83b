"""Whole models: inference, frozen graphs, gradients, and training steps with and without accumulation."""

import functools
import itertools
import math
import random

import gradloom as gl
import numpy as np
import torch

from support.budgets import within_budget
from support.op_cases.harness import assert_close, to_torch

from .oracle import NearKink, TorchAsGradloom, evaluate

CHANNELS = (1, 3, 4, 8, 16, 20, 33, 64)
WIDTHS = (1, 7, 10, 16, 33, 64, 100, 257)
ACTIVATIONS = ["gl.relu({})"] * 5 + [
    "gl.tanh({})",
    "gl.gelu({})",
    "gl.leaky_relu({}, 0.1)",
    "gl.sigmoid({})",
    "{} * 0.5",
]
MAX_ACTIVATIONS = 40_000  # In one layer, over the batch.


class Network:
    """Lines that compute `loss` from `x` and `y` for any batch size. `shape` is that of one sample's last value."""

    def __init__(self, seed, batch, training):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.params, self.states, self.lines, self.shapes = {}, {}, [], {}
        self.room, self.training = MAX_ACTIVATIONS // batch, training
        kind = self.random.choice([self.convolutional] * 5 + [self.dense] * 3 + [self.recurrent, self.attending])
        self.last = "x"
        kind()
        if len(self.shape) > 1:
            self.add("gl.flatten({}, 1)", [math.prod(self.shape)])
        self.classes = self.random.choice([2, 10, 10, 19])
        self.linear(self.classes)
        self.has_labels = self.random.random() < 0.75
        self.lines.append(f"loss = gl.{'cross_entropy' if self.has_labels else 'mse_loss'}({self.last}, y)")

    def start(self, *shape):
        self.shape = self.shapes["x"] = list(shape)

    def add(self, text, shape=None):
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {text.format(self.last)}")
        self.last, self.shape = name, shape or self.shape
        self.shapes[name] = self.shape
        return name

    def param(self, *shape, mean=0.0):
        name, scale = f"p{len(self.params)}", math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.3
        self.params[name] = self.rng.normal(mean, scale, shape).astype(np.float32)
        return name

    def chance(self, probability):
        return self.random.random() < probability

    def bias(self, size):
        return self.param(size) if self.chance(0.75) else None

    def linear(self, width):
        weight = next((name for name, array in self.params.items() if array.shape == (width, self.shape[-1])), None)
        if not weight or self.chance(0.5):
            weight = self.param(width, self.shape[-1])
        return self.add(f"gl.linear({{}}, {weight}, {self.bias(width)})", [*self.shape[:-1], width])

    def batch_norm(self):
        mean, variance, channels = f"s{len(self.states)}", f"s{len(self.states) + 1}", self.shape[0]
        self.states[mean], self.states[variance] = self.rng.uniform([[-1], [0.5]], [[1], [2]], (2, channels)).astype(
            "f"
        )
        affine = f"{self.param(channels, mean=1)}, {self.param(channels)}"
        training = self.training and math.prod(self.shape[1:]) > 3 and self.chance(0.8)
        self.add(f"gl.batch_norm({{}}, {mean}, {variance}, {affine}, {training}, 0.1, 0.1)")

    def finish_layer(self):
        if self.chance(0.25):
            self.batch_norm()
        earlier = [name for name, shape in self.shapes.items() if shape == self.shape and name != self.last]
        if earlier and self.chance(0.5):
            self.add(
                self.random.choice(["{{}} + {}", "{} + {{}}", "{{}} * gl.tanh({})"]).format(self.random.choice(earlier))
            )
        if self.chance(0.85):
            self.add(self.random.choice(ACTIVATIONS))
        if self.chance(0.08):
            self.add(f"{{0}} - gl.mean({{0}}, {self.random.choice([0, 1])}, True) * 0.5")
        if self.chance(0.08) and self.shape[0] < 40:
            self.add("gl.concat([{0}, gl.sin({0})], 1)", [2 * self.shape[0], *self.shape[1:]])

    def windows(self, kernel, stride, padding, dilation=1):
        return [(size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for size in self.shape[1:]]

    def convolution(self):
        kernel, stride = self.random.choice([1, 1, 2, 3, 3, 3, 5]), self.random.choice([1, 1, 1, 2])
        dilation, inputs = 2 if self.chance(0.1) else 1, self.shape[0]
        padding = dilation * (kernel // 2) if self.chance(0.8) else 0
        sizes = self.windows(kernel, stride, padding, dilation)
        if min(sizes) < 1:
            return
        outputs = self.random.choice(
            [c for c in (*CHANNELS, inputs, inputs) if c == 1 or c * math.prod(sizes) <= self.room]
        )
        groups = math.gcd(inputs, outputs) if self.chance(0.15) else 1
        operands = f"{self.param(outputs, inputs // groups, kernel, kernel)}, {self.bias(outputs)}"
        self.add(f"gl.conv2d({{}}, {operands}, {stride}, {padding}, {dilation}, {groups})", [outputs, *sizes])
        self.finish_layer()

    def convolutional(self):
        side = max(2, min(28, math.isqrt(self.room // 8)))
        self.start(self.random.choice([1, 1, 3, 3, 8]), self.random.randint(2, side), self.random.randint(2, side))
        for _ in range(self.random.randint(1, 4)):
            self.convolution()
            window = self.random.choice([(2, 2, 0)] * 3 + [(3, 2, 1), (3, 3, 0), (2, 1, 0)])
            if self.chance(0.45) and min(sizes := self.windows(*window)) > 0:
                self.add(f"gl.{'max' if self.chance(0.75) else 'avg'}_pool2d({{}}, *{window})", [self.shape[0], *sizes])
        if self.chance(0.25):
            self.add("gl.mean({}, (2, 3))", self.shape[:1])
        elif self.chance(0.4):
            self.add("gl.permute_dims({}, (0, 2, 3, 1))")

    def dense(self):
        self.start(self.random.choice([*WIDTHS, 784]))
        for _ in range(self.random.randint(0, 3)):
            self.linear(self.random.choice([*WIDTHS, 500, min(self.shape[0], 100)]))
            self.finish_layer()

    def recurrent(self):
        steps, inputs, width = self.random.randint(1, 6), self.random.choice(WIDTHS[:5]), self.random.choice(WIDTHS[:6])
        self.start(steps, inputs)
        projected, weight, states = self.linear(3 * width), self.param(3 * width, width), []
        for step in range(steps):
            gates = self.add(f"{projected}[:, {step}]" + (f" + gl.linear({states[-1]}, {weight})" if states else ""))
            keep, new, out = (f"{gates}[:, {part * width}:{(part + 1) * width}]" for part in range(3))
            carried = f" + gl.sigmoid({keep}) * {states[-1]}" if states else ""
            states.append(self.add(f"gl.tanh({new}) * gl.sigmoid({out}){carried}", [width]))
        if self.chance(0.5):
            self.add(f"gl.stack([{', '.join(states)}], 1)", [steps, width])

    def attending(self):
        length, width = self.random.randint(1, 9), self.random.choice([4, 8, 20])
        self.start(length, 2 * width)
        heads = []
        for _ in range(3):
            self.last = "x"
            heads.append(f"gl.swapaxes(gl.reshape({self.linear(2 * width)}, (-1, {length}, 2, {width})), 1, 2)")
        self.add(f"gl.scaled_dot_product_attention({', '.join(heads)}, is_causal={self.chance(0.5)})")
        self.add("gl.flatten(gl.swapaxes({}, 1, 2), 2) + x")
        self.add(f"gl.layer_norm({{}}, ({2 * width},), {self.param(2 * width, mean=1)}, {self.param(2 * width)})")

    def batch(self, size):
        x = self.rng.normal(size=(size, *self.shapes["x"])).astype(np.float32)
        y = self.rng.integers(0, self.classes, size) if self.has_labels else self.rng.normal(size=(size, self.classes))
        return {"x": x, "y": y if self.has_labels else y.astype(np.float32)}


class Experiment:
    """Two rounds, each of one batch, or of two batches of different sizes if gradients accumulate."""

    def __init__(self, seed):
        choices = random.Random(f"experiment {seed}")
        self.mode = choices.choice(
            ["forward", "frozen", "backward", "step", "step", "step", "accumulate", "accumulate"]
        )
        self.sizes = [
            choices.choice([1, 2, 8, 32, *[choices.randint(1, 70)] * 6]) for _ in range(1 + (self.mode == "accumulate"))
        ]
        self.network = network = Network(seed, max(self.sizes), self.mode != "frozen")
        self.outputs = ["loss", *choices.choices([network.last, *network.shapes], k=choices.choice([0, 0, 1, 2]))]
        self.fixed = [name for name in list(network.params)[:-2] if choices.random() < 0.1]
        self.optimizer = choices.choice(["SGD", "AdamW"])
        # A large epsilon, or AdamW would blow the rounding errors of a gradient near zero up to a whole step.
        self.settings = {"momentum": choices.choice([0, 0.9])} if self.optimizer == "SGD" else {"eps": 0.1}
        self.settings |= {"lr": 0.02, "weight_decay": choices.choice([0, 0.1])}
        self.max_norm = choices.choice([0, 0, 0, 0.5])
        # The memory budget, as a share of the way from the least that will do to what the graph takes without one.
        self.room = choices.choice([None, None, 0, 0.3])
        self.takes_steps = self.mode in ("step", "accumulate")

    def run_torch(self, rounds):
        network, results = self.network, {}
        params = {
            name: to_torch(array).requires_grad_(name not in self.fixed) for name, array in network.params.items()
        }
        states = {name: to_torch(array).detach() for name, array in network.states.items()}
        optimizer = getattr(torch.optim, self.optimizer)(params.values(), **self.settings)
        for turn, batches in enumerate(rounds):
            optimizer.zero_grad()
            for part, batch in enumerate(batches):
                feeds = {name: to_torch(array) for name, array in batch.items()}
                values = evaluate(network.lines, TorchAsGradloom(), params | states | feeds)
                results |= {f"{name} of batch {turn}.{part}": values[name] for name in self.outputs}
                values["loss"].backward()
            if self.takes_steps:
                if self.max_norm:
                    torch.nn.utils.clip_grad_norm_(params.values(), self.max_norm)
                optimizer.step()
        for name, param in params.items():
            gradient = torch.zeros_like(param) if param.grad is None else param.grad
            results[name] = gradient if self.mode == "backward" else param - torch.tensor(network.params[name])
        return {name: value.numpy(force=True) for name, value in (results | states).items()}

    def run(self, ctx, rounds):
        network, results, graphs = self.network, {}, []
        leaves = {name: ctx.param(array) for name, array in network.params.items()}
        leaves |= {name: ctx.state(array) for name, array in network.states.items()}
        for name in self.fixed:
            leaves[name].requires_grad = False
        optimizer = getattr(gl.optim, self.optimizer)(**self.settings, max_grad_norm=self.max_norm)
        for batch in rounds[0]:
            feeds = {name: ctx.input(array.shape, array.dtype, name) for name, array in batch.items()}
            values = evaluate(network.lines, gl, leaves | feeds)
            graph = ctx.graph(*(values[name] for name in self.outputs))
            if self.mode == "frozen":
                graph = graph.freeze()
            elif self.mode != "forward":
                steps = self.takes_steps and batch is rounds[0][-1]
                build = functools.partial(self._backward, graph, values["loss"], optimizer if steps else None)
                graph = build(None) if self.room is None else within_budget(build, self.room)
            graphs.append(graph)
        for (turn, batches), (part, graph) in itertools.product(enumerate(rounds), enumerate(graphs)):
            arrays = graph.run(batches[part])
            for name, array in zip(self.outputs, arrays if len(self.outputs) > 1 else [arrays], strict=True):
                results[f"{name} of batch {turn}.{part}"] = array
        for name, start in network.params.items():
            results[name] = leaves[name].grad.numpy() if self.mode == "backward" else leaves[name].numpy() - start
        return results | {name: leaves[name].numpy() for name in network.states}

    def _backward(self, forward, loss, optimizer, budget):
        graph = forward.backward(loss, accumulate=self.mode == "accumulate", memory_budget=budget)
        return graph.optimize(optimizer) if optimizer else graph

    def __str__(self):
        shapes = {name: array.shape for name, array in self.network.params.items()}
        settings = {name: value for name, value in vars(self).items() if name != "network"}
        return "\n".join([str(settings), f"x: {self.network.shapes['x']}, {shapes}", *self.network.lines])


def check(seed, contexts, log):
    for attempt in itertools.count():
        experiment = Experiment(seed + attempt * 10**9)
        rounds = [[experiment.network.batch(size) for size in experiment.sizes] for _ in range(2)]
        try:
            wanted = experiment.run_torch(rounds)
        except NearKink:
            continue
        if all(np.abs(value).max() < 50 for value in wanted.values()):
            break
    log.append(str(experiment))
    for label, ctx in contexts.items():
        got = experiment.run(ctx, rounds)
        for name, value in wanted.items():
            # What a step changes is small beside the weight, whose last digits therefore show in the difference.
            floor = max(0.01 if name in experiment.network.params else 0.1, np.abs(value).max())
            assert_close(got[name], value, 2e-4, floor, f"{name} on {label}")
