"""A small run with every kind of state: batch norm, dropout, AdamW, a schedule and a validation set.

As a script, it takes JSON options and saves its final state, for tests that kill it or start it under MPI.
"""

import json
import os
import resource
import signal
import sys
from pathlib import Path

import gradloom as gl
import numpy as np

STEPS_PER_EPOCH = 5


def samples(count=90):
    """Made without NumPy's generators, whose streams may change, as the stored checkpoint belongs to this data."""
    x = (np.arange(count * 6).reshape(count, 6) ** 2 * 37 % 251).astype(np.uint8)
    return gl.Dataset(x, x[:, :3].argmax(1), shard_size=2, transform=lambda pixels: pixels / 255)


class Lazy:
    """A map-style data set that notes which samples are read, and calls `hook` with each one's number."""

    def __init__(self, samples, hook=lambda index: None):
        self.samples, self.hook, self.reads = list(samples), hook, []

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.reads.append(index)
        self.hook(index)
        return self.samples[index]


def jitter(sample, rng):
    return sample[0] + rng.normal(0, 0.05, 6), sample[1]


def data_of_kind(kind):
    """Options for `train`. The iterable gives each rank batches of its own, and the first rank one more."""
    x, y = samples()._arrays
    if kind == "map-style":
        return {"dataset": Lazy(zip(x / 255, y, strict=True)), "augment": jitter, "workers": 2}
    batches = [(x[start : start + 10] / 255, y[start : start + 10]) for start in range(0, 50, 10)]
    own = batches[gl.training.rank() :: gl.training.world_size()]
    return {"dataset": lambda: iter(own), "augment": jitter, "validation": own, "physical_batch_size": None}


class After(gl.training.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, progress):
        if progress.step == self.step:
            self.action(progress)


def train(seed=1, hidden=8, optimizer=None, kind=None, averaged=False, **options):
    """With `averaged`, the state is that of an EMA of Muon's weights."""
    ctx = gl.Context(threads=1, seed=seed)
    model = gl.nn.Sequential(
        gl.nn.Linear(ctx, 6, hidden, bias=False),
        gl.nn.BatchNorm1d(ctx, hidden),
        gl.relu,
        gl.nn.Dropout(0.25),
        gl.nn.Linear(ctx, hidden, 3),
    )
    defaults = {
        "epochs": 3,
        "batch_size": 16,
        "physical_batch_size": 8,
        "validation": 0.2,
        "schedule": gl.optim.cosine_schedule(0.05, 15, warmup_steps=2),
    }
    optimizer, result = grouped_and_averaged(model) if averaged else (optimizer, model)
    defaults |= {"dataset": samples()} | (data_of_kind(kind) if kind else {})
    history = gl.fit(ctx, model, optimizer=optimizer or gl.optim.AdamW(weight_decay=0.01), **defaults | options)
    return result.state_dict(), history


def grouped_and_averaged(model):
    optimizer = gl.optim.Muon()
    optimizer.add_param_group({"params": model[-1].parameters(), "lr": 3e-4, "use_muon": False})
    return optimizer, gl.optim.EMA(optimizer, 0.8).averaged(model)


def assert_same_bits(state, expected):
    assert list(state) == list(expected)
    for name in expected:
        assert state[name].tobytes() == expected[name].tobytes(), name


def fault(kind):
    if kind == "raise":
        raise RuntimeError("this rank failed")
    if kind == "kill while saving":
        # Cuts the file that is being written in half, then dies before it is moved into place.
        def die(descriptor):
            os.truncate(f"/proc/self/fd/{descriptor}", 500)
            os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = die
    elif kind == "no space":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    else:
        os.kill(os.getpid(), signal.Signals[kind])


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    options = json.loads(sys.argv[2])
    kind, step, rank = options.pop("fault", (None, None, None))
    callbacks = [After(step, lambda progress: fault(kind))] if rank == gl.training.rank() else []
    state, _ = train(callbacks=callbacks, **options)
    np.savez(Path(sys.argv[1]) / f"rank{gl.training.rank()}.npz", **state)
