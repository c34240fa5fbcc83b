"""Graphs under a memory budget. `build(budget)` makes one."""

import re

import pytest


def least_budget(build):
    with pytest.raises(MemoryError, match="memory_budget") as refusal:
        build(0).arena_bytes  # noqa: B018
    return int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])


def within_budget(build, room):
    """`room` runs from 0, for the least budget that will do, to 1, for what the graph takes without one."""
    least = least_budget(build)
    budget = least + int(room * (build(None).arena_bytes - least))
    graph = build(budget)
    assert graph.arena_bytes <= budget
    return graph
