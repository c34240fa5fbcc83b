"""Where a graph spends its time."""

from __future__ import annotations

from typing import NamedTuple


class StepTime(NamedTuple):
    """`name` lists the ops that were fused into the step."""

    name: str
    shape: tuple[int, ...]
    seconds: float


class Profile(list[StepTime]):
    """The steps of a graph in order. It prints as a table."""

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self)

    def __str__(self) -> str:
        total = self.seconds or 1
        rows = [f"{1e3 * seconds:10.3f} {seconds / total:6.1%}  {shape!s:22} {name}" for name, shape, seconds in self]
        return "\n".join([f"{'ms':>10} {'share':>6}  {'shape':22} step", *rows, f"{1e3 * self.seconds:10.3f} in all"])
