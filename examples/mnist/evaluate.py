"""mnist-eval: measures a trained network on test digits."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import gradloom as gl
import numpy as np
from numpy.typing import NDArray

from .. import _common
from .._common import note, say
from . import digits, models, plots, saved
from .train import DEFAULT_ARCHITECTURE, SAMPLE_BATCH_SIZE

DEFAULT_MODEL = Path(f"{DEFAULT_ARCHITECTURE}.gguf")
SHADES = " .:*#"


def _parser() -> argparse.ArgumentParser:
    parser = _common.Parser(
        prog="mnist-eval", description="Measures a network on digits. With no files, it uses a small bundled sample."
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        type=Path,
        metavar="MODEL",
        help=f"a .gguf, .safetensors or .onnx file, or a saved graph (default: {DEFAULT_MODEL})",
    )
    digits.add_arguments(parser)
    add(
        "--batch-size",
        "--physical-batch-size",
        type=_common.positive_int,
        default=500,
        metavar="N",
        help="images in memory at once (default: %(default)s)",
    )
    add("--plot", type=Path, metavar="FILE", help="draw the confusion matrix")
    _common.add_context_options(parser)
    return parser


def drawing(image: NDArray[np.uint8]) -> str:
    """Two characters per pixel, as a character is about twice as high as wide."""
    levels = image.astype(int) * len(SHADES) // 256
    return "\n".join("".join(2 * SHADES[level] for level in row).rstrip() for row in levels)


def predict(ctx: gl.Context, model: models.Model, images: NDArray[np.uint8], size: int) -> tuple[NDArray[Any], float]:
    """The class of each image, and the seconds that they took once the graph was built."""
    pixels = ctx.input((min(size, len(images)), *images.shape[1:]), "uint8")
    graph = ctx.graph(gl.argmax(model(digits.scaled(pixels)), axis=1))
    graph.run({pixels: images[: len(pixels)]})
    predictions = np.empty(len(images), np.int64)
    began = time.perf_counter()
    for start in range(0, len(images), len(pixels)):
        batch = images[start : start + len(pixels)]
        pixels.set(batch, offset=0)
        predictions[start : start + len(batch)] = graph.run()[: len(batch)]
    return predictions, time.perf_counter() - began


def _load(ctx: gl.Context, path: Path) -> models.Model | saved.SavedNetwork:
    return saved.SavedNetwork(ctx, path) if saved.is_saved_graph(path) else models.load(ctx, path)


def _quickly_trained(ctx: gl.Context) -> models.Model:
    note(f"there is no {DEFAULT_MODEL} from mnist-train, so training one on the bundled sample first")
    network = models.Network(ctx, DEFAULT_ARCHITECTURE)
    gl.fit(ctx, network, digits.sample("train").dataset(), gl.optim.AdamW(), epochs=5, batch_size=SAMPLE_BATCH_SIZE)
    return network


@_common.command("mnist-eval")
def main(argv: _common.Arguments = None) -> None:
    args = digits.parse(_parser(), argv)
    _common.check_distinct(args.plot, args.model, args.images, args.labels)
    plots.check(args.plot)
    ctx = _common.open_context(args)
    has_model = args.model or DEFAULT_MODEL.exists()
    model = _load(ctx, args.model or DEFAULT_MODEL) if has_model else _quickly_trained(ctx)
    if isinstance(model, models.ImportedNetwork) and model.batch_size:
        args.batch_size = model.batch_size
    test = digits.load(args, "test")

    if isinstance(model, saved.SavedNetwork):
        model.logits(test.images[:1])  # The first run is the slowest.
        began = time.perf_counter()
        logits = model.logits(test.images)
        predictions, seconds = logits.argmax(axis=1), time.perf_counter() - began
        metrics = gl.evaluate(ctx, lambda x: x, gl.Dataset(logits, test.labels), batch_size=args.batch_size)
    else:
        metrics = gl.evaluate(ctx, model, test.dataset(), batch_size=args.batch_size)
        predictions, seconds = predict(ctx, model, test.images, args.batch_size)
    if not _common.is_first_rank():
        return
    shown = np.random.default_rng(args.seed % 2**64).integers(len(predictions))
    say(drawing(test.images[shown]))
    say(f"image {shown}: predicted digit is {predictions[shown]}, and its label is {test.labels[shown]}")
    say(f"{len(predictions)} images took {1e3 * seconds:.2f} ms, {1e6 * seconds / len(predictions):.2f} us/image")
    say(metrics.describe("test_", "\n"))
    if args.plot:
        plots.confusion_matrix(test.labels, predictions, args.plot)


if __name__ == "__main__":
    main()
