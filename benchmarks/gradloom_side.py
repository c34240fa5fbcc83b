"""The workloads in gradloom, through its public API."""

from __future__ import annotations

import math
from typing import Any

import gradloom as gl
from gradloom import nn

from . import workloads
from .workloads import Array, Recipe, Workload


class ChannelsLast(nn.Module):
    def forward(self, x: gl.Tensor) -> gl.Tensor:
        return x.transpose(0, 2, 3, 1)


def plain(ctx: gl.Context, spec: workloads.Plain, shape: tuple[int, ...], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    size = shape[1]
    for width in spec.widths:
        if width:
            layers += [nn.Conv2d(ctx, size, width, spec.kernel, padding=spec.kernel // 2), nn.ReLU()]
            size = width
        else:
            layers.append(nn.MaxPool2d(2))
    layers += [ChannelsLast() if spec.flattens_channels_last else nn.Identity(), nn.Flatten()]
    size = math.prod(spec.flat_shape(shape))
    for width in spec.features:
        layers += [nn.Linear(ctx, size, width), nn.LeakyReLU(spec.leak) if spec.leak else nn.ReLU()]
        size = width
    return nn.Sequential(*layers, nn.Linear(ctx, size, classes))


class CharLSTM(nn.Module):
    def __init__(self, ctx: gl.Context, classes: int, hidden: int) -> None:
        self.lstm = nn.LSTM(ctx, classes, hidden)
        self.head = nn.Linear(ctx, hidden, classes)

    def forward(self, x: gl.Tensor) -> Any:
        return gl.flatten(self.head(self.lstm(x)[0]), 0, 1)


def normed_conv(ctx: gl.Context, channels: int, width: int, kernel: int, stride: int, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(ctx, channels, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(ctx, width))


class BasicUnit(nn.Module):
    def __init__(self, ctx: gl.Context, channels: int, width: int) -> None:
        stride = 1 if channels == width else 2
        self.first = normed_conv(ctx, channels, width, 3, stride)
        self.second = normed_conv(ctx, width, width, 3, 1)
        self.shortcut = nn.Identity() if channels == width else normed_conv(ctx, channels, width, 1, stride)

    def forward(self, x: gl.Tensor) -> gl.Tensor:
        return gl.relu(self.second(gl.relu(self.first(x))) + self.shortcut(x))


def basic_resnet(ctx: gl.Context, spec: workloads.BasicResNet, classes: int) -> nn.Module:
    channels = spec.widths[0]
    layers = [normed_conv(ctx, 3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for width in spec.widths:
        layers += [BasicUnit(ctx, width if unit else channels, width) for unit in range(spec.units)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(ctx, channels, classes))


def mobilenet(ctx: gl.Context, spec: workloads.MobileNet, classes: int) -> nn.Module:
    channels = 32
    layers = [normed_conv(ctx, 3, channels, 3, 2), nn.ReLU()]
    for width, stride in spec.units:
        layers += [normed_conv(ctx, channels, channels, 3, stride, channels), nn.ReLU()]
        layers += [normed_conv(ctx, channels, width, 1, 1), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(ctx, channels, classes))


class TransformerBlock(nn.Module):
    def __init__(self, ctx: gl.Context, width: int, heads: int) -> None:
        self.norm1 = nn.LayerNorm(ctx, width)
        self.attention = nn.MultiheadAttention(ctx, width, heads)
        self.norm2 = nn.LayerNorm(ctx, width)
        self.mlp = nn.Sequential(nn.Linear(ctx, width, 4 * width), nn.GELU(), nn.Linear(ctx, 4 * width, width))

    def forward(self, x: gl.Tensor) -> Any:
        normed = self.norm1(x)
        x = x + self.attention(normed, normed, normed, need_weights=False, is_causal=True)[0]
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, ctx: gl.Context, spec: workloads.Transformer, steps: int, classes: int) -> None:
        self.tokens = nn.Embedding(ctx, classes, spec.width)
        self.positions = nn.Embedding(ctx, steps, spec.width)
        self.blocks = nn.Sequential(*(TransformerBlock(ctx, spec.width, spec.heads) for _ in range(spec.depth)))
        self.norm = nn.LayerNorm(ctx, spec.width)
        self.head = nn.Linear(ctx, spec.width, classes)

    def forward(self, tokens: gl.Tensor) -> Any:
        return gl.flatten(self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight))), 0, 1)


def build_model(workload: Workload, ctx: gl.Context) -> nn.Module:
    match spec := workload.model:
        case workloads.Plain():
            return plain(ctx, spec, workload.shape, workload.classes)
        case workloads.CharLSTM():
            return CharLSTM(ctx, workload.classes, spec.hidden)
        case workloads.BasicResNet():
            return basic_resnet(ctx, spec, workload.classes)
        case workloads.MobileNet():
            return mobilenet(ctx, spec, workload.classes)
        case workloads.Transformer():
            return Transformer(ctx, spec, workload.shape[1], workload.classes)
        case workloads.ResNet50():
            from gradloom_examples.resnet50.model import ResNet50

            return ResNet50(ctx)
    raise ValueError(f"{workload.name} exists only as an ONNX file")


def load_weights(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.shape:
            for offset, elements in workloads.initial_pieces(name, tensor.shape):
                tensor.set(elements, offset)


def build_optimizer(recipe: Recipe) -> gl.optim.Optimizer:
    if recipe.optimizer == "adamw":
        return gl.optim.AdamW(recipe.lr, weight_decay=recipe.weight_decay)
    return gl.optim.SGD(recipe.lr, recipe.momentum, recipe.weight_decay)


class Training:
    """A step runs each of `graphs` on `feeds`. The last one updates the weights."""

    def __init__(self, workload: Workload, ctx: gl.Context, model: nn.Module | None = None) -> None:
        assert workload.recipe
        batches = workload.recipe.batches
        self.model = build_model(workload, ctx) if model is None else model
        self.feeds = {ctx.input(data.shape, data.dtype): data for data in workloads.batch(workload)}
        inputs, labels = self.feeds
        loss = gl.cross_entropy(self.model(inputs), labels)
        loss = loss / batches if batches > 1 else loss
        backward = ctx.graph(loss).backward(loss, accumulate=batches > 1)
        self.graphs = [backward] * (batches - 1) + [backward.optimize(build_optimizer(workload.recipe))]

    def load_weights(self) -> None:
        load_weights(self.model)

    def step(self) -> float:
        return sum(float(graph.run(self.feeds)) for graph in self.graphs)


class Inference:
    """The first step freezes the graph and lets go of the model, as a program that only serves it would."""

    def __init__(self, workload: Workload, ctx: gl.Context) -> None:
        self._model: Any
        if workload.imported:
            from .onnx_side import feeds, model_file

            self._model, arrays = gl.onnx.load(ctx, model_file(workload)), list(feeds(workload).values())
        else:
            self._model, arrays = build_model(workload, ctx).eval(), [workloads.batch(workload)[0]]
        self._context, self._is_imported = ctx, workload.imported
        self.feeds: dict[gl.Tensor, Array] = {ctx.input(data.shape, data.dtype): data for data in arrays}
        self.graphs: list[gl.Graph] = []

    def load_weights(self) -> None:
        if not self._is_imported:
            load_weights(self._model)

    def step(self) -> Any:
        if not self.graphs:
            self.graphs.append(self._context.graph(self._model(*self.feeds)).freeze())
            del self._model
        return self.graphs[0].run(self.feeds)


def build(workload: Workload, backend: str = "cpu", threads: int | None = None, **tuning: Any) -> Training | Inference:
    ctx = gl.Context(backend, threads, fast_math=workload.fast_math, **tuning)
    return Training(workload, ctx) if workload.recipe else Inference(workload, ctx)
