"""Reading a file of training data as examples."""

from __future__ import annotations

import codecs
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ._packing import IGNORED, Example as Example, pack as pack
from ._tokenizer import Tokenizer, checked_messages

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ("messages", "prompt", "completion", "text")
_UNLIKE_ANY_REPLY = "\U0010fffd"

# Token ids, and the spans of those that the model is to learn.
Marked = tuple[list[int], list[slice]]


def read_examples(
    path: str | os.PathLike[str], tokenizer: Tokenizer, context: int, window: int | None = None
) -> list[Example]:
    """From JSON Lines of `messages`, of `prompt` and `completion`, or of `text`; or from plain text, which is cut into
    pieces of `window` or else `context` tokens."""
    if context < 1:
        raise ValueError(f"the context must be 1 or more, not {context}")
    path = Path(path)
    if not (text := _text_of(path)).strip():
        raise ValueError(f"{path} is empty")
    if path.suffix.lower() not in _JSON_SUFFIXES and not _starts_with_record(text):
        return _windows(_whole_text(text, tokenizer), tokenizer, window or context)
    examples = []
    for number, line in enumerate(text.split("\n"), 1):  # Not splitlines, which also cuts at U+2028 inside a string.
        if line := line.lstrip("\ufeff").strip():  # Files that were joined have a mark at each seam.
            try:
                examples += [_example(*marked, context) for marked in _marked(_record(line), tokenizer)]
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    return examples


def _text_of(path: Path) -> str:
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{path}, line {line}: it is not valid {encoding.upper()}") from None


def _starts_with_record(text: str) -> bool:
    """Also with a broken one, which must not be learned as plain text."""
    first = text.lstrip().partition("\n")[0]
    return first.startswith("{") and any(f'"{key}"' in first for key in _KEYS)


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one whole JSON object: {error.msg} at column {error.colno}") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a JSON object; the file must have one on each line")
    return {key: value for key, value in record.items() if value is not None}  # Tables write absent fields as null.


def _marked(record: dict[str, Any], tokenizer: Tokenizer) -> list[Marked]:
    match record:
        case {"messages": messages}:
            return list(_chat(checked_messages(messages), tokenizer))
        case {"prompt": list(prompt), "completion": list(completion)}:
            return list(_chat(checked_messages(prompt + completion), tokenizer, len(prompt)))
        case {"prompt": str(prompt), "completion": str(completion)} if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            return list(_chat(messages, tokenizer))
        case {"prompt": str(prompt), "completion": str(completion)}:
            ids = tokenizer.encode(prompt + completion, special=False)
            start = _shared_length(ids, tokenizer.encode(prompt, special=False))
            return [([*ids, _end(tokenizer)], [slice(start, None)])]
        case {"text": str(text)} if "completion" not in record:
            if not text:
                raise ValueError("its 'text' is empty")
            return [(_whole_text(text, tokenizer), [slice(None)])]
    found = ", ".join(f"{key!r} ({type(value).__name__})" for key, value in record.items()) or "nothing"
    raise ValueError(f"a record needs 'messages', or strings as 'prompt' and 'completion' or as 'text'; it has {found}")


def _chat(messages: list[dict[str, Any]], tokenizer: Tokenizer, first: int = 0) -> Iterator[Marked]:
    """Each reply follows just what the model would be given before it. That makes one example, unless the template
    rewrites a turn once another follows: then the reply that is about to be rewritten ends an example."""
    ids: list[int] = []
    replies: list[slice] = []
    for index in range(first, len(messages)):
        if messages[index]["role"] == "assistant":
            longer, start = _through_reply(messages[:index], messages[index], tokenizer)
            if longer[: len(ids)] != ids:
                yield ids, replies
                replies = []
            ids = longer
            replies.append(slice(start, len(ids)))
    if not replies:
        raise ValueError("no message has the role 'assistant', so there is nothing to learn")
    yield ids, replies


def _through_reply(before: list[dict[str, Any]], reply: dict[str, Any], tokenizer: Tokenizer) -> tuple[list[int], int]:
    """The ids up to the token that ends the reply, and where the reply starts."""
    ids = tokenizer.encode_chat([*before, reply], add_generation_prompt=False)
    prompt = tokenizer.encode_chat(before) if before else []
    if prompt and ids[: len(prompt)] == prompt:
        start = len(prompt)
    else:  # The template opens a new reply in one way and writes a finished one in another.
        other = [*before, {"role": "assistant", "content": _UNLIKE_ANY_REPLY}]
        start = _shared_length(ids, tokenizer.encode_chat(other, add_generation_prompt=False))
        if start == len(ids):
            raise ValueError("the model's chat template leaves the reply out")
    end = next((i for i in range(start, len(ids)) if ids[i] in tokenizer.stop_ids), None)
    return [*ids, _end(tokenizer)] if end is None else ids[: end + 1], start


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (i for i, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _end(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is None:
        raise ValueError("the model's vocabulary has no token to end a text with")
    return tokenizer.eos_id


def _whole_text(text: str, tokenizer: Tokenizer) -> list[int]:
    """With one BOS and one EOS, also if the text spells them itself."""
    ids = tokenizer.encode(text)
    if tokenizer.adds_bos and ids[1:2] == ids[:1]:
        del ids[0]
    if not ids or ids[-1] not in tokenizer.stop_ids:
        ids.append(_end(tokenizer))
    return ids


def _example(ids: list[int], counted: list[slice], context: int) -> Example:
    if len(ids) > context:
        raise ValueError(f"the example has {len(ids)} tokens, and the context is {context}")
    if len(ids) < 2:
        raise ValueError("the example has nothing to learn")
    tokens, labels = np.array(ids, np.int32), np.full(len(ids), IGNORED, np.int32)
    for span in counted:
        labels[span] = tokens[span]
    return Example(tokens[:-1], labels[1:])


def _windows(ids: list[int], tokenizer: Tokenizer, context: int) -> list[Example]:
    """Every token but the first is a label once."""
    stream, windows = np.array(ids, np.int32), []
    for start in range(0, len(stream) - 1, context):
        window = stream[start : start + context + 1]
        tokens = window[:-1].copy()
        if tokenizer.adds_bos and tokenizer.bos_id is not None:  # Such a model has never seen a context without it.
            tokens[0] = tokenizer.bos_id
        windows.append(Example(tokens, window[1:]))
    return windows
