"""gl.save and gl.load in every format."""

import errno
import io
import os
import pickle
import resource
import struct
import sys
import zipfile
from contextlib import contextmanager

import gradloom as gl
import ml_dtypes
import numpy as np
import pytest
from support.bad_files import refusal

FILES = ["model.gguf", "model.safetensors", "model.npz"]
DTYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool".split()  # noqa: SIM905


@pytest.fixture(params=[*FILES, "model"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture(params=FILES)
def file(request, tmp_path):
    return tmp_path / request.param


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype.newbyteorder("="), array.shape), name
        assert np.array_equal(actual[name], array), name


def npy_bytes(array, **keywords):
    stream = io.BytesIO()
    np.save(stream, array, **keywords)
    return stream.getvalue()


def test_every_dtype_and_shape_comes_back(path):
    tensors = {name: (np.arange(6).reshape(2, 3) * 51).astype(name) for name in DTYPES}
    tensors |= {f"scalar {name}": np.array(1, name) for name in DTYPES}
    tensors |= {"empty": np.zeros((2, 0), "float32"), "largest": np.array([2**64 - 1], "uint64")}
    gl.save(path, tensors)
    assert_same(gl.load(path), tensors)


def test_any_strides_and_byte_order_are_saved_by_value(path):
    base = np.arange(24, dtype="float32").reshape(4, 6)
    views = [base.T, base[::-1, ::2], np.broadcast_to(base[0], (3, 6)), base.astype(">f4"), base.astype(">i8").T]
    tensors = {f"view{i}": view for i, view in enumerate(views)}
    gl.save(path, tensors)
    assert_same(gl.load(path), tensors)


def test_tensors_and_lists_are_saved(path):
    weight = gl.Context().param([[1, 2]])
    gl.save(path, {"leaf": weight, "computed": weight.T * 2, "list": [1, 2]})
    expected = {"leaf": np.float32([[1, 2]]), "computed": np.float32([[2], [4]]), "list": np.array([1, 2])}
    assert_same(gl.load(path), expected)


def test_names_stay_text(path, tmp_path):
    names = ["file", "allow_pickle", "a/b", "a%2Fb", "../up", "/root", ".hidden", "a.npy", "вес 重", 'q"\n']
    tensors = {name: np.float32([i]) for i, name in enumerate(names)}
    gl.save(path, tensors)
    assert_same(gl.load(path), tensors)
    assert os.listdir(tmp_path) == [path.name]


def test_a_folder_avoids_the_characters_that_windows_forbids(tmp_path, monkeypatch):
    tensors = {'onnx::Conv<1>|"*?\n': np.float32([1])}
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        gl.save(f"{tmp_path}/folder/", tensors)
    assert os.listdir(tmp_path / "folder") == ["onnx%3A%3AConv%3C1%3E%7C%22%2A%3F%0A.npy"]
    assert_same(gl.load(tmp_path / "folder"), tensors)


def test_metadata_comes_back_with_its_types(path):
    metadata = {"general.architecture": "net", "text": "é\n", "digits": "12", "blank": "", "yes": True, "lr": 0.1}
    metadata |= {
        "n": 3,
        "below": -3,
        "huge": 2**63,
        "list": [1, -2],
        "words": ["a", ""],
        "none": [],
        "rows": [[1], [2]],
    }
    gl.save(path, {}, metadata)
    loaded = gl.load(path)
    assert loaded.metadata == metadata and len(loaded) == 0
    assert all(type(loaded.metadata[key]) is type(value) for key, value in metadata.items())


def test_the_mapping_is_read_only(path):
    gl.save(path, {"a": [1.0]})
    loaded = gl.load(path)
    assert "a" in loaded and loaded.get("b") is None
    with pytest.raises(TypeError):
        loaded["a"] = 1


@pytest.mark.parametrize(("type", "dtype"), [("F16", "float16"), ("bf16", "bfloat16"), ("float32", "float32")])
def test_type_converts_only_floats(path, type, dtype):
    torch = pytest.importorskip("torch")
    values = np.random.default_rng(0).normal(size=(3, 5)).astype("float32")
    gl.save(path, {"w": values, "n": np.int64([2**40 + 1])}, type=type)
    loaded = gl.load(path)
    assert loaded["w"].dtype.name == dtype and loaded["n"] == [2**40 + 1]
    assert np.array_equal(loaded["w"].astype("float32"), torch.tensor(values).to(getattr(torch, dtype)).float())


def test_other_libraries_read_ours_and_we_theirs(tmp_path):
    torch, library = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    weight = np.arange(6, dtype="float32").reshape(2, 3)
    for name in ("a.safetensors", "a.npz", "a"):
        gl.save(tmp_path / name, {"w": weight})
    assert np.array_equal(library.load_file(tmp_path / "a.safetensors")["w"], weight)
    assert_same(np.load(tmp_path / "a.npz"), {"w": weight})
    assert np.array_equal(np.load(tmp_path / "a" / "w.npy"), weight)

    library.save_file({"w": torch.tensor(weight).bfloat16()}, tmp_path / "b.safetensors", {"format": "pt"})
    assert_same(gl.load(tmp_path / "b.safetensors"), {"w": weight.astype(ml_dtypes.bfloat16)})
    assert gl.load(tmp_path / "b.safetensors").metadata == {"format": "pt"}
    theirs = {"zeros": np.zeros(10**6), "fortran": weight.T, "big": weight.astype(">f4")}
    np.savez_compressed(tmp_path / "b.npz", **theirs)
    assert_same(gl.load(tmp_path / "b.npz"), theirs)
    (tmp_path / "a" / "README").write_text("not an array")
    (tmp_path / "a" / "._w.npy").write_text("left by macOS")
    assert_same(gl.load(tmp_path / "a"), {"w": weight})


def test_saving_over_a_loaded_file_changes_neither(path):
    values = np.arange(300_000, dtype="float32")
    gl.save(path, {"a": values, "b": np.float32([1, 2, 3])})
    loaded = gl.load(path)
    held = loaded["a"]
    gl.save(path, loaded)
    assert_same(gl.load(path), {"a": values, "b": np.float32([1, 2, 3])})
    gl.save(path, {"b": np.float32([9])})
    assert list(gl.load(path)) == ["b"]
    assert np.array_equal(held, values) and list(loaded["b"]) == [1, 2, 3]


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("count", [300, 300_000])
def test_running_out_of_room_leaves_the_old_file(path, tmp_path, count):
    gl.save(path, {"a": np.float32([1])})
    with pytest.raises(OSError) as caught, files_limited_to(1000):
        gl.save(path, {"a": np.ones(count, "float32")})
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert_same(gl.load(path), {"a": np.float32([1])})
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("tensors", "keywords", "cause"),
    [
        ({"a": [[1e6]]}, {"type": "f16"}, "too large for f16"),
        ({"a": [1.0]}, {"type": "q3"}, "unknown type"),
        ({"a": ["text"]}, {}, "only numbers"),
        ({"a": None}, {}, "only numbers"),
        ({1: [1.0]}, {}, "must be a string"),
        ([np.ones(1)], {}, "expected a mapping"),
        ({"a": [1.0]}, {"metadata": {"when": object()}}, "not object"),
    ],
)
def test_a_refused_save_leaves_the_old_file(path, tmp_path, tensors, keywords, cause):
    gl.save(path, {"a": np.float32([1])})
    with pytest.raises((ValueError, TypeError), match=cause):
        gl.save(path, tensors, **keywords)
    assert_same(gl.load(path), {"a": np.float32([1])})
    assert os.listdir(tmp_path) == [path.name]


