"""Writing GGUF that ggml reads."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

from .._arrays import Array
from ._atomic import replacing
from ._gguf_reader import DTYPE_KEY, DTYPES, WIDENED
from ._types import QUANTIZED, cast, is_float
from ._weights import Entry

MAX_NAME_BYTES = 63
MAX_AXES = 4
_TENSOR_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}
_VALUE_TYPES = {np.dtype(scalar).name: kind for kind, scalar in gguf.GGUFReader.gguf_scalar_to_np.items()}
# What a quantized block's float16 scale can reach.
_LARGEST = {TensorType.Q8_0: 65504.0 * 127, TensorType.Q4_0: 65504.0 * 8}


class _Writer(gguf.GGUFWriter):
    """gguf's writer, but arrays may be empty or nested and keep their items' type."""

    def _pack_val(self, val: Any, vtype: ValueType, add_vtype: bool, sub_type: ValueType | None = None) -> bytes:
        if vtype != ValueType.ARRAY:
            return super()._pack_val(val, vtype, add_vtype)
        item_type, items = val
        header = [self._pack("I", vtype)] * add_vtype + [self._pack("I", item_type), self._pack("Q", len(items))]
        return b"".join([*header, *(self._pack_val(item, item_type, False) for item in items)])


def _numbers(values: list[Any], integer_types: tuple[str, ...]) -> Array:
    """Python's numbers in the first of GGUF's usual types that holds them exactly."""
    if all(isinstance(value, bool) for value in values):
        return np.array(values, bool)
    if all(isinstance(value, int) for value in values):
        for name in (*integer_types, "int64", "uint64"):
            if np.iinfo(name).min <= min(values) and max(values) <= np.iinfo(name).max:
                return np.array(values, name)
        raise TypeError("it does not fit 64 bits")
    wide = np.array(values, np.float64)
    with np.errstate(over="ignore"):
        narrow = wide.astype(np.float32)
    return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide


def _typed(value: Any) -> tuple[ValueType, Any]:
    """A metadata value as `_Writer` takes it."""
    if isinstance(value, str):
        return ValueType.STRING, value.encode("utf-8", "surrogateescape")
    if isinstance(value, np.ndarray | np.generic) and value.ndim <= 1 and value.dtype.name in _VALUE_TYPES:
        kind = _VALUE_TYPES[value.dtype.name]
        return (ValueType.ARRAY, (kind, value.tolist())) if value.ndim else (kind, value.item())
    if isinstance(value, int | float):
        return _typed(_numbers([value], ("uint32", "int32"))[0])
    if not isinstance(value, list | tuple | np.ndarray):
        raise TypeError(f"GGUF holds strings, numbers and lists of them, not {type(value).__name__}")
    if len(value) and all(type(item) in (bool, int, float) for item in value):
        return _typed(_numbers(list(value), ("int32",)))
    items = [_typed(item) for item in value]
    kinds = {kind for kind, _ in items} or {ValueType.STRING}
    if len(kinds) > 1:
        raise TypeError("the items of a list must be of one type")
    return ValueType.ARRAY, (kinds.pop(), [item for _, item in items])


def _quantized(name: str, entry: Entry, kind: TensorType) -> Array:
    values = entry.array().astype(np.float32, copy=False)
    if not (values.max() <= _LARGEST[kind] and values.min() >= -_LARGEST[kind]):
        raise ValueError(f"tensor {name!r} has values that are NaN or too large for {kind.name}")
    return gguf.quantize(values, kind)


def _stored(name: str, entry: Entry, stored_as: str | None) -> tuple[TensorType, Callable[[], Array]]:
    """The tensor's type in the file, and what makes its bytes."""
    if (length := len(name.encode())) > MAX_NAME_BYTES:
        raise ValueError(f"the name {name!r} has {length} bytes, over GGUF's limit of {MAX_NAME_BYTES}")
    if len(entry.shape) > MAX_AXES:
        raise ValueError(f"tensor {name!r} has {len(entry.shape)} axes, over GGUF's limit of {MAX_AXES}")
    if entry.quantized and stored_as in (None, entry.type_name):
        type_name, blocks = entry.quantized
        return TensorType[type_name], lambda: blocks
    if stored_as is not None and stored_as in QUANTIZED:
        kind = TensorType[stored_as.upper()]
        fills_blocks = len(entry.shape) >= 2 and all(entry.shape) and entry.shape[-1] % 32 == 0
        if is_float(entry.dtype) and fills_blocks:
            return kind, lambda: _quantized(name, entry, kind)
    else:
        entry = cast(name, entry, stored_as)
    dtype = np.dtype(WIDENED.get(entry.dtype.name, entry.dtype))
    if dtype not in _TENSOR_TYPES:
        raise TypeError(f"tensor {name!r} has dtype {dtype}, which GGUF cannot hold")
    return _TENSOR_TYPES[dtype], lambda: entry.array().astype(dtype, copy=False)


def _writer_with(metadata: dict[str, Any]) -> _Writer:
    writer = _Writer(None, arch="")
    for key, value in ({"general.architecture": "gradloom"} | metadata).items():
        if not key:
            raise ValueError("a metadata key is empty")
        if key == "general.alignment":
            if not isinstance(value, int | np.integer) or not 8 <= value <= 2**20 or value & (value - 1):
                raise ValueError(f"general.alignment must be a power of two from 8 to 2**20, not {value!r}")
            writer.add_custom_alignment(int(value))
            continue
        try:
            kind, typed = _typed(value)
        except TypeError as error:
            raise TypeError(f"metadata {key!r}: {error}") from None
        writer.add_key_value(key, typed, kind)
    return writer


def write(path: Path, entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | None) -> None:
    widened = {DTYPE_KEY + name: entry.dtype.name for name, entry in entries.items() if entry.dtype.name in WIDENED}
    writer, makers = _writer_with(metadata | widened), []
    for name, entry in entries.items():
        kind, make = _stored(name, entry, stored_as)
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(entry.shape) // block_size * block_bytes
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), size, raw_dtype=kind)
        makers.append(make)
    with replacing(path) as temporary, closing(writer):
        writer.write_header_to_file(temporary)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        assert writer.fout is not None
        file = writer.fout[0]
        writer.write_padding(file, file.tell())
        for make in makers:
            # gguf would call ndarray.tofile, whose errors do not say that the disk is full.
            file.write(np.ascontiguousarray(make()).reshape(-1).view(np.uint8).data)
            writer.write_padding(file, file.tell())
