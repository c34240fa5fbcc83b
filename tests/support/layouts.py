"""Matrices that lie in memory in a chosen way."""

import numpy as np


def stored_as(ctx, array, layout):
    """An input that holds `array`, transposed in memory if `layout` is "T"."""
    stored = np.ascontiguousarray(array.T if layout == "T" else array)
    leaf = ctx.input(stored.shape)
    leaf.set(stored)
    return leaf.T if layout == "T" else leaf
