"""GGUF, the format of ggml. The gguf package's own reader trusts the header's sizes, and is slow on a vocabulary.

Importing that package takes longer than opening a model, so reading does so only for the types that have no kernels.
"""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._arrays import Array, is_small_float
from .._quantized import FORMATS, QuantizedArray, fitting_type, quantize
from . import _json, _llama_cpp, _parts
from ._atomic import replacing
from ._gguf_metadata import Cursor, key_bytes, string_bytes
from ._weights import FLOATS, QUANTIZED, Dtypes, Entry, Weights, cast, dtype_named, is_float

# Types go by ggml's names, in lower case.
DTYPES = Dtypes(**FLOATS.names, f64="float64", i8="int8", i16="int16", i32="int32", i64="int64")
_TYPE_NAMES = {0: "f32", 1: "f16", 24: "i8", 25: "i16", 26: "i32", 27: "i64", 28: "f64", 30: "bf16"}
_TYPE_NAMES |= {2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 20: "iq4_nl", 23: "iq4_xs"}
_TYPE_NAMES |= {10: "q2_k", 11: "q3_k", 12: "q4_k", 13: "q5_k", 14: "q6_k"}
# A tensor that cannot keep its dtype is stored wider, and this key plus its name gives the dtype back.
DTYPE_KEY = "gradloom.dtype."
WIDENED = {"bool": "int8", "uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
WIDENED |= {"float16": "float32", "bfloat16": "float32"}
_ARCHITECTURE = "gradloom"  # Of a file that is given none.
MAX_NAME_BYTES = 63
MAX_AXES = 4
_TENSOR_TYPES = {name: kind for kind, name in DTYPES.names.items()}
_DEFAULT_ALIGNMENT = 32


def _widened(dtype: np.dtype[Any]) -> str | None:
    return "float32" if is_small_float(dtype) else WIDENED.get(dtype.name)


def _restored(entry: Entry, name: object) -> Entry:
    """In the dtype that a key names, if that is one which is stored as the entry's."""
    try:
        dtype = dtype_named(name) if isinstance(name, str) else None
    except (AttributeError, TypeError, ValueError):
        return entry
    return Entry(entry.shape, dtype, entry.read) if dtype is not None and _widened(dtype) == entry.dtype.name else entry


def _tensor_info(file: Cursor) -> tuple[tuple[int, ...], int, int]:
    """The shape, the type, and the offset in the file's data."""
    if (axes := file.integer(4)) > 64:  # NumPy's limit.
        raise ValueError(f"a tensor has {axes:,} axes")
    return tuple([file.integer(8) for _ in range(axes)][::-1]), file.integer(4), file.integer(8)


def _unusual_type(name: str, number: int) -> tuple[str, tuple[int, int]]:
    """Its name, and its block's length and bytes."""
    import gguf

    if number not in gguf.GGML_QUANT_SIZES:
        raise ValueError(f"tensor {name!r} has the unknown type {number}")
    kind = gguf.GGMLQuantizationType(number)
    return kind.name.lower(), gguf.GGML_QUANT_SIZES[kind]


def _entry(file: Cursor, name: str, shape: tuple[int, ...], number: int) -> Entry:
    if (kind := _TYPE_NAMES.get(number, "")) in DTYPES:
        dtype = DTYPES[kind]
        words = file.numbers(np.dtype(f"u{dtype.itemsize}"), math.prod(shape)).reshape(shape)
        return Entry(shape, dtype, lambda: words.astype(f"=u{dtype.itemsize}", copy=False).view(dtype))
    kind, (length, size) = (kind, FORMATS[kind]) if kind else _unusual_type(name, number)
    if file.is_big_endian:
        raise ValueError(f"tensor {name!r} is quantized in the other byte order; convert the file first")
    if not shape or shape[-1] % length:
        raise ValueError(f"tensor {name!r} is {kind.upper()}, and the last of {shape} is not a multiple of {length}")
    byte_shape = (*shape[:-1], shape[-1] // length * size)
    blocks = file.numbers(np.dtype(np.uint8), math.prod(byte_shape)).reshape(byte_shape)
    if kind in FORMATS:
        return Entry.of(QuantizedArray(blocks, kind))
    return Entry(shape, np.dtype(np.float32), lambda: _expanded_by_gguf(name, shape, blocks, number), (kind, blocks))


def _expanded_by_gguf(name: str, shape: tuple[int, ...], blocks: Array, number: int) -> Array:
    import gguf

    result, kind = np.empty(shape, np.float32), gguf.GGMLQuantizationType(number)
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


def _contents(file: Cursor) -> tuple[dict[str, Entry], dict[str, Any]]:
    if (version := file.integer(4)) not in (2, 3):
        raise ValueError(f"it has version {version}, and this reads 2 and 3")
    tensor_count, key_count = file.integer(8), file.integer(8)
    metadata = file.table("keys", key_count, lambda: file.value(file.integer(4)))
    infos = file.table("tensors", tensor_count, lambda: _tensor_info(file))
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise ValueError(f"general.alignment is {alignment!r}, not a power of two")
    start, entries = file.offset + -file.offset % alignment, {}
    for name, (shape, kind, offset) in infos.items():
        file.offset = start + offset
        entries[name] = _entry(file, name, shape, kind)
    return entries, metadata


def read(path: Path) -> Weights:
    file = Cursor(path)
    if len(file.data) < 4 or bytes(file.take(4)) != b"GGUF":
        raise ValueError("not a GGUF file: it does not start with the bytes GGUF")
    try:
        entries, metadata = _contents(file)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"truncated or corrupt GGUF file: {error}") from None
    entries = {name: _restored(entry, metadata.pop(DTYPE_KEY + name, None)) for name, entry in entries.items()}
    # llama.cpp counts parts in a uint16, and names no architecture in any part but the first.
    is_foreign = getattr(metadata.get("split.count"), "stored_as", None) == "uint16"
    is_foreign &= metadata.get("general.architecture") != _ARCHITECTURE
    return Weights(path, entries, _json.unpacked(metadata), is_foreign)


class _Tensor(NamedTuple):
    kind: str
    make: Callable[[], Array]
    restored_dtype: str | None = None


def _quantized(name: str, entry: Entry, kind: str) -> Array:
    values = entry.array()
    try:
        return quantize(values, kind).blocks
    except ValueError as error:
        raise ValueError(f"tensor {name!r}: {error}") from None


def _tensor(name: str, entry: Entry, stored_as: str | None, for_llama_cpp: bool) -> _Tensor:
    if (length := len(name.encode())) > MAX_NAME_BYTES:
        raise ValueError(f"the name {name!r} has {length} bytes, over GGUF's limit of {MAX_NAME_BYTES}")
    if len(entry.shape) > MAX_AXES:
        raise ValueError(f"tensor {name!r} has {len(entry.shape)} axes, over GGUF's limit of {MAX_AXES}")
    needs_float32 = for_llama_cpp and _llama_cpp.needs_float32(name, entry.shape)
    if stored_as and (needs_float32 or len(entry.shape) < 2):  # ggml adds and scales in float32.
        stored_as = "f32"
    if stored_as is not None and stored_as in QUANTIZED and stored_as != entry.type_name:
        stored_as = fitting_type(stored_as, entry.shape[-1]) if is_float(entry.dtype) and all(entry.shape) else None
    if entry.quantized and stored_as in (None, entry.type_name):
        type_name, blocks = entry.quantized
        return _Tensor(type_name, lambda: blocks)
    if stored_as is not None and stored_as in QUANTIZED:
        return _Tensor(stored_as, partial(_quantized, name, entry, stored_as))
    entry = cast(name, entry, stored_as or ("f32" if for_llama_cpp and entry.dtype == np.float64 else None))
    fits = entry.dtype.name in _TENSOR_TYPES and not needs_float32
    dtype = entry.dtype if fits else np.dtype(_widened(entry.dtype) or entry.dtype)
    if dtype.name not in _TENSOR_TYPES:
        raise TypeError(f"tensor {name!r} has dtype {dtype}, which GGUF cannot hold")
    restored = entry.dtype.name if dtype != entry.dtype else None
    return _Tensor(_TENSOR_TYPES[dtype.name], lambda: entry.array().astype(dtype, copy=False), restored)


def _describing(metadata: dict[str, Any], tensors: dict[str, _Tensor], is_converted: bool) -> dict[str, Any]:
    """The metadata, with the keys that describe the tensors' types made true of these."""
    import gguf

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
    labels = (f"MOSTLY_{kind.upper()}{mixture}" for kind in ranked for mixture in ("", "_M"))
    file_type = next((int(types[label]) for label in labels if label in types), 0)
    if _llama_cpp.runs(metadata) and (is_converted or "general.file_type" in metadata):
        metadata["general.file_type"] = file_type
    elif not np.array_equal(metadata.get("general.file_type", file_type), file_type):
        del metadata["general.file_type"]
    return metadata


def write(
    path: Path, entries: dict[str, Entry], metadata: dict[str, Any], stored_as: str | dict[str, str] | None
) -> None:
    """`stored_as` may give each tensor a type of its own. The metadata then labels that mixture."""
    import gguf

    metadata = {"general.architecture": _ARCHITECTURE} | metadata
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int | np.integer) or not 8 <= alignment <= 2**20 or alignment & (alignment - 1):
        raise ValueError(f"general.alignment must be a power of two from 8 to 2**20, not {alignment!r}")
    alignment = max(int(alignment), _llama_cpp.LEAST_ALIGNMENT if _llama_cpp.runs(metadata) else 0)
    if "general.alignment" in metadata:
        metadata["general.alignment"] = alignment
    if _parts.split_count(metadata) not in (1, len(_parts.numbered_like(path))):  # Readers would look for other parts.
        metadata = {key: value for key, value in metadata.items() if key not in _parts.SPLIT_KEYS}
    types = stored_as if isinstance(stored_as, dict) else dict.fromkeys(entries, stored_as)
    tensors = {
        name: _tensor(name, entry, types.get(name), _llama_cpp.runs(metadata)) for name, entry in entries.items()
    }
    keys = key_bytes(_describing(metadata, tensors, isinstance(stored_as, str)))
    header, offset = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(keys)), *keys], 0
    for name, tensor in tensors.items():
        shape, kind = entries[name].shape, gguf.GGMLQuantizationType[tensor.kind.upper()]
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        header += [string_bytes(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)]
        offset += math.prod(shape) // block_size * block_bytes
        offset += -offset % alignment
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.writelines(header)
        file.write(bytes(-file.tell() % alignment))
        for tensor in tensors.values():
            file.write(np.ascontiguousarray(tensor.make()).reshape(-1).view(np.uint8).data)
            file.write(bytes(-file.tell() % alignment))
