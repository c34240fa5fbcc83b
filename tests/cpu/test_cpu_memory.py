"""The memory that CPU jobs hold, which the planner's byte counts leave out."""

import sys

import pytest
from support.scripts import run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

RESIDENT = """
def resident_mb():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmRSS")) / 1024
"""


def test_a_large_narrow_matrix_needs_a_few_megabytes_of_workspace():
    script = """
ctx = gl.Context(threads=2)
w = ctx.constant(np.ones((4096, 4096), np.float16))
before, graphs = resident_mb(), []
for rows in (1, 12, 64):
    x = ctx.input((rows, 4096))
    y = gl.linear(x, w)
    graphs += [ctx.graph(y), ctx.graph(x @ w), ctx.graph(w @ x.T), ctx.graph(*gl.grad(gl.sum(y * y), [x]))]
    x.set(np.ones(x.shape, np.float32))
    for graph in graphs[-4:]:
        graph.run()
print(resident_mb() - before)
"""
    assert float(run_script(RESIDENT + script)[0]) < 14


def test_graphs_of_all_batch_sizes_share_one_packed_copy_of_float32_weights():
    script = """
ctx = gl.Context(threads=2)
w = ctx.constant(np.ones((2048, 2048), np.float32))
linear = gl.compile(lambda x: gl.linear(x, w), ctx=ctx)
linear(np.ones((161, 2048), np.float32))
before = resident_mb()
for rows in (1, 9, 16, 33, 64):
    linear(np.ones((rows, 2048), np.float32))
print(resident_mb() - before)
"""
    assert float(run_script(RESIDENT + script)[0]) < 8  # A copy takes 16.
