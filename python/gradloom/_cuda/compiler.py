"""Compiles kernels in parallel, and keeps the results on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import _core
from .._files import replacing

CACHE_BYTES = 256 << 20


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gradloom" / "kernels"


def _prune() -> None:
    """Keeps the most recently used files that fit. If another process is pruning too, this one gives up."""
    with contextlib.suppress(OSError):
        files, total = {path: path.stat() for path in cache_folder().iterdir()}, 0
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            if (total := total + files[path].st_size) > CACHE_BYTES:
                path.unlink()


def compile_all(texts: Sequence[str], compiler: str, compile_one: Callable[[str], bytes]) -> list[bytes]:
    """`compiler` names everything besides the text that the result depends on."""
    compiled: list[Path] = []

    def cached(text: str) -> bytes:
        path = cache_folder() / hashlib.sha256(f"{compiler}\n{text}".encode()).hexdigest()
        # The driver takes an image on trust, so each is stored after its digest.
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == hashlib.sha256(stored[32:]).digest():
                with contextlib.suppress(OSError):
                    os.utime(path)
                return stored[32:]
        image = compile_one(text)
        compiled.append(path)
        with contextlib.suppress(OSError):  # A cache that cannot be written only costs time.
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_bytes(hashlib.sha256(image).digest() + image)
        return image

    with ThreadPoolExecutor(_core.default_thread_count()) as pool:
        images = list(pool.map(cached, texts))
    if compiled:
        _prune()
    return images
