"""Trains an LSTM to predict the next character of a UTF-8 text, and writes samples in its manner."""

from __future__ import annotations

import argparse
import io
import math
import sys
import unicodedata
from collections.abc import Callable
from pathlib import Path

import gradloom as gl

from .. import _common, _glow
from .model import CharLSTM, sample
from .text import Alphabet, read_text, split_into_windows

EPOCHS = 4
ARCHITECTURE, ALPHABET_KEY = "char-lstm", "char-lstm.alphabet"


def _parse(argv: _common.Arguments) -> argparse.Namespace:
    parser = _common.Parser(prog="char-rnn", description=__doc__)
    add, count = parser.add_argument, _common.positive_int
    add("file", nargs="?", metavar="FILE", help="the text; - or nothing reads standard input")
    add("--epochs", type=count, metavar="N", help=f"passes over the text (default: {EPOCHS}, or what --steps needs)")
    add("--steps", type=count, metavar="N", help="stop after this many optimizer steps")
    add("--chars", type=_common.non_negative_int, default=200, metavar="N", help="a sample's length (default: 200)")
    add("--prompt", default="", metavar="TEXT", help="what samples continue (default: the text's first character)")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest character (default: 0.8)")
    add("--optimizer", type=str.lower, choices=("adamw", "sgd"), default="adamw", help="(default: %(default)s)")
    add("--lr", type=_common.positive_float, metavar="RATE", help="(default: 0.003 for AdamW, 0.05 for SGD)")
    add("--batch-size", type=count, default=32, metavar="N", help="windows per step (default: %(default)s)")
    add("--window", type=count, default=50, metavar="N", help="characters per window (default: %(default)s)")
    add("--hidden", type=count, default=256, metavar="N", help="a new LSTM's units (default: %(default)s)")
    add("--load", type=Path, metavar="MODEL", help="start from what --output saved; with no FILE, only write a sample")
    add("--output", "-o", type=Path, metavar="FILE", help="save the model as .gguf, .safetensors or .npz")
    _common.add_context_options(parser)
    _common.add_checkpoint_options(parser)
    args = parser.parse_args(argv)
    if not 0 <= args.temperature < math.inf:
        parser.error(f"argument --temperature: expected a number of at least 0, not {args.temperature}")
    if args.load and args.file is None:
        if args.epochs or args.steps or args.output or args.checkpoint:
            parser.error("to train a loaded model further, give a text file, or - for standard input")
        return args
    if Path(args.file or "").suffix.lower() in _glow.SUFFIXES:
        parser.error(f"FILE is the text to learn; to use a saved model, give --load {args.file}")
    if args.file in (None, "-") and gl.training.world_size() > 1:
        parser.error("under mpiexec the text must be a file, as only one rank gets standard input")
    if args.file is None and sys.stdin.isatty():
        parser.error("give a text file, or pipe text in")
    return args


def _read(file: str | None) -> tuple[str, str]:
    """The text, and what to call it in messages."""
    if file is None or file == "-":
        return read_text(sys.stdin.buffer, "standard input"), "standard input"
    with open(file, "rb") as stream:
        return read_text(stream, file), file


def _load(ctx: gl.Context, path: Path) -> tuple[CharLSTM, Alphabet]:
    weights = _glow.read_model(path, ARCHITECTURE)
    characters, head = weights.metadata.get(ALPHABET_KEY), weights.get("head.weight")
    if not isinstance(characters, str) or not characters or head is None or head.ndim != 2:
        raise ValueError(f"{path}: the model lacks its {ALPHABET_KEY} or its head.weight")
    alphabet = Alphabet(characters)
    model = CharLSTM(ctx, len(alphabet), head.shape[1])
    _glow.set_weights(model, weights, path)
    return model, alphabet


def _sampler(
    args: argparse.Namespace, model: CharLSTM, alphabet: Alphabet, start: str, source: object
) -> Callable[[int], str]:
    """Checks the prompt now, and gives a function from the step count to a sample."""
    prompt = unicodedata.normalize("NFC", args.prompt) or start
    try:
        numbers = alphabet.encode(prompt).tolist()
    except KeyError as error:
        raise ValueError(f"{source}: the prompt has the character {error}, which is not in the text") from None
    return lambda step: prompt + alphabet.decode(sample(model, numbers, args.chars, args.temperature, args.seed + step))


def _optimizer(args: argparse.Namespace) -> gl.optim.Optimizer:
    return gl.optim.SGD(args.lr or 0.05, momentum=0.9) if args.optimizer == "sgd" else gl.optim.AdamW(args.lr or 3e-3)


@_common.command("char-rnn")
def main(argv: _common.Arguments = None) -> None:
    args = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Samples are UTF-8 like the text, whatever the locale.
    if args.output:
        _glow.check_output(args.output, args.checkpoint)
    checkpoint = _common.checkpoint_options(args)
    ctx = _common.open_context(args)
    if args.load and args.file is None:
        model, alphabet = _load(ctx, args.load)
        # The alphabet is sorted, so this is usually a line end or a space.
        _common.say(_sampler(args, model, alphabet, alphabet.characters[0], args.load)(0))
        return
    text, name = _read(args.file)
    alphabet = Alphabet(text)
    if args.load:
        model, known = _load(ctx, args.load)
        if unknown := set(alphabet.characters) - set(known.characters):
            raise ValueError(f"{name}: it has the character {min(unknown)!r}, which {args.load} never saw")
        alphabet = known
    training, validation = split_into_windows(alphabet.encode(text), args.window, name)
    if not args.load:
        model = CharLSTM(ctx, len(alphabet), args.hidden)
    write_sample = _sampler(args, model, alphabet, text[0], args.load or name)

    _common.note(
        f"{len(text)} characters of {len(alphabet)} kinds, {len(training)} windows per epoch, on {ctx.backend}"
    )
    reported = []

    def report(epoch: gl.training.Progress | gl.training.Epoch) -> None:
        assert epoch.validation
        reported.append(epoch.epoch)
        losses = f"train_loss={epoch.train.loss:.4f} val_loss={epoch.validation.loss:.4f}"
        _common.say(f"epoch {epoch.epoch}, step {epoch.step}: {losses} ({epoch.seconds:.2f} s)")
        if args.chars and _common.is_first_rank():
            _common.say(f"{write_sample(epoch.step)}\n")

    history = gl.fit(
        ctx,
        model,
        training,
        _optimizer(args),
        epochs=args.epochs or (None if args.steps else EPOCHS),
        steps=args.steps,
        batch_size=args.batch_size,
        validation=validation,
        callbacks=[report],
        **checkpoint,
    )
    if history and not reported:  # The checkpoint was of a finished run, so this only samples from it.
        report(history[-1])
    if args.output and _common.is_first_rank():
        metadata = {"general.architecture": ARCHITECTURE, ALPHABET_KEY: alphabet.characters}
        gl.save(args.output, dict(model.named_parameters()), metadata)
        _common.note(f"saved {args.output}")


if __name__ == "__main__":
    main()
