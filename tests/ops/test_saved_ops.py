"""Every row of the op table, with its derivatives, survives being saved and loaded."""

import gradloom as gl
import pytest
from support.op_cases import CASES
from support.saved_graphs import graph_of_case


def bits(outputs):
    return [(y.dtype, y.shape, y.tobytes()) for y in (outputs if isinstance(outputs, tuple) else [outputs])]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_row_gives_the_same_bits_after_loading(tmp_path):
    """It fails for a new op that lacks an `accepts` rule."""
    path, failures = tmp_path / "row.gguf", []
    ctx, other = gl.Context(threads=1), gl.Context(threads=1, seed=1)
    for case in CASES:
        try:
            graph, feeds = graph_of_case(case, ctx, second_derivatives=case.second_derivatives and case.size < 500)
            graph.save(path)
            assert bits(gl.load_graph(other, path).run(feeds)) == bits(graph.run()), "the results differ"
        except (AssertionError, ValueError) as error:
            failures.append(f"{case.id}: {error}")
    assert not failures, "\n".join(failures)
