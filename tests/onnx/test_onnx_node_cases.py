"""The onnx package's own cases: each passes, or is refused for a reason that the manual gives."""

import itertools
import re
import warnings
from collections import Counter

import gradloom as gl
import numpy as np
import onnx
import pytest
from gradloom.onnx._converters import CONVERTERS
from onnx.backend.test.loader import load_model_tests
from support import ROOT

MANUAL = ROOT / "docs" / "onnx.md"
# The first that matches a refusal's message is the row of the manual's table that counts it.
REASONS = {
    "An op that is not in the list above": r"(: |; )op [\w.]+(;|$)",
    "float64, uint64, float8e8m0 or strings": r"dtype (float64|uint64|float8_e8m0fnu|string) (\(|is not supported)",
    "An opset before 11": r"version_converter",
    "`seed` on a random op": r"attribute seed",
    "A dilated `AveragePool` with `ceil_mode` and `count_include_pad`": r"AveragePool attribute dilations together",
}
# The dtype of the tensor that holds values of a dtype which tensors lack.
CARRIERS = [(r"u?int(2|4|16)$|int8", "int32"), ("uint32", "int64"), (r"float[48]_", "float32")]
# Their stored values are further from the exact ones than their tolerance allows.
NOISY_CASES = r"test_dft_inverse(_opset19)?|test_attention_4d_causal_fp16(_expanded)?"


def as_value(value):
    if value is None or isinstance(value, list):
        return value and list(map(as_value, value))
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def is_random(case):
    return any(node.op_type in ("Bernoulli", "RandomUniformLike") for node in case.model.graph.node)


def check(case, got, wanted):
    if wanted is None:
        assert got is None
    elif isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            check(case, *pair)
    else:
        if isinstance(got, gl.Tensor):
            assert got.dtype.name == next(
                (held for form, held in CARRIERS if re.match(form, wanted.dtype.name)), wanted.dtype.name
            )
            got = got.numpy()
        else:
            assert got.dtype == wanted.dtype
        check_values(case, got, wanted)


def check_values(case, got, wanted):
    assert got.shape == wanted.shape
    if is_random(case):
        assert set(got.flat) <= {0, 1}
    elif "float" not in wanted.dtype.name:
        np.testing.assert_array_equal(got.astype(np.int64), wanted.astype(np.int64))
    elif re.fullmatch(NOISY_CASES, case.name):
        np.testing.assert_allclose(got, wanted, 0, np.finfo(got.dtype).eps * np.abs(wanted).max())
    else:
        # As in onnx's own runner, a bfloat16 result may be off by two units in the last place.
        rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol, case.atol)


def run_case(case, path):
    """Both as tensors, for which the inputs are constants, and in stages, for which they are data."""
    path.write_bytes(case.model.SerializeToString())
    model = gl.onnx.load(gl.Context(threads=1), path)
    for (inputs, expected), call in itertools.product(case.data_sets, (model, model.run)):
        results = call(*map(as_value, inputs))
        check(case, results if isinstance(results, tuple) else [results], as_value(list(expected)))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    path, outcomes = tmp_path_factory.mktemp("cases") / "case.onnx", {}
    for case in cases:
        try:
            run_case(case, path)
            outcomes[case.name] = "Passed"
        except gl.onnx.UnsupportedError as error:
            reasons = (reason for reason, pattern in REASONS.items() if re.search(pattern, str(error)))
            outcomes[case.name] = next(reasons, f"refused for no documented reason: {error}")
        except Exception as error:
            outcomes[case.name] = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    return outcomes


def test_every_case_passes_or_is_refused_for_a_documented_reason(outcomes):
    failures = [f"{name}: {outcome}" for name, outcome in outcomes.items() if outcome not in ("Passed", *REASONS)]
    assert not failures, "\n".join(failures)


def test_the_manual_gives_the_counts(outcomes):
    manual, counts = MANUAL.read_text(), Counter(outcomes.values())
    if f"onnx {onnx.__version__}" not in manual:
        pytest.skip("the manual counts the cases of another version of onnx")
    counts.update({"Refused": len(outcomes) - counts["Passed"], "Total": len(outcomes)})
    assert {row: int(count) for row, count in re.findall(r"^\| (.+) \| (\d+) \|$", manual, re.M)} == counts


def test_the_manual_lists_the_supported_ops():
    section = MANUAL.read_text().partition("## Supported ops")[2].partition("\n## ")[0]
    listed = re.findall(r"\w+", " ".join(row.split("|")[2] for row in re.findall(r"^\|.*", section, re.M)[2:]))
    supported = sorted(CONVERTERS.keys() - {"Apply", "MaskedRead", "MaskedWrite", "Standardize"})
    assert sorted(listed) == supported
    assert f"{len(supported)} op types" in section
