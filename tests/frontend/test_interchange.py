"""Arrays in and out: feeds in any layout, and DLPack with NumPy, PyTorch and JAX."""

import array
import gc
import subprocess
import sys
import weakref

import gradloom as gl
import ml_dtypes
import numpy as np
import pytest
import torch

DTYPES = ["float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]
BASE = np.arange(12, dtype="float32").reshape(3, 4)
LAYOUTS = {
    "transposed": np.asfortranarray(BASE),
    "reversed": BASE[::-1, ::-1],
    "gaps": np.arange(48, dtype="float32").reshape(6, 8)[::2, ::2],
    "broadcast": np.broadcast_to(BASE[1], (3, 4)),
    "big-endian": BASE.astype(">f4"),
    "big-endian float64": BASE.astype(">f8")[::-1],
    "unaligned": np.frombuffer(b"\0" + BASE.tobytes(), "float32", offset=1).reshape(3, 4),
    "field": np.rec.fromarrays([BASE.astype("uint8"), BASE]).f1,
    "bfloat16": BASE.astype(ml_dtypes.bfloat16),
    "memoryview": memoryview(array.array("f", range(12))).cast("B").cast("f", (3, 4)),
    "lists": BASE.tolist(),
    "torch": torch.arange(12.0).reshape(4, 3).T,
}


@pytest.fixture(params=["cpu", "reference"])
def ctx(request):
    return gl.Context(request.param)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_feeds_and_set_take_what_numpy_can_view(ctx, layout):
    data = LAYOUTS[layout]
    expected = np.asarray(data).astype("float32")
    x, w = ctx.input((3, 4)), ctx.param(np.zeros((3, 4)))
    w.set(data)
    assert np.array_equal(ctx.graph(x + w + ctx.constant(data)).run({x: data}), 3 * expected)
    w.set(np.asarray(data)[0], offset=8)
    assert np.array_equal(w.numpy()[2], expected[0])


def test_big_endian_integers(ctx):
    labels = ctx.input(2, "int64")
    for dtype in (">i8", ">i4", ">u2"):
        assert list(ctx.graph(labels + 1).run({labels: np.array([1, 256], dtype)})) == [2, 257]


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_shares_memory_both_ways(ctx, dtype):
    ours = ctx.state(np.array([[0, 1, 0]]), dtype)
    view = torch.from_dlpack(ours)
    assert view.dtype == getattr(torch, dtype) and view.tolist() == [[0, 1, 0]]
    view[0, 0] = 1
    assert ours.numpy().astype(int).tolist() == [[1, 1, 0]]

    theirs = torch.zeros((2, 3), dtype=view.dtype).T
    shared = gl.from_dlpack(ctx, theirs, copy=False)
    theirs[0, 1] = 1
    assert shared.dtype.name == dtype and shared.astype("int32").numpy().tolist() == [[0, 1], [0, 0], [0, 0]]
    shared.set(np.ones((3, 2), bool))
    assert theirs.all()


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 5, 1), (2, 3)])
def test_numpy_both_ways(ctx, shape):
    source = np.random.default_rng(0).random(shape, "float32")
    back = np.from_dlpack(gl.from_dlpack(ctx, source, copy=False), copy=False)
    assert back.shape == shape and np.array_equal(back, source)
    assert source.size == 0 or np.shares_memory(back, source)


