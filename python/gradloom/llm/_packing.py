"""Packing examples into rows of one length."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._arrays import Array

IGNORED = -100


class Example(NamedTuple):
    """`labels[t]` is the token that should follow `tokens[t]`, or -100 if it does not count."""

    tokens: Array
    labels: Array


def _places(lengths: list[int], context: int) -> list[tuple[int, int]]:
    """Each one's row and column. The longest goes first, into the fullest row that has room for it."""
    places, rows = [(0, 0)] * len(lengths), 0
    rows_with: dict[int, list[int]] = {}  # By the room that they have left.
    rooms: list[int] = []  # Its keys, sorted.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if (fit := bisect.bisect_left(rooms, lengths[index])) == len(rooms):
            row, room, rows = rows, context, rows + 1
        else:
            row = rows_with[room := rooms[fit]].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[fit]
        places[index] = row, context - room
        if (room := room - lengths[index]) not in rows_with:
            bisect.insort(rooms, room)
        rows_with.setdefault(room, []).append(row)
    return places


def pack(examples: Sequence[Example], context: int) -> tuple[Array, Array, Array]:
    """Tokens, labels and starts, as int32 of the shape (rows, context). `starts` gives each token the column at which
    its example starts. The padding at the end of a row is an example of its own, in which nothing counts."""
    lengths = [len(example.tokens) for example in examples]
    if max(lengths, default=0) > context:
        raise ValueError(f"an example has {max(lengths)} tokens, and the context is {context}")
    places = _places(lengths, context)
    shape = (max((row + 1 for row, _ in places), default=0), context)
    tokens, labels, starts = np.zeros(shape, np.int32), np.full(shape, IGNORED, np.int32), np.zeros(shape, np.int32)
    for example, length, (row, start) in zip(examples, lengths, places, strict=True):
        end = start + length
        tokens[row, start:end], labels[row, start:end] = example
        starts[row, end : end + 1] = end  # Whatever follows starts here.
    return tokens, labels, np.maximum.accumulate(starts, axis=1, out=starts)
