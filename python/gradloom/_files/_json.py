"""Metadata that a format cannot hold as it is."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

KEY = "gradloom.json"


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


def packed(metadata: dict[str, Any], convert: Callable[[str, Any], Any]) -> dict[str, Any]:
    """Each value converted. Those for which that gives None go under one key together, as a JSON object."""
    held = {
        key: result for key, value in metadata.items() if key != KEY and (result := convert(key, value)) is not None
    }
    others = {key: value for key, value in metadata.items() if key not in held}
    return held | {KEY: convert(KEY, encode(others))} if others else held


def unpacked(metadata: dict[str, Any]) -> dict[str, Any]:
    others = decode(str(metadata.pop(KEY, "{}")))
    return metadata | others
