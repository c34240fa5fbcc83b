"""Models that lie in several files: split GGUF and sharded safetensors."""

from __future__ import annotations

import errno
import json
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from . import _json
from ._errors import check_is_model, inside
from ._weights import Weights

Reader = Callable[[Path], Weights]
INDEX = re.compile(r"[^.].*\.safetensors\.index(\.\w+)?\.json", re.IGNORECASE)
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")


def numbered_like(path: Path) -> list[Path]:
    """All the files that a name such as model-00002-of-00003.gguf implies. Any other name implies none."""
    match = re.fullmatch(r"(.*-)(\d{5,6})(-of-0?(\d{5})\.\w+)", path.name, re.IGNORECASE)
    if not match or int(match[2]) > int(match[4]):
        return []
    zeroth, *paths = (path.with_name(f"{match[1]}{n:0{len(match[2])}}{match[3]}") for n in range(int(match[4]) + 1))
    return [zeroth, *paths] if zeroth.exists() else paths


def split_count(metadata: dict[str, Any]) -> int:
    count = metadata.get("split.count")
    return max(int(count), 1) if isinstance(count, int | np.integer) else 1


def indexes_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.[jJ][sS][oO][nN]") if INDEX.fullmatch(file.name))


def _joined(path: Path, files: Iterable[Path], read: Reader, check: Callable[[Path, Weights], None]) -> Weights:
    whole = Weights(path, {}, {})
    for file in files:
        if not file.exists():
            raise FileNotFoundError(errno.ENOENT, f"the model is in several files, and {file.name} is missing")
        with inside(file):
            check_is_model(file)
            part = whole._parts[file.resolve()] = read(file)
        check(file, part)
        if twice := whole.keys() & part.keys():
            raise ValueError(f"tensor {min(twice)!r} is in {file.name} and in another part")
        whole._entries |= part._entries
        whole.metadata |= {key: value for key, value in part.metadata.items() if key not in whole.metadata}
    return whole


def _alone(given: Weights, obstacle: Exception, is_part: bool) -> Weights:
    """Unless it is surely a part, a file opens, as gradloom may have written it with a part's name or metadata."""
    if is_part:
        raise obstacle
    cause = getattr(obstacle, "strerror", obstacle)
    warnings.warn(f"{given._path} looks like a part of a model, but is read alone: {cause}", stacklevel=5)
    return given


def whole_gguf(path: Path, read: Reader) -> Weights:
    """The model of which `path` is any part, or all."""
    given, files = read(path), numbered_like(path)
    count, total = split_count(given.metadata), given.metadata.get("split.tensors.count")
    if count == 1 or total == len(given) or (total is None and len(files) != count):
        return given
    if len(files) != count:  # A first part under another name may be the output of a conversion.
        cause = f"it is one of a model's {count} parts, whose names must end like -00001-of-{count:05}.gguf"
        return _alone(given, ValueError(cause), given._is_foreign and "general.architecture" not in given.metadata)

    def check(file: Path, part: Weights) -> None:
        if (part.metadata.get("split.no"), split_count(part.metadata)) != (files.index(file), count):
            raise ValueError(f"{file.name} is not part {files.index(file) + 1} of {count}, as its name says")

    try:
        whole = _joined(path, files, read, check)
        if total not in (None, len(whole)):
            raise ValueError(f"the parts hold {len(whole)} tensors, and the model has {total}")
    except (OSError, ValueError) as obstacle:
        return _alone(given, obstacle, given._is_foreign)
    whole.metadata = {key: value for key, value in whole.metadata.items() if key not in SPLIT_KEYS}
    return whole


def _by_index(path: Path, index: Path, read: Reader) -> Weights:
    with inside(index):
        places = _json.decode(index.read_text("utf-8-sig")).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(f, str) and Path(f).name == f for f in places.values()):
            raise ValueError("its weight_map must give each tensor the name of a file in the same folder")

    def check(file: Path, part: Weights) -> None:
        if lacking := [name for name, place in places.items() if place == file.name and name not in part]:
            raise ValueError(f"{file.name} lacks the tensor {lacking[0]!r}, which {index.name} says that it holds")

    return _joined(path, [index.with_name(name) for name in sorted(set(places.values()))], read, check)


def whole_safetensors(path: Path, read: Reader) -> Weights:
    """The model of which `path` is the index, any shard, or all."""
    quoted = json.dumps(path.name, ensure_ascii=False).encode(errors="surrogateescape")
    for index in [path] if INDEX.fullmatch(path.name) else indexes_in(path.parent):
        if index == path or (index.is_file() and quoted in index.read_bytes()):
            return _by_index(path, index, read)
    given = read(path)
    try:
        whole = _joined(path, files, read, lambda *_: None) if (files := numbered_like(path)) else given
    except (OSError, ValueError) as obstacle:
        return _alone(given, obstacle, given._is_foreign)
    whole.metadata |= given.metadata
    return whole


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
