"""Graphs of any ops: views, broadcasts, shared nodes, empty tensors and mixed dtypes."""

import math
import random
import re

import gradloom as gl
import numpy as np
import torch

from support.op_cases.harness import assert_close, to_torch, torch_gradients

from .oracle import NearKink, TorchAsGradloom, evaluate

MAX_ELEMENTS = 60_000
SMOOTH = [
    *["-{}", "gl.tanh({})", "gl.sigmoid({})", "gl.erf({})", "gl.gelu({})", "gl.silu({})", "gl.softplus({})"],
    *["gl.sin({})", "gl.exp({} * 0.25)", "gl.log({} ** 2 + 1)", "gl.rsqrt({0} * {0} + 1)", "gl.stop_gradient({})"],
    *["{} * 0.5", "{} + 1", "2 - {}", "{} / 3", "{} * 1", "{} + 0", "{} * 0", "{0} + {0}"],
]
KINKED = ["gl.relu({})", "gl.abs({})", "gl.leaky_relu({}, 0.1)", "gl.clip({}, -0.37, 0.83)", "gl.less({}, 0.21)"]


class Program:
    """Grows line by line, keeping each line that PyTorch finds valid and well conditioned."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.sizes = self.random.choice([(1, 2, 3, 4), (1, 2, 3, 5, 8), (0, 1, 2, 3), (3, 17, 33), (2, 16, 67, 130)])
        self.rounds_to = self.random.choice([None] * 8 + ["float16", "bfloat16"])
        self.leaves, self.lines, self.values, self.rounded = {}, [], {}, set()
        self.leaf(self.shape())
        wanted = self.random.randint(1, 24)
        while len(self.lines) < wanted:
            self.grow()

    def shape(self):
        rank = self.random.choice([0, 1, 2, 2, 2, 3, 3, 4, 6])
        shape = [self.random.choice(self.sizes) for _ in range(rank)]
        return shape if math.prod(shape) <= MAX_ELEMENTS else self.shape()

    def leaf(self, shape, dtype="float32", scale=1.0):
        values = self.rng.normal(0, scale, shape) if dtype == "float32" else self.rng.integers(0, 3, shape)
        roles = ["input", "param", "param", "constant", "state"] if dtype == "float32" else ["input", "constant"]
        name, array = f"x{len(self.leaves)}", np.asarray(values).astype(dtype)
        self.leaves[name], self.values[name] = (self.random.choice(roles), array), to_torch(array)
        return name

    def pick(self, fits):
        """Mostly one of the last values, so that chains form; sometimes an old one, so that nodes are shared."""
        names = [name for name, value in self.values.items() if fits(value)]
        return self.random.choice(names[-2:] if self.random.random() < 0.6 else names) if names else None

    def partner(self, shape, dtype="float32", exact=False):
        """A value that broadcasts to the shape."""

        def fits(value):
            sizes = tuple(value.shape)
            suits = len(sizes) <= len(shape) and all(
                a in (1, b) for a, b in zip(sizes[::-1], shape[::-1], strict=False)
            )
            kind = str(value.dtype) == "torch." + dtype.replace("float32", "float64")
            return kind and (sizes == tuple(shape) if exact else suits)

        if self.random.random() < 0.6 and (name := self.pick(fits)):
            return name
        if not exact and self.random.random() < 0.6:
            shape = [self.random.choice([1, size, size]) for size in shape][self.random.randint(0, len(shape)) :]
        return self.leaf(shape, dtype)

    def grow(self):
        x = self.pick(lambda value: True)
        shape = list(self.values[x].shape)
        if self.values[x].is_floating_point():
            family = self.random.choice(
                [self.unary, self.binary, self.view] * 3 + [self.reduce, self.join, self.product] * 2
            )
        else:
            family = self.random.choice([self.view, self.whole, self.whole])
        if not (text := family(x, shape)):
            return
        name = f"v{len(self.lines)}"
        is_rounded = "float16" in text or bool(self.rounded & set(re.findall(r"\bv\d+", text)))
        if is_rounded and re.search("relu|abs|clip|less|max|min", text):
            return
        try:
            value = evaluate([f"{name} = {text}"], TorchAsGradloom(), self.values)[name]
        except NearKink:
            return
        if value.numel() <= MAX_ELEMENTS and value.ndim <= 6 and (value.double().abs() < 30).all():
            self.values[name] = value
            self.lines.append(f"{name} = {text}")
            self.rounded |= {name} if is_rounded else set()

    def unary(self, x, shape):
        if self.rounds_to and self.random.random() < 0.3:
            return f"gl.astype(gl.flip(gl.astype({x}, '{self.rounds_to}'), {tuple(range(len(shape)))}), 'float32')"
        return self.random.choice(SMOOTH + KINKED * 2).format(x)

    def binary(self, x, shape):
        forms = ["{} + {}", "{} - {}", "{} * {}"] * 3 + [
            "{} / ({} ** 2 + 1)",
            "gl.maximum({}, {})",
            "gl.minimum({}, {})",
        ]
        kind = self.random.random()
        if kind < 0.1:
            return f"{x} * {self.partner(shape, self.random.choice(['int64', 'int32', 'uint8', 'bool']))}"
        if kind < 0.2:
            forms = [f"gl.where({self.partner(shape, 'bool')}, {{}}, {{}})"]
        return self.random.choice(forms).format(*self.random.sample([x, self.partner(shape)], 2))

    def whole(self, x, shape):
        other = self.partner(shape, self.random.choice(["int64", "int32", "uint8"]))
        forms = [f"{x} == {other}", f"gl.logical_or({x}, {other})"]
        if shape and self.values[other].ndim:  # PyTorch does not let a scalar widen the result, and NumPy does.
            forms += [f"{x} + {other}", f"{x} * {other} % 3"]
        forms += [f"gl.astype({x}, '{dtype}')" for dtype in ("float32", "float32", "int32", "bool")]
        return self.random.choice(forms + [f"gl.sum({x}, {axis})" for axis in range(len(shape))])

    def view(self, x, shape):
        rank, choice = len(shape), self.random.choice
        forms = [
            f"gl.expand_dims({x}, {self.random.randint(0, rank)})",
            f"gl.broadcast_to({x}, {(2, *[choice(self.sizes[:3]) if size == 1 else size for size in shape])})",
            f"gl.reshape({x}, {tuple(self.random.sample(shape, rank))})",
        ]
        if rank:
            axis = self.random.randrange(rank)
            size, before = shape[axis], ":, " * axis
            start, stop = self.random.randint(0, size // 2), self.random.randint((size + 1) // 2, size)
            forms += [f"gl.permute_dims({x}, {tuple(self.random.sample(range(rank), rank))})"] * 3
            forms += [f"{x}[{before}{start}:{stop}:{choice([1, 1, 2, 3])}]"] * 2
            forms += [f"gl.flip({x}, ({axis},))", f"gl.flatten({x}, {axis})", f"gl.tile({x}, (2, 1))"]
            if size:
                picks = [self.random.randrange(-size, size) for _ in range(choice([1, 2, 5]))]
                forms += [f"{x}[{before}{picks[0]}]", f"gl.take({x}, {picks}, {axis})"]
        return choice(forms)

    def reduce(self, x, shape):
        if not shape:
            return None
        axes = tuple(self.random.sample(range(len(shape)), self.random.randint(1, len(shape))))
        count = math.prod(shape[axis] for axis in axes)
        op = self.random.choice(["sum", "sum", "mean", "max", "min", "var", "logsumexp"] if count else ["sum"])
        reduction = f"gl.{op}({x}, {axes}, {self.random.random() < 0.5})" + (
            " / 64" if count > 200 and op == "sum" else ""
        )
        along = [f"gl.{op}({x}, {axes[0]})" for op in ("softmax", "log_softmax", "cumulative_sum")]
        along.append(f"gl.layer_norm({x}, ({shape[-1]},), eps=0.5)")
        return self.random.choice([reduction] * 8 + along)

    def join(self, x, shape):
        if not shape or self.random.random() < 0.25:
            return f"gl.stack([{x}, {self.partner(shape, exact=True)}], {self.random.randint(0, len(shape))})"
        if self.random.random() < 0.25:
            return f"gl.pad({x}, {[(self.random.choice([0, 0, 1]), self.random.choice([0, 0, 2])) for _ in shape]})"
        axis, pieces = self.random.randrange(len(shape)), [x]
        for _ in range(self.random.randint(1, 2)):
            size = self.random.choice([shape[axis], *self.sizes[:2]])
            pieces.append(self.partner([*shape[:axis], size, *shape[axis + 1 :]], exact=True))
        return f"gl.concat([{', '.join(self.random.sample(pieces, len(pieces)))}], {axis})"

    def product(self, x, shape):
        if not shape or max(shape[-2:]) > 300:
            return None
        inner, outer = shape[-1], self.random.choice([shape[-1], *self.sizes])
        scale = round(max(inner, 1) ** -0.5, 2)
        kind = self.random.randrange(5)
        if kind == 0:
            return f"gl.linear({x}, {self.leaf([outer, inner], scale=scale)}, {self.partner([outer], exact=True)})"
        if kind == 1 and len(shape) > 1:
            return f"{x} @ {x}.mT * {scale}"
        if kind == 2 and len(shape) > 1:
            return f"{self.leaf([outer, shape[-2]], scale=max(shape[-2], 1) ** -0.5)} @ {x}"
        batch = shape[:-2] if kind == 3 and math.prod(shape[:-2]) < 20 else []
        return f"{x} @ {self.partner([*batch, inner, outer], exact=True)} * {scale}"

    def __str__(self):
        leaves = [f"{name}: {role} {array.dtype}{array.shape}" for name, (role, array) in self.leaves.items()]
        return "\n".join(leaves + self.lines)


def _make_leaf(ctx, role, array):
    """All but constants start with other values than they will have, which a stale result would show."""
    if role == "constant":
        return ctx.constant(array)
    leaf = ctx.input(array.shape, array.dtype) if role == "input" else getattr(ctx, role)(array)
    leaf.set(np.ones_like(array))
    return leaf


def check(seed, contexts, log):
    program = Program(seed)
    choices, theirs = program.random, program.values
    names = [f"v{len(program.lines) - 1}", *choices.choices(list(theirs), k=choices.randint(0, 3))]
    floats = [name for name in names if theirs[name].is_floating_point()]
    incoming = [program.rng.normal(size=theirs[name].shape).astype(np.float32) for name in floats]
    wanted = {name: theirs[name] for name in names}

    trained = [name for name in program.leaves if theirs[name].requires_grad]
    if floats and choices.random() < 0.7:
        loss = sum((theirs[name] * torch.tensor(g)).sum() for name, g in zip(floats, incoming, strict=True))
        reached = (
            torch.autograd.grad(loss, [theirs[name] for name in trained], retain_graph=True, allow_unused=True)
            if loss.requires_grad
            else []
        )
        trained = [name for name, gradient in zip(trained, reached, strict=False) if gradient is not None]
        gradients = torch_gradients(loss, [theirs[name] for name in trained]) if trained else []
        wanted |= {f"gradient of {name}": gradient for name, gradient in zip(trained, gradients, strict=True)}
    else:
        trained = []
    writes = {
        leaf: choices.choice(
            [
                name
                for name in theirs
                if (theirs[name].shape, theirs[name].dtype) == (theirs[leaf].shape, theirs[leaf].dtype)
            ]
        )
        for leaf, (role, _) in program.leaves.items()
        if role != "constant" and choices.random() < 0.3
    }
    log += [str(program), f"outputs: {list(wanted)}", f"assigned: {writes}"]
    wanted_writes = {f"{leaf} after the run": theirs[name] for leaf, name in writes.items()}
    wanted = {name: value.numpy(force=True) for name, value in (wanted | wanted_writes).items()}
    tolerance = {None: 1e-4, "float16": 4e-3, "bfloat16": 3e-2}[program.rounds_to if program.rounded else None]

    for label, ctx in contexts.items():
        leaves = {name: _make_leaf(ctx, role, array) for name, (role, array) in program.leaves.items()}
        ours = evaluate(program.lines, gl, leaves)
        outputs = [ours[name] for name in dict.fromkeys(names)]
        if trained:
            loss = sum(gl.sum(ours[name] * g) for name, g in zip(floats, incoming, strict=True))
            outputs += gl.grad(loss, [ours[name] for name in trained])
        graph = ctx.graph(*outputs).assign({ours[leaf]: ours[name] for leaf, name in writes.items()})
        graph.compute()
        got = graph.run({leaves[name]: array for name, (role, array) in program.leaves.items() if role != "constant"})
        got = [*(got if len(outputs) > 1 else [got]), *(leaves[leaf].numpy() for leaf in writes)]
        for array, (name, value) in zip(got, wanted.items(), strict=True):
            floor = max(1, np.abs(value.astype(float)).max(initial=0)) * (4 if program.rounded else 1)
            assert_close(array, value, tolerance, floor, f"{name} on {label}")
