"""Data sets, padding, and a reader for IDX files."""

from __future__ import annotations

import copy
import functools
import gzip
import io
import math
import operator
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from . import _samples
from ._arrays import Array, IntOrInts, ints

__all__ = ["Dataset", "pad_to_buckets", "read_idx"]


class Dataset:
    """Samples along the first axis of `x`, and their targets `y`. Each is an array, or a tuple or dict of arrays.

    The arrays are not copied, so they may be strided views or memory maps, and they keep their dtype: `transform`
    maps a batch's tensor to what the model takes, inside the graph. Any other object with `__len__` and `__getitem__`
    may stand for an array, and is read a sample at a time. Alone, it may give whole samples as tuples or dicts.
    Shuffling moves shards of `shard_size` neighbouring samples, which keeps reads sequential.
    """

    _is_wrapping = False

    def __init__(
        self,
        x: Any,
        y: Any = None,
        *,
        shard_size: int = 1,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        self._columns = _columns("x", x, isinstance(x, tuple))
        self._has_targets = y is not None
        if isinstance(self._columns, tuple | dict) and not self._columns:
            raise ValueError("Dataset: x holds no array")
        if y is not None:
            samples = next(_samples.parts_of(self._columns)).shape[:1]
            self._columns = self._columns, _columns("y", y, _is_several_arrays(y, samples))
        self._arrays = tuple(_samples.parts_of(self._columns))
        self._is_lazy = any(isinstance(array, _Lazy) for array in self._arrays)
        self._transform = transform
        self._shard_size = operator.index(shard_size)
        if self._shard_size < 1:
            raise ValueError(f"Dataset: shard_size must be at least 1, not {shard_size}")
        if any(array.ndim == 0 for array in self._arrays):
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
        samples = ", ".join(str(a) if isinstance(a, _Lazy) else f"{a.dtype}{a.shape[1:]}" for a in self._arrays)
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
        kept: Array = rows[rows < len(self._arrays[0])]
        return kept

    @classmethod
    def _wrapping(cls, samples: Any) -> Dataset:
        """For a map-style object that was given in the place of a data set."""
        dataset = cls(_Lazy(samples))
        dataset._is_wrapping = True
        return dataset

    @property
    def _has_whole_samples(self) -> bool:
        """Whether one object gives the samples, which then say themselves what parts they have."""
        return isinstance(self._columns, _Lazy)

    def _read(self, rows: Array) -> list[Any]:
        if self._has_whole_samples:
            return list(self._columns.read(rows))

        def sample(row: int) -> Any:
            return _samples.map_parts(lambda column, path: np.asarray(column[row]), self._columns)

        return list(map(sample, rows.tolist()))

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


class _Lazy:
    """A map-style object in the place of an array."""

    ndim = 1

    def __init__(self, source: Any) -> None:
        self._source, self.shape = source, (len(source),)

    def __len__(self) -> int:
        return self.shape[0]

    def __str__(self) -> str:
        return type(self._source).__name__

    def __getitem__(self, row: int) -> Array:
        return _samples.as_array(self._item(row))

    def read(self, rows: Array) -> Iterable[Any]:
        # PyTorch's protocol for a set that reads many samples faster than one by one, as Hugging Face's tables do.
        read_many = getattr(self._source, "__getitems__", None)
        return read_many(rows.tolist()) if read_many else [self._item(row) for row in rows.tolist()]

    def _item(self, row: int) -> Any:
        try:
            return self._source[row]
        except Exception as error:
            error.add_note(f"while reading sample {row} of the {self}")
            raise


def _columns(name: str, data: Any, is_several: bool) -> Any:
    if isinstance(data, Mapping):
        return {key: _column(f"{name}[{key!r}]", item) for key, item in data.items()}
    if is_several:
        return tuple(_column(f"{name}[{index}]", item) for index, item in enumerate(data))
    return _column(name, data)


def _column(name: str, data: Any) -> Array | _Lazy:
    if isinstance(data, _Lazy):
        return data
    if isinstance(data, list) and data and not isinstance(data[0], list) and _samples.is_group(data[0], (0,)):
        return _Lazy(data)
    is_builtin = type(data).__module__ in sys.stdlib_module_names
    if _samples.is_map_style(data) and not (is_builtin or _samples.is_in_memory(data)):
        return _Lazy(data)
    try:
        return _numbers(name, data)
    except ValueError:
        if isinstance(data, list):  # Its samples differ in shape.
            return _Lazy(data)
        raise


def _numbers(name: str, data: Any) -> Array:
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
    if not isinstance(y, tuple | list) or not y:
        return False
    if not all(_samples.is_map_style(item) and getattr(item, "ndim", 1) and (len(item),) == samples for item in y):
        return False
    return (len(y),) != samples or (isinstance(y, tuple) and all(hasattr(item, "shape") for item in y))


def pad_to_buckets(
    buckets: Iterable[int] | None = None, value: float | Mapping[Any, float] = 0, axis: IntOrInts = 0
) -> Callable[[Any], Any]:
    """A `collate` for samples of different lengths. It pads each batch to the least of `buckets` that holds it.

    The buckets default to the powers of two from 8. `value` fills up a sample's first part with an axis; as a dict, it
    gives the parts to pad, by name or place, and what fills each. `axis` counts a sample's axes, and may be several.
    """
    sizes = [8 << power for power in range(40)] if buckets is None else sorted(ints(buckets))
    if not sizes or sizes[0] < 1:
        raise ValueError(f"pad_to_buckets: the buckets must be sizes of at least 1, not {sizes}")
    return functools.partial(_collate, sizes, value, ints(axis))  # A DataLoader's workers can unpickle this.


def _collate(buckets: list[int], value: float | Mapping[Any, float], axes: list[int], samples: Any) -> Any:
    if isinstance(samples, Mapping):  # Columns, as a Hugging Face table gives a batch.
        samples = [dict(zip(samples, row, strict=True)) for row in zip(*samples.values(), strict=True)]
    first = samples[0]
    if not _samples.is_group(first):
        return _collate(buckets, value, axes, [(sample,) for sample in samples])[0]
    keys = _samples.keys_of(first)
    if not isinstance(value, Mapping):
        parts = {key: next(_samples.parts_of(first[key], (key,))) for key in keys}
        found = [key for key, part in parts.items() if _samples.holds_numbers(part) and _samples.as_array(part).ndim]
        value = dict.fromkeys(found[:1], value)
    if unknown := [key for key in value if key not in keys]:
        raise ValueError(f"pad_to_buckets: the samples have the parts {keys}, and not {unknown[0]!r}")

    def collated(part: Any, path: _samples.Path) -> Any:
        name, parts = _samples.name_of(path), [_samples.part_at(sample, path) for sample in samples]
        if not _samples.holds_numbers(part):
            return parts
        arrays = list(map(_samples.as_array, parts))
        if path[0] in value:
            return _padded(arrays, name, buckets, value[path[0]], axes)
        if len({array.shape for array in arrays}) > 1:
            raise ValueError(f"pad_to_buckets: {name} differs in shape too, so give `value` as a dict that names it")
        return _samples.stacked(arrays, name)

    return _samples.map_parts(collated, first)


def _padded(arrays: list[Array], name: str, buckets: list[int], value: float, axes: list[int]) -> Array:
    shape = list(arrays[0].shape)
    for axis in axes:
        if any(not -array.ndim <= axis < array.ndim for array in arrays):
            raise ValueError(f"pad_to_buckets: {name} has no axis {axis} to pad")
        if (longest := max(array.shape[axis] for array in arrays)) > buckets[-1]:
            raise ValueError(f"pad_to_buckets: {name} has the length {longest}, and the last bucket is {buckets[-1]}")
        shape[axis] = next(size for size in buckets if size >= longest)
    # An empty list has no dtype of its own, and bytes cannot hold the label -100.
    kind = np.result_type(*{array.dtype for array in arrays if array.size} or [np.asarray(value).dtype])
    if kind.kind in "biu" and np.asarray(value).astype(kind) != value:
        kind = np.result_type(kind, np.asarray(value))
    batch = np.full((len(arrays), *shape), value, kind)
    fixed = set(range(len(shape))) - {axis % len(shape) for axis in axes}
    for row, array in zip(batch, arrays, strict=True):
        if array.ndim != len(shape) or any(array.shape[axis] != shape[axis] for axis in fixed):
            raise ValueError(f"pad_to_buckets: {name} has the shapes {arrays[0].shape} and {array.shape}; see `axis`")
        row[tuple(map(slice, array.shape))] = array
    return batch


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
