"""A language model as users hold it: the decoder with its tokenizer, its sessions and generation."""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._arrays import Array
from .._files import PathLike
from .._frontend import Context
from ._adapter_files import read_adapter, write_adapter
from ._adapters import adapters_of, attach
from ._decoder import CausalLM
from ._sampling import Sampler, until_stop
from ._session import Cache, Session
from ._source import Source
from ._tokenizer import Tokenizer


class LanguageModel(CausalLM):
    """What `gl.llm.load` returns. Its weights are constants, so it has no parameters until it gets an adapter."""

    def __init__(self, ctx: Context, source: Source, context_length: int) -> None:
        super().__init__(source.config, {name: ctx.constant(source.tensor(name)) for name, _ in source.config.shapes()})
        self.context_length = context_length
        self._source = source
        self._idle_caches: dict[int, Cache] = {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """It is built on first use, so a model without a vocabulary still computes logits."""
        return self._source.tokenizer()

    def save_adapter(self, path: PathLike) -> None:
        """Writes the adapters alone: a .gguf file for llama.cpp, or else a folder for peft."""
        if not (adapters := adapters_of(self)):
            raise ValueError("the model has no adapters to save; gl.nn.lora adds them")
        write_adapter(path, adapters, self._source)

    def session(self) -> Session:
        """An empty text, with a key-value cache of its own."""
        return Session(self, self.context_length, self._idle_caches)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        temperature: float = 0.8,
        *,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        repeat_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        session: Session | None = None,
    ) -> Iterator[str]:
        """Continues a text, or replies to chat messages, in pieces of whole characters.

        It ends at the end of the turn, before a `stop` string, after `max_tokens`, or when the context is full. Give
        the turns of a chat one `session`, and only what is new in each is computed.
        """
        if max_tokens is not None and operator.index(max_tokens) < 0:
            raise ValueError(f"max_tokens cannot be negative, and is {max_tokens}")
        if session is not None and session._model is not self:
            raise ValueError("the session belongs to another model")
        sampler = Sampler(temperature, top_k, top_p, min_p, repeat_penalty, seed)
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else self.tokenizer.encode_chat(prompt)
        if not ids:
            raise ValueError("the prompt is empty, and this model has no BOS token to start from")
        session = session or self.session()
        tokens = itertools.islice(self._sample(session, session.read(ids), sampler), max_tokens)
        continues = isinstance(prompt, str) and prompt != ""
        return until_stop(self.tokenizer.stream(tokens, special=False, continues=continues), stop)

    def _sample(self, session: Session, logits: Array, sampler: Sampler) -> Iterator[int]:
        known, stop_ids = len(self.tokenizer), self.tokenizer.stop_ids  # Some models have more rows than tokens.
        while (token := sampler(logits[:known], session._ids)) not in stop_ids:
            yield token
            if session.position == session.context_length:
                return
            logits = session.feed([token])


def load(
    ctx: Context, source: PathLike, adapter: PathLike | None = None, context_length: int | None = None
) -> LanguageModel:
    """Opens a GGUF file, a Hugging Face folder, or the name of a model on the hub. The weights stay mapped.

    `adapter` is a GGUF adapter or a peft folder.
    `context_length` is the most tokens that a session holds, by default as many as the model was trained for.
    """
    if not isinstance(ctx, Context):
        raise TypeError(f"load takes a Context first, not {type(ctx).__name__}")
    if context_length is not None and operator.index(context_length) < 1:
        raise ValueError(f"context_length must be positive, not {context_length}")
    opened = Source(source)
    trained = opened.config.context_length
    if context_length and context_length > trained:
        warnings.warn(f"the model was trained for a context of {trained} tokens, not {context_length}", stacklevel=2)
    loaded = LanguageModel(ctx, opened, int(context_length or trained))
    if adapter is not None:
        attach(loaded, read_adapter(adapter, opened.config))
    return loaded.eval()
