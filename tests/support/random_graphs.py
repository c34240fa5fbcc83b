"""Checks seeded random graphs on `cpu` and `reference` against PyTorch: values, gradients and training steps.

cd tests && python -m support.random_graphs --count 10000
"""

import argparse
import faulthandler
import functools
import os
import random
import sys
from unittest import mock

import gradloom as gl
import torch
from gradloom import _core

from support.instruction_sets import FLOAT_ISAS
from support.random_programs import expressions, large, networks

THREAD_COUNTS = (1, 2, 3, 5)
FAMILIES = [expressions] * 6 + [networks] * 3 + [large]


@functools.cache
def _context(backend, isa=None, threads=1, fast_math=False):
    with mock.patch.dict(os.environ, {"GRADLOOM_ISA": isa} if isa else {}):
        return gl.Context(backend, threads, fast_math=fast_math)


def check_seed(seed):
    """Raises AssertionError, with the program, if a backend disagrees."""
    choices, log = random.Random(f"backend {seed}"), []
    isa, threads = choices.choice(FLOAT_ISAS), choices.choice(THREAD_COUNTS)
    family = FAMILIES[seed % len(FAMILIES)]
    fast_math = family is large and choices.random() < 0.2
    if fast_math and choices.random() < 0.5:
        isa = _core.default_isa()
    contexts = {
        "reference": _context("reference"),
        f"cpu, {isa}, {threads} threads, {fast_math=}": _context("cpu", isa, threads, fast_math),
    }
    try:
        family.check(seed, contexts, log)
    except Exception as error:
        raise AssertionError("\n".join([f"seed {seed}: {type(error).__name__}: {error}", *log])) from error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000, help="how many graphs to check")
    parser.add_argument("--start", type=int, default=0, metavar="SEED", help="the seed of the first")
    parser.add_argument("--verbose", action="store_true", help="print each seed first, to find one that crashes")
    arguments = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    failures = 0
    for done, seed in enumerate(range(arguments.start, arguments.start + arguments.count)):
        if arguments.verbose or (done and done % 1000 == 0):
            print(f"at seed {seed}, with {failures} failures so far", flush=True)
        try:
            check_seed(seed)
        except AssertionError as error:
            failures += 1
            print(error, end="\n\n", flush=True)
    print(f"{failures} of {arguments.count} random graphs failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
