"""From a text file to windows of character numbers."""

from __future__ import annotations

import io
import unicodedata
from typing import BinaryIO

import gradloom as gl
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

VALIDATION_SHARE = 0.05
# A short text is cut into overlapping windows, so that an epoch still has this many where it can.
MIN_WINDOWS = 3200

Numbers = NDArray[np.int32]


def read_text(stream: BinaryIO, name: str) -> str:
    """The same text, whatever its line ends, byte-order mark and way of composing accents."""
    try:
        text = io.TextIOWrapper(stream, "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        byte = error.object[error.start]
        raise ValueError(f"{name}: not UTF-8 text (byte {byte:#04x} on line {line}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name}: not UTF-8 text (it holds NUL bytes, as UTF-16 does); save it as UTF-8")
    return unicodedata.normalize("NFC", text)


class Alphabet:
    """Numbers the distinct characters of a text in order."""

    def __init__(self, text: str) -> None:
        self.characters = "".join(sorted(set(text)))
        self._numbers = {character: number for number, character in enumerate(self.characters)}

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> Numbers:
        """Raises KeyError with the first character that is not in the alphabet."""
        return np.fromiter(map(self._numbers.__getitem__, text), np.int32, len(text))

    def decode(self, numbers: list[int]) -> str:
        return "".join(self.characters[number] for number in numbers)


def _windows(numbers: Numbers, window: int, hop: int) -> gl.Dataset:
    """Views of `numbers`, so they take no memory. The target of each character is the next one."""
    return gl.Dataset(sliding_window_view(numbers[:-1], window)[::hop], sliding_window_view(numbers[1:], window)[::hop])


def split_into_windows(numbers: Numbers, window: int, name: str) -> tuple[gl.Dataset, gl.Dataset]:
    """The training set, and a validation set from the end of the text."""
    if len(numbers) < (needed := 2 * (window + 1)):
        raise ValueError(
            f"{name}: the text is too short: it has {len(numbers)} characters, and windows of {window} need {needed}"
        )
    border = len(numbers) - max(round(VALIDATION_SHARE * len(numbers)), window + 1)
    hop = min(max(border // MIN_WINDOWS, 1), window)
    return _windows(numbers[:border], window, hop), _windows(numbers[border:], window, window)
