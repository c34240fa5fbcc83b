"""Reading GGUF."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from gguf import GGUFValueType as ValueType

from .._arrays import Array
from ._weights import BFLOAT16, Entry, Weights

DTYPES: dict[TensorType, np.dtype[Any]] = {
    TensorType.F32: np.dtype("float32"),
    TensorType.F16: np.dtype("float16"),
    TensorType.BF16: BFLOAT16,
    TensorType.F64: np.dtype("float64"),
    TensorType.I8: np.dtype("int8"),
    TensorType.I16: np.dtype("int16"),
    TensorType.I32: np.dtype("int32"),
    TensorType.I64: np.dtype("int64"),
}
# GGUF has no unsigned or bool tensors. They are stored wider, and this key plus their name gives the dtype back.
DTYPE_KEY = "gradloom.dtype."
WIDENED = {"bool": "int8", "uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_MAX_AXES = 64  # NumPy's limit.


class _Reader(gguf.GGUFReader):
    """gguf's reader, but it checks each size against the file first, and makes no array per item of a vocabulary."""

    def _require(self, offset: int, size: int) -> None:
        if offset + size > self.data.size:
            raise ValueError(f"it needs {offset + size:,} bytes or more and has {self.data.size:,}")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        self._require(offset, np.dtype(dtype).itemsize * int(count))
        return np.asarray(super()._get(offset, dtype, count, override_order))

    def _build_fields(self, offs: int, count: int) -> int:
        self._require(offs, 13 * int(count))  # The least that a key and a value take.
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        self._require(offs, 24 * int(count))
        self.tensor_fields: dict[str, gguf.ReaderField] = {}
        for _ in range(count):
            field = self._get_tensor_info_field(offs)
            if self.tensor_fields.setdefault(field.name, field) is not field:
                raise ValueError(f"two tensors are named {field.name!r}")
            offs += sum(part.nbytes for part in field.parts)
        return offs, []

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[ValueType]]:
        if raw_type != ValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        end, items = self._array_at(orig_offs)
        return end - orig_offs, [items], [0], [ValueType.ARRAY]

    def _array_at(self, offset: int) -> tuple[int, Any]:
        """Where the array ends, and its items."""
        item_type = ValueType(int(self._get(offset, np.uint32)[0]))
        count = int(self._get(offset + 4, np.uint64)[0])
        offset += 12
        if item_type in self.gguf_scalar_to_np:
            numbers = self._get(offset, self.gguf_scalar_to_np[item_type], count)
            return offset + numbers.nbytes, numbers
        self._require(offset, 8 * count)
        items, data, is_big = [], self.data.data, self.endianess == gguf.GGUFEndian.BIG
        for _ in range(count):
            if item_type == ValueType.ARRAY:
                offset, item = self._array_at(offset)
            else:
                start = offset + 8
                offset = start + int.from_bytes(data[offset:start], "big" if is_big else "little")
                self._require(offset, 0)
                item = _text(data[start:offset])
            items.append(item)
        return offset, items

    def entry(self, name: str) -> Entry:
        *_, sizes, raw_type, offset = self.tensor_fields[name].parts
        if len(sizes) > _MAX_AXES:
            raise ValueError(f"tensor {name!r} has {len(sizes):,} axes")
        if int(raw_type[0]) not in gguf.GGML_QUANT_SIZES:
            raise ValueError(f"tensor {name!r} has the unknown type {raw_type[0]}")
        shape, kind = tuple(sizes.tolist()[::-1]), TensorType(int(raw_type[0]))
        start = int(self.data_offset) + int(offset[0])
        if kind in DTYPES:
            dtype = DTYPES[kind]
            words = self._get(start, f"u{dtype.itemsize}", math.prod(shape)).reshape(shape)
            return Entry(shape, dtype, lambda: words.astype(f"=u{dtype.itemsize}", copy=False).view(dtype))
        if self.byte_order == "S":
            raise ValueError(f"tensor {name!r} is quantized in the other byte order; convert the file first")
        byte_shape = gguf.quant_shape_to_byte_shape(shape or (1,), kind)
        blocks = self._get(start, np.uint8, math.prod(byte_shape)).reshape(byte_shape)
        return Entry(shape, np.dtype(np.float32), lambda: _dequantized(name, shape, blocks, kind), (kind.name, blocks))


def _text(data: Any) -> str:
    # Vocabularies hold pieces of characters. This way they are written back as they were.
    return str(data, "utf-8", "surrogateescape")


def _dequantized(name: str, shape: tuple[int, ...], blocks: Array, kind: TensorType) -> Array:
    result = np.empty(shape, np.float32)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    source, destination = blocks.reshape(-1), result.reshape(-1)
    step = 2**18 // block_size  # In pieces, since gguf keeps several copies of what it is given.
    try:
        for first in range(0, source.size // block_bytes, step):
            piece = gguf.dequantize(source[first * block_bytes : (first + step) * block_bytes], kind)
            destination[first * block_size : (first + step) * block_size] = piece
    except NotImplementedError:
        raise ValueError(f"tensor {name!r} has the type {kind.name}, which gguf cannot dequantize") from None
    return result


def _value_of(field: gguf.ReaderField) -> Any:
    last = field.parts[-1]
    if field.types[0] == ValueType.ARRAY:
        return last
    return _text(last.tobytes()) if field.types[0] == ValueType.STRING else last[0]


def read(path: Path) -> Weights:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("not a GGUF file: it does not start with the bytes GGUF")
    try:
        reader = _Reader(path)
        entries = {name: reader.entry(name) for name in reader.tensor_fields}
    except (ValueError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(f"truncated or corrupt GGUF file: {error}") from None
    header = ("GGUF.version", "GGUF.tensor_count", "GGUF.kv_count")
    metadata = {key: _value_of(field) for key, field in reader.fields.items() if key not in header}
    for name, entry in entries.items():
        dtype = metadata.pop(DTYPE_KEY + name, None)
        if isinstance(dtype, str) and WIDENED.get(dtype) == entry.dtype.name:
            entries[name] = Entry(entry.shape, np.dtype(dtype), entry.read)
    return Weights(path, entries, metadata)
