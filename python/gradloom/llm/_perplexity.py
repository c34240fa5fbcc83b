"""Perplexity, by the method of llama.cpp's llama-perplexity."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ._model import LanguageModel


def perplexities(model: LanguageModel, text: str, context: int = 512, chunks: int | None = None) -> Iterator[float]:
    """The perplexity so far, after each chunk of `context` tokens.

    A chunk is read on its own, with BOS in its first place if the model asks for one, and its second half is scored.
    """
    if context < 3 or (chunks is not None and chunks < 1):
        raise ValueError(f"perplexity needs a context of 3 or more and 1 chunk or more, not {context} and {chunks}")
    tokens = np.array(model.tokenizer.encode(text, special=False), np.int64)
    if len(tokens) < context:
        raise ValueError(f"the text has {len(tokens)} tokens, and one chunk needs {context}")
    rows = tokens[: len(tokens) // context * context].reshape(-1, context)[:chunks]
    if model.tokenizer.adds_bos and model.tokenizer.bos_id is not None:
        rows[:, 0] = model.tokenizer.bos_id

    ids, half = model.context.input((1, context), "int64"), context // 2
    hidden = model._hidden(ids, pick=lambda x: x[:, half:-1])
    graph = model.context.graph(model._loss(hidden, ids[:, half + 1 :], "mean"))
    total = 0.0
    for count, row in enumerate(rows, 1):
        total += float(graph.run({ids: row[None]}))
        yield math.inf if total / count > 700 else math.exp(total / count)
