"""vmap and jvp on every row of the op table."""

import contextlib
import dataclasses
import functools

import gradloom as gl
import numpy as np
import pytest
import torch
from support.op_cases import CASES, assert_same, run_torch
from support.op_cases.case import FLOATS
from support.op_cases.harness import _evaluate, _incoming, _rng, operand_arrays, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
every_op = pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
SMALL = 6000


@functools.cache
def context(backend):
    return gl.Context(backend, threads=1)


def check_rows(op, check):
    failures = []
    for case in CASES:
        if case.op == op and case.operands and case.size < SMALL:
            try:
                check(case)
            except Exception as error:
                failures.append(f"{case.id}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)


def arrays_of(ctx, tensors):
    values = ctx.graph(*tensors.values()).run()
    return dict(zip(tensors, values if len(tensors) > 1 else [values], strict=True))


def outputs_and_gradients(case, *tensors):
    ctx = tensors[0].context
    project = lambda x, weights: gl.sum(x * ctx.constant(weights))  # noqa: E731
    return _evaluate(case, case.ours, tensors, project, gl.grad, False)


@every_op
def test_vmap_equals_a_loop(op):
    """For the outputs and the gradients, with a batch in all operands and in each one alone."""
    ctx = context("cpu")

    def check(case):
        examples = [operand_arrays(dataclasses.replace(case, label=f"{case.label}{i}")) for i in range(2)]
        count, function = len(case.operands), functools.partial(outputs_and_gradients, case)
        for mapped in {tuple(range(count)), *((place,) for place in range(count))}:
            rows = [[row[i] if i in mapped else examples[0][i] for i in range(count)] for row in examples]
            looped = [function(*map(ctx.constant, row)) for row in rows]
            wanted = arrays_of(ctx, {name: gl.stack([each[name] for each in looped]) for name in looped[0]})
            operands = [np.stack([row[i] for row in rows], -1) if i in mapped else rows[0][i] for i in range(count)]
            got = gl.vmap(function, [-1 if i in mapped else None for i in range(count)])(*map(ctx.constant, operands))
            assert_same(case, arrays_of(ctx, got), wanted, f"batch in {mapped}")

    check_rows(op, check)


# At singular points, on empty axes and for a padding row, PyTorch's forward mode differs from its gradients, which ours
# follows.
BY_GRADIENT = ("atan2-4,4-singular", "logsumexp-0x3", "mean-0x3", "embedding-35:int64,7x19-padding_idx")


def assert_transposes_gradients(case, derivatives, tangents):
    """Under the same weights, the derivative's sum equals that of PyTorch's gradients times the tangents."""
    wanted, rng = run_torch(case), _rng(case, "gradients")
    ours = [np.sum(each * _incoming(rng, each.shape), dtype=np.float64) for each in derivatives.values()]
    terms = np.concatenate([np.ravel(wanted[f"gradient {place}"] * each) for place, each in tangents.items()])
    assert sum(ours) == pytest.approx(terms.sum(), abs=case.tolerance * (1 + np.abs(terms).sum()), nan_ok=True)


@every_op
def test_jvp_equals_torch(op):
    ctx = context("cpu")

    def check(case):
        arrays, rng = operand_arrays(case), _rng(case, "tangents")
        places = [i for i, operand in enumerate(case.operands) if operand.dtype in FLOATS and operand.has_gradient]
        if not case.gradients or not places:
            return
        # These rows scale a result down, whose tangent must fit float16 before that.
        scale = 2.0**-10 if case.id.endswith("-1:float16-range") else 1
        tangents = {i: (scale * _incoming(rng, arrays[i].shape)).astype(arrays[i].dtype) for i in places}

        def derivatives(jvp, function, convert):
            operands = dict(enumerate(map(convert, arrays)))

            def of_floats(*floats):
                outputs = function(*(operands | dict(zip(places, floats, strict=True))).values())
                outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
                return {f"output {i}": output for i, output in enumerate(outputs) if "float" in str(output.dtype)}

            return jvp(of_floats, tuple(operands[i] for i in places), tuple(map(convert, tangents.values())))[1]

        if not (got := derivatives(gl.jvp, case.ours, ctx.constant)):
            return
        got, wanted = arrays_of(ctx, got), None
        # Some of PyTorch's ops have no forward mode, and some rows read their indices through NumPy.
        with contextlib.suppress(RuntimeError):
            wanted = derivatives(torch.func.jvp, case.theirs, lambda array: to_torch(array).detach())
        if wanted is None or case.id.startswith(BY_GRADIENT):
            assert_transposes_gradients(case, got, tangents)
        else:
            assert_same(case, got, {name: each.double().numpy() for name, each in wanted.items()})

    check_rows(op, check)
