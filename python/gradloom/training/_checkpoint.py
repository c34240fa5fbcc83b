"""A run's state, and the checkpoint that holds it: safetensors, with the place in the run as JSON in its metadata."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .._arrays import Array
from .._frontend import Tensor
from ..nn import Module
from ._early_stopping import Best
from ._reports import Epoch, Metrics, Progress
from ._stepper import Stepper

T = TypeVar("T")

FORMAT = "gradloom-checkpoint"
VERSION = 2


class RunState:
    """All methods are collective."""

    def __init__(self, stepper: Stepper, progress: Progress, best: Best | None, identity: Mapping[str, object]) -> None:
        assert stepper.optimizer
        self._identity = json.loads(json.dumps(dict(identity)))  # As a checkpoint gives it back.
        self._stepper, self._optimizer, self._progress, self._best = stepper, stepper.optimizer, progress, best
        self._world, context = stepper.batches.world, stepper.batches.context
        self.random = context._wrap(context._handle.random_state())
        self._first_settings = self._optimizer._settings()
        self._first_switches = {key: getattr(*switch) for key, switch in self._switches().items()}

    def align_ranks(self) -> None:
        """Gives all ranks rank 0's weights, and random numbers of their own."""
        if self._world.size == 1:
            return
        leaves = list(dict.fromkeys(self.tensors().values()))
        recipes = self._world.gather(self._identity | self._recipe() | {"model": [leaf.shape for leaf in leaves]})
        for key, value in recipes[0].items():
            if any(recipe.get(key) != value for recipe in recipes):
                raise ValueError(f"fit: all ranks need the same {key}, and theirs differ")
        for leaf in leaves:
            leaf.set(self._world.broadcast(leaf.numpy()))
        self._set_own_random(self._world.broadcast(self.random.numpy()))

    def save(self, path: Path) -> None:
        random, tensors, progress = self._world.gather(self.random.numpy()), self.tensors(), self._progress
        switches = {key: getattr(*switch) for key, switch in self._switches().items()}
        if self._world.rank == 0:
            arrays = {key: tensor._handle.borrow() for key, tensor in tensors.items()}
            for key, tensor in tensors.items():
                if tensor.requires_grad and np.isnan(arrays[key]).any():
                    name, flaw = key.partition("/")[2], self._stepper.batches.flaw()
                    raise FloatingPointError(f"{name} holds NaN after step {progress.step}{flaw}; {path} is unchanged")
            moments = self._optimizer._borrowed_state(_params(tensors))
            arrays |= {f"optimizer/{key}": value for key, value in moments.items()}
            arrays |= {f"random/{rank}": state for rank, state in enumerate(random)}
            arrays |= {f"best/{key}": array for key, array in self._best.weights.items()} if self._best else {}
            place = {
                "identity": self._identity,
                "recipe": self._recipe(),
                "first_settings": self._first_settings,
                "settings": self._optimizer._settings(),
                "switches": {key: now for key, now in switches.items() if now != self._first_switches.get(key, now)},
                "epoch": progress.epoch,
                "step": progress.step,
                "position": self._stepper.source.position,
                "sample_checksums": self._checksums,
                "best_epoch": self._best.epoch if self._best else 0,
                "metric_totals": self._stepper.tallies.totals,
                "totals": self._stepper.totals,
                "seconds": progress.seconds,
                "history": list(map(asdict, progress.history)),
            }
            _write(path, json.dumps(place), arrays)
        self._world.gather(None)  # All wait, as a rank that exits may take the others with it.

    def restore(self, path: Path) -> None:
        """Does nothing if there is no file, as a run may have been killed before its first save."""
        saved = self._world.broadcast(_read(path) if self._world.rank == 0 and path.exists() else None)
        if saved is None:
            return
        version, place, arrays = saved
        tensors, progress = self.tensors(version), self._progress
        try:
            self._check(tensors, place, arrays)
            self._optimizer.load_state_dict(_params(tensors), _group("optimizer", arrays))
            self._optimizer._resume_settings(self._first_settings, place["first_settings"], place["settings"])
        except ValueError as error:
            raise ValueError(f"{path}: the checkpoint is of another run: {error}") from None
        for key, tensor in tensors.items():
            tensor.set(arrays[key])
        if len(_group("random", arrays)) == self._world.size:
            self.random.set(arrays[f"random/{self._world.rank}"])
        else:
            self._set_own_random(arrays["random/0"])
        for key, switch in self._switches().items():
            if key in place.get("switches", ()):
                setattr(*switch, place["switches"][key])
        progress.epoch, progress.step, progress.seconds = place["epoch"], place["step"], place["seconds"]
        progress.history[:] = map(_epoch, place["history"])
        self._stepper.source.position = place["position"]
        self._stepper.tallies.totals = place.get("metric_totals", {})
        if self._best:
            self._best.set(place.get("best_epoch", 0), _group("best", arrays))
        # Version 1 has no count of labels apart from the loss's weight.
        self._stepper.totals = place["totals"] + (place["totals"][3:4] if version == 1 else [])

    @functools.cached_property
    def _checksums(self) -> list[int]:
        self._stepper.source.loader.wait()  # The data set may not take two readers.
        return self._stepper.source.checksums()

    def _root(self) -> Module | None:
        """The model, or the one module with tensors that a plain function calls."""
        if isinstance(model := self._stepper.model, Module):
            return model
        modules = self._stepper.current_trace().watch.modules.values()
        inner = {id(child) for module in modules for child in module.children()}
        roots = [module for module in modules if id(module) not in inner and any(module._tensors())]
        return roots[0] if len(roots) == 1 else None

    def tensors(self, version: int = VERSION) -> dict[str, Tensor]:
        """By `state_dict` path. Others, and all in version 1, go by a unique name or by their place in the graph."""
        root, leaves = self._root() if version > 1 else None, self._stepper.current_trace().leaves
        tensors = {f"model/{path}": tensor for path, tensor in root._tensors()} if root is not None else {}
        group, known = "extra" if root is self._stepper.model else "model", set(tensors.values())
        others = [leaf for leaf in leaves if leaf not in known]
        keys = [f"{group}/{leaf.name or ''}" for leaf in others]
        uses = Counter([*keys, *tensors, f"{group}/"])
        for place, (key, leaf) in enumerate(zip(keys, others, strict=True)):
            tensors[key if uses[key] == 1 else f"{key}#{place}"] = leaf
        return tensors

    def _switches(self) -> dict[str, tuple[object, str]]:
        """What a callback may have frozen or put in another mode."""
        root = self._root()
        modules = () if root is None else root.named_modules()
        modes = {f"{path}:training": (module, "training") for path, module in modules}
        return {**modes, **{key: (param, "requires_grad") for key, param in _params(self.tensors()).items()}}

    def _set_own_random(self, state: Array) -> None:
        # Each run of a graph adds one to the counter, so ranks that start this far apart never meet.
        self.random.set(state + np.array([0, self._world.rank << 40]))

    def _recipe(self) -> dict[str, Any]:
        """What has to stay the same for the position and the optimizer's state to keep their meaning."""
        return {"optimizer": type(self._optimizer).__name__, **self._stepper.source.recipe()}

    def _check(self, tensors: dict[str, Tensor], place: dict[str, Any], arrays: dict[str, Array]) -> None:
        identity = place.get("identity", {})
        for key in self._identity | identity:
            if identity.get(key) != self._identity.get(key):
                raise ValueError(f"its {key} is {identity.get(key)}, not {self._identity.get(key)}")
        for key in sorted({key for key in arrays if key.startswith(("model/", "extra/"))} ^ tensors.keys()):
            name = key.partition("/")[2]
            raise ValueError(f"it lacks the tensor {name}" if key in tensors else f"the model has no tensor {name}")
        firsts: dict[Tensor, str] = {}
        for key, tensor in tensors.items():
            if arrays[key].shape != tensor.shape:
                raise ValueError(f"its {key.partition('/')[2]} has the shape {arrays[key].shape}, not {tensor.shape}")
            if (first := firsts.setdefault(tensor, key)) != key and not np.array_equal(arrays[key], arrays[first]):
                raise ValueError(f"its {first} and {key} differ, and the model ties them")
        for key, value in self._recipe().items():
            if place["recipe"].get(key) != value:
                raise ValueError(f"its {key} is {place['recipe'].get(key)}, not {value}")
        # Samples that read differently each time prove nothing.
        saved = set(place.get("sample_checksums", ()))
        if saved and saved.isdisjoint(self._checksums) and self._checksums == self._stepper.source.checksums():
            raise ValueError("its samples are not those of this data set")


