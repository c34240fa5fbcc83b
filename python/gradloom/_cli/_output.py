"""What the commands share in writing to a terminal."""

from __future__ import annotations

import sys


def printable(text: str) -> str:
    """Text from a file, with the characters that would steer a terminal escaped."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def complain(error: object) -> None:
    if isinstance(error, OSError) and error.filename is not None:
        error = f"{error.filename}: {error.strerror}"
    print(f"gradloom: {printable(str(error) or type(error).__name__)}", file=sys.stderr)
