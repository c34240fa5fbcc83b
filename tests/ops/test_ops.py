"""Every check that the table of op cases drives. Each test takes all the rows of one op."""

import functools

import gradloom as gl
import pytest
from support import ROOT
from support.instruction_sets import FLOAT_ISAS
from support.op_cases import CASES, HALF_DTYPES, LAYOUTS, OPS, assert_same, run_case, run_torch

SMALL = 6000  # Elements. Larger rows are there for threads, and are left out of the variations.

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's remarks on empty and padded operands.
every_op = pytest.mark.parametrize("op", sorted({case.op for case in CASES}))


@functools.cache
def context(backend):
    return gl.Context(backend, threads=2)


def check_all(op, check, keep=lambda case: True):
    """Reports every row that fails, not only the first."""
    failures = []
    for case in CASES:
        if case.op == op and keep(case):
            try:
                check(case)
            except Exception as error:
                failures.append(f"{case.id}: {type(error).__name__}: {str(error).removeprefix(case.id)}")
    assert not failures, "\n".join(failures)


def test_every_op_has_a_row():
    assert len(OPS) > 100
    assert not set(OPS) - {case.op for case in CASES}


def test_every_op_is_in_the_manual():
    manual = (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")
    assert [op for op in OPS if f"`{op}`" not in manual] == []


@every_op
def test_values_and_derivatives(op, monkeypatch):
    """PyTorch is the judge of `reference`, and `reference` of `cpu` on each instruction set."""
    contexts = {}
    for threads, isa in enumerate(FLOAT_ISAS, 1):
        monkeypatch.setenv("GRADLOOM_ISA", isa)
        contexts[isa] = gl.Context("cpu", threads=1 + threads % 3)

    def check(case):
        second = case.second_derivatives and case.size < SMALL
        reference = run_case(case, context("reference"), second_derivatives=second)
        assert_same(case, reference, run_torch(case, second_derivatives=second))
        for isa, ctx in contexts.items():
            assert_same(case, run_case(case, ctx, second_derivatives=second), reference, f"cpu with {isa}")

    check_all(op, check)


@every_op
def test_views_and_constants_as_operands(op):
    def check(case):
        plain = run_torch(case)
        assert_same(case, run_case(case, context("cpu"), constants=True), plain, "constants")
        for layout in LAYOUTS[1:] if case.generic else ():
            wanted = run_torch(case, layout) if layout.startswith("broadcast") else plain
            for backend in ("reference", "cpu"):
                assert_same(case, run_case(case, context(backend), layout), wanted, f"{layout} on {backend}")

    check_all(op, check, lambda case: case.size < SMALL)


@every_op
def test_16_bit_floats(op):
    def check(case):
        for dtype in HALF_DTYPES:
            wanted = run_torch(case, dtype=dtype)
            for backend in ("reference", "cpu"):
                got = run_case(case, context(backend), dtype=dtype)
                assert_same(case, got, wanted, f"{dtype} on {backend}")
                if got["output 0"].dtype == "float32":
                    assert op == "astype" or any(operand.dtype in HALF_DTYPES for operand in case.operands)

    def keep(case):
        return case.generic and case.size < SMALL and any(operand.dtype == "float32" for operand in case.operands)

    check_all(op, check, keep)
