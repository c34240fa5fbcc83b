"""What is particular to GGUF, checked against the gguf package and against files that ggml wrote."""

import json
import pickle
import struct
import subprocess
import sys
from copy import deepcopy

import gguf
import gradloom as gl
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.bad_files import refusal
from support.language_models import write_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def tensor_info(name, sizes, kind, offset=0):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def test_the_bytes_are_those_of_the_specification(path):
    gl.save(path, {"w": np.arange(6, dtype="float32").reshape(2, 3)}, {"general.architecture": "net"})
    start = header(1, 1) + string(b"general.architecture") + struct.pack("<I", 8) + string(b"net")
    start += tensor_info(b"w", [3, 2], 0)
    assert path.read_bytes() == start.ljust(128, b"\0") + struct.pack("<6f", *range(6)) + bytes(8)


@pytest.mark.parametrize("name", ["mnist-fc", "mnist-cnn"])
def test_files_of_ggml_are_read_and_written_back(data_dir, path, name):
    source = data_dir / "gguf" / f"{name}-f32.gguf"
    weights = gl.load(source)
    assert weights.metadata == {"general.architecture": name}
    gl.save(path, dict(weights), weights.metadata)
    for ours, theirs in zip(gguf.GGUFReader(path).tensors, gguf.GGUFReader(source).tensors, strict=True):
        assert (ours.name, ours.tensor_type) == (theirs.name, theirs.tensor_type)
        assert np.array_equal(ours.shape, theirs.shape) and np.array_equal(ours.data, theirs.data)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random bytes make some scales infinite.
@pytest.mark.parametrize("kind", [kind for kind in gguf.quants._type_traits], ids=lambda kind: kind.name)
def test_every_type_that_gguf_dequantizes(path, kind):
    blocks = np.random.default_rng(0).integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    writer = gguf.GGUFWriter(path, "net")
    writer.add_tensor("w", blocks, raw_dtype=kind)
    finish(writer)
    np.testing.assert_array_equal(gl.load(path)["w"].astype("float32"), gguf.dequantize(blocks, kind))
    gl.save(path, gl.load(path))
    (copied,) = gguf.GGUFReader(path).tensors
    assert copied.tensor_type == kind and np.array_equal(copied.data, blocks)


def test_a_type_that_gguf_cannot_dequantize_spoils_only_its_tensor(path):
    writer = gguf.GGUFWriter(path, "net")
    writer.add_tensor("odd", np.zeros(gguf.GGML_QUANT_SIZES[Type.Q8_K][1], np.uint8), raw_dtype=Type.Q8_K)
    writer.add_tensor("fine", np.float32([1]))
    finish(writer)
    assert gl.load(path)["fine"] == [1]
    assert "Q8_K" in refusal(path)


# Q8_0 rounds to the nearest of 127 steps. Q4_0 has 8 steps on one side and 7 on the other, so it can miss by one.
@pytest.mark.parametrize(("kind", "rounding"), [(Type.Q8_0, 0.5 / 127), (Type.Q4_0, 1 / 8)])
def test_matrices_of_whole_blocks_are_quantized(path, kind, rounding):
    matrix = np.random.default_rng(0).uniform(-1, 1, (301, 1024)).astype("float32")
    gl.save(path, {"matrix": matrix, "bias": matrix[0], "ragged": matrix[:2, :33]}, type=kind.name)
    assert [tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors] == [kind, Type.F32, Type.F32]
    assert 0 < np.abs(gl.load(path)["matrix"] - matrix).max() <= rounding + 2**-11  # The scale is a float16.
    with pytest.raises(ValueError, match="NaN"):
        gl.save(path, {"matrix": matrix * np.nan}, type=kind.name)
    with pytest.raises(ValueError, match="only GGUF"):
        gl.save(path.with_suffix(".npz"), {"matrix": matrix}, type=kind.name)


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_metadata_alignment_and_byte_order(path, order):
    writer = gguf.GGUFWriter(path, "net", endianess=order)
    writer.add_custom_alignment(256)
    writer.add_int16("small", -2)
    writer.add_array("tokens", ["a", "é", "<0x0A>"])
    writer.add_array("scores", [0.5, -1.0])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_tensor("a", np.float32([1, 2, 3]))
    writer.add_tensor("b", np.float16([4, 5]))
    finish(writer)
    for _ in range(2):
        weights = gl.load(path)
        assert weights.metadata == {
            "general.architecture": "net",
            "general.alignment": 256,
            "small": -2,
            "tokens": ["a", "é", "<0x0A>"],
            "scores": [0.5, -1.0],
            "nested": [[1, 2], [3]],
        }
        assert (list(weights["a"]), list(weights["b"])) == ([1, 2, 3], [4, 5])
        gl.save(path, weights, weights.metadata)


