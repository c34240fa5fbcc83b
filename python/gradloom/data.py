"""Data sets, and a reader for IDX files."""

from __future__ import annotations

import copy
import gzip
import io
import math
import operator
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import Array

__all__ = ["Dataset", "read_idx"]


class Dataset:
    """Samples along the first axis of `x`, or of each array in a tuple, and their targets `y`.

    The arrays are not copied, so they may be strided views or memory maps, and they keep their dtype: `transform`
    maps a batch's tensor to what the model takes, inside the graph. Shuffling moves shards of `shard_size` neighbouring
    samples, which keeps reads sequential.
    """

    def __init__(
        self,
        x: ArrayLike | tuple[Array, ...],
        y: ArrayLike | None = None,
        *,
        shard_size: int = 1,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        inputs = {f"x[{index}]": item for index, item in enumerate(x)} if isinstance(x, tuple) else {"x": x}
        self._named_arrays = {name: _numbers(name, item) for name, item in inputs.items()}
        self._inputs = tuple(self._named_arrays.values())
        if y is not None:
            if self._inputs and _is_several_arrays(y, self._inputs[0].shape[:1]):
                raise ValueError(
                    f"Dataset: y must be one array, not a {type(y).__name__} of several targets: join them along "
                    "the last axis, as with np.column_stack, and take them apart in the loss"
                )
            self._named_arrays["y"] = _numbers("y", y)
        self._arrays = tuple(self._named_arrays.values())
        self._transform = transform
        self._shard_size = operator.index(shard_size)
        if self._shard_size < 1:
            raise ValueError(f"Dataset: shard_size must be at least 1, not {shard_size}")
        if not self._inputs or any(array.ndim == 0 for array in self._arrays):
            raise ValueError("Dataset: each array needs a first axis that counts the samples")
        counts = [len(array) for array in self._arrays]
        if len(set(counts)) > 1:
            raise ValueError(f"Dataset: the arrays hold unequal numbers of samples: {', '.join(map(str, counts))}")
        if not counts[0]:
            raise ValueError("Dataset: there are no samples")
        self._length = counts[0]
        self._shard_size = min(self._shard_size, self._length)
        self._shards: Array | None = None  # None is all of them.

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        samples = ", ".join(f"{array.dtype}{array.shape[1:]}" for array in self._arrays)
        return f"Dataset({len(self)} samples of {samples})"

    def split(self, validation: float, seed: int = 0) -> tuple[Dataset, Dataset]:
        """A training set, and a random share of the shards for validation. No later shuffle mixes the two."""
        if not 0 < validation < 1:
            raise ValueError(f"split: the validation share must lie between 0 and 1, not {validation}")
        shards = self._shuffled_shards(seed, 0)
        if len(shards) < 2:
            raise ValueError(f"split: {len(self)} samples in one shard cannot be split")
        held = min(max(round(validation * len(shards)), 1), len(shards) - 1)
        return self._subset(shards[held:]), self._subset(shards[:held])

    def indices(self, seed: int | None = None, epoch: int = 0) -> Array:
        """The rows of the arrays that are in this set: ascending, or with a seed as shuffled for that epoch."""
        shards = self._all_shards() if seed is None else self._shuffled_shards(seed, epoch + 1)
        if self._shard_size == 1:
            return shards.copy()
        rows: Array = (shards[:, None] * self._shard_size + np.arange(self._shard_size)).ravel()
        kept: Array = rows[rows < len(self._inputs[0])]
        return kept

    def _all_shards(self) -> Array:
        return np.arange(-(-self._length // self._shard_size)) if self._shards is None else self._shards

    def _shuffled_shards(self, seed: int, stream: int) -> Array:
        # RandomState's stream is frozen, so a checkpoint's place in the data means the same under a later NumPy.
        generator = np.random.RandomState([*divmod(seed % 2**64, 2**32), stream])
        return generator.permutation(self._all_shards())

    def _subset(self, shards: Array) -> Dataset:
        subset = copy.copy(self)
        subset._shards = np.sort(shards)
        subset._length = len(subset.indices())
        return subset


def _numbers(name: str, data: Any) -> Array:
    if isinstance(data, Mapping):
        hint = "; several inputs go in a tuple" * (name == "x")
        raise TypeError(f"Dataset: {name} must be an array, not a {type(data).__name__}{hint}")
    array = np.asarray(data)
    if array.dtype.kind not in "OSUcmM" or not array.ndim:
        return array
    if not hasattr(data, "columns"):
        raise TypeError(f"Dataset: {name} must hold real numbers or booleans, not data of dtype {array.dtype}")
    firsts = {str(dtype): column for column, dtype in reversed(list(zip(data.columns, data.dtypes, strict=True)))}
    raise TypeError(
        f"Dataset: the columns of the {type(data).__name__} {name} have no numeric dtype in common "
        f"({', '.join(f'{column!r} is {dtype}' for dtype, column in firsts.items())}): encode or drop those that "
        'hold no numbers, and pass its astype("float32")'
    )


def _is_several_arrays(y: object, samples: tuple[int, ...]) -> bool:
    """Tells a sequence of arrays that each count the samples from one of each sample's target."""
    if not isinstance(y, tuple | list) or not y or any(np.shape(item)[:1] != samples for item in y):
        return False
    return (len(y),) != samples or (isinstance(y, tuple) and all(hasattr(item, "shape") for item in y))


_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_PIECE_BYTES = 1 << 20


def read_idx(path: str | os.PathLike[str]) -> Array:
    """The array in an IDX file, gzipped or not. The content decides, never the name."""
    with open(path, "rb") as file:
        try:
            return _parse_idx(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file)
        except EOFError:
            raise ValueError(f"{path}: truncated: the gzip stream ends early") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: corrupt gzip data: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _parse_idx(stream: io.BufferedIOBase) -> Array:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
        raise ValueError(f"not an IDX file: it starts with {magic!r}" if magic else "the file is empty")
    dtype, sizes = np.dtype(_IDX_DTYPES[magic[2]]), stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError("truncated: the IDX header is incomplete")
    shape = tuple(np.frombuffer(sizes, ">u4").tolist())
    wanted = math.prod(shape) * dtype.itemsize
    # In pieces, so that a header that lies costs no more memory than the file holds.
    data = bytearray()
    while len(data) < wanted and (piece := stream.read(min(_PIECE_BYTES, wanted - len(data)))):
        data += piece
    if len(data) < wanted:
        raise ValueError(f"truncated: the shape {shape} needs {wanted} bytes of data, and there are {len(data)}")
    if stream.read(1):
        raise ValueError(f"there is more data than the header's shape {shape} holds")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