def test_a_save_keeps_links_and_permissions(file, tmp_path):
    gl.save(file, {"a": [1]})
    (tmp_path / "plain").touch()
    assert file.stat().st_mode == (tmp_path / "plain").stat().st_mode
    file.chmod(0o640)
    link = file.with_stem("link")
    link.symlink_to(file)
    gl.save(link, {"a": [2]})
    assert link.is_symlink() and gl.load(file)["a"] == [2] and file.stat().st_mode & 0o777 == 0o640


def test_a_folder_with_other_files_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"notes\.txt"):
        gl.save(tmp_path, {"a": [1]})
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_bad_paths_are_named(path, tmp_path):
    refusal(path, FileNotFoundError)
    with pytest.raises(FileNotFoundError) as caught:
        gl.save(tmp_path / "nowhere" / path.name, {"a": [1]})
    assert caught.value.filename == str(tmp_path / "nowhere" / path.name)
    assert "must end in" in refusal(tmp_path / "model.pt")
    assert "no .npy files" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><body>Not found</body></html>", "HTML page"),
    ],
)
def test_a_failed_download_is_named(path, content, cause):
    if not path.suffix:
        path.mkdir()
    (path if path.suffix else path / "w.npy").write_bytes(content)
    assert cause in refusal(path)


def test_every_truncation_is_refused(file):
    gl.save(file, {"a": np.ones((2, 4), "float32"), "b": np.ones(8, "float32")}, {"words": ["x", "y"]})
    whole = file.read_bytes()
    for size in range(4, len(whole), 3):
        file.write_bytes(whole[:size])
        assert "truncated" in refusal(file), size


