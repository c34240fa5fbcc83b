"""ResNet-50 in two variants, with torchvision's parameter names."""

from __future__ import annotations

import gradloom as gl
from gradloom import nn

VARIANTS = ("v1.5", "v1")
BLOCKS = ((64, 3), (128, 4), (256, 6), (512, 3))  # The width of each block's units, and their number.
CLASSES = 1000
SIDE = 224


class Bottleneck(nn.Module):
    def __init__(self, ctx: gl.Context, channels: int, width: int, stride: int, eps: float) -> None:
        self.conv1 = nn.Conv2d(ctx, channels, width, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(ctx, width, eps)
        self.conv2 = nn.Conv2d(ctx, width, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(ctx, width, eps)
        self.conv3 = nn.Conv2d(ctx, width, 4 * width, 1, bias=False)
        self.bn3 = nn.BatchNorm2d(ctx, 4 * width, eps)
        self.downsample: nn.Module = nn.Identity() if stride == 1 else nn.MaxPool2d(1, stride)
        if channels != 4 * width:
            self.downsample = nn.Sequential(
                nn.Conv2d(ctx, channels, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(ctx, 4 * width, eps)
            )

    def forward(self, x: gl.Tensor) -> gl.Tensor:
        shortcut = self.downsample(x)
        x = gl.relu(self.bn1(self.conv1(x)))
        x = gl.relu(self.bn2(self.conv2(x)))
        return gl.relu(self.bn3(self.conv3(x)) + shortcut)


class ResNet50(nn.Module):
    """Version 1.5 halves the image on entering blocks 2 to 4. Arm's version 1 does on leaving blocks 1 to 3."""

    def __init__(self, ctx: gl.Context, variant: str = "v1.5", classes: int = CLASSES) -> None:
        if variant not in VARIANTS:
            raise ValueError(f"the variant must be one of {VARIANTS}, not {variant!r}")
        is_arm = variant == "v1"
        eps = 1.001e-5 if is_arm else 1e-5
        self.conv1 = nn.Conv2d(ctx, 3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(ctx, 64, eps)
        self.pool = nn.MaxPool2d(3, stride=2, padding=((0, 1), (0, 1)) if is_arm else 1)
        channels = 64
        blocks = []
        for block, (width, units) in enumerate(BLOCKS):
            blocks.append(nn.Sequential())
            for unit in range(units):
                halves = (block < 3 and unit == units - 1) if is_arm else (block > 0 and unit == 0)
                blocks[-1].append(Bottleneck(ctx, channels, width, 2 if halves else 1, eps))
                channels = 4 * width
        self.layer1, self.layer2, self.layer3, self.layer4 = blocks
        self.fc = nn.Linear(ctx, channels, classes)

    def forward(self, images: gl.Tensor) -> gl.Tensor:
        x = self.pool(gl.relu(self.bn1(self.conv1(images))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        logits: gl.Tensor = self.fc(gl.flatten(gl.adaptive_avg_pool2d(x, 1), 1))
        return logits
