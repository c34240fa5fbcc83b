"""The `gradloom` command."""

import os
import subprocess
import sys

import gguf
import gradloom as gl
import numpy as np
import onnx
import onnx.parser
import pytest
from gradloom._cli import main

MODEL = """
<ir_version: 9, opset_import: ["" : 18]>
net (float[batch, 2] x, float[batch, 2] shift) => (float[batch, 2] y, float total)
<float[2, 2] w = {1, 2, 3, 4}>
{
    product = MatMul(x, w)
    y = Add(product, shift)
    total = ReduceSum <keepdims = 0> (y)
}
"""
RESHAPE = (
    '<ir_version: 9, opset_import: ["" : 18]> net (float[a, b] x, int64[1] to) => (float[c] y) {y = Reshape(x, to)}'
)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "net.onnx")
    np.save("x.npy", np.float32([[1, 0], [1, 1], [0, 0]]))
    np.save("shift.npy", np.full((3, 2), 10.0))
    tensors = {"w": np.linspace(-1, 1, 128, dtype="float32").reshape(2, 64), "steps": np.array(7)}
    gl.save("a.gguf", tensors, {"small": np.int16(5), "tokens": ["a"] * 1000, "general.file_type": 0})


@pytest.fixture
def output(capsys):
    """The lines that a command prints, with runs of spaces made single."""

    def run(command):
        assert main(command.split()) == 0
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return run


def test_info_reflects_the_process():
    isa = gl._core.available_isas()[-1]
    text = subprocess.check_output(
        [sys.executable, "-m", "gradloom", "info"], text=True, env=os.environ | {"GRADLOOM_ISA": isa}
    )
    assert "backends: cpu, reference" in text and f"instruction set: {isa} " in text
    assert f"threads: {gl.Context().threads}\n" in text


def test_inspect_weights(output):
    lines = output("inspect a.gguf")
    assert {"small 5", "w float32 (2, 64)", "steps int64 ()", "2 tensors, 129 values"} <= set(lines)
    assert "tokens ['a', 'a', 'a', 'a', ...] (1,000 items)" in lines
    assert "x float32 (3, 2)" in output("inspect x.npy")


def test_inspect_escapes_what_would_steer_the_terminal(output):
    gl.save("b.npz", {"\x1b[2J重\n": [1]})
    assert r"\x1b[2J重\n int64 (1,)" in output("inspect b.npz")


def test_inspect_onnx(output):
    expected = {"ai.onnx 18", "x float32 (batch, 2)", "total float32 ()", "MatMul 1", "w float32 (2, 2)"}
    assert expected <= set(output("inspect net.onnx"))


def test_convert_through_every_format(output):
    chain = ["a.gguf", "b.safetensors", "c.npz", "d/", "e.gguf"]
    for index in range(4):
        output(f"convert {chain[index]} {chain[index + 1]}")
    first, last = gl.load("a.gguf"), gl.load("e.gguf")
    assert first.metadata == last.metadata and set(first) == set(last)
    assert all(np.array_equal(first[name], last[name]) for name in first)


def test_convert_in_place_keeps_the_types_of_metadata(output):
    before = gl.load("a.gguf")["w"]
    output("convert a.gguf a.gguf --type Q8_0")
    assert "w q8_0 (2, 64)" in output("inspect a.gguf")
    np.testing.assert_allclose(gl.load("a.gguf")["w"], before, atol=1 / 127)
    fields = gguf.GGUFReader("a.gguf").fields
    assert fields["small"].types == [gguf.GGUFValueType.INT16] and "general.file_type" not in fields


@pytest.mark.parametrize("inputs", ["x.npy shift.npy", "shift=shift.npy x.npy", "x=x.npy --threads 1 shift=shift.npy"])
def test_run_saves_the_outputs(output, inputs):
    assert output(f"run net.onnx {inputs} -o out.npz") == ["y: float32 (3, 2)", "total: float32 ()"]
    results = np.load("out.npz")
    assert results["y"].tolist() == [[11, 12], [14, 16], [10, 10]] and results["total"] == 73


def test_run_prints_values_and_a_profile(output):
    lines = output("run net.onnx --profile x.npy shift.npy")
    assert "73." in lines and any("matmul" in line for line in lines) and lines[-1].endswith("in all")


@pytest.mark.parametrize(("inputs", "expected"), [("x.npy", [2, 0]), ("w=w.npy x.npy", [5, 0])])
def test_run_may_replace_an_inputs_default(output, inputs, expected):
    text = RESHAPE.partition("net")[0] + "net (float[2] w = {2, 3}, float[3, 2] x) => (float[3, 2] y) {y = Mul(x, w)}"
    onnx.save(onnx.parser.parse_model(text), "scale.onnx")
    np.save("w.npy", np.float32([5, 7]))
    output(f"run scale.onnx {inputs} --output y.npy")
    assert np.load("y.npy")[0].tolist() == expected


def test_inspect_and_run_a_saved_graph(output):
    ctx = gl.Context()
    y = ctx.input((3, 2), name="x") @ ctx.param([[1, 2], [3, 4]], name="w") + ctx.input((3, 2), name="shift")
    y.name = "y"
    ctx.graph(y, gl.sum(y)).save("net.gguf")
    expected = {"x float32 (3, 2)", "y float32 (3, 2)", "output.1 float32 ()", "matmul 1", "w float32 (2, 2)"}
    assert expected | {"gradloom.graph.version 1"} <= set(output("inspect net.gguf"))
    output("convert net.gguf copy.gguf")
    for command in ("run net.gguf x.npy shift.npy", "run copy.gguf shift=shift.npy x.npy --profile"):
        output(f"{command} -o out.npz")
        results = np.load("out.npz")
        assert results["y"].tolist() == [[11, 12], [14, 16], [10, 10]] and results["output.1"] == 73


def test_run_with_an_input_that_decides_a_shape(output):
    onnx.save(onnx.parser.parse_model(RESHAPE), "reshape.onnx")
    np.save("to.npy", [-1])
    output("run reshape.onnx x.npy to.npy --output y.npy")
    assert np.load("y.npy").tolist() == [1, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect missing.gguf", "missing.gguf: No such file"),
        ("inspect missing.onnx", "missing.onnx: No such file"),
        ("inspect page.onnx", "page.onnx: this is an HTML page"),
        ("convert net.onnx b.gguf", "net.onnx: the name must end in"),
        ("convert a.gguf b.npz --type q4_0", "b.npz: only GGUF"),
        ("convert a.gguf nowhere/b.npz", "nowhere/b.npz: No such file"),
        ("run a.gguf x.npy", "a.gguf: not a saved graph"),
        ("run net.onnx x.npy", "each of its inputs (x, shift)"),
        ("run net.onnx x.npy z=shift.npy", "no input named 'z'"),
        ("run net.onnx x=x.npy x=x.npy", "given twice"),
        ("run net.onnx x.npy a.gguf", "a.gguf: not a .npy file"),
        ("run net.onnx x.npy wide.npy", "input 'shift' must have shape"),
        ("run net.onnx x.npy shift.npy -o y.npy", "has 2 outputs"),
        ("run net.onnx x.npy shift.npy --backend tpu", "unknown backend"),
    ],
)
def test_errors_are_one_line(capsys, tmp_path, command, cause):
    (tmp_path / "page.onnx").write_text("<html></html>")
    np.save("wide.npy", np.zeros((3, 5), "float32"))
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("gradloom: ") and cause in line
