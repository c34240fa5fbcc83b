"""Finding the spellings of special tokens in text, and hiding them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

ESCAPE = "\ufdd0"  # Unicode keeps this code point for a program's own use.
_ESCAPED = re.compile(f"{ESCAPE}([0-9]{{7}})")


class Spellings:
    """Not one regular expression, which takes long to compile from Gemma's thousands of tokens."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._prefixes = {token[:end] for token in ids for end in range(1, len(token) + 1)}
        self._first = re.compile(f"[{re.escape(''.join({token[:1] for token in ids}))}{ESCAPE}]")

    def _spans(self, text: str) -> Iterator[tuple[int, int]]:
        for match in self._first.finditer(text):
            start, end = match.span()
            while end <= len(text) and text[start:end] in self._prefixes:
                if text[start:end] in self.ids:
                    yield start, end
                end += 1

    def split(self, text: str) -> Iterator[str | int]:
        """The tokens' ids, and the text between them. Of two that overlap the longer wins, as in llama.cpp."""
        taken, spans = bytearray(len(text)), []
        for start, end in sorted(self._spans(text), key=lambda span: -len(text[span[0] : span[1]].encode())):
            if not any(taken[start:end]):
                taken[start:end] = b"\1" * (end - start)
                spans.append((start, end))
        position = 0
        for start, end in sorted(spans):
            if position < start:
                yield text[position:start]
            yield self.ids[text[start:end]]
            position = end
        if position < len(text):
            yield text[position:]

    def escaped(self, text: str) -> str:
        """With the first character of each spelling written as a number, which `unescaped` undoes."""
        starts = {start for start, _ in self._spans(text)}
        return self._first.sub(
            lambda first: f"{ESCAPE}{ord(first[0]):07}" if first.start() in starts or first[0] == ESCAPE else first[0],
            text,
        )


def unescaped(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1])), text)
