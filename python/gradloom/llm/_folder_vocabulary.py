"""A vocabulary in a Hugging Face folder, which gives the ids that its tokenizer.json gives."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._extra import required
from ._vocabulary import TURN_ENDS, Vocabulary, byte_level_bytes, sentencepiece_bytes


def _settings(path: Path) -> dict[str, Any]:
    """Empty for a file that is not there."""
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return settings


def _flattened(step: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if step["type"] != "Sequence":
        yield step
        return
    for inner in next(value for value in step.values() if isinstance(value, list)):
        yield from _flattened(inner)


def steps_of(stage: Any) -> list[dict[str, Any]]:
    """The settings of each step in a tokenizer's normalizer, pre-tokenizer or decoder."""
    return [] if stage is None else list(_flattened(json.loads(stage.__getstate__())))


def _spelling(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) and token else None


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    template: Any = config.get("chat_template") or _settings(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        return next((item.get("template") for item in template if item.get("name") == "default"), None)
    return template or None


class FolderVocabulary(Vocabulary):
    def __init__(self, folder: Path) -> None:
        tokenizers = required("tokenizers")
        if not (path := folder / "tokenizer.json").is_file():
            raise FileNotFoundError(f"{folder} has no tokenizer.json")
        try:
            self.tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The package raises nothing narrower.
            raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        id_of = self.tokenizer.token_to_id

        config = _settings(folder / "special_tokens_map.json") | _settings(folder / "tokenizer_config.json")
        spellings = {name: _spelling(token) for name, token in config.items() if name.endswith("_token")}
        self.named_tokens = {name: token for name, token in spellings.items() if token and id_of(token) is not None}
        self.chat_template = _chat_template(folder, config)
        self._mark_special([*self.named_tokens.values(), *(end for end in TURN_ENDS if id_of(end) is not None)])
        self.added = self.tokenizer.get_added_tokens_decoder()
        self.control_ids = {token.content: i for i, token in self.added.items() if token.special}
        self.size = max(self.tokenizer.get_vocab_size(with_added_tokens=False), max(self.added, default=-1) + 1)

        model = _settings(folder / "config.json") | _settings(folder / "generation_config.json")
        starts, self.declared_ends = self._declared("bos", model), self._declared("eos", model)
        probe = self.tokenizer.encode("a")
        added_first = probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []
        self.bos_id, self.eos_id = next(iter(added_first + starts), None), next(iter(self.declared_ends), None)
        self.adds_bos = bool(added_first)
        self.stop_ids = frozenset([*self.declared_ends, *(i for i in map(id_of, TURN_ENDS) if i is not None)])

        steps = [*steps_of(self.tokenizer.normalizer), *steps_of(self.tokenizer.pre_tokenizer)]
        kinds = {step["type"] for step in [*steps, *steps_of(self.tokenizer.decoder)]}
        self.is_byte_level = "ByteLevel" in kinds
        # A vocabulary of whole words stores no spaces, so each token stands for itself after one.
        self._is_spaced = type(self.tokenizer.model).__name__ == "WordLevel" and self.tokenizer.decoder is None
        self.adds_space = self._is_spaced or any(
            step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps
        )

    def _mark_special(self, spellings: list[str]) -> None:
        special = {token.content for token in self.tokenizer.get_added_tokens_decoder().values() if token.special}
        self.tokenizer.add_special_tokens([token for token in spellings if token not in special])

    def _declared(self, role: str, model: dict[str, Any]) -> list[int]:
        """The tokenizer's own token for the role, and then the model's."""
        named, listed = self.named_tokens.get(f"{role}_token"), model.get(f"{role}_token_id")
        ids = [named and self.tokenizer.token_to_id(named), *(listed if isinstance(listed, list) else [listed])]
        return list(dict.fromkeys(i for i in ids if isinstance(i, int) and 0 <= i < self.size))

    def encode(self, text: str, special: bool) -> list[int]:
        self.tokenizer.encode_special_tokens = not special
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def bytes_of(self, token_id: int) -> bytes:
        # A model may have more rows than its tokenizer has tokens.
        if token_id >= self.size or (token := self.tokenizer.id_to_token(token_id)) is None:
            return b""
        if self._is_spaced:
            return f" {token}".encode()
        if token_id in self.added and (self.is_byte_level or self.added[token_id].special):
            return str(self.added[token_id].content).encode()
        return byte_level_bytes(token) if self.is_byte_level else sentencepiece_bytes(token)
