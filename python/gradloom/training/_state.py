"""Moving a run's state into a checkpoint and back, and making it the same on all ranks."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from ..optim import Optimizer
from . import _checkpoint
from ._checkpoint import Checkpoint, Place
from ._reports import Progress, Totals
from ._stepper import Stepper
from ._sweep import Sweep


class RunState:
    """All methods are collective."""

    def __init__(
        self, sweep: Sweep, stepper: Stepper, optimizer: Optimizer, progress: Progress, seed: int | None
    ) -> None:
        self._sweep, self._stepper, self._optimizer, self._progress = sweep, stepper, optimizer, progress
        self._world, context = sweep.setup.world, sweep.setup.context
        self.random = context._wrap(context._handle.random_state())
        self._first_settings = optimizer._settings()
        self._seed = seed

    def align_ranks(self) -> None:
        """Gives all ranks rank 0's weights, and random numbers of their own."""
        if self._world.size == 1:
            return
        shapes = [leaf.shape for leaf in self._stepper.leaves.values()]
        recipes = self._world.gather(self._recipe() | {"model": shapes})
        for key, value in recipes[0].items():
            if any(recipe[key] != value for recipe in recipes):
                raise ValueError(f"fit: all ranks need the same {key}, and theirs differ")
        for leaf in self._stepper.leaves.values():
            leaf.set(self._world.broadcast_array(leaf.numpy()))
        self._set_own_random(self._world.broadcast(self.random.numpy()))

    def save(self, path: Path) -> None:
        random = {str(rank): state for rank, state in enumerate(self._world.gather(self.random.numpy()))}
        if self._world.rank == 0:
            model = {name: leaf.numpy() for name, leaf in self._stepper.leaves.items()}
            for name in self._stepper.params:
                if np.isnan(model[name]).any():
                    raise FloatingPointError(f"{name} holds NaN after step {self._progress.step}; {path} is unchanged")
            optimizer = self._optimizer.state_dict(self._stepper.params)
            _checkpoint.write(path, Checkpoint(self._place(), model, optimizer, random))
        self._world.barrier()  # A rank that exits may take the others with it.

    def restore(self, path: Path) -> None:
        """Does nothing if there is no file, as a run may have been killed before its first save."""
        saved = self._world.broadcast(_checkpoint.read(path) if self._world.rank == 0 and path.exists() else None)
        if saved is None:
            return
        try:
            self._check(saved)
            self._optimizer.load_state_dict(self._stepper.params, saved.optimizer)
        except ValueError as error:
            raise ValueError(f"{path}: the checkpoint is of another run: {error}") from None
        for name, leaf in self._stepper.leaves.items():
            leaf.set(saved.model[name])
        if len(saved.random) == self._world.size:
            self.random.set(saved.random[str(self._world.rank)])
        else:
            self._set_own_random(saved.random["0"])
        place, progress = saved.place, self._progress
        # A setting that the caller now gives differently is meant; the others go on as callbacks left them.
        kept = [name for name, value in self._first_settings.items() if value == place.first_settings[name]]
        self._optimizer._change(**{name: place.settings[name] for name in kept})
        progress.epoch, progress.step, progress.seconds = place.epoch, place.step, place.seconds
        progress.history[:] = place.history
        self._sweep.position, self._sweep.totals = place.position, Totals(*place.totals)

    def _set_own_random(self, state: Any) -> None:
        # Each run of a graph adds one to the counter, so ranks that start this far apart never meet.
        self.random.set(state + np.array([0, self._world.rank << 40]))

    def _place(self) -> Place:
        progress, sweep = self._progress, self._sweep
        return Place(
            self._recipe(),
            self._first_settings,
            self._optimizer._settings(),
            progress.epoch,
            progress.step,
            sweep.position,
            sweep.totals.values(),
            progress.seconds,
            list(progress.history),
        )

    def _recipe(self) -> dict[str, Any]:
        dataset = self._sweep.dataset
        rows = dataset.indices()[:: -(-len(dataset) // 16)]
        return {
            "optimizer": type(self._optimizer).__name__,
            "batch size": self._sweep.setup.batch_size,
            "shuffling seed": self._seed,
            "shard size": dataset._shard_size,
            "number of samples": len(dataset),
            "data fingerprint": zlib.crc32(b"".join(array[rows].tobytes() for array in dataset._arrays)),
        }

    def _check(self, saved: Checkpoint) -> None:
        leaves = self._stepper.leaves
        for name in sorted(saved.model.keys() ^ leaves.keys()):
            raise ValueError(f"it lacks the tensor {name}" if name in leaves else f"the model has no tensor {name}")
        for name, leaf in leaves.items():
            if saved.model[name].shape != leaf.shape:
                raise ValueError(f"its {name} has the shape {saved.model[name].shape}, not {leaf.shape}")
        for key, value in self._recipe().items():
            if saved.place.recipe[key] != value:
                raise ValueError(f"its {key} is {saved.place.recipe[key]}, not {value}")
