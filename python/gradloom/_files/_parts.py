"""Models that lie in several files: split GGUF and sharded safetensors."""

from __future__ import annotations

import errno
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from . import _json
from ._errors import check_is_model, inside
from ._weights import Entry, Weights

Reader = Callable[[Path], Weights]
INDEX = re.compile(r"[^.].*\.safetensors\.index(\.\w+)?\.json", re.IGNORECASE)


def numbered_like(path: Path) -> list[Path]:
    """All the files that a name such as model-00002-of-00003.gguf implies. Any other name implies none."""
    match = re.fullmatch(r"(.*-)(\d{5,6})(-of-0?(\d{5})\.\w+)", path.name, re.IGNORECASE)
    if not match or int(match[2]) > int(match[4]):
        return []
    zeroth, *paths = (path.with_name(f"{match[1]}{n:0{len(match[2])}}{match[3]}") for n in range(int(match[4]) + 1))
    return [zeroth, *paths] if zeroth.exists() else paths


def _read_all(paths: Iterable[Path], read: Reader) -> dict[Path, Weights]:
    parts = {}
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, f"the model is in several files, and {path.name} is missing")
        with inside(path):
            check_is_model(path)
            parts[path] = read(path)
    return parts


def _joined(path: Path, parts: dict[Path, Weights]) -> Weights:
    entries: dict[str, Entry] = {}
    metadata: dict[str, Any] = {}
    for file, part in parts.items():
        if twice := entries.keys() & part.keys():
            raise ValueError(f"tensor {min(twice)!r} is in {file.name} and in another part")
        entries |= part._entries
        metadata |= {key: value for key, value in part.metadata.items() if key not in metadata}
    return Weights(path, entries, metadata, part_count=len(parts))


def split_count(metadata: dict[str, Any]) -> int:
    count = metadata.get("split.count")
    return max(int(count), 1) if isinstance(count, int | np.integer) else 1


def without_split_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: v for key, v in metadata.items() if key not in ("split.no", "split.count", "split.tensors.count")}


def whole_gguf(path: Path, read: Reader) -> Weights:
    """The model of which `path` is any part, or all."""
    given, paths = read(path), numbered_like(path)
    count, total = split_count(given.metadata), given.metadata.get("split.tensors.count")
    if count == 1 or total == len(given):
        return given
    if len(paths) != count:
        # A true part's count is a uint16. In any other type, it is metadata that was copied to an ordinary file.
        if total is None or getattr(given.metadata["split.count"], "stored_as", None) != "uint16":
            return given
        raise ValueError(f"it is one of a model's {count} parts, whose names must end like -00001-of-{count:05}.gguf")
    parts = _read_all(paths, read)
    for number, (file, part) in enumerate(parts.items()):
        if (part.metadata.get("split.no"), split_count(part.metadata)) != (number, count):
            raise ValueError(f"{file.name} is not part {number + 1} of {count}, as its name says")
    whole = _joined(path, parts)
    if total not in (None, len(whole)):
        raise ValueError(f"the parts hold {len(whole)} tensors, and the model has {total}")
    whole.metadata = without_split_keys(whole.metadata)
    return whole


def indexes_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.[jJ][sS][oO][nN]") if INDEX.fullmatch(file.name))


def index_of(shard: Path) -> Path | None:
    quoted = json.dumps(shard.name, ensure_ascii=False).encode(errors="surrogateescape")
    return next((index for index in indexes_in(shard.parent) if index.is_file() and quoted in index.read_bytes()), None)


def is_shard(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors" and bool(numbered_like(path) or index_of(path))


def whole_safetensors(path: Path, read: Reader) -> Weights:
    """The model of which `path` is the index, any shard, or all."""
    index = path if INDEX.fullmatch(path.name) else index_of(path)
    if index is None:
        return _joined(path, _read_all(paths, read)) if (paths := numbered_like(path)) else read(path)
    with inside(index):
        places = _json.decode(index.read_text("utf-8-sig")).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(f, str) and Path(f).name == f for f in places.values()):
            raise ValueError("its weight_map must give each tensor the name of a file in the same folder")
    parts = _read_all([index.with_name(file) for file in sorted(set(places.values()))], read)
    for name, file in places.items():
        if name not in parts[index.with_name(file)]:
            raise ValueError(f"{file} lacks the tensor {name!r}, which {index.name} says that it holds")
    return _joined(path, parts)


def model_in(folder: Path) -> Path:
    """A file of the one safetensors or GGUF model in a folder."""
    files = indexes_in(folder) or {
        next(iter(numbered_like(file)), file)
        for file in folder.iterdir()
        if file.suffix.lower() in (".safetensors", ".gguf") and not file.name.startswith(".")
    }
    if not files:
        raise ValueError("the folder has no .npy files, and no safetensors or GGUF model")
    if len(files) > 1:
        raise ValueError(f"the folder holds several models, so name one: {', '.join(sorted(f.name for f in files))}")
    return next(iter(files))
