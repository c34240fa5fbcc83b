"""A graph does what was written, and touches nothing else."""

import gradloom as gl
import numpy as np
import pytest
from support.isolation import CHECKS


@pytest.fixture(params=["reference", "cpu"])
def ctx(request):
    return gl.Context(request.param, threads=2)


@pytest.mark.parametrize("check", CHECKS)
def test_isolation(ctx, check):
    check(ctx)


@pytest.mark.parametrize("shift", [0, 1, 700])
def test_assign_between_leaves_over_one_array(ctx, shift):
    memory = np.arange(5000, dtype=np.float32)
    expected = memory.copy()
    source, target = (gl.from_dlpack(ctx, part) for part in (memory[:4000], memory[shift : 4000 + shift]))
    graph = ctx.graph(source * 1).assign({target: source[::-1] + 1})
    for _ in range(2):
        np.testing.assert_array_equal(graph.run(), expected[:4000])
        expected[shift : 4000 + shift] = expected[:4000][::-1] + 1
        np.testing.assert_array_equal(memory, expected)
    with pytest.raises(ValueError, match="share memory"):
        ctx.graph().assign({target: source, source: target + 1}).run()
