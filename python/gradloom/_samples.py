"""Samples and batches as other libraries give them: tuples and dicts of parts, each of which becomes an array."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ._arrays import Array

Path = tuple[Any, ...]  # The keys that lead to a part.


def is_map_style(data: object) -> bool:
    """The streams of PyTorch and Hugging Face have a `__getitem__` too, which gives no sample."""
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream


def is_in_memory(data: object) -> bool:
    """An array of any library, except those that lie on disk in chunks, as HDF5's and Zarr's do."""
    is_array = hasattr(data, "__array__") or hasattr(data, "__array_interface__")
    # Dask and xarray have chunks too, and compute a whole one for each row.
    is_on_disk = hasattr(type(data), "chunks") and hasattr(data, "shape") and not hasattr(type(data), "compute")
    return is_array and not is_on_disk


def is_group(item: object, path: Path = ()) -> bool:
    """Whether it holds parts. Numbers in a sequence are one part, and so is any sequence under a name."""
    if not isinstance(item, tuple | list):
        return isinstance(item, Mapping)
    if not path:
        return isinstance(item, tuple) or not all(isinstance(part, numbers.Number | np.generic) for part in item)
    return not isinstance(path[-1], str) and any(isinstance(p, np.ndarray) or getattr(p, "ndim", 0) for p in item)


def keys_of(group: Any) -> list[Any]:
    return list(group if isinstance(group, Mapping) else range(len(group)))


def regrouped(group: Any, parts: Iterable[Any]) -> Any:
    if isinstance(group, Mapping):
        return dict(zip(group, parts, strict=True))
    return getattr(group, "_make", list if isinstance(group, list) else tuple)(parts)


def map_parts(function: Callable[[Any, Path], Any], item: Any, path: Path = ()) -> Any:
    if not is_group(item, path):
        return function(item, path)
    return regrouped(item, [map_parts(function, item[key], (*path, key)) for key in keys_of(item)])


def parts_of(item: Any, path: Path = ()) -> Iterator[Any]:
    if is_group(item, path):
        for key in keys_of(item):
            yield from parts_of(item[key], (*path, key))
    else:
        yield item


def part_at(item: Any, path: Path) -> Any:
    for key in path:
        try:
            if not isinstance(item, Mapping | tuple | list):
                raise KeyError(key)
            item = item[key]
        except (LookupError, TypeError):
            raise ValueError(f"{name_of(path)} is in the first sample or batch, and not in a later one") from None
    return item


def name_of(path: Path) -> str:
    return "part " + "".join(f"[{key!r}]" for key in path) if path else "the sample"


def as_array(part: Any) -> Array:
    if hasattr(part, "detach") and hasattr(part, "cpu"):  # NumPy takes only some of PyTorch's tensors.
        part = part.detach().cpu()
        return (part.float() if "bfloat16" in str(part.dtype) else part).numpy()  # type: ignore[no-any-return]
    return np.asarray(part)


def copied(sample: Any) -> Any:
    """A deep copy of one of PyTorch's rows would copy the whole tensor that it is a view of."""
    return map_parts(lambda part, path: part.clone() if hasattr(part, "clone") else copy.deepcopy(part), sample)


def is_numeric(array: Array) -> bool:
    return array.dtype.kind not in "OSUcmM"


def holds_numbers(part: Any) -> bool:
    while isinstance(part, tuple | list) and part:
        part = part[0]
    return any(map(holds_numbers, part.values())) if isinstance(part, Mapping) else is_numeric(as_array(part))


def stacked(parts: Sequence[Any], name: str) -> Array:
    """A new array with one row for each part."""
    arrays = [as_array(part) for part in parts]
    for array in arrays:
        if not is_numeric(array):
            raise TypeError(f"{name} must hold real numbers or booleans, not {array!r:.80}")
        if array.shape != arrays[0].shape:
            raise ValueError(
                f"{name} has the shapes {arrays[0].shape} and {array.shape} in one batch: give the samples one size, "
                "or pad them with collate=gl.data.pad_to_buckets(...)"
            )
    return np.array(arrays)


def samples_in(batch: Any) -> list[Any]:
    """The samples along the first axis of a batch's parts."""
    count = min(len(part) for part in parts_of(batch))
    return [map_parts(lambda part, path, row=row: part[row], batch) for row in range(count)]  # type: ignore[misc]
