"""The workloads in PyTorch: channels last, fused optimizers, and batch norm folded for inference."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from . import workloads
from .workloads import Array, Recipe, Workload


class ChannelsLast(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


def plain(spec: workloads.Plain, shape: tuple[int, ...], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    size = shape[1]
    for width in spec.widths:
        if width:
            layers += [nn.Conv2d(size, width, spec.kernel, padding=spec.kernel // 2), nn.ReLU(True)]
            size = width
        else:
            layers.append(nn.MaxPool2d(2))
    layers += [ChannelsLast() if spec.flattens_channels_last else nn.Identity(), nn.Flatten()]
    size = math.prod(spec.flat_shape(shape))
    for width in spec.features:
        layers += [nn.Linear(size, width), nn.LeakyReLU(spec.leak, True) if spec.leak else nn.ReLU(True)]
        size = width
    return nn.Sequential(*layers, nn.Linear(size, classes))


class CharLSTM(nn.Module):
    def __init__(self, classes: int, hidden: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(classes, hidden, batch_first=True)
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: Tensor) -> Any:
        return self.head(self.lstm(x)[0]).flatten(0, 1)


def normed_conv(channels: int, width: int, kernel: int, stride: int, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, width, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width))


class BasicUnit(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        stride = 1 if channels == width else 2
        self.first = normed_conv(channels, width, 3, stride)
        self.second = normed_conv(width, width, 3, 1)
        self.shortcut = nn.Identity() if channels == width else normed_conv(channels, width, 1, stride)

    def forward(self, x: Tensor) -> Any:
        return self.second(self.first(x).relu_()).add_(self.shortcut(x)).relu_()


def basic_resnet(spec: workloads.BasicResNet, classes: int) -> nn.Module:
    channels = spec.widths[0]
    layers = [normed_conv(3, channels, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    for width in spec.widths:
        layers += [BasicUnit(width if unit else channels, width) for unit in range(spec.units)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def mobilenet(spec: workloads.MobileNet, classes: int) -> nn.Module:
    channels = 32
    layers = [normed_conv(3, channels, 3, 2), nn.ReLU(True)]
    for width, stride in spec.units:
        layers += [normed_conv(channels, channels, 3, stride, channels), nn.ReLU(True)]
        layers += [normed_conv(channels, width, 1, 1), nn.ReLU(True)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = nn.Conv2d(width, 4 * width, 1, bias=False), nn.BatchNorm2d(4 * width)
        self.downsample = nn.Identity() if channels == 4 * width else normed_conv(channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Any:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


def resnet50() -> nn.Module:
    """With torchvision's parameter names."""
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.relu, model.maxpool = nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    channels = 64
    for block, (width, units) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), 1):
        first = Bottleneck(channels, width, 1 if block == 1 else 2)
        channels = 4 * width
        rest = (Bottleneck(channels, width, 1) for _ in range(units - 1))
        model.add_module(f"layer{block}", nn.Sequential(first, *rest))
    model.avgpool, model.flat, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)
    return model


class CausalAttention(nn.Module):
    """nn.MultiheadAttention's parameters, without the copies that it makes around the fused kernel."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(torch.randn(3 * width, width) / math.sqrt(width))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Any:
        projected = nn.functional.linear(x, self.in_proj_weight, self.in_proj_bias)
        q, k, v = (part.view(*x.shape[:2], self.heads, -1).transpose(1, 2) for part in projected.chunk(3, -1))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attention = CausalAttention(width, heads)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Any:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, spec: workloads.Transformer, steps: int, classes: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(classes, spec.width)
        self.positions = nn.Embedding(steps, spec.width)
        self.blocks = nn.Sequential(*(TransformerBlock(spec.width, spec.heads) for _ in range(spec.depth)))
        self.norm = nn.LayerNorm(spec.width)
        self.head = nn.Linear(spec.width, classes)

    def forward(self, tokens: Tensor) -> Any:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight))).flatten(0, 1)


def build_model(workload: Workload) -> nn.Module:
    match spec := workload.model:
        case workloads.Plain():
            return plain(spec, workload.shape, workload.classes)
        case workloads.CharLSTM():
            return CharLSTM(workload.classes, spec.hidden)
        case workloads.BasicResNet():
            return basic_resnet(spec, workload.classes)
        case workloads.MobileNet():
            return mobilenet(spec, workload.classes)
        case workloads.Transformer():
            return Transformer(spec, workload.shape[1], workload.classes)
        case workloads.ResNet50():
            return resnet50()
    raise ValueError(f"{workload.name} exists only as an ONNX file")


def load_weights(model: nn.Module) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.shape:
            tensor.copy_(torch.from_numpy(workloads.initial_value(name, tuple(tensor.shape))))


def fold_batch_norms(model: nn.Module) -> nn.Module:
    """In these models, each batch norm is registered right after the convolution that it follows."""
    for module in list(model.eval().modules()):
        for (conv_name, conv), (norm_name, norm) in itertools.pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
    return model.requires_grad_(False)


def build_optimizer(recipe: Recipe, model: nn.Module) -> torch.optim.Optimizer:
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay, fused=True)
    return torch.optim.SGD(model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay, fused=True)


def placed(data: Array, device: str) -> Tensor:
    tensor = torch.from_numpy(data).to(device)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _channels_last(model: nn.Module, device: str) -> Any:
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


class Training:
    def __init__(self, workload: Workload, device: str, compiled: bool) -> None:
        assert workload.recipe
        self.batches = workload.recipe.batches
        self.model = self.forward = _channels_last(build_model(workload), device)
        self.optimizer = build_optimizer(workload.recipe, self.model)
        self.inputs, self.labels = (placed(data, device) for data in workloads.batch(workload))
        self.loss = torch.compile(self._loss) if compiled else self._loss

    def load_weights(self) -> None:
        load_weights(self.model)

    def step(self) -> float:
        self.optimizer.zero_grad()
        losses = []
        for _ in range(self.batches):
            losses.append(self.loss(self.inputs, self.labels))
            torch.autograd.backward(losses[-1])
        self.optimizer.step()
        return sum(loss.item() for loss in losses)

    def _loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.forward(inputs), labels) / self.batches


class Inference:
    def __init__(self, workload: Workload, device: str, compiled: bool) -> None:
        self.model: Any = build_model(workload)
        self.inputs = placed(workloads.batch(workload)[0], device)
        self._device, self._compiled = device, compiled

    def load_weights(self) -> None:
        load_weights(self.model)
        self.model = _channels_last(fold_batch_norms(self.model), self._device)
        if self._compiled:
            self.model = torch.compile(self.model, options={"freezing": True})

    def step(self) -> Any:
        with torch.inference_mode():
            return self.model(self.inputs).cpu().numpy()


def build(
    workload: Workload, device: str = "cpu", threads: int | None = None, compiled: bool = False
) -> Training | Inference:
    if threads:
        torch.set_num_threads(threads)
    return (Training if workload.recipe else Inference)(workload, device, compiled)
