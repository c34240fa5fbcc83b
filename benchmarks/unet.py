"""A training step of the U-Net example against the same in PyTorch, in float32, from the same weights and batch."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import gradloom as gl
import numpy as np
import torch
from gradloom_examples.unet.model import LEVELS, MEAN_IOU, UNet
from torch import nn

from . import measure

CLASSES, RATE, TARGET = 3, 1e-3, 1.8


def _two_convolutions(channels: int, width: int) -> nn.Sequential:
    layers = ([nn.Conv2d(size, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)] for size in (channels, width))
    return nn.Sequential(*(layer for pair in layers for layer in (*pair, nn.ReLU(inplace=True))))


class TorchUNet(nn.Module):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        widths = [width << level for level in range(LEVELS)]
        self.down = nn.ModuleList(itertools.starmap(_two_convolutions, itertools.pairwise([3, *widths])))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * size, size, 2, stride=2) for size in widths[-2::-1])
        self.up = nn.ModuleList(_two_convolutions(2 * size, size) for size in widths[-2::-1])
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, pixels: torch.Tensor) -> Any:
        x, skips = pixels.float() / 127.5 - 1, []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for widen, block, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, widen(x)], 1))
        return self.head(x)


def torch_step(model: UNet, images: Any, masks: Any, layout: torch.memory_format) -> Callable[[], float]:
    peer = TorchUNet(*model.head.weight.shape[:2])
    peer.load_state_dict({name: torch.tensor(array) for name, array in model.state_dict().items()})
    optimizer = torch.optim.AdamW(peer.to(memory_format=layout).parameters(), RATE, weight_decay=0.01, fused=True)
    pixels, labels = torch.tensor(images).permute(0, 3, 1, 2).contiguous(memory_format=layout), torch.tensor(masks)

    def step() -> float:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(peer(pixels), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def steps(args: argparse.Namespace) -> tuple[dict[str, Callable[[], float]], gl.Graph]:
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(args.batch_size, args.size, args.size, 3), dtype=np.uint8)
    masks = images[..., 0].astype(np.int64) * CLASSES // 256

    def own_step(has_metric: bool, fast_math: bool) -> tuple[Callable[[], float], gl.Graph, UNet]:
        ctx = gl.Context(threads=args.threads, fast_math=fast_math)
        model, x, y = UNet(ctx, CLASSES, args.width), ctx.input(images.shape, "uint8"), ctx.input(masks.shape, "int64")
        loss = gl.cross_entropy(scores := model(x), y)
        graph = ctx.graph(loss, *MEAN_IOU.counts(scores, y) if has_metric else [loss])
        graph = graph.backward(loss).optimize(gl.optim.AdamW(RATE, weight_decay=0.01))
        return lambda: float(graph.run({x: images, y: masks})[0]), graph, model

    plain, graph, model = own_step(False, True)
    torch.set_num_threads(graph.context.threads)
    return {
        "PyTorch": torch_step(model, images, masks, torch.contiguous_format),
        "PyTorch, channels last": torch_step(model, images, masks, torch.channels_last),
        "gradloom": plain,
        "gradloom, with the metric": own_step(True, True)[0],
        "gradloom, --exact": own_step(False, False)[0],
    }, graph


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unet", description=__doc__)
    for name, default in (("size", 128), ("width", 16), ("batch-size", 8), ("rounds", 5), ("threads", None)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--profile", action="store_true", help="also print the time of each fused step")
    args = parser.parse_args()
    sides, graph = steps(args)
    losses = {name: [step() for _ in range(3)] for name, step in sides.items()}
    if not np.allclose(list(losses.values()), losses["PyTorch"], rtol=1e-3):
        raise SystemExit(f"the losses differ: {losses}")
    seconds = measure.interleaved(sides, args.rounds, seconds=0.5)
    print(f"{measure.processor()}, {graph.context.threads} threads, {args.batch_size} images of side {args.size}\n")
    table = measure.Table({"Step": 26, "Time": 10, "Over PyTorch": 12, "Over its faster layout": 22, "Target": 6})
    fastest = min(seconds["PyTorch"], seconds["PyTorch, channels last"])
    for name, time in seconds.items():
        ratios = [f"{peer / time:.2f}x" for peer in (seconds["PyTorch"], fastest)]
        table.row([name, f"{1e3 * time:.1f} ms", *ratios, f"{TARGET}x" * (name == "gradloom")])
    if args.profile:
        print(graph.profile())


if __name__ == "__main__":
    main()