def test_jax_both_ways():
    # In a process of its own: JAX's threads would make every later fork of this one unsafe.
    script = """if True:
        import jax.numpy as jnp, numpy as np, torch, gradloom as gl
        ctx = gl.Context()
        for dtype in ("float32", "bfloat16", "int32"):
            theirs = jnp.array([[1, 2, 3], [4, 5, 6]], dtype)
            ours = gl.from_dlpack(ctx, theirs, copy=False)
            assert ours.dtype == theirs.dtype and (ours * 2).numpy().tolist() == [[2, 4, 6], [8, 10, 12]]
            torch.from_dlpack(ours).zero_()
            assert theirs.tolist() == [[1, 2, 3], [4, 5, 6]]
            leaf = ctx.state(ours.numpy())
            back = jnp.from_dlpack(leaf)
            assert back.dtype == theirs.dtype and back.tolist() == theirs.tolist()
            assert back.unsafe_buffer_pointer() == torch.from_dlpack(leaf).data_ptr()
            assert jnp.from_dlpack(ours).tolist() == theirs.tolist()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_graph_sees_outside_writes_to_its_weights(ctx):
    x, w = ctx.input((1, 2)), ctx.param(np.eye(2))
    graph = ctx.graph(x @ (w * 2))
    assert graph.run({x: [[1, 2]]}).tolist() == [[2, 4]]
    view = np.from_dlpack(w)
    for value in (5, 6):
        view[0, 1] = value
        assert graph.run().tolist() == [[2, 4 + 2 * value]]


def test_a_filter_is_shared_in_whatever_order_it_lies(ctx):
    values = np.random.default_rng(0).random((4, 3, 2, 2), "float32")
    images = torch.rand(2, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.conv2d(images, torch.tensor(values))
    for weight in (ctx.param(values), gl.from_dlpack(ctx, values.copy(), trainable=True)):
        result = gl.conv2d(gl.from_dlpack(ctx, images), weight)
        np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5)
        assert np.array_equal(np.from_dlpack(weight, copy=False), values)


def test_training_updates_a_shared_parameter_in_place(ctx):
    theirs = torch.ones(3)
    loss = gl.sum(gl.from_dlpack(ctx, theirs, trainable=True, name="w") ** 2)
    ctx.graph(loss).backward(loss).optimize(gl.optim.SGD(0.25)).run()
    assert theirs.tolist() == [0.5] * 3 and ctx["w"].requires_grad


@pytest.mark.parametrize("layout", ["reversed", "gaps", "broadcast", "big-endian", "big-endian float64", "unaligned"])
def test_what_cannot_be_shared_is_copied_unless_that_is_forbidden(ctx, layout):
    assert np.array_equal(gl.from_dlpack(ctx, LAYOUTS[layout]).numpy(), LAYOUTS[layout])
    with pytest.raises(BufferError, match="without a copy"):
        gl.from_dlpack(ctx, LAYOUTS[layout], copy=False)


def test_copies_are_independent(ctx):
    source = np.float32([1])
    tensor = gl.from_dlpack(ctx, source, copy=True)
    source[0] = 2
    np.from_dlpack(tensor, copy=True)[0] = 3
    assert tensor.item() == 1 and np.from_dlpack(tensor + 1) == [2]
    with pytest.raises(BufferError, match="computed on demand"):
        np.from_dlpack(tensor + 1, copy=False)


def test_read_only_memory_stays_so(ctx):
    source = np.frombuffer(BASE.tobytes(), "float32")
    tensor = gl.from_dlpack(ctx, source, copy=False)
    with pytest.raises(ValueError, match="constant"):
        tensor.set(source + 1)
    with pytest.raises(ValueError):
        ctx.graph(tensor).assign({tensor: tensor + 1}).run()
    assert not np.from_dlpack(tensor).flags.writeable
    gl.from_dlpack(ctx, source, trainable=True).set(source + 1)
    assert np.array_equal(source, BASE.ravel())


def test_each_side_keeps_the_memory_alive_and_then_frees_it(ctx):
    source = np.arange(100_000, dtype="float32")
    watched, tensor = weakref.ref(source), gl.from_dlpack(ctx, source)
    del source
    assert watched() is not None and tensor.numpy()[-1] == 99_999
    view = torch.from_dlpack(ctx.state(tensor.numpy()))
    ctx.close()
    gc.collect()
    assert watched() is None and view[-1] == 99_999
    with pytest.raises(ValueError, match="closed"):
        np.from_dlpack(tensor)


@pytest.mark.parametrize("copy", [None, False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_cannot_overwrite_a_constant(ctx, dtype, copy):
    constant = ctx.constant([1, 1], dtype)
    theirs = torch.from_dlpack(constant, copy=copy)
    assert theirs.tolist() == [1, 1]
    theirs.zero_()
    assert constant.numpy().tolist() == [1, 1] and torch.from_dlpack(constant).tolist() == [1, 1]


def test_pytorch_cannot_reach_a_frozen_graph_or_a_computed_value(ctx):
    w = ctx.param([1.0, 2.0])
    before, doubled = torch.from_dlpack(w), w * 2
    frozen = ctx.graph(w, doubled).freeze()
    torch.from_dlpack(doubled).zero_()
    assert doubled.numpy().tolist() == [2, 4]
    before.zero_()
    assert np.array_equal(frozen.run(), [[1, 2], [2, 4]])


@pytest.fixture(params=["bytes", "mapped file", "view"])
def read_only(request, tmp_path):
    values = np.float32([1, 2, 3])
    if request.param == "bytes":
        return np.frombuffer(values.tobytes(), "float32")
    if request.param == "view":
        return np.broadcast_to(values, 3)
    np.save(tmp_path / "values.npy", values)
    return np.load(tmp_path / "values.npy", mmap_mode="r")


def test_nothing_writes_to_read_only_memory(ctx, read_only):
    tensor, batch = gl.from_dlpack(ctx, read_only, copy=False), ctx.constant(BASE.T)
    for write in [
        lambda: tensor.set([0], offset=1),
        lambda: gl.init.normal(tensor),
        lambda: ctx.graph(tensor).run({tensor: [0, 0, 0]}),
        lambda: ctx.graph(tensor).profile({tensor: [0, 0, 0]}),
        lambda: ctx.graph().assign({tensor: 0}).run(),
        lambda: ctx.graph(gl.batch_norm(batch, tensor, ctx.state(np.ones(3)), training=True)).run(),
        lambda: setattr(tensor, "requires_grad", True),
        lambda: gl.optim.SGD(1).step_graph([tensor]).run(),
    ]:
        with pytest.raises(ValueError):
            write()
    torch.from_dlpack(tensor).zero_()
    trained = gl.from_dlpack(ctx, read_only, trainable=True)
    ctx.graph().backward(gl.sum(trained)).optimize(gl.optim.SGD(1)).run()
    assert trained.numpy().tolist() == [0, 1, 2] and read_only.tolist() == tensor.numpy().tolist() == [1, 2, 3]


def test_a_read_only_view_follows_the_array_behind_it(ctx):
    source = np.eye(2, dtype="float32")
    view = source.view()
    view.flags.writeable = False
    tensor = gl.from_dlpack(ctx, view)
    graph = ctx.graph(ctx.ones((1, 2)) @ (tensor * 2))
    for value in (5, 6):
        source[0, 1] = value
        assert graph.run().tolist() == [[2, 2 + 2 * value]]
    with pytest.raises(BufferError, match="constant"):
        np.from_dlpack(tensor, copy=False)


@pytest.mark.parametrize(("name", "mode"), [("a.gguf", None), ("a", None), ("a", "r"), ("a", "r+")])
def test_work_on_a_file_that_is_mapped_read_only_is_done_once(tmp_path, name, mode):
    ctx, ones = gl.Context(), np.ones((512, 512), "float32")
    gl.save(tmp_path / name, {"w": ones})
    file = tmp_path / name if name == "a.gguf" else tmp_path / name / "w.npy"
    mapped = np.load(file, mmap_mode=mode) if mode else gl.load(tmp_path / name)["w"]
    mapped.flags.writeable = False
    x = ctx.input((64, 512))
    graph = ctx.graph(x @ gl.sqrt(gl.from_dlpack(ctx, mapped, copy=False)))
    assert (graph.run({x: ones[:64]}) == 512).all()
    assert not any("sqrt" in step.name for step in graph.profile())
    # Changing the file shows whether a run reads it again.
    np.memmap(file, "float32", "r+")[-ones.size :] = 4
    assert (mapped == 4).all() and (graph.run() == (1024 if mode == "r+" else 512)).all()


def test_offsets_gaps_and_wide_dtypes_from_pytorch(ctx):
    grid = torch.arange(12).reshape(3, 4)
    for source in (grid[1:], grid[1:, 1::2], grid.T.double(), grid.to(torch.int8), grid[1, 1], grid[:0]):
        assert np.array_equal(gl.from_dlpack(ctx, source).numpy(), source.numpy())


def test_a_capsule_frees_its_memory_whether_or_not_it_is_used(ctx):
    for consume in (lambda tensor: tensor.__dlpack__(), torch.from_dlpack, lambda tensor: gl.from_dlpack(ctx, tensor)):
        source = np.ones(3, "float32")
        watched, held = weakref.ref(source), consume(gl.from_dlpack(ctx, source))
        del source
        assert watched() is not None
        del held
        assert watched() is None


def test_misuse(ctx):
    with pytest.raises(TypeError, match="does not support DLPack"):
        gl.from_dlpack(ctx, [1.0])
    with pytest.raises(TypeError, match="Context"):
        gl.from_dlpack(BASE, ctx)
    with pytest.raises(TypeError, match="complex64"):
        gl.from_dlpack(ctx, torch.zeros(2, dtype=torch.complex64))
    with pytest.raises(BufferError, match="device"):
        ctx.input(1).__dlpack__(dl_device=(2, 0))
