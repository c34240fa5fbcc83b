"""What a file declares about its inputs and outputs, and holding a call's arguments to that."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, ValueInfoProto

from .._arrays import Array, natural_dtype
from .._frontend import Context, Tensor
from ._values import DType, Typed, carrier_of, carrying, dtype_of, fits_a_tensor, in_carrier, name_of, wrapped


class ValueInfo(NamedTuple):
    """A size is a number, the name of a symbolic dimension, or None. What the file does not declare is None."""

    name: str
    shape: tuple[int | str | None, ...] | None
    dtype: DType | None


def _unpacked(declared: TypeProto) -> tuple[list[str], TypeProto]:
    """The optional and the sequence that may lie around a tensor, and the type inside them."""
    containers = []
    for kind in ("optional", "sequence"):
        if declared.WhichOneof("value") == f"{kind}_type":
            containers.append(kind)
            declared = getattr(declared, f"{kind}_type").elem_type
    return containers, declared


def containers_of(value: ValueInfoProto) -> list[str]:
    return _unpacked(value.type)[0]


def type_problems(value: ValueInfoProto) -> Iterator[str]:
    if (kind := _unpacked(value.type)[1].WhichOneof("value")) not in (None, "tensor_type"):
        nesting = "".join(f"{container} of " for container in containers_of(value))
        yield f"{nesting}{kind.removesuffix('_type')} as an input or output ({value.name!r})"
    elif (dtype := described(value.name, value).dtype) is not None and not fits_a_tensor(dtype):
        yield f"dtype {name_of(dtype)} ({value.name!r})"


def described(name: str, value: ValueInfoProto) -> ValueInfo:
    tensor = _unpacked(value.type)[1].tensor_type
    # Converters write -1, "?" or "None" for sizes that are unknown and need not be equal.
    sizes = [getattr(size, size.WhichOneof("value") or "dim_param") for size in tensor.shape.dim]
    shape = tuple(None if size in ("", "?", "None") or str(size).startswith("-") else size for size in sizes)
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return ValueInfo(name, shape if tensor.HasField("shape") else None, dtype)


class Arguments:
    """Those of one call, which become tensors of `context`, or without one, arrays that nobody else holds."""

    def __init__(self, path: str, context: Context | None) -> None:
        self._path, self._context = path, context
        self._sizes: dict[str, int] = {}  # The symbolic dimensions that earlier inputs have bound.

    def checked(self, declared: ValueInfo, containers: list[str], given: Any) -> Any:
        subject = f"{self._path}: input {declared.name!r}"
        if given is None and "optional" in containers:
            return None
        if "sequence" not in containers:
            return _shaped(subject, declared, self._typed(subject, declared.dtype, given), self._sizes)
        if not isinstance(given, list | tuple):
            raise TypeError(f"{subject} is a sequence and must be a list, not {type(given).__name__}")
        return [_shaped(subject, declared, self._typed(subject, declared.dtype, item), {}) for item in given]

    def _typed(self, subject: str, dtype: DType | None, given: Any) -> Typed:
        if self._context is None or not isinstance(given, Tensor):
            array = _copied(subject, np.asarray(given), dtype)
            return array if self._context is None else carrying(self._context.constant(in_carrier(array)), array.dtype)
        if given.context is not self._context:
            raise ValueError(f"{subject} belongs to another context than the model")
        if dtype is not None and given.dtype != (carrier := carrier_of(dtype)):
            held = "" if carrier == dtype else f", which holds its {dtype} values"
            raise TypeError(f"{subject} must be {carrier}{held}, not {given.dtype}")
        return given if dtype is None else wrapped(given, dtype)


def _copied(subject: str, array: Array, dtype: DType | None) -> Array:
    """Refuses what would lose more than precision."""
    if dtype is None:
        dtype = array.dtype if fits_a_tensor(array.dtype) else np.dtype(natural_dtype(array))
    wants_whole, is_whole = ("int" in each.name or each.kind == "b" for each in (dtype, array.dtype))
    if not (is_whole or "float" in array.dtype.name) or (wants_whole and not is_whole and array.size):
        raise TypeError(f"{subject} must be {dtype}, not {array.dtype}")
    copy = array.astype(dtype, "C")
    if wants_whole and array.dtype != dtype and not np.array_equal(copy.astype(np.int64), array):
        raise ValueError(f"{subject} is {dtype} and cannot hold values from {array.min()} to {array.max()}")
    return copy


def _shaped(subject: str, declared: ValueInfo, given: Typed, sizes: dict[str, int]) -> Typed:
    if declared.shape is None:
        return given
    pairs = list(zip(declared.shape, given.shape, strict=False))
    if given.ndim != len(declared.shape) or any(isinstance(size, int) and size != got for size, got in pairs):
        raise ValueError(f"{subject} must have shape {declared.shape}, not {given.shape}")
    for size, got in pairs:
        if isinstance(size, str) and sizes.setdefault(size, got) != got:
            raise ValueError(f"{subject} has shape {given.shape}, and {size!r} is already {sizes[size]}")
    return given