def load_weights(path: str | os.PathLike[str], best: bool = False) -> dict[str, Array]:
    """The model's parameters and buffers in a checkpoint of any name, for `load_state_dict` or `gl.save`.

    They are the last step's, or with `best` those that early stopping has kept.
    """
    arrays = _read(Path(path))[2]
    if best and not _group("best", arrays):
        raise ValueError(f"{path}: the checkpoint has no best weights, which only early stopping keeps")
    return _group("model", arrays) | (_group("model", _group("best", arrays)) if best else {})


def check_writable(path: Path) -> None:
    """Fails before training, rather than after the first epoch."""
    if path.is_dir():
        raise IsADirectoryError(f"{path}: cannot save the checkpoint: it is a folder")
    with _saving(path):
        tempfile.TemporaryFile(dir=path.parent).close()


def _params(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each parameter once, under its first key."""
    keys = {tensor: key.removeprefix("model/") for key, tensor in reversed(tensors.items())}
    return {keys[tensor]: tensor for tensor in tensors.values() if tensor._handle.op == "param"}


def _group(name: str, entries: dict[str, T]) -> dict[str, T]:
    return {key.partition("/")[2]: entry for key, entry in entries.items() if key.startswith(f"{name}/")}


def _epoch(entry: Any) -> Epoch:
    return Epoch(**entry | {key: entry[key] and Metrics(**entry[key]) for key in ("train", "validation")})


@contextlib.contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"cannot save the checkpoint: {error.strerror or error}", str(path)) from error


def _write(path: Path, place: str, arrays: dict[str, Array]) -> None:
    from .._files import _safetensors, _weights  # Slow to import, and most runs save no checkpoint.

    # float32 holds every bfloat16, and any reader knows it.
    arrays = {key: data.astype(np.float32) if data.dtype.name == "bfloat16" else data for key, data in arrays.items()}
    metadata = {"format": FORMAT, "format_version": str(VERSION), "place": place, "crc32": _checksum(place, arrays)}
    with _saving(path):
        _safetensors.write(path, _weights.entries_of(arrays), metadata, None)


def _read(path: Path) -> tuple[int, dict[str, Any], dict[str, Array]]:
    """The format's version, the place and the arrays."""
    from .._files import _safetensors

    path.open("rb").close()  # Gives the usual errors, which name the file.
    try:
        metadata = (file := _safetensors.read(path)).metadata
        arrays = dict(file) if metadata.get("format") == FORMAT else None
    except ValueError as error:
        raise ValueError(f"{path}: not a checkpoint, or a damaged one: {error}") from None
    if arrays is None:
        raise ValueError(f"{path}: not a checkpoint: it holds tensors, but no training state")
    if (version := metadata.get("format_version", "")) not in map(str, range(1, VERSION + 1)):
        raise ValueError(f"{path}: the checkpoint has format version {version}, and this reads 1 to {VERSION}")
    if metadata.get("crc32") != _checksum(metadata.get("place", ""), arrays):
        raise ValueError(f"{path}: the checkpoint is damaged: its checksum does not match")
    return int(version), json.loads(metadata["place"]), arrays


def _checksum(place: str, arrays: dict[str, Array]) -> str:
    checksum = zlib.crc32(place.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"
