"""Trains a U-Net on a folder of images and masks. Saves it, its curves and a picture of its predictions."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import gradloom as gl
import numpy as np

from .. import _common
from . import plots
from .data import Pairs, augment
from .folders import Pair, find_sets
from .masks import Classes
from .model import MEAN_IOU, SIDE_MULTIPLE, UNet
from .shapes import write_shapes

GENERATED_IMAGES = 240
SHOWN_IMAGES = 6
RESULTS = ("unet.safetensors", "curves.png", "predictions.png")


def _parse(argv: _common.Arguments) -> argparse.Namespace:
    parser = _common.Parser(prog="unet-train", description=__doc__)
    add, count = parser.add_argument, _common.positive_int
    add("folder", type=Path, metavar="DIR", help="holds images/ and masks/, or both kinds side by side")
    add("--masks", type=Path, metavar="DIR", help="where the masks are, if DIR holds only the images")
    add("--generate", action="store_true", help="first make DIR, with pictures of shapes, unless it exists")
    add("--ignore", metavar="VALUE", help="the grey level or #rrggbb of pixels without a label, or none")
    add("--output", "-o", type=Path, default=Path("unet-run"), metavar="DIR", help="(default: %(default)s)")
    add("--size", type=count, default=128, metavar="N", help="the side that images get (default: %(default)s)")
    add("--width", type=count, default=16, metavar="N", help="the first level's channels (default: %(default)s)")
    add("--epochs", type=count, default=20, metavar="N", help="(default: %(default)s)")
    add("--patience", type=count, default=8, metavar="N", help="epochs to wait for a gain (default: %(default)s)")
    add("--batch-size", type=count, default=8, metavar="N", help="(default: %(default)s)")
    add("--lr", type=_common.positive_float, default=5e-3, metavar="RATE", help="the peak (default: %(default)s)")
    add("--val-split", type=_common.fraction, default=0.15, metavar="SHARE", help="(default: %(default)s)")
    add("--workers", type=count, default=2, metavar="N", help="threads that read files (default: %(default)s)")
    add("--exact", action="store_true", help="do without fast math: no Winograd convolution, bfloat16 or TF32")
    _common.add_context_options(parser)
    _common.add_checkpoint_options(parser)
    args = parser.parse_args(argv)
    if args.size % SIDE_MULTIPLE or args.size < 2 * SIDE_MULTIPLE:
        parser.error(f"argument --size: expected a multiple of {SIDE_MULTIPLE} from {2 * SIDE_MULTIPLE} on")
    return args


def _sets(args: argparse.Namespace) -> tuple[list[Pair], list[Pair]]:
    if args.generate and not args.folder.exists():
        if gl.training.world_size() > 1:
            raise ValueError("--generate needs a run without mpiexec")
        write_shapes(args.folder, GENERATED_IMAGES, args.seed)
    pairs, held_out = find_sets(args.folder, args.masks)
    if held_out:
        return pairs, held_out
    if len(pairs) < 2:
        raise ValueError(f"{args.folder}: one image is too few to train and validate on")
    kept, held = gl.Dataset(np.arange(len(pairs))).split(args.val_split, args.seed)
    return [pairs[row] for row in kept.indices()], [pairs[row] for row in held.indices()]


def _describe(classes: Classes) -> str:
    total = sum(classes.pixels)
    shares = ", ".join(f"{name} ({size / total:.1%})" for name, size in zip(classes.names, classes.pixels, strict=True))
    return f"{len(classes.names)} classes: {shares}" + f"; {classes.ignored} is ignored" * bool(classes.ignored)


@_common.command("unet-train")
def main(argv: _common.Arguments = None) -> None:
    args = _parse(argv)
    _common.require("PIL", "images,plot", "unet-train")
    _common.require("matplotlib", "images,plot", "unet-train")
    pairs, held_out = _sets(args)
    classes = Classes([mask for _, mask in pairs + held_out], args.ignore)
    training, validation = Pairs(pairs, classes, args.size), Pairs(held_out, classes, args.size)
    args.output.mkdir(parents=True, exist_ok=True)
    weights_path, curves_path, picture_path = results = [args.output / name for name in RESULTS]
    _common.check_distinct(*results, args.checkpoint)
    for path in results:
        _common.check_writable(path)
    _common.note(f"{len(training)} training and {len(validation)} validation images; {_describe(classes)}")

    ctx = _common.open_context(args, fast_math=not args.exact)
    model = UNet(ctx, len(classes.names), args.width)
    steps = args.epochs * math.ceil(len(training) / args.batch_size)
    history = gl.fit(
        ctx,
        model,
        training,
        gl.optim.AdamW(weight_decay=0.01),
        epochs=args.epochs,
        batch_size=args.batch_size,
        loss=gl.cross_entropy,
        schedule=gl.optim.cosine_schedule(args.lr, steps, warmup_steps=steps // 20),
        augment=augment,
        workers=args.workers,
        validation=validation,
        metrics={"iou": MEAN_IOU},
        early_stopping=gl.training.EarlyStopping(args.patience, "iou", "max"),
        callbacks=[_common.say],
        **_common.checkpoint_options(args),
    )
    if not _common.is_first_rank():
        return
    if history.best and history.best.validation:
        _common.say(f"kept epoch {history.best.epoch}: {history.best.validation.describe('val_')}")
    settings = {"classes": " ".join(classes.names), "size": str(args.size), "width": str(args.width)}
    gl.save(weights_path, model.state_dict(), settings)
    plots.curves(history, curves_path)
    shown = [validation[index] for index in range(min(len(validation), SHOWN_IMAGES))]
    images, masks = map(np.array, zip(*shown, strict=True))
    predicted = gl.argmax(model.eval()(ctx.constant(images)), 1).numpy()
    plots.predictions(images, masks, predicted, classes.names, picture_path)
    _common.note(f"saved {', '.join(RESULTS)} in {args.output}")


if __name__ == "__main__":
    main()
