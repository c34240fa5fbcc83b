"""What the commands share: errors, options, printing and downloads."""

from __future__ import annotations

import argparse
import errno
import functools
import importlib.util
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import gradloom as gl

Arguments = Sequence[str] | None

_USER_ERRORS = (OSError, ValueError, IndexError, MemoryError, FloatingPointError, RuntimeError, ImportError)


class Parser(argparse.ArgumentParser):
    """Reports a bad argument in one line."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def command(name: str) -> Callable[[Callable[[Arguments], None]], Callable[..., None]]:
    """Makes `main(argv)` a command: bad input ends it with one line on standard error and a non-zero status."""

    def decorate(main: Callable[[Arguments], None]) -> Callable[..., None]:
        @functools.wraps(main)
        def run(argv: Arguments = None) -> None:
            rank = 0
            try:
                rank = gl.training.rank()
                main(argv)
            except KeyboardInterrupt:
                _fail(rank, f"{name}: interrupted", 128 + signal.SIGINT)
            except BrokenPipeError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit.
                _fail(rank, "", 141)  # As if by SIGPIPE, which Windows lacks.
            except _USER_ERRORS as error:
                _fail(rank, f"{name}: error: {_one_line(error)}", 1)

        return run

    return decorate


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__


def _fail(rank: int, message: str, status: int) -> NoReturn:
    if rank > 0:
        time.sleep(1)  # If rank 0 has the same error, it reports it and ends the job meanwhile.
    if message:
        print(f"rank {rank}: {message}" if rank else message, file=sys.stderr, flush=True)
    gl.training.fail_job(status)
    raise SystemExit(status)


def is_first_rank() -> bool:
    """Whether this process is the one that prints and saves."""
    return gl.training.rank() == 0


def say(*values: object, end: str = "\n") -> None:
    """Prints a result on standard output, once per job."""
    if is_first_rank():
        print(*values, end=end, flush=True)


def note(*values: object) -> None:
    """Prints a remark on standard error, once per job."""
    if is_first_rank():
        print(*values, file=sys.stderr, flush=True)


def _number(kind: type, wanted: str, is_valid: Callable[[float], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return parse


positive_int = _number(int, "a whole number of at least 1", lambda value: value >= 1)
non_negative_int = _number(int, "a whole number of at least 0", lambda value: value >= 0)
positive_float = _number(float, "a number above 0", lambda value: 0 < value < math.inf)
fraction = _number(float, "a number from 0 to below 1", lambda value: 0 <= value < 1)


def add_context_options(parser: argparse.ArgumentParser) -> None:
    """--backend, --threads, --seed and the tuner's options, for `open_context`."""
    parser.add_argument("--backend", default="cpu", help="cpu (the default), reference, cuda or cuda:N")
    parser.add_argument("--threads", type=positive_int, metavar="N", help="CPU threads (default: the usable cores)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="seeds weights and shuffling (default: 0)")
    parser.add_argument(
        "--enable-tuner", action="store_true", help="time the ways to run each product, and use the best"
    )
    parser.add_argument(
        "--tuner-mode",
        type=str.lower,
        choices=("rapid", "normal", "exhaustive"),
        help="how long to search (default: normal)",
    )
    parser.add_argument(
        "--tuner-file", type=Path, metavar="FILE", help="use the winners here; --enable-tuner adds to them"
    )


def open_context(args: argparse.Namespace, fast_math: bool = False) -> gl.Context:
    """Under MPI, plain "cuda" gives each rank on a host a GPU of its own."""
    backend = f"cuda:{gl.training.local_rank()}" if args.backend.lower() == "cuda" else args.backend
    if args.tuner_mode and not args.enable_tuner:
        note("--tuner-mode has no effect without --enable-tuner")
    for name, value in vars(args).items():
        if name != "tuner_file" and isinstance(value, Path):
            check_distinct(args.tuner_file, value)
    tune = (args.tuner_mode or "normal") if args.enable_tuner else None
    return gl.Context(backend, args.threads, args.seed, fast_math, tune, args.tuner_file)


def add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    """--checkpoint, --checkpoint-every, --resume and --debug, for `checkpoint_options`."""
    parser.add_argument(
        "--checkpoint", type=Path, metavar="FILE", help="save the run here each epoch and minute, and when interrupted"
    )
    parser.add_argument("--checkpoint-every", type=positive_int, metavar="N", help="save each N steps, not each minute")
    parser.add_argument("--resume", action="store_true", help="continue from the checkpoint")
    parser.add_argument("--debug", action="store_true", help="run slowly, and name the first tensor that holds a NaN")


def checkpoint_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for `gl.fit`. Call it early, as it checks the path."""
    if args.checkpoint is None:
        if args.resume or args.checkpoint_every:
            raise ValueError(f"{'--resume' if args.resume else '--checkpoint-every'} needs --checkpoint FILE")
    else:
        check_writable(args.checkpoint)
        if args.resume:
            exists = args.checkpoint.exists()
            note(f"resuming from {args.checkpoint}" if exists else f"no {args.checkpoint} yet: starting afresh")
        elif args.checkpoint.exists():
            note(f"{args.checkpoint} will be replaced; --resume would continue from it")
    return {name: getattr(args, name) for name in ("checkpoint", "checkpoint_every", "resume", "debug")}


def check_writable(path: str | os.PathLike[str]) -> None:
    """Fails now if saving to `path` would fail later. An existing file is not touched."""
    if not is_first_rank():
        return
    target = Path(os.path.realpath(path))
    try:
        if target.is_dir():
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if target.exists() and not target.is_file():
            raise OSError(errno.EINVAL, "Not a regular file")
        if target.exists() and not os.access(target, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise OSError(error.errno, f"cannot write here: {error.strerror}", str(path)) from None


def check_distinct(*paths: Path | None) -> None:
    """Refuses one file in two roles, where writing one would destroy the other."""
    seen = set()
    for path in filter(None, paths):
        if os.path.realpath(path) in seen:
            raise ValueError(f"{path}: the same file is given for two different things")
        seen.add(os.path.realpath(path))


def require(module: str, extra: str, purpose: str) -> None:
    """Fails now if an optional package would be missing later."""
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"{purpose} needs {module}: pip install 'gradloom[{extra}]'")


def cache_folder(name: str) -> Path:
    """Where downloads of the data set `name` are kept."""
    import pooch

    return Path(os.environ.get("GRADLOOM_CACHE") or pooch.os_cache("gradloom")) / name


def download(url: str, checksum: str, folder: str | os.PathLike[str]) -> Path:
    """The file at `url`, fetched into `folder` unless it is there. `checksum` is a SHA-256, or such as "md5:..."."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    name = url.rpartition("/")[2]
    shows_bar = is_first_rank() and sys.stderr.isatty()
    try:
        return Path(pooch.retrieve(url, checksum, name, folder, progressbar=shows_bar))
    except ValueError as error:
        cause = "its checksum is wrong, so it was discarded" if "hash" in str(error) else _one_line(error)
        raise ValueError(f"{url}: {cause}") from None
    except OSError as error:
        raise OSError(f"{url}: the download failed: {_one_line(error)}") from None
