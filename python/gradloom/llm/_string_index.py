"""Finding strings in a long list."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np


class StringIndex:
    """A dict of a vocabulary takes several times as long to make, and eight times the memory."""

    def __init__(self, strings: list[str]) -> None:
        self._strings = strings
        self._low_bits = (1 << len(strings).bit_length()) - 1
        # Each key has a string's hash in its high bits, and its position in the low ones.
        keys = np.fromiter(map(hash, strings), np.int64, len(strings))
        keys &= ~self._low_bits
        keys |= np.arange(len(strings))
        keys.sort()
        self._keys = keys.data

    def find(self, string: str) -> int | None:
        """Its first position."""
        keys, low_bits = self._keys, self._low_bits
        wanted = hash(string) & ~low_bits
        place = bisect_left(keys, wanted)
        while place < len(keys) and (position := keys[place] - wanted) <= low_bits:
            if self._strings[position] == string:
                return position
            place += 1
        return None
