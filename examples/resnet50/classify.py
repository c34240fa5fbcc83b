"""Classifies photos with ResNet-50, and prints the five likeliest classes of each."""

from __future__ import annotations

import argparse
import importlib.util
import io
import statistics
import sys
import time
from pathlib import Path

import gradloom as gl
import numpy as np

from .. import _common
from . import photos
from .model import CLASSES, VARIANTS, ResNet50
from .weights import Pretrained, open_weights

DEFAULT_WEIGHTS = "microsoft/resnet-50"
IMAGENET_LABELS = Path(__file__).with_name("imagenet_classes.txt")
TIMED_RUNS = 10


def _parse(argv: _common.Arguments) -> argparse.Namespace:
    parser = _common.Parser(prog="resnet50", description=__doc__)
    add = parser.add_argument
    add("images", nargs="*", type=Path, metavar="IMAGE", help="without one, the network is timed on noise")
    add("--weights", metavar="HUB_ID|FILE|FOLDER", help=f"(default: {DEFAULT_WEIGHTS})")
    add("--random-weights", action="store_true", help="load no weights, for timing")
    add("--variant", choices=VARIANTS, help="of --random-weights (default: v1.5); v1 is Arm's")
    add("--labels", type=Path, metavar="FILE", help="one class name per line (default: the model's, or ImageNet's)")
    add("--fast-math", action="store_true", help="allow Winograd convolution and TF32")
    _common.add_context_options(parser)
    args = parser.parse_intermixed_args(argv)
    if args.weights and args.random_weights:
        parser.error("--weights and --random-weights exclude each other")
    if args.variant and not args.random_weights:
        parser.error("--variant goes with --random-weights; other weights show their own variant")
    if args.images or not args.random_weights:
        needed = ["PIL"] if args.weights or args.random_weights else ["PIL", "huggingface_hub"]
        if missing := [name for name in needed if not importlib.util.find_spec(name)]:
            raise ImportError(f"{missing[0]} is missing: pip install 'gradloom[images]'")
    return args


def read_labels(path: Path, classes: int) -> list[str]:
    try:
        labels = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    if len(labels) != classes:
        raise ValueError(f"{path}: it has {len(labels)} names, and the model has {classes} classes")
    return labels


def _labels(path: Path | None, pretrained: Pretrained | None) -> list[str]:
    classes = pretrained.classes if pretrained else CLASSES
    if path is None and pretrained and pretrained.labels and len(pretrained.labels) == classes:
        return pretrained.labels
    if path is None and classes != CLASSES:
        return [f"class {index}" for index in range(classes)]
    return read_labels(path or IMAGENET_LABELS, classes)


@_common.command("resnet50")
def main(argv: _common.Arguments = None) -> None:
    args = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack characters of a label or file name.
    ctx = _common.open_context(args, args.fast_math)
    for path in args.images:
        path.open("rb").close()  # A mistyped name should not wait for a download.
    pretrained = None if args.random_weights else open_weights(args.weights or DEFAULT_WEIGHTS)
    variant = pretrained.variant if pretrained else args.variant or VARIANTS[0]
    preprocessing = (
        pretrained.preprocessing if pretrained else photos.ARM if variant == "v1" else photos.Preprocessing()
    )
    labels = _labels(args.labels, pretrained)
    crops = [(str(path), preprocessing.crop(photos.read_photo(path))) for path in args.images]
    if not crops:
        shape = (preprocessing.side, preprocessing.side, 3)
        crops = [("noise, as no image was given", np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))]

    model = pretrained.build(ctx) if pretrained else ResNet50(ctx, variant).eval()
    image = ctx.input((1, 3, preprocessing.side, preprocessing.side))
    graph = ctx.graph(*gl.top_k(gl.softmax(model(image)[0]), min(5, len(labels)))).freeze()
    del model, pretrained  # The frozen graph needs neither, and they hold 100 MB.
    seconds = []
    for name, pixels in crops:
        feeds = {image: preprocessing.normalize(pixels)}
        for _ in range(1 if args.images else 1 + TIMED_RUNS):
            start = time.perf_counter()
            probabilities, indices = graph.run(feeds)
            seconds.append(time.perf_counter() - start)
        _common.say(name)
        for probability, index in zip(probabilities, indices, strict=True):
            _common.say(f"{probability:9.2%}  {index:4}  {labels[index]}")
    timing = f"{1e3 * statistics.median(seconds[1:]):.1f} ms per image, after " if seconds[1:] else ""
    weights = " with random weights" if args.random_weights else ""
    _common.note(f"ResNet-50 {variant}{weights} on {ctx.backend}: {timing}{seconds[0]:.2f} s to plan and run it once")


if __name__ == "__main__":
    main()
