"""Choosing the sizes to build a model at, and making one program of the builds.

Each axis is first swept alone, up a ladder of sizes. Its largest sizes give the most general structure, as ops leave
work out for small ones. Builds with that structure are fitted, and so hold exactly. Where a build has another
structure, the fitted program is run against it, which is cheap as those sizes are small.
"""

import logging
import math
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from .fitting import VIEWS, Fit, FixedAxisError, Sizes, difference, structure
from .numbers import LONGEST_RUN
from .program import Node, Program
from .terms import Extent

Bounds = tuple[int | None, int | None]

_TOP = 2**16 + 1  # An axis that holds up to here is taken to have no limit.
_ROUND = 256  # Models often have a shortcut for a power of two.
_MOST_TO_RUN = 2**29  # Elements of the largest tensor in a build that is run.
_MOST_CONSTANTS = 2**22  # The ladder ends when the model has made this many more elements of constants.
_MOST_SECONDS = 3  # Or when a build takes this much longer than five of the example's.
_AMPLE = 8192  # No warning is worth giving for a limit beyond this.


@dataclass
class _Build:
    sizes: Sizes
    program: Program
    structure: Hashable
    nodes: int
    constants: int
    largest: int
    seconds: float


@dataclass
class _Axis:
    name: str
    step: int
    low: int
    high: int | None = None
    is_cut_short: bool = False  # The limit is neither the model's nor the user's.
    base: int = 0  # The least size with the structure of large ones.
    ladder: list[int] = field(default_factory=list)


