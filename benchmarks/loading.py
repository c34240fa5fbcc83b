"""What loading costs `gl.fit`: memory for a data set far larger than a cap, and time for a loader that waits."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradloom as gl
import numpy as np
from gradloom import nn

from . import measure
from .measure import Row

SHAPE, BATCH_SIZE = (3, 128, 128), 32
SAMPLE_BYTES = int(np.prod(SHAPE))
CAP_MB = 256
STEPS, ROUNDS = 40, 11


class Records:
    """Images in one file. A sample's label is its first byte's lowest bit."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def __len__(self) -> int:
        return self._path.stat().st_size // SAMPLE_BYTES

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image = np.fromfile(self._path, np.uint8, SAMPLE_BYTES, offset=index * SAMPLE_BYTES)
        return image.reshape(SHAPE), int(image[0] % 2)


def _train(data: Any, **options: Any) -> gl.training.History:
    ctx = gl.Context()
    # Behind a ReLU, a step's time would follow its zeros, and so the order of the samples.
    layers = [nn.Conv2d(ctx, 3, 16, 4, stride=4), nn.Tanh(), nn.Conv2d(ctx, 16, 64, 3), nn.Tanh()]
    model = nn.Sequential(lambda x: x / 255, *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(ctx, 64, 2))
    return gl.fit(ctx, model, data, gl.optim.AdamW(), batch_size=BATCH_SIZE, progress=False, **options)


def train_under_cap(path: str) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (CAP_MB << 20, CAP_MB << 20))
    assert _train(records := Records(path)).train.samples == len(records)
    print(measure.peak_mb())


def cap() -> Iterator[Row]:
    with tempfile.NamedTemporaryFile() as file:
        block = np.random.default_rng(0).bytes(1 << 20)
        file.writelines(block for _ in range(10 * CAP_MB))
        file.flush()
        # OpenBLAS would reserve buffers for each core, which count towards the cap although they are never used.
        code = "import os, sys; os.environ['OPENBLAS_NUM_THREADS'] = '1'\n"
        code += "from benchmarks.loading import train_under_cap; train_under_cap(sys.argv[1])"
        peak = float(subprocess.check_output([sys.executable, "-c", code, file.name], cwd=Path(__file__).parents[1]))
    yield f"Peak memory of an epoch over {10 * CAP_MB} MB, under a cap", f"{peak:.0f} MB", f"under {CAP_MB} MB"


class Waiting:
    """Samples in memory, behind a wait of `seconds` for each batch's worth."""

    def __init__(self, images: Any, seconds: float) -> None:
        self._images, self._seconds, self._reads = images, seconds, 0

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        self._reads += 1
        if self._reads % BATCH_SIZE == 0:
            time.sleep(self._seconds)
        return self._images[index], index % 2

    def batches(self) -> Iterator[tuple[Any, Any]]:
        for start in range(0, len(self), BATCH_SIZE):
            time.sleep(self._seconds)
            yield self._images[start : start + BATCH_SIZE], np.arange(BATCH_SIZE) % 2


def overlap() -> Iterator[Row]:
    images = np.random.default_rng(0).integers(256, size=(STEPS * BATCH_SIZE, *SHAPE), dtype=np.uint8)

    def step_seconds(data: Any, **options: Any) -> float:
        return _train(data, epochs=2, **options)[-1].seconds / STEPS  # The first epoch builds the graphs.

    arrays = gl.Dataset(images, np.arange(len(images)) % 2)
    step = statistics.median(step_seconds(arrays) for _ in range(3))
    slow = Waiting(images, step / 2)
    sides = {"a map-style set": (slow, None), "an iterable": (slow.batches, None), "workers=0": (slow, 0)}
    ratios: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, (data, workers) in sides.items():
            ratios[name].append(step_seconds(data, workers=workers) / step_seconds(arrays))
    yield "A step on arrays in memory", f"{1e3 * step:.1f} ms", ""
    for name, values in ratios.items():
        target = "about +50%" if name == "workers=0" else "under +10%"
        yield f"With half a step of I/O: {name}", f"{statistics.median(values) - 1:+.1%}", target


def main() -> None:
    measure.run_parts("benchmarks.loading", __doc__, [cap, overlap])


if __name__ == "__main__":
    main()
