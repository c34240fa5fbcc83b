"""Metadata for the formats that hold only text."""

from __future__ import annotations

import json
from typing import Any

import numpy as np


def _plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"metadata holds strings, numbers, lists and dicts, not {type(value).__name__}")


def encode(value: object) -> str:
    return json.dumps(value, default=_plain)


def decode(text: str) -> dict[str, Any]:
    try:
        metadata = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"corrupt metadata: {error}") from None
    if not isinstance(metadata, dict):
        raise ValueError("corrupt metadata: it is not a JSON object")
    return metadata
