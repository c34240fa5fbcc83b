"""A vocabulary in GGUF metadata, which gives the ids that llama.cpp gives.

The `tokenizers` package finds the words, but does not merge them: its BPE model takes a copy of the vocabulary that
costs more time and memory than the rest of a start, and it has no use for SentencePiece's scores."""

from __future__ import annotations

import heapq
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, cast

import numpy as np

from ._spellings import Spellings
from ._splitting import SPLITTINGS, splitter
from ._string_index import StringIndex
from ._vocabulary import TURN_ENDS, TokenType, Vocabulary, byte_level_bytes, sentencepiece_bytes

_PREFIX = "tokenizer.ggml."
_REMEMBERED_WORDS = 2**15
_REMEMBERED_PASSAGES, _LONG_PASSAGE = 128, 2**14
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")


def _merged(word: str, rank_of: Callable[[str, str], float | None]) -> list[str]:
    """Starting from characters, joins the neighbours of the lowest rank, leftmost first, until no pair has a rank."""
    parts = [*word, ""]  # Each is kept at the index where it starts. The last also serves as the one before the first.
    before = list(range(-1, len(word)))
    queue: list[tuple[float, int, int]] = []

    def offer(left: int, right: int) -> None:
        if parts[left] and parts[right] and (rank := rank_of(parts[left], parts[right])) is not None:
            heapq.heappush(queue, (rank, left, right + len(parts[right])))

    for left in range(len(word) - 1):
        offer(left, left + 1)
    while queue:
        _, left, end = heapq.heappop(queue)
        if parts[left] and (right := left + len(parts[left])) < end == right + len(parts[right]):
            parts[left], parts[right], before[end] = word[left:end], "", left
            offer(before[left], left)
            offer(left, end)
    return [part for part in parts if part]


def _strings(metadata: Mapping[str, Any], name: str) -> list[str]:
    value = metadata.get(_PREFIX + name)
    if not isinstance(value, list) or (value and not isinstance(value[0], str)):
        raise ValueError(f"{_PREFIX}{name} is {'missing' if value is None else 'not a list of strings'}")
    return value


class GgufVocabulary(Vocabulary):
    def __init__(self, metadata: Mapping[str, Any], default_ids: Mapping[str, int], adds_bos: bool) -> None:
        self._tokens = _strings(metadata, "tokens")
        self.size = len(self._tokens)
        self._id_of = StringIndex(self._tokens).find
        self._types = self._per_token(metadata, "token_type", TokenType.NORMAL)

        roles = ("bos", "eos", "eot", "eom", "unknown", "padding")
        named = {role: self._named_id(metadata, role, default_ids.get(role)) for role in roles}
        self.bos_id, self.eos_id, self._unknown_id = named["bos"], named["eos"], named["unknown"]
        self.adds_bos = bool(metadata.get(_PREFIX + "add_bos_token", adds_bos)) and self.bos_id is not None
        turn_ends = [i for i in map(self._id_of, TURN_ENDS) if i is not None]
        ends = [named["eos"], named["eot"], named["eom"], *turn_ends]
        self.stop_ids = frozenset(end for end in ends if end is not None)
        self._types[turn_ends] = TokenType.CONTROL

        self._user_ids = self._of_types(TokenType.USER_DEFINED)
        self.control_ids = self._of_types(TokenType.CONTROL, TokenType.UNKNOWN)
        self.chat_template = metadata.get("tokenizer.chat_template")
        names = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
        self.named_tokens = {name: self._tokens[i] for name, role in names.items() if (i := named[role]) is not None}
        self._word_ids = lru_cache(_REMEMBERED_WORDS)(self._encode_word)
        self._passage_ids = lru_cache(_REMEMBERED_PASSAGES)(self._encode_passage)  # Each turn repeats those before it.
        # Phi-3's tokens take the white space after them, which only the model's name tells.
        is_phi3 = re.search("phi-?3", str(metadata.get("general.name")).lower())
        self._stripping = {i for token, i in self._all.ids.items() if token not in _PHI3_PLAIN} if is_phi3 else set()

    def _per_token(self, metadata: Mapping[str, Any], name: str, default: float) -> np.ndarray[Any, Any]:
        values = np.array(metadata[_PREFIX + name]) if _PREFIX + name in metadata else np.full(self.size, default)
        if values.ndim != 1 or len(values) < self.size or values.dtype.kind not in "iuf":
            raise ValueError(f"{_PREFIX}{name} must have a number for each of the {self.size:,} tokens")
        return values[: self.size]

    def _named_id(self, metadata: Mapping[str, Any], role: str, default: int | None) -> int | None:
        if (value := metadata.get(key := f"{_PREFIX}{role}_token_id")) is None:
            return default if default is not None and default < self.size else None
        if not isinstance(value, int | np.integer):
            raise ValueError(f"{key} is {value!r}, not an integer")
        return int(value) if 0 <= value < self.size else None  # Some files write "none" as -1.

    def _of_types(self, *types: TokenType) -> dict[str, int]:
        ids = np.flatnonzero(np.any([self._types == kind for kind in types], axis=0)).tolist()
        return {self._tokens[i]: i for i in ids}

    @cached_property
    def _all(self) -> Spellings:
        return Spellings(self._user_ids | self.control_ids)

    @cached_property
    def _user_defined(self) -> Spellings:
        return Spellings(self._user_ids)

    def encode(self, text: str, special: bool) -> list[int]:
        ids: list[int] = []
        for part in (self._all if special else self._user_defined).split(text):
            if isinstance(part, int):
                ids.append(part)
            elif part := part.lstrip(" \t\n\v\f\r") if ids and ids[-1] in self._stripping else part:
                ids += self._passage_ids(part) if len(part) < _LONG_PASSAGE else self._encode_passage(part)
        return ids

    def _encode_passage(self, text: str) -> list[int]:
        return list(chain.from_iterable(map(self._word_ids, self._words(text))))

    def bytes_of(self, token_id: int) -> bytes:
        if token_id >= self.size:
            raise ValueError(f"the token id {token_id} is beyond the vocabulary of {self.size:,}")
        token = self._tokens[token_id]
        if token in self.control_ids or token in self._user_ids:
            return token.encode("utf-8", "surrogateescape")
        return b"" if self._types[token_id] == TokenType.UNUSED else self._ordinary_bytes(token)

    @abstractmethod
    def _words(self, text: str) -> Iterable[str]: ...

    @abstractmethod
    def _encode_word(self, word: str) -> list[int]: ...

    @abstractmethod
    def _ordinary_bytes(self, token: str) -> bytes: ...


