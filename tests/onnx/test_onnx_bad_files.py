"""A bad file gives one line that names it and the cause."""

import contextlib
import pickle
import tracemalloc

import gradloom as gl
import numpy as np
import onnx
import pytest
from support.onnx_models import write_model


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    text = "g (float[n, 2] x) => (float[n, 3] y) { p = Gemm<transB = 1>(x, w) y = Softmax<axis = 1>(p) }"
    return write_model(tmp_path / "folder" / "m.onnx", text, w=np.ones((3, 2), np.float32))


def assert_refused(path, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        gl.onnx.load(gl.Context(), path)
    assert str(path) in str(refusal.value)
    assert "\n" not in str(refusal.value)


def rewrite(path, change):
    model = onnx.load(path)
    change(model.graph)
    path.write_bytes(model.SerializeToString())


def store_outside(path, **entries):
    def change(graph):
        graph.initializer[0].ClearField("raw_data")
        graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
        for key, value in entries.items():
            graph.initializer[0].external_data.add(key=key, value=str(value))

    rewrite(path, change)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html><body>Not found</body></html>", "HTML page"),
        (b"GGUF\x03\0\0\0", "GGUF file"),
        (b"PK\x03\x04 and so on", "PyTorch checkpoint"),
        (pickle.dumps({"weight": [1.0]}), "pickle"),
        (b"Entry not found", "not an ONNX model"),
    ],
)
def test_other_things_saved_as_a_model(path, content, cause):
    path.write_bytes(content)
    assert_refused(path, cause)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        gl.onnx.load(gl.Context(), tmp_path / "absent.onnx")


def test_every_truncation(path):
    rewritten = onnx.load(path)
    del rewritten.opset_import[1:]  # Without an opset that it does not use, the file would still be whole.
    whole = rewritten.SerializeToString()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        assert_refused(path, "truncated")


def test_a_flipped_byte_gives_a_model_or_a_plain_error(path):
    whole, ctx, refusals = path.read_bytes(), gl.Context(threads=1), 0
    for place in range(len(whole)):
        for bits in (0x01, 0x08, 0x80):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bits]) + whole[place + 1 :])
            try:
                model = gl.onnx.load(ctx, path)
            except ValueError as error:
                assert str(path) in str(error)
                refusals += 1
                continue
            with contextlib.suppress(ValueError, TypeError):
                model(np.ones((1, 2), np.float32)).numpy()
    assert refusals > len(whole)


@pytest.mark.parametrize(("size", "cause"), [(2**40, "needs 26388279066624 bytes.*holds 24"), (-1, "impossible shape")])
def test_a_size_that_the_file_cannot_hold(path, size, cause):
    rewrite(path, lambda graph: graph.initializer[0].dims.append(size))
    tracemalloc.start()
    try:
        assert_refused(path, cause)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda graph: graph.ClearField("initializer"), "'w' is used before anything defines it"),
        (lambda graph: graph.node[0].input.pop(), "cannot have 1 inputs"),
        (lambda graph: setattr(graph.node[1].attribute[0], "type", onnx.AttributeProto.STRING), "must have type INT"),
        (lambda graph: setattr(graph.initializer[0], "data_type", 99), "99 is not an ONNX element type"),
    ],
)
def test_a_malformed_graph(path, change, cause):
    rewrite(path, change)
    assert_refused(path, cause)


def test_a_function_that_calls_itself(path):
    function = '<domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }'
    assert_refused(write_model(path, "g (float x) => (y) { y = local.F(x) }" + function), "nests more than")


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(path, tmp_path, way):
    (tmp_path / "other").write_bytes(bytes(24))
    (path.parent / "link").symlink_to(tmp_path / "other")
    store_outside(path, location={"relative": "../other", "absolute": tmp_path / "other", "link": "link"}[way])
    assert_refused(path, "outside the model's folder")


def test_a_download_cache_links_both_files_into_one_folder(path, tmp_path):
    store_outside(path, location="m.data")
    (path.parent / "blob").write_bytes(np.arange(6, dtype="<f4").tobytes())
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "m.onnx").symlink_to(path)
    (tmp_path / "snapshot" / "m.data").symlink_to(path.parent / "blob")
    assert gl.onnx.load(gl.Context(), tmp_path / "snapshot" / "m.onnx").state_dict()["w"].sum() == 15


@pytest.mark.parametrize(
    ("content", "entries", "cause"),
    [
        (None, {}, "'m.data' of tensor 'w' is missing"),
        (bytes(23), {}, "truncated: it needs 24 bytes and has 23"),
        (bytes(24), {"offset": 2**60}, "truncated"),
        (bytes(24), {"offset": -8}, "offset '-8'"),
        (bytes(24), {"length": 2**60}, "needs 24 bytes"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, "m.data.*Git LFS pointer"),
    ],
)
def test_bad_external_data(path, content, entries, cause):
    if content is not None:
        (path.parent / "m.data").write_bytes(content)
    store_outside(path, location="m.data", **entries)
    assert_refused(path, cause)
