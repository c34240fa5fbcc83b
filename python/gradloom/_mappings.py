"""Arrays that lie in files which are mapped read-only."""

from __future__ import annotations

import mmap
import weakref

import numpy as np

_shared: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def mapping_of(source: object) -> mmap.mmap | None:
    """Such memory cannot change. Other read-only memory can, through the array that it is a view of."""
    while isinstance(source, np.ndarray | memoryview):
        source = source.base if isinstance(source, np.ndarray) else source.obj
    return source if isinstance(source, mmap.mmap) and memoryview(source).readonly else None


def share_with_constants(array: object) -> None:
    """Lets constants use the array's mapping, if it has one, in the place of a copy."""
    if (mapping := mapping_of(array)) is not None:
        _shared.add(mapping)


def is_shared_with_constants(array: object) -> bool:
    return mapping_of(array) in _shared