class _ByteLevel(GgufVocabulary):
    adds_space = False

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        name = metadata.get(_PREFIX + "pre") or "default"
        if not isinstance(name, str) or name not in SPLITTINGS:
            raise ValueError(f"{_PREFIX}pre is {name!r}, and the known ones are {', '.join(sorted(SPLITTINGS))}")
        self._splitting = SPLITTINGS[name]
        super().__init__(metadata, {}, self._splitting.adds_bos)
        self._rank_of = StringIndex(_strings(metadata, "merges")).find

    @cached_property
    def _splitter(self) -> Callable[[str], Iterable[str]]:
        return splitter(self._splitting)

    def _words(self, text: str) -> Iterable[str]:
        return self._splitter(text)

    def _encode_word(self, word: str) -> list[int]:
        if self._splitting.keeps_whole_words and (whole := self._id_of(word)) is not None:
            return [whole]
        parts = _merged(word, lambda left, right: self._rank_of(f"{left} {right}"))
        return [i for i in map(self._id_of, parts) if i is not None]  # A vocabulary may lack some rare bytes.

    def _ordinary_bytes(self, token: str) -> bytes:
        return byte_level_bytes(token)


class _SentencePiece(GgufVocabulary):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata, {"unknown": 0, "bos": 1, "eos": 2}, adds_bos=True)
        self.adds_space = bool(metadata.get(_PREFIX + "add_space_prefix", True))
        self._ranks = (-self._per_token(metadata, "scores", 0).astype(np.float32)).data
        # SentencePiece knows no words, but nothing merges across a space that no token has after the same character.
        joining = {token[i - 1] for token in self._tokens if token.rfind("▁") > 0 for i in _inner_spaces(token)}
        self._cut = re.compile(f"(?<=[^▁{re.escape(''.join(joining))}])(?=▁)")

    def _words(self, text: str) -> Iterable[str]:
        return self._cut.split((" " * self.adds_space + text).replace(" ", "▁"))

    def _rank(self, left: str, right: str) -> float | None:
        return None if (joined := self._id_of(left + right)) is None else self._ranks[joined]

    def _encode_word(self, word: str) -> list[int]:
        ids = []
        for part in _merged(word, self._rank):
            found = [self._id_of(part)]
            if found == [None]:
                found = [self._id_of(f"<0x{byte:02X}>") for byte in part.encode()]
            if None not in found:
                ids += cast(list[int], found)
            elif self._unknown_id is None:
                raise ValueError(f"the vocabulary has no token for {part!r}")
            else:
                ids.append(self._unknown_id)
        return ids

    def _ordinary_bytes(self, token: str) -> bytes:
        return sentencepiece_bytes(token)


def _inner_spaces(token: str) -> list[int]:
    return [index for index in range(1, len(token)) if token[index] == "▁"]


def vocabulary_of(metadata: Mapping[str, Any]) -> Vocabulary:
    model = metadata.get(_PREFIX + "model")
    if model not in ("gpt2", "llama"):
        found = "missing" if model is None else repr(model)
        raise ValueError(f"{_PREFIX}model is {found}, and the known tokenizers are 'gpt2' and 'llama'")
    return _ByteLevel(metadata) if model == "gpt2" else _SentencePiece(metadata)