def test_corruption_never_gives_another_kind_of_error(path):
    gl.save(path, {"a": np.ones((2, 32), "float32")}, {"words": ["x"], "n": [1]})
    target = path if path.suffix else path / "a.npy"
    whole, random, refused = target.read_bytes(), np.random.default_rng(0), 0
    for _ in range(400):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.choice([0, 1, 9, 127, 255, random.integers(256)])
        target.write_bytes(damaged)
        try:
            dict(gl.load(path))
        except (ValueError, OSError) as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 40


def test_sizes_that_the_file_cannot_hold(tmp_path):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (10**9,)})
    (tmp_path / "w.npy").write_bytes(stream.getvalue())
    assert "needs 4,000,000,128 bytes" in refusal(tmp_path)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("w.npy", stream.getvalue())
    assert "needs 4,000,000,128 bytes" in refusal(tmp_path / "a.npz")
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as archive:
        archive.writestr("w.npy", stream.getvalue())
        archive.infolist()[0].file_size = 4_000_000_128
    assert "cannot hold" in refusal(tmp_path / "b.npz")
    header = b'{"w":{"dtype":"F32","shape":[1000000000],"data_offsets":[0,4000000000]}}'
    for length in (len(header), 2**60):
        (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", length) + header)
        assert "corrupt" in refusal(tmp_path / "a.safetensors")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    payload = MakesFolder(tmp_path / "unpickled")
    (tmp_path / "w.npy").write_bytes(npy_bytes(np.array([payload])))
    np.savez(tmp_path / "a.npz", w=np.array([payload]))
    assert "pickled" in refusal(tmp_path) and "pickled" in refusal(tmp_path / "a.npz")
    for name in FILES:
        (tmp_path / name).write_bytes(pickle.dumps(payload))
        refusal(tmp_path / name)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("dtype", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"])
def test_eight_bit_floats_are_read_and_converted(path, tmp_path, dtype):
    torch = pytest.importorskip("torch")
    every = torch.arange(256, dtype=torch.uint8).view(getattr(torch, f"float8_{dtype}")).reshape(8, 32)
    source = tmp_path / "source.safetensors"
    pytest.importorskip("safetensors.torch").save_file({"a": torch.ones(3), "w": every, "z": torch.eye(2) > 0}, source)
    weights = gl.load(source)
    gl.save(path, weights)
    for loaded in (weights, gl.load(path)):
        keeps_dtype = loaded is weights or path.suffix in (".gguf", ".safetensors")
        assert loaded["w"].dtype.name == (f"float8_{dtype}" if keeps_dtype else "float32")
        np.testing.assert_array_equal(loaded["w"].astype("float32"), every.float())
        assert list(loaded["a"]) == [1, 1, 1]
    gl.save(path, weights, type="bf16")
    np.testing.assert_array_equal(gl.load(path)["w"].astype("float32"), every.float())
    np.testing.assert_array_equal(gl.Context().param(weights["w"]).numpy(), every.float())


def test_packed_floats_spoil_no_other_tensor(path, tmp_path):
    header = b"""{"four": {"dtype": "F4", "shape": [2, 2], "data_offsets": [0, 2]},
        "six": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [2, 5]},
        "eight": {"dtype": "F8_E4M3", "shape": [], "data_offsets": [5, 6]},
        "byte": {"dtype": "U8", "shape": [1], "data_offsets": [6, 7]}}"""
    source = tmp_path / "source.safetensors"
    source.write_bytes(struct.pack("<Q", len(header)) + header + b"\x21\xf7\0\0\0\x3c\x09")
    weights = gl.load(source)
    gl.save(path, {name: weights[name] for name in ("four", "eight", "byte")})
    found = {name: array.astype(float).tolist() for name, array in gl.load(path).items()}
    assert found == {"four": [[0.5, 1], [6, -6]], "eight": 1.5, "byte": [9]}
    assert "'six' has the type F6_E2M3" in refusal(source)
