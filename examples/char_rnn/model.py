"""The network of Glow's char-rnn example, and sampling from it."""

from __future__ import annotations

from collections.abc import Sequence

import gradloom as gl
import numpy as np
from gradloom import nn

from .. import _glow

State = tuple[gl.Tensor, gl.Tensor]


class CharLSTM(nn.Module):
    """From (batch, steps) character numbers to the scores of each one's successor."""

    def __init__(self, ctx: gl.Context, classes: int, hidden: int = 256) -> None:
        self.lstm = nn.LSTM(ctx, classes, hidden)
        self.head = nn.Linear(ctx, hidden, classes)
        _glow.initialize(self)
        # The two forget-gate biases total 2, so that the cell starts out remembering.
        for parameter in self.lstm.parameters():
            if parameter.ndim == 1:
                parameter.set(np.ones(hidden), offset=hidden)

    def advance(self, characters: gl.Tensor, state: State | None) -> tuple[gl.Tensor, State]:
        # One-hot rows exist only inside the graph, for one batch.
        outputs, last = self.lstm(gl.one_hot(characters, self.lstm.input_size), state)
        return self.head(outputs), last

    def forward(self, characters: gl.Tensor) -> gl.Tensor:
        return self.advance(characters, None)[0]


def sample(model: CharLSTM, prompt: Sequence[int], count: int, temperature: float, seed: int) -> list[int]:
    """The `count` characters after a prompt of at least one. A temperature of 0 always takes the likeliest."""
    ctx = model.head.weight.context
    character = ctx.input((1, 1), "int32")
    h, c = (ctx.input((1, 1, model.lstm.hidden_size)) for _ in range(2))
    logits, next_state = model.advance(character, (h, c))
    graph = ctx.graph(logits.reshape(-1), *next_state).freeze()

    rng = np.random.default_rng(seed % 2**64)
    text, state = list(prompt), [np.zeros(h.shape, np.float32)] * 2
    for position in range(len(prompt) + count - 1):
        scores, *state = graph.run({character: [[text[position]]], h: state[0], c: state[1]})
        if position + 1 == len(text):
            # Adding Gumbel noise and taking the largest draws from softmax(scores / temperature), with no overflow.
            text.append(int(np.argmax(scores + temperature * rng.gumbel(size=len(scores)))))
    return text[len(prompt) :]
