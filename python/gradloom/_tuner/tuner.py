"""A context's tuner, which answers its backend from the file or by a search."""

from __future__ import annotations

import errno
import itertools
import os
import platform
import sys
import warnings
from pathlib import Path

from .. import _core
from .._files import PathLike
from . import file
from .search import MODES, Choice, Search, Trial, is_in_force

LEAST_MULTIPLY_ADDS = 1 << 16  # Fewer take about a microsecond, however they are run.


def cpu_name(threads: int, fast_math: bool) -> str:
    """All that a winner depends on, beside its problem."""
    kernels = f"{_core.default_isa()}, {_core.core_cache_bytes() >> 10} KB of cache"
    return f"{_processor()}, {kernels}, {threads} thread{'s' * (threads > 1)}{', fast math' * fast_math}"


def _processor() -> str:
    """Virtual machines give many models one name, so their numbers are added."""
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
            fields = {
                name.strip(): value.strip()
                for name, _, value in (line.partition(":") for line in itertools.takewhile(str.strip, lines))
            }
    except OSError:
        return platform.processor() or platform.machine()
    numbers = (
        f"{name} {fields[name]}" for name in ("cpu family", "model", "CPU implementer", "CPU part") if name in fields
    )
    return ", ".join([fields.get("model name", platform.machine()), *numbers])


class Tuner:
    """Without a `mode`, it applies the file and times nothing. Used under its context's lock.

    A backend with nothing to tune has no name for its `device`.
    """

    def __init__(self, device: str, mode: str | None, path: PathLike | None) -> None:
        if mode is not None and not (isinstance(mode, str) and mode in MODES):
            raise ValueError(f"tune must be {', '.join(map(repr, MODES))} or None, not {mode!r}")
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"tuner_file must be a path, not {type(path).__name__}")
        self._device, self._mode = device, mode
        self._path = None if path is None else Path(path).absolute()
        if self._path and mode:
            _check_can_be_a_file(self._path)
        self._stored = self._load(self._path) if self._path and device else {}
        self._found: file.Entries = {}
        self._can_save = True

    def __call__(self, trial: Trial) -> Choice:
        if entry := self._found.get(trial.key) or self._stored.get(trial.key):
            choice: Choice = entry["choice"]
            if self._suits(choice, trial):
                return choice
            self._warn(f"its entry for {trial.key!r} is ignored: {choice} is not among the candidates")
            self._stored.pop(trial.key, None)
        if self._mode is None or trial.multiply_adds < LEAST_MULTIPLY_ADDS:
            return {}
        return self._tune(trial, self._mode)

    @staticmethod
    def _suits(choice: Choice, trial: Trial) -> bool:
        try:
            return is_in_force(choice, trial)
        except TypeError:  # The cpu backend's values are all numbers.
            return False

    def _load(self, path: Path) -> file.Entries:
        try:
            devices = file.read(path)
        except (file.DamagedFileError, OSError) as error:
            if not (self._mode and isinstance(error, FileNotFoundError)):
                self._warn(f"it is ignored: {getattr(error, 'strerror', None) or error}")
            return {}
        if devices and self._device not in devices:
            others = " and ".join(map(repr, devices))
            self._warn(f"it is ignored: it was made on another device, {others}, and this is {self._device!r}")
        return devices.get(self._device, {})

    def _tune(self, trial: Trial, mode: str) -> Choice:
        _show(f"tuning {len(self._found) + 1}: {trial.key} ... ")
        try:
            search = Search(trial, MODES[mode])
        except BaseException:
            _show("stopped\n")
            raise
        self._found[trial.key] = {
            "choice": search.winner,
            "mode": mode,
            "gain": round(search.gain, 3),
            "default": trial.describe({}),
            "default microseconds": round(1e6 * search.default_seconds, 1),
        }
        self._save()
        verdict = f"{search.gain:.2f}x as fast" if search.winner else "the default stays"
        _show(f"{len(search.tried)} candidates, {verdict}\n")
        return search.winner

    def _save(self) -> None:
        """After every problem, so that an interrupted run loses only the one that it was at."""
        if self._path and self._can_save:
            try:
                file.add(self._path, self._device, self._found)
            except OSError as error:
                self._can_save = False
                self._warn(f"the winners cannot be saved: {error.strerror or error}")

    def _warn(self, message: str) -> None:
        warnings.warn(f"the tuner's file {self._path}: {message}", RuntimeWarning, stacklevel=1)


def _check_can_be_a_file(path: Path) -> None:
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if not path.parent.is_dir():
        raise OSError(errno.ENOENT, "The tuner's file is in a folder that does not exist", str(path))


def _show(text: str) -> None:
    if sys.stderr:
        print(text, end="", file=sys.stderr, flush=True)
