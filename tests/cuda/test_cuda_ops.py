"""The op table on the cuda backend, against `reference`."""

import functools
import zlib

import gradloom as gl
import pytest
from support.op_cases import CASES, HALF_DTYPES, LAYOUTS, assert_same, limits, run_case, special_values

SMALL = 6000  # Elements.
PARTS = 8
EDGES = {case.id for family in (special_values, limits) for case in family.cases()}  # These run at any size.


def variations(case):
    if case.size < SMALL:
        yield {"constants": True}
        if case.second_derivatives:
            yield {"second_derivatives": True}
        if case.generic:
            yield from ({"layout": layout} for layout in LAYOUTS[1:])
        if case.generic and any(operand.dtype == "float32" for operand in case.operands):
            yield from ({"dtype": dtype} for dtype in HALF_DTYPES)


def failures_of(gpu, runs):
    ctx, reference = gl.Context("cuda"), gl.Context("reference")
    for case, options in runs:
        gpu.rehearse(functools.partial(run_case, case, ctx, **options))
    failures = []
    for case, options in runs:
        try:
            assert_same(case, run_case(case, ctx, **options), run_case(case, reference, **options), str(options))
        except AssertionError as error:
            failures.append(str(error))
    return failures


@pytest.mark.parametrize("part", range(PARTS))
def test_every_row(gpu, is_real, part):
    runs = [(case, {}) for case in CASES[part::PARTS] if is_real or case.size < SMALL or case.id in EDGES]
    assert not (failures := failures_of(gpu, runs)), "\n".join(failures)


@pytest.mark.parametrize("part", range(PARTS))
def test_views_constants_and_16_bit_floats(gpu, is_real, part):
    """A fixed sample, since each variation compiles kernels of its own."""
    one_in = 4 if is_real else 60
    runs = [(case, options) for case in CASES[part::PARTS] for options in variations(case)]
    runs = [(case, options) for case, options in runs if zlib.crc32(f"{case.id}{options}".encode()) % one_in == 0]
    assert runs
    assert not (failures := failures_of(gpu, runs)), "\n".join(failures)


@pytest.mark.parametrize(
    ("op", "right", "wrong"),
    [
        ("conv2d", "(pixel * J::in_h + h) * J::in_w + w", "(pixel * J::in_h + w) * J::in_w + h"),
        ("conv2d", "await_copies<kAhead - 1>();\n    __syncthreads();", "await_copies<kAhead - 1>();"),
        ("softmax", "first + lane < J::columns", "first + lane <= J::columns"),
    ],
    ids=["swapped axes", "missing barrier", "off by one"],
)
def test_a_planted_error_is_caught(emulated_gpu, monkeypatch, op, right, wrong):
    from gradloom._cuda import jobs

    original = jobs.header_text
    assert right in original("products") + original("rows")
    monkeypatch.setattr(jobs, "header_text", lambda name: original(name).replace(right, wrong))
    case = next(case for case in CASES if case.op == op and 20 < case.size < SMALL)
    assert failures_of(emulated_gpu, [(case, {})])
