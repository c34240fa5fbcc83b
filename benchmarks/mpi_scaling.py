"""Times `gl.fit` on MPI ranks of one thread each against one such process, and checks that both reach one loss.

python benchmarks/mpi_scaling.py [mnist-cnn|mnist-fc] [--ranks 2] [--rounds 5]
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import gradloom as gl
import numpy as np
from gradloom_examples.mnist import digits, models

LOOPBACK = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "FI_PROVIDER": "shm"}
BATCH_SIZE, PHYSICAL_BATCH_SIZE = 1000, 500
COPIES_OF_SAMPLE = 5
TIMED_EPOCHS = 5


def train(architecture: str) -> None:
    """Rank 0 prints the median time of a step, and the last epoch's loss."""
    images, labels = (np.concatenate([array] * COPIES_OF_SAMPLE) for array in digits.sample("train"))
    ctx = gl.Context(threads=1)
    network = models.Network(ctx, architecture)
    history = gl.fit(
        ctx,
        network,
        digits.Digits(images, labels).dataset(),
        gl.optim.AdamW(),
        epochs=1 + TIMED_EPOCHS,  # The first one builds the graphs.
        batch_size=BATCH_SIZE,
        physical_batch_size=PHYSICAL_BATCH_SIZE,
        progress=False,
    )
    if gl.training.rank() == 0:
        seconds = statistics.median(epoch.seconds for epoch in history[1:]) / history[0].step
        gradient_bytes = 4 * sum(tensor.size for tensor in network.tensors.values())
        print(json.dumps({"seconds": seconds, "loss": history.train.loss, "bytes": gradient_bytes}))


def measure(architecture: str, ranks: int) -> dict[str, float]:
    command = [sys.executable, __file__, architecture, "--worker"]
    if ranks > 1:
        mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent)
        if not mpiexec:
            raise SystemExit("this needs MPICH beside Python: pip install mpi4py mpich")
        command = [mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", str(ranks), *command]
    output = subprocess.run(command, env=os.environ | LOOPBACK, stdout=subprocess.PIPE, text=True, check=True).stdout
    result: dict[str, float] = json.loads(output.splitlines()[-1])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architecture", nargs="?", default="mnist-cnn", choices=list(models.SHAPES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return train(args.architecture)
    rounds = []
    for _ in range(args.rounds):
        one, many = measure(args.architecture, 1), measure(args.architecture, args.ranks)
        if abs(many["loss"] - one["loss"]) > 1e-2 * one["loss"]:
            raise SystemExit(f"the runs differ: their losses are {one['loss']} and {many['loss']}")
        rounds.append((1e3 * one["seconds"], 1e3 * many["seconds"], one["seconds"] / many["seconds"]))
    alone, together, ratio = map(statistics.median, zip(*rounds, strict=True))
    print(f"{args.architecture}, {one['bytes']} bytes of gradients, medians of {args.rounds} interleaved rounds")
    print(f"1 process: {alone:.2f} ms per step; {args.ranks} ranks: {together:.2f} ms; {ratio:.2f}x as fast")


if __name__ == "__main__":
    main()
