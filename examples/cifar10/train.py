"""Trains a convolutional network on CIFAR-10, and saves it."""

from __future__ import annotations

import argparse
from pathlib import Path

import gradloom as gl
import numpy as np

from .. import _common, _glow
from . import data
from .model import MODELS, build_model, scale_pixels

HELD_OUT = 0.1
PREDICTIONS = 8
# Glow divides its decay of 1e-4 by the batch size of 8.
MOMENTUM, WEIGHT_DECAY = 0.9, 1.25e-5


def _parse(argv: _common.Arguments) -> argparse.Namespace:
    parser = _common.Parser(prog="cifar10-train", description=__doc__)
    add = parser.add_argument
    add("folder", nargs="?", type=Path, metavar="DIR", help=f"holds the binary batches, or {data.SUBFOLDER}")
    add("--download", action="store_true", help="fetch the data set (170 MB) into DIR, or else into the user's cache")
    add("--mirror", default=data.MIRROR, metavar="URL", help="where --download looks (default: %(default)s)")
    add("--model", choices=MODELS, default="simple", help="(default: %(default)s)")
    add("--epochs", type=_common.non_negative_int, default=12, metavar="N", help="(default: %(default)s)")
    add("--load", type=Path, metavar="FILE", help="start from what --output saved; with --epochs 0, only test it")
    add("--batch-size", type=_common.positive_int, default=8, metavar="N", help="(default: %(default)s)")
    add("--lr", type=_common.positive_float, default=1e-3, metavar="RATE", help="SGD's rate (default: %(default)s)")
    add("--output", "-o", type=Path, metavar="FILE", help=".gguf, .safetensors or .npz (default: cifar-MODEL.gguf)")
    _common.add_context_options(parser)
    _common.add_checkpoint_options(parser)
    args = parser.parse_args(argv)
    if args.folder is None and not args.download:
        parser.error("give the folder of the data set, or --download")
    if not args.epochs and not args.load:
        parser.error("argument --epochs: 0 needs --load FILE")
    args.output = args.output or Path(f"cifar-{args.model}.gguf")
    return args


def _report(progress: gl.training.Progress) -> None:
    assert progress.validation
    measures = f"{progress.train.describe('train_')} {progress.validation.describe('test_')}"
    _common.say(f"epoch {progress.epoch}: {measures} ({progress.seconds:.2f} s)")


def _show_predictions(ctx: gl.Context, model: gl.nn.Module, samples: data.Samples, rows: list[int]) -> None:
    probabilities = gl.softmax(model.eval()(scale_pixels(ctx.constant(samples.images[rows])))).numpy()
    for row, scores in zip(rows, probabilities, strict=True):
        predicted, actual = data.CLASSES[np.argmax(scores)], data.CLASSES[samples.labels[row]]
        _common.say(f"image {row}: predicted {predicted} ({scores.max():.0%}), labelled {actual}")


@_common.command("cifar10-train")
def main(argv: _common.Arguments = None) -> None:
    args = _parse(argv)
    if args.epochs:
        _glow.check_output(args.output, args.checkpoint)
    saved = _glow.read_model(args.load, f"cifar-{args.model}") if args.load else None
    checkpoint = _common.checkpoint_options(args)
    ctx = _common.open_context(args)
    folder = args.folder or _common.cache_folder("cifar10")
    if args.download:
        data.download(args.mirror, folder)
    samples, test_samples = data.read_folder(folder)
    training = gl.Dataset(*samples, transform=scale_pixels)
    if test_samples:
        test = gl.Dataset(*test_samples, transform=scale_pixels)
    elif len(training) > 1:
        training, test = training.split(HELD_OUT, args.seed)
        _common.note(f"{folder} has no test_batch.bin, so {len(test)} training images are held out as the test set")
    else:
        raise ValueError(f"{folder}: one image and no test_batch.bin are too few to train and test on")

    _common.note(f"cifar-{args.model} on {ctx.backend}: {len(training)} training and {len(test)} test images")
    model = build_model(ctx, args.model)
    if saved is not None:
        _glow.set_weights(model, saved, args.load)
    if not args.epochs:
        _common.say(gl.evaluate(ctx, model, test, batch_size=args.batch_size).describe("test_"))
        return
    optimizer = gl.optim.SGD(args.lr, MOMENTUM, WEIGHT_DECAY)
    gl.fit(
        ctx,
        model,
        training,
        optimizer,
        epochs=args.epochs,
        batch_size=args.batch_size,
        validation=test,
        callbacks=[_report],
        **checkpoint,
    )
    if _common.is_first_rank():
        gl.save(args.output, dict(model.named_parameters()), {"general.architecture": f"cifar-{args.model}"})
        _show_predictions(ctx, model, test_samples or samples, test.indices()[:PREDICTIONS].tolist())
        _common.note(f"saved {args.output}")


if __name__ == "__main__":
    main()
