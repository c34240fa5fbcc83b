"""mnist-train: trains a network on MNIST, or on any digits in its format."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import gradloom as gl

from .. import _common
from .._common import say
from . import digits, models, plots, saved

DEFAULT_ARCHITECTURE = "mnist-fc"
BATCH_SIZE = 1000
SAMPLE_BATCH_SIZE = 100  # The bundled sample would make only four steps of the full size.


def _parser() -> argparse.ArgumentParser:
    parser = _common.Parser(
        prog="mnist-train", description="Trains a network on digits. With no files, it uses a small bundled sample."
    )
    add = parser.add_argument
    add("architecture", nargs="?", default=DEFAULT_ARCHITECTURE, choices=list(models.SHAPES), help="the network")
    add(
        "model",
        nargs="?",
        type=Path,
        metavar="MODEL",
        help="the .gguf, .safetensors or .onnx to write (default: NETWORK.gguf)",
    )
    digits.add_arguments(parser)
    count: dict[str, Any] = {"type": _common.positive_int, "metavar": "N"}
    add("--epochs", **count, default=30, help="passes over the data (default: %(default)s)")
    add("--batch-size", **count, help=f"images per step (default: {BATCH_SIZE}, or {SAMPLE_BATCH_SIZE} of the sample)")
    add("--physical-batch-size", **count, default=500, help="images in memory at once (default: %(default)s)")
    add("--lr", "--learning-rate", type=_common.positive_float, default=1e-3, help="of AdamW (default: %(default)s)")
    add(
        "--validation-split",
        "--val-split",
        type=_common.fraction,
        default=0.05,
        metavar="SHARE",
        help="the share held out for validation (default: %(default)s)",
    )
    add("--export-graph", type=Path, metavar="FILE", help="also save the network as a .gguf that needs no model code")
    add("--export-batch-size", **count, default=100, help="images that graph takes at once (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="draw the learning curves")
    _common.add_context_options(parser)
    _common.add_checkpoint_options(parser)
    return parser


@_common.command("mnist-train")
def main(argv: _common.Arguments = None) -> None:
    args = digits.parse(_parser(), argv)
    path = args.model or Path(f"{args.architecture}.gguf")
    if path.suffix.lower() not in models.SUFFIXES:
        raise ValueError(f"{path}: the model's name must end in one of {', '.join(models.SUFFIXES)}")
    if models.is_onnx(path):
        _common.require("onnx", "onnx", f"{path}: writing ONNX")
    if args.export_graph:
        if args.export_graph.suffix.lower() != ".gguf":
            raise ValueError(f"{args.export_graph}: a saved graph's name must end in .gguf")
        _common.check_writable(args.export_graph)
    _common.check_distinct(path, args.export_graph, args.plot, args.checkpoint, args.images, args.labels)
    _common.check_writable(path)
    plots.check(args.plot)
    checkpointing = _common.checkpoint_options(args)
    ctx = _common.open_context(args)
    dataset = digits.load(args, "train").dataset()
    if args.validation_split and len(dataset) <= digits.SHARD_SIZE:
        raise ValueError(f"{args.images}: {len(dataset)} images are too few to hold some out; use --validation-split 0")

    network = models.Network(ctx, args.architecture)
    say(f"training {args.architecture} on {len(dataset)} images with the {ctx.backend} backend")
    history = gl.fit(
        ctx,
        network,
        dataset,
        gl.optim.AdamW(args.lr),
        epochs=args.epochs,
        batch_size=args.batch_size or (SAMPLE_BATCH_SIZE if args.uses_sample else BATCH_SIZE),
        physical_batch_size=args.physical_batch_size,
        validation=args.validation_split,
        callbacks=[say],
        **checkpointing,
    )
    if _common.is_first_rank():
        models.save(network, path)
        say(f"saved {path} after {sum(epoch.seconds for epoch in history):.2f} s of training")
        if args.export_graph:
            saved.export(network, args.export_graph, args.export_batch_size)
            say(f"saved the graph as {args.export_graph}")
        if args.plot:
            plots.learning_curves(history, args.plot)


if __name__ == "__main__":
    main()
