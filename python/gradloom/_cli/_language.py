"""The commands that run a language model."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._files import naming
from .._frontend import Context
from ._output import complain

if TYPE_CHECKING:
    from ..llm import LanguageModel, Session

Messages = list[dict[str, str]]
_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed", "stop")


def _load(arguments: argparse.Namespace) -> LanguageModel:
    from .. import llm

    ctx = Context(arguments.backend, arguments.threads, fast_math=not arguments.exact)
    return llm.load(ctx, arguments.model, arguments.adapter, arguments.context)


def _pipe_utf8() -> None:
    """Windows would give pipes and files a code page that lacks most of what a model can write."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty() and stream.encoding.lower() != "utf-8":
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def _opening(arguments: argparse.Namespace) -> Messages:
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


def _printed_reply(
    model: LanguageModel, session: Session, prompt: str | Messages, arguments: argparse.Namespace
) -> Iterator[str]:
    options = {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
    for piece in model.generate(prompt, session=session, **options):
        print(piece, end="", flush=True)
        yield piece
    print(flush=True)
    if session.position == session.context_length:
        complain(f"the context of {session.context_length} tokens is full")


def _generate(arguments: argparse.Namespace) -> None:
    _pipe_utf8()
    model, prompt = _load(arguments), sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if arguments.chat or arguments.system is not None:
        prompt = [*_opening(arguments), {"role": "user", "content": prompt}]
    list(_printed_reply(model, model.session(), prompt, arguments))


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _chat(arguments: argparse.Namespace) -> None:
    _pipe_utf8()
    model, messages = _load(arguments), _opening(arguments)
    model.tokenizer.encode_chat([*messages, {"role": "user", "content": ""}])  # Fails before anything is typed.
    session = model.session()
    for line in _typed_lines():
        asked, pieces = [*messages, {"role": "user", "content": line}], []
        try:
            for piece in _printed_reply(model, session, asked, arguments):
                pieces.append(piece)
        except (KeyboardInterrupt, ValueError) as error:
            if not sys.stdin.isatty():
                raise
            if isinstance(error, ValueError):  # Such as a message that is too long. The talk so far is kept.
                complain(error)
                continue
            print()
        messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
    if sys.stdin.isatty():
        print(file=sys.stderr)


def _perplexity(arguments: argparse.Namespace) -> None:
    from ..llm import perplexities

    with naming(arguments.text):
        text = Path(arguments.text).read_bytes().decode().removesuffix("\n")  # llama.cpp drops it too.
    for chunk, value in enumerate(perplexities(_load(arguments), text, arguments.context, arguments.chunks), 1):
        print(f"[{chunk}] {value:.4f}", file=sys.stderr)
    print(f"perplexity={value:.3f}")


def add_commands(command: Callable[[str, Callable[[argparse.Namespace], None], str], argparse.ArgumentParser]) -> None:
    generate = command("generate", _generate, "continue a text, or answer one message")
    chat = command("chat", _chat, "talk with a language model, one message a line")
    perplexity = command("perplexity", _perplexity, "measure how well a language model predicts a text")
    for parser in (generate, chat, perplexity):
        parser.add_argument("model", metavar="MODEL", help="a .gguf file, or a Hugging Face folder or name")
        parser.add_argument("--adapter", metavar="FILE", help="a GGUF adapter or a peft folder")
        parser.add_argument("--backend", default="cpu", help="cpu (the default), reference, cuda or cuda:N")
        parser.add_argument("--threads", type=int, help="default: the cores that this process may use")
        parser.add_argument("--exact", action="store_true", help="keep activations and the cache in float32")

    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    generate.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    for parser in (generate, chat):
        parser.add_argument("--system", metavar="TEXT", help="a system message to start the chat with")
        parser.add_argument("--context", type=int, metavar="N", help="the most tokens in all; default: the model's")
        parser.add_argument("--max-tokens", type=int, metavar="N", help="the longest reply; default: no limit")
        parser.add_argument("--temperature", type=float, metavar="T", help="0 takes the likeliest token; default: 0.8")
        parser.add_argument("--top-k", type=int, metavar="K", help="0 keeps all tokens; default: 40")
        parser.add_argument("--top-p", type=float, metavar="P", help="default: 0.95")
        parser.add_argument("--min-p", type=float, metavar="P", help="default: 0.05")
        parser.add_argument("--repeat-penalty", type=float, metavar="X", help="default: 1, which is none")
        parser.add_argument("--seed", type=int, metavar="N", help="default: another on each run")
        parser.add_argument("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")

    perplexity.add_argument("text", metavar="TEXT", help="a UTF-8 file")
    perplexity.add_argument("--context", type=int, default=512, metavar="N", help="tokens in a chunk; default: 512")
    perplexity.add_argument("--chunks", type=int, metavar="N", help="default: as many as the text has")
