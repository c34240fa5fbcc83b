"""Writing GGUF that ggml and llama.cpp read."""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType, GGUFValueType as ValueType

from .._arrays import Array
from . import _json, _llama_cpp, _parts
from ._atomic import replacing
from ._gguf_types import DTYPE_KEY, DTYPES, NUMBERS, WIDENED, numbers_of
from ._types import QUANTIZED, cast, is_float
from ._weights import Entry

MAX_NAME_BYTES = 63
MAX_AXES = 4
_TENSOR_TYPES = {dtype: kind for kind, dtype in DTYPES.items()}
_VALUE_TYPES = {dtype.name: kind for kind, dtype in NUMBERS.items()}
# What a quantized block's float16 scale can reach.
_LARGEST = {TensorType.Q8_0: 65504.0 * 127, TensorType.Q4_0: 65504.0 * 8}
# Far below what any scale reaches. A block of smaller values has a scale whose inverse overflows.
_SMALLEST = 1e-30


class _Tensor(NamedTuple):
    kind: TensorType
    make: Callable[[], Array]
    restored_dtype: str | None = None


def _quantized(name: str, entry: Entry, kind: TensorType) -> Array:
    with np.errstate(over="ignore", under="ignore"):
        values = entry.array().astype(np.float32, copy=False)
        if not (sizes := np.abs(values)).max() <= _LARGEST[kind]:
            raise ValueError(f"tensor {name!r} has values that are NaN or too large for {kind.name}")
        return gguf.quantize(np.where(sizes < _SMALLEST, np.float32(0), values), kind)


def _tensor(name: str, entry: Entry, stored_as: str | None, for_llama_cpp: bool) -> _Tensor:
    if (length := len(name.encode())) > MAX_NAME_BYTES:
        raise ValueError(f"the name {name!r} has {length} bytes, over GGUF's limit of {MAX_NAME_BYTES}")
    if len(entry.shape) > MAX_AXES:
        raise ValueError(f"tensor {name!r} has {len(entry.shape)} axes, over GGUF's limit of {MAX_AXES}")
    needs_float32 = for_llama_cpp and _llama_cpp.needs_float32(name, entry.shape)
    if stored_as and (needs_float32 or len(entry.shape) < 2):  # ggml adds and scales in float32.
        stored_as = "f32"
    if entry.quantized and stored_as in (None, entry.type_name):
        type_name, blocks = entry.quantized
        return _Tensor(TensorType[type_name], lambda: blocks)
    if stored_as is not None and stored_as in QUANTIZED:
        kind, stored_as = TensorType[stored_as.upper()], None
        if is_float(entry.dtype) and all(entry.shape) and entry.shape[-1] % 32 == 0:
            return _Tensor(kind, lambda: _quantized(name, entry, kind))
    entry = cast(name, entry, stored_as or ("f32" if for_llama_cpp and entry.dtype == np.float64 else None))
    fits = entry.dtype in _TENSOR_TYPES and not needs_float32
    dtype = entry.dtype if fits else np.dtype(WIDENED.get(entry.dtype.name, entry.dtype))
    if dtype not in _TENSOR_TYPES:
        raise TypeError(f"tensor {name!r} has dtype {dtype}, which GGUF cannot hold")
    restored = entry.dtype.name if dtype != entry.dtype else None
    return _Tensor(_TENSOR_TYPES[dtype], lambda: entry.array().astype(dtype, copy=False), restored)


def _describing(metadata: dict[str, Any], tensors: dict[str, _Tensor], is_converted: bool) -> dict[str, Any]:
    """The metadata, with the keys that describe the tensors' types made true of these."""
    if not tensors:  # A vocabulary alone keeps the label of its model.
        return metadata
    metadata = metadata | {DTYPE_KEY + name: t.restored_dtype for name, t in tensors.items() if t.restored_dtype}
    kinds = Counter(tensor.kind for tensor in tensors.values())
    if kinds.keys() - DTYPES.keys():
        metadata.setdefault("general.quantization_version", gguf.GGML_QUANT_VERSION)
        if not is_converted:  # Copied blocks keep their label, which may name a mixture such as Q4_K_M.
            return metadata
    types = gguf.LlamaFileType.__members__
    # A quantized type counts before a float type, of which a quantized file has some too.
    ranked = sorted(kinds, key=lambda kind: (kind in DTYPES, -kinds[kind]))
    file_type = next((int(types[name]) for kind in ranked if (name := f"MOSTLY_{kind.name}") in types), 0)
    if _llama_cpp.runs(metadata) and (is_converted or "general.file_type" in metadata):
        metadata["general.file_type"] = file_type
    elif not np.array_equal(metadata.get("general.file_type", file_type), file_type):
        del metadata["general.file_type"]
    return metadata


def _string(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(encoded)) + encoded


def _value(key: str, value: Any, architecture: str | None) -> bytes | None:
    """With its type in front. None for what ggml does not read, such as a list of lists."""
    if isinstance(value, str):
        return struct.pack("<I", ValueType.STRING) + _string(value)
    if (numbers := numbers_of(value)) is not None:
        numbers = _llama_cpp.retyped(key, numbers, architecture) if architecture else numbers
        kind, data = _VALUE_TYPES[numbers.dtype.name], numbers.astype(numbers.dtype.newbyteorder("<")).tobytes()
        start = struct.pack("<IIQ", ValueType.ARRAY, kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
        return start + data
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", ValueType.ARRAY, ValueType.STRING, len(value)) + b"".join(map(_string, value))
    return None


def _keys(metadata: dict[str, Any]) -> list[bytes]:
    if "" in metadata:
        raise ValueError("a metadata key is empty")
    architecture = metadata["general.architecture"] if _llama_cpp.runs(metadata) else None
    values = _json.packed(metadata, lambda key, value: _value(key, value, architecture))
    return [_string(key) + value for key, value in values.items()]


def write(path: Path, entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | None) -> None:
    metadata = {"general.architecture": "gradloom"} | metadata
    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int | np.integer) or not 8 <= alignment <= 2**20 or alignment & (alignment - 1):
        raise ValueError(f"general.alignment must be a power of two from 8 to 2**20, not {alignment!r}")
    alignment = max(int(alignment), _llama_cpp.LEAST_ALIGNMENT if _llama_cpp.runs(metadata) else 0)
    if "general.alignment" in metadata:
        metadata["general.alignment"] = alignment
    if _parts.split_count(metadata) not in (1, len(_parts.numbered_like(path))):  # Readers would look for other parts.
        metadata = _parts.without_split_keys(metadata)
    tensors = {name: _tensor(name, entry, stored_as, _llama_cpp.runs(metadata)) for name, entry in entries.items()}
    keys = _keys(_describing(metadata, tensors, stored_as is not None))
    header, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys)), *keys], 0
    for name, tensor in tensors.items():
        shape, (block_size, block_bytes) = entries[name].shape, gguf.GGML_QUANT_SIZES[tensor.kind]
        header += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], tensor.kind, offset)]
        offset += math.prod(shape) // block_size * block_bytes
        offset += -offset % alignment
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(header)
        file.write(bytes(-file.tell() % alignment))
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor.make()).reshape(-1).view(np.uint8).data)
            file.write(bytes(-file.tell() % alignment))
