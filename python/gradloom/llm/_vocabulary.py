"""What a Tokenizer needs to know of a vocabulary, wherever that is stored."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from enum import IntEnum

# Files often name only one end of text, though their model ends its turn with another.
TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"),
    *("<|end_of_text|>", "<EOT>", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
)
BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a visible Latin-1 character as itself, and the other bytes as the characters after those.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {256 + index: byte for index, byte in enumerate(_INVISIBLE)}


class TokenType(IntEnum):
    """GGUF's. The gguf package has them too, but is slow to import."""

    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6


class Vocabulary(ABC):
    size: int
    control_ids: dict[str, int]  # The tokens that give a text its structure, by their spelling.
    bos_id: int | None
    eos_id: int | None
    stop_ids: frozenset[int]
    adds_bos: bool
    adds_space: bool  # Before the first word.
    chat_template: str | None
    named_tokens: dict[str, str]  # For the template: "bos_token" and the like.

    @abstractmethod
    def encode(self, text: str, special: bool) -> list[int]:
        """With no BOS. The spelling of a control token is that token only if `special`."""

    @abstractmethod
    def bytes_of(self, token_id: int) -> bytes: ...


def byte_level_bytes(token: str) -> bytes:
    try:
        return token.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:  # Someone added it as plain text.
        return token.encode("utf-8", "surrogateescape")


def sentencepiece_bytes(token: str) -> bytes:
    if byte := BYTE_TOKEN.fullmatch(token):
        return bytes.fromhex(byte[1])
    return token.replace("▁", " ").encode("utf-8", "surrogateescape")