def test_the_limits_of_ggml_are_named(path):
    gl.save(path, {"x" * 62 + "a": [1], "x" * 62 + "b": [2]})
    assert [list(array) for array in gl.load(path).values()] == [[1], [2]]
    for tensors in ({"x" * 69 + "a": [1], "x" * 69 + "b": [2]}, {"é" * 32: [1]}):
        with pytest.raises(ValueError, match="GGUF's limit of 63"):
            gl.save(path, tensors)
    with pytest.raises(ValueError, match="GGUF's limit of 4"):
        gl.save(path, {"w": np.ones((1,) * 5)})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"GGML" + bytes(40), "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (header(2**60, 0), "needs"),
        (header(0, 2**60), "needs"),
        (header(0, 1) + struct.pack("<Q", 2**64 - 1), "needs"),
        (header(0, 1) + string(b"k") + struct.pack("<IIQ", 9, 8, 2**40), "needs"),
        (header(0, 1) + string(b"k") + struct.pack("<IIQ", 9, 0, 2**40), "needs"),
        (header(0, 1) + string(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000, "recursion"),
        (header(1, 0) + tensor_info(b"w", [2**32, 2**32], 0), "needs"),
        (header(1, 0) + tensor_info(b"w", [1], 0, 2**64 - 32), "needs"),
        (header(1, 0) + tensor_info(b"w", [1], 999), "unknown type 999"),
        (header(1, 0) + tensor_info(b"w", [5], Type.Q4_0), "not a multiple"),
        (header(2, 0) + tensor_info(b"w", [1], 0) * 2, "two tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_headers(path, content, cause):
    path.write_bytes(content + bytes(100))
    assert cause in refusal(path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_tensor_of_a_huge_file_costs_little_memory(path):
    size, tokens = 34 * 2**27, 150_000
    start = header(2, 1) + string(b"tokens") + struct.pack("<IIQ", 9, 8, tokens) + string(b"word") * tokens
    start += tensor_info(b"huge", [2**16, 2**16], Type.Q8_0) + tensor_info(b"small", [2], Type.F32, size)
    with path.open("wb") as file:
        file.write(start + bytes(-len(start) % 32))
        file.seek(size, 1)  # A hole, which takes no room on disk.
        file.write(struct.pack("<2f", 7, 3))
    script = """if True:
        import re, sys, gradloom as gl
        weights = gl.load(sys.argv[1])
        assert "huge" in weights and list(weights["small"]) == [7, 3] and len(weights.metadata["tokens"]) == 150_000
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    assert int(subprocess.check_output([sys.executable, "-c", script, path])) < 100_000
    path.unlink()


def fields(path):
    return {key: (field.types, field.contents()) for key, field in gguf.GGUFReader(path).fields.items()}


def types(path):
    return {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("copy", [lambda m: m, lambda m: {**m}, deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_loaded_metadata_is_saved_with_the_types_that_it_had(path, tmp_path, copy):
    writer = gguf.GGUFWriter(path, "net")
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY}:
        writer.add_key_value(kind.name, 1, kind)
        writer.add_key_value(f"{kind.name}s", [1, 0], gguf.GGUFValueType.ARRAY, kind)
    finish(writer)
    metadata = gl.load(path).metadata
    assert json.loads(json.dumps(metadata))["UINT16s"] == [1, 0]
    gl.save(tmp_path / "copy.gguf", {}, copy(metadata))
    assert fields(tmp_path / "copy.gguf") == fields(path)
    metadata["UINT8s"].append(-300)
    gl.save(path, {}, metadata)
    assert gl.load(path).metadata["UINT8s"] == [1, 0, -300]


def test_what_ggml_cannot_parse_is_kept_as_text(path):
    metadata = {"rows": [[1, 2], [3]], "words": [["a"], []], "mixed": [1, "a"], "table": {"a": None}, "huge": 2**70}
    gl.save(path, {}, metadata | {"matrix": np.eye(2)})
    assert all(gguf.GGUFValueType.ARRAY not in kinds for kinds, _ in fields(path).values())
    assert gl.load(path).metadata == metadata | {"matrix": [[1, 0], [0, 1]], "general.architecture": "gradloom"}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("kind", [Type.F16, Type.BF16, Type.Q8_0])
def test_vectors_are_float32_under_any_type(path, kind, dtype):
    gl.save(path, {"w": np.ones((2, 32), dtype), "b": np.ones(32, dtype), "s": np.ones((), dtype)}, type=kind.name)
    assert types(path) == {"w": kind, "b": Type.F32, "s": Type.F32}


def test_a_language_models_half_vectors_are_stored_wide_and_come_back(path):
    tensors = {"output.weight": np.ones((2, 2), "float16"), "output_norm.weight": np.float16([0.1, 3])}
    gl.save(path, tensors, {"general.architecture": "llama"})
    assert types(path) == {"output.weight": Type.F16, "output_norm.weight": Type.F32}
    np.testing.assert_array_equal(gl.load(path)["output_norm.weight"], tensors["output_norm.weight"], strict=True)


def test_the_file_type_follows_the_tensors(path):
    def saved(tensors, metadata, type=None):
        gl.save(path, tensors, metadata, type=type)
        return [gl.load(path).metadata.get(f"general.{key}") for key in ("file_type", "quantization_version")]

    weights = gl.load(write_model(path))
    assert saved(weights, weights.metadata, "bf16") == [32, None]
    assert saved(weights, weights.metadata, "q8_0") == [7, 2]
    weights = gl.load(path)
    assert saved(weights, weights.metadata | {"general.file_type": 15})[0] == 15  # A mixture's label stays.
    assert saved({}, weights.metadata)[0] == 7
    assert saved(dict(weights), weights.metadata)[0] == 0
    assert saved(weights, weights.metadata, "q4_0") == [2, 2]
    assert saved({"w": np.ones((2, 32))}, {"general.file_type": 0}, "q4_0") == [None, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("kind", "steps"), [("q8_0", 127), ("q4_0", 8)])
def test_tiny_blocks_are_quantized_quietly(path, kind, steps, dtype):
    sizes = np.append(10.0 ** np.arange(-50, 1), 0)[:, None]
    matrix = (sizes * np.linspace(-1, 0.5, 32)).astype(dtype)
    with np.errstate(all="warn"):
        gl.save(path, {"w": matrix}, type=kind)
    found = gl.load(path)["w"]
    # Half a step, and the rounding of a float16 scale, whose finest spacing is 2**-24.
    assert np.all(np.abs(found - matrix) <= sizes * (0.5 / steps + 2**-11) + steps * 2**-25)
    assert not found[:40].any()
    with pytest.raises(ValueError, match="too large"):
        gl.save(path, {"w": np.full((1, 32), np.finfo(dtype).max)}, type=kind)
