"""The types that `save` can store floats as."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._arrays import Array
from ._weights import BFLOAT16, SMALL_FLOATS, Entry

FLOATS: dict[str, np.dtype[Any]] = {"f32": np.dtype(np.float32), "f16": np.dtype(np.float16), "bf16": BFLOAT16}
QUANTIZED = ("q8_0", "q4_0")


def storage_type(name: str | None) -> str | None:
    """Such as "f16" for "F16" or "float16"."""
    if name is None:
        return None
    lowered = str(name).lower()
    short = {dtype.name: key for key, dtype in FLOATS.items()}.get(lowered, lowered)
    if short not in (*FLOATS, *QUANTIZED):
        raise ValueError(f"unknown type {name!r}: use one of {', '.join((*FLOATS, *QUANTIZED))}")
    return short


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype in (BFLOAT16, *SMALL_FLOATS)


def cast(name: str, entry: Entry, stored_as: str | None) -> Entry:
    """The entry in a float type, if it holds floats."""
    if stored_as in QUANTIZED:
        raise ValueError(f"only GGUF files can hold the type {stored_as}")
    if stored_as is None or not is_float(entry.dtype):
        return entry
    dtype = FLOATS[stored_as]

    def read() -> Array:
        source = entry.array()
        with np.errstate(all="ignore"):
            result = (source.astype(np.float32) if source.itemsize == 1 else source).astype(dtype, copy=False)
            if result is not source and np.any(np.isinf(result) & np.isfinite(source)):
                raise ValueError(f"tensor {name!r} has values too large for {stored_as}")
        return result

    return Entry(entry.shape, dtype, read)