class Probes:
    def __init__(self, build: Callable[[Sizes], Program], example: Sizes, bounds: Mapping[str, Bounds]) -> None:
        self._make, self._bounds, self._random = build, bounds, random.Random(0)
        self._builds: dict[tuple[int, ...], _Build | Exception] = {}
        self._example = self._measured(example)
        self._builds[tuple(example.values())] = self._example
        self._axes = [self._lower_end(name) for name in example]
        self._small = dict(example)
        for axis in self._axes:
            for size in (axis.low + 2 * axis.step, axis.low + axis.step):
                if size <= (self._asked(axis.name) or size) and self._at(self._small, axis, size):
                    self._small[axis.name] = size
                    break
        self._to_run = [self._example, *map(self._build, (self._small, {axis.name: axis.low for axis in self._axes}))]

    def program(self, agrees: Callable[[Program, Program], bool]) -> Program:
        """`agrees` runs the fitted program against one build."""
        for axis in self._axes:
            self._climb(axis)
            self._sort_out(axis)
        general = self._general_structure()
        alike = [x for x in self._builds.values() if isinstance(x, _Build) and x.structure == general]
        alike = [build for build in alike if self._is_in_range(build)]
        fit = Fit([build.sizes for build in alike], [build.program for build in alike])
        for axis in self._axes:
            if axis.name in fit.stored_axes:
                self._cut(axis, max(build.sizes[axis.name] for build in alike))
            fit.program.extents[axis.name] = Extent(axis.low, axis.high, axis.step)
        others = {id(x): x for x in self._to_run if x and x.structure != general and self._is_in_range(x)}
        for build in sorted(others.values(), key=self._effort):
            if build.largest > max(_MOST_TO_RUN, self._example.largest):
                raise self._mismatch(build, alike, "is too large to check, and is built otherwise")
            if not agrees(fit.program, build.program):
                raise self._mismatch(build, alike, "computes something else")
        for axis in self._axes:
            if axis.is_cut_short and axis.high is not None and axis.high < (self._asked(axis.name) or _AMPLE):
                warnings.warn(
                    f"export: the file takes a {axis.name!r} of up to {axis.high}, the largest that was checked"
                    + "; choose another limit with size_ranges" * (self._asked(axis.name) is None),
                    stacklevel=3,
                )
        return fit.program

    def _lower_end(self, name: str) -> _Axis:
        """Finds what the sizes must be multiples of, and the least."""
        start, (asked, _) = self._example.sizes, self._bounds.get(name, (None, None))
        size = start[name]
        for step in (step for step in range(1, size + 1) if size % step == 0):
            axis = _Axis(name, step, -(-(asked or 1) // step) * step)
            if self._at(start, axis, size + step) or (size > step and self._at(start, axis, size - step)):
                break
        else:
            raise self._refusal(name, {**start, name: size + 1})
        if not self._at(start, axis, axis.low):
            if asked:
                raise self._refusal(name, {**start, name: axis.low})
            axis.low = _boundary(size, axis.low, step, lambda size: bool(self._at(start, axis, size)))
        return axis

    def _climb(self, axis: _Axis) -> None:
        """Finds the greatest size, and keeps the ladder that leads there."""
        asked, step = self._asked(axis.name), axis.step
        top = asked // step * step if asked else -(-max(_TOP, 2 * self._example.sizes[axis.name]) // step) * step
        drawn = (self._random.randrange(2**power, 2 ** (power + 1)) * step for power in range(top.bit_length()))
        wanted = {
            *drawn,
            _ROUND // step * step,
            *range(axis.low, axis.low + 3 * step, step),
            self._example.sizes[axis.name],
            top,
        }
        axis.high = top if asked else None
        for size in sorted(size for size in wanted if axis.low <= size <= top):
            if not (build := self._at(self._small, axis, size)):
                if size <= self._small[axis.name]:
                    continue
                if asked:
                    raise self._refusal(axis.name, {**self._small, axis.name: size})
                axis.high = _boundary(axis.ladder[-1], size, step, lambda size: bool(self._at(self._small, axis, size)))
                if axis.high < 2 * axis.low:  # As when a linear layer follows a flattened image.
                    raise self._refusal(axis.name, {**self._small, axis.name: axis.high + step})
                axis.ladder += [axis.high] if axis.high > axis.ladder[-1] else []
                return
            if build.nodes > 2 * self._example.nodes + 300:
                raise FixedAxisError(
                    [axis.name],
                    f"at {_shown(build.sizes)} the model has {difference(build.program, self._example.program)}; "
                    "a Python loop over the axis is unrolled, so use gl.scan",
                )
            axis.ladder.append(size)
            if self._is_too_costly(axis, build):
                self._cut(axis, size)
                return

    def _sort_out(self, axis: _Axis) -> None:
        """Finds where the structure of large sizes begins, and picks the builds to run for the other structures."""
        # Near a model's limit, a slice of a whole table may vanish.
        large = max(axis.ladder[-1] - 8 * axis.step * (axis.high is not None), self._small[axis.name])
        general = (self._at(self._small, axis, large) or self._example).structure

        def is_general(size: int) -> bool:
            return (build := self._at(self._small, axis, size)) is not None and build.structure == general

        axis.ladder = sorted({*axis.ladder, large})
        axis.base = next(filter(is_general, axis.ladder), large)
        if below := [size for size in axis.ladder if size < axis.base]:
            axis.base = _boundary(axis.base, below[-1], axis.step, is_general)
        groups: dict[Hashable, list[_Build]] = {}
        for size in sorted({*axis.ladder, axis.base, max(axis.base - axis.step, axis.low)}):
            if build := self._at(self._small, axis, size):
                groups.setdefault(build.structure, []).append(build)
        for first, *later in groups.values():
            self._to_run += [first, *[build for build in later if build.sizes[axis.name] < axis.base][-1:]]

    def _general_structure(self) -> Hashable:
        """Builds with all axes at their base or beyond."""
        runs = {axis.name: self._run_of(axis) for axis in self._axes}
        points = [dict(zip(runs, sizes, strict=True)) for sizes in zip(*runs.values(), strict=True)]
        builds = [build for point in points if (build := self._build(point))]
        if len(builds) < LONGEST_RUN // 2:
            raise self._refusal(None, next(point for point in points if not self._build(point)))
        counts = Counter(build.structure for build in builds)
        general = counts.most_common(1)[0][0]
        usual = [build.sizes for build in builds if build.structure == general]
        for axis in self._axes:
            builds += self._climb_among(axis, usual, counts)
        deviants = {build.structure: build for build in builds[::-1] if build.structure != general}
        for build in deviants.values():
            self._to_run += [self._at(self._small, axis, build.sizes[axis.name]) for axis in self._axes]
        self._climb_together(counts)
        return general

    def _run_of(self, axis: _Axis) -> list[int]:
        end = min(axis.base + LONGEST_RUN * axis.step, axis.ladder[-1])
        sizes = (list(range(axis.base, end, axis.step) or [axis.base]) * LONGEST_RUN)[:LONGEST_RUN]
        return self._random.sample(sizes, LONGEST_RUN)

    def _climb_among(self, axis: _Axis, others: list[Sizes], known: Mapping[Hashable, int]) -> Iterator[_Build]:
        """Climbs again with the other axes large. The limit drops to the last size with a known structure."""
        reached = max(sizes[axis.name] for sizes in others)
        for size in (size for size in axis.ladder if size > reached):
            build = self._at(self._random.choice(others), axis, size)
            is_models_limit = size == axis.high and not axis.is_cut_short
            if is_models_limit or (build and build.structure in known):
                reached = size
            if build:
                yield build
                if self._is_too_costly(axis, build):
                    break
        if reached < axis.ladder[-1]:
            self._cut(axis, reached)

    def _climb_together(self, known: Mapping[Hashable, int]) -> None:
        """Climbs all ladders at once. If a new structure comes too late to be run, the limits drop below it."""
        ladders = [
            [x for x in axis.ladder if axis.base <= x < (axis.high or _TOP)] or [axis.base] for axis in self._axes
        ]
        passed = [ladder[0] for ladder in ladders]
        for rung in range(0, max(map(len, ladders)), 2):
            sizes = [ladder[min(rung, len(ladder) - 1)] for ladder in ladders]
            if not (build := self._build(dict(zip(self._small, sizes, strict=True)))):
                return
            if build.structure not in known and build.largest <= _MOST_TO_RUN:
                self._to_run.append(build)
            elif build.structure not in known:
                for axis, size in zip(self._axes, passed, strict=True):
                    self._cut(axis, size)
                return
            if build.constants > self._example.constants + _MOST_CONSTANTS // 256:  # The next rung has far more.
                return
            passed = sizes

    def _is_too_costly(self, axis: _Axis, build: _Build) -> bool:
        is_slow = build.seconds > 5 * self._example.seconds + _MOST_SECONDS
        is_large = build.constants > self._example.constants + _MOST_CONSTANTS
        return self._asked(axis.name) is None and (is_slow or is_large)

    def _asked(self, name: str) -> int | None:
        """The greatest size that the user wants."""
        return self._bounds.get(name, (None, None))[1]

    def _is_in_range(self, build: _Build) -> bool:
        return all(axis.low <= (size := build.sizes[axis.name]) <= (axis.high or size) for axis in self._axes)

    def _cut(self, axis: _Axis, size: int) -> None:
        if axis.high is None or size < axis.high:
            axis.high, axis.is_cut_short = size, True

    def _at(self, others: Sizes, axis: _Axis, size: int) -> _Build | None:
        return self._build({**others, axis.name: size})

    def _build(self, sizes: Sizes) -> _Build | None:
        if (key := tuple(sizes.values())) not in self._builds:
            try:
                with _without_logs():
                    self._builds[key] = self._measured(sizes)
            except Exception as error:  # However a model says that it does not take these sizes.
                self._builds[key] = error
        return build if isinstance(build := self._builds[key], _Build) else None

    def _measured(self, sizes: Sizes) -> _Build:
        start = time.thread_time()
        program = self._make(sizes)
        nodes, seconds = list(program.all_nodes()), time.thread_time() - start
        constants = sum(math.prod(node.shape) for node in nodes if node.op == "constant")
        largest = max((math.prod(node.shape) for node in nodes if node.op == "input" or _is_work(node)), default=0)
        return _Build(sizes, program, structure(program), len(nodes), constants, largest, seconds)

    def _refusal(self, name: str | None, sizes: Sizes) -> FixedAxisError:
        cause = self._builds[tuple(sizes.values())]
        error = FixedAxisError([name] if name else list(sizes), f"at {_shown(sizes)}, {cause}")
        error.__cause__ = cause if isinstance(cause, Exception) else None
        return error

    def _effort(self, build: _Build) -> tuple[int, int]:
        """Among cheap builds, one that stands out on a single axis makes the clearest error."""
        pairs = [(size, self._small[name]) for name, size in build.sizes.items()]
        return math.prod(map(max, pairs)), sum(size != small for size, small in pairs)

    def _mismatch(self, build: _Build, alike: list[_Build], fault: str) -> FixedAxisError:
        usual = min(alike, key=lambda other: math.prod(other.sizes.values()))
        return FixedAxisError(
            [axis.name for axis in self._axes if build.sizes[axis.name] < axis.base] or list(build.sizes),
            f"at {_shown(build.sizes)} the model {fault} than at {_shown(usual.sizes)}, with "
            f"{difference(build.program, usual.program)}; size_ranges can leave such sizes out",
        )


@contextmanager
def _without_logs() -> Iterator[None]:
    """PyTorch logs a traceback for each size that a module refuses, and here that is no fault."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.ERROR))
    try:
        yield
    finally:
        logging.disable(before)


def _is_work(node: Node) -> bool:
    return node.is_computed and node.op not in ("dequantize", "cast", *VIEWS)  # Those may only present a weight.


def _boundary(good: int, bad: int, step: int, holds: Callable[[int], bool]) -> int:
    """The size nearest to `bad` that holds."""
    while abs(good - bad) > step:
        middle = (good + bad) // 2 // step * step
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good


def _shown(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
