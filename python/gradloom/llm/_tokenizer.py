"""Text and chats to token ids, and back."""

from __future__ import annotations

import codecs
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._extra import required
from ._folder_vocabulary import FolderVocabulary
from ._gguf_vocabulary import vocabulary_of
from ._spellings import ESCAPE, Spellings, unescaped
from ._vocabulary import Vocabulary
from ._vocabulary_conversion import gguf_metadata_of_folder as gguf_metadata_of_folder

if TYPE_CHECKING:
    from ._chat_template import ChatTemplate

Message = Mapping[str, Any]


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"the text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text is not valid Unicode: it has the lone surrogate {text[error.start]!r}") from None
    return text


def checked_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Each with its content as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("the messages must be a list of one or more, each with a 'role' and a 'content'")
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} has no 'role'")
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise ValueError(f"message {number} has no text as its 'content'")
        checked.append({**message, "content": content})
    return checked


class Tokenizer:
    """A model's tokenizer. `stop_ids` holds every token that ends a turn or a text."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.bos_id, self.eos_id, self.stop_ids = vocabulary.bos_id, vocabulary.eos_id, vocabulary.stop_ids
        self.adds_bos, self.chat_template = vocabulary.adds_bos, vocabulary.chat_template

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any]) -> Tokenizer:
        return cls(vocabulary_of(metadata))

    @classmethod
    def from_folder(cls, path: str | os.PathLike[str]) -> Tokenizer:
        return cls(FolderVocabulary(Path(path)))

    def __len__(self) -> int:
        return self._vocabulary.size

    def encode(self, text: str, bos: bool | None = None, special: bool = True) -> list[int]:
        """With BOS if `bos`, or by default if the model asks for it. Unless `special`, the spelling of a control token
        is ordinary text."""
        ids = self._vocabulary.encode(_checked_text(text), special)
        if not (self.adds_bos if bos is None else bos):
            return ids
        if self.bos_id is None:
            raise ValueError("this vocabulary has no BOS token")
        return [self.bos_id, *ids]

    def encode_chat(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> list[int]:
        """The messages in the model's chat template. Only the template can give control tokens."""
        text = _checked_text(self._template.render(self._escaped(checked_messages(messages)), add_generation_prompt))
        if ESCAPE in text:
            ids = []
            for part in self._control.split(text):
                ids += [part] if isinstance(part, int) else self._vocabulary.encode(unescaped(part), special=False)
        else:
            ids = self._vocabulary.encode(text, special=True)
        return [self.bos_id, *ids] if self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id] else ids

    def decode(self, ids: Iterable[int], special: bool = True, continues: bool = False) -> str:
        """The text, without the BOS and the space that `encode` puts first, unless the ids `continues` another text.
        Control tokens are spelled out if `special`. Bytes that are not UTF-8 give U+FFFD."""
        return "".join(self.stream(ids, special, continues))

    def stream(self, ids: Iterable[int], special: bool = True, continues: bool = False) -> Iterator[str]:
        """What `decode` gives, in pieces, each as soon as its characters are whole."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        skipped = set() if special else set(self._vocabulary.control_ids.values())
        strips_space = self._vocabulary.adds_space and not continues
        for position, token_id in enumerate(map(operator.index, ids)):
            if token_id < 0:
                raise ValueError(f"the token id {token_id} is negative")
            if token_id in skipped or (position == 0 and not continues and self.adds_bos and token_id == self.bos_id):
                continue
            data = self._vocabulary.bytes_of(token_id)
            if data and strips_space:
                data, strips_space = data.removeprefix(b" "), False
            if piece := decoder.decode(data):
                yield piece
        if piece := decoder.decode(b"", final=True):
            yield piece

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.chat_template or not isinstance(self.chat_template, str):
            raise ValueError("this model has no chat template, so it takes plain text and not messages")
        required("jinja2")
        from ._chat_template import ChatTemplate

        return ChatTemplate(self.chat_template, self._vocabulary.named_tokens)

    @cached_property
    def _control(self) -> Spellings:
        return Spellings(self._vocabulary.control_ids)

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.escaped(value)
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list | tuple) else value
