"""DLPack on the emulated GPU, whose memory the host can touch. NumPy stands in for the other library."""

import ctypes

import gradloom as gl
import numpy as np
import pytest

GRID = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.fixture
def ctx(emulated_gpu):
    return gl.Context("cuda")


class OnGpu:
    """A producer that says its array is on GPU 0, and notes which stream asked for it."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream=None, max_version=None):
        self.stream = stream
        return self.array.__dlpack__(max_version=max_version)


class BeforeVersion1(OnGpu):
    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__()


def floats_in(capsule, count):
    """The memory behind a capsule from before DLPack 1.0, whose first field is the address."""
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    address = ctypes.c_void_p.from_address(pointer_in(capsule, b"dltensor")).value
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def test_dense_memory_is_shared(ctx):
    source = OnGpu(GRID.copy().T)
    tensor = gl.from_dlpack(ctx, source, copy=False)
    assert source.stream == ctx._device.driver._stream.ptr
    source.array[0, 1] = 100
    assert np.array_equal(tensor.numpy(), source.array)
    tensor.set(-GRID.T)
    assert np.array_equal(tensor.numpy(), -GRID.T) and np.array_equal(source.array, -GRID.T)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (GRID.astype("float64").T, "float32"),
        (GRID.astype("int16"), "int32"),
        (GRID.astype("uint32")[::-1], "int64"),
        (GRID[::-2, 1::2], "float32"),
        (np.broadcast_to(GRID[1], (2, 4)), "float32"),
        (np.array(1.5), "float32"),
        (np.ones((0, 2)), "float32"),
    ],
)
def test_other_dtypes_and_gaps_are_copied(ctx, array, dtype):
    np.testing.assert_array_equal(gl.from_dlpack(ctx, OnGpu(array)).numpy(), array.astype(dtype), strict=True)
    with pytest.raises(BufferError, match="without a copy"):
        gl.from_dlpack(ctx, OnGpu(array), copy=False)


@pytest.mark.parametrize("source", [OnGpu(np.frombuffer(GRID.tobytes(), "f")), BeforeVersion1(GRID.ravel().copy())])
def test_read_only_memory_stays_so(ctx, source):
    with pytest.raises(ValueError, match="constant"):
        gl.from_dlpack(ctx, source, copy=False).set(np.zeros(12))
    with pytest.raises(BufferError, match="read-only"):
        gl.from_dlpack(ctx, source, copy=False, trainable=True)
    trained = gl.from_dlpack(ctx, source, trainable=True)
    trained.set(np.zeros(12))
    assert not trained.numpy().any() and np.array_equal(source.array, GRID.ravel())


def test_a_consumer_waits_for_a_leaf_and_cannot_overwrite_a_constant(ctx):
    for leaf, after in [(ctx.state([1.0, 2.0]), [0, 0]), (ctx.constant([1.0, 2.0]), [1, 2])]:
        capsule = leaf.__dlpack__()
        assert leaf.__dlpack_device__() == (2, 0) and floats_in(capsule, 2).tolist() == [1, 2]
        floats_in(capsule, 2)[:] = 0
        assert leaf.numpy().tolist() == after


def test_between_the_host_and_the_gpu(ctx):
    on_gpu = gl.from_dlpack(ctx, GRID)
    assert np.array_equal(gl.from_dlpack(gl.Context(), on_gpu).numpy(), GRID)
    assert np.array_equal(np.from_dlpack(on_gpu, device="cpu"), GRID)
    alias = gl.from_dlpack(gl.Context("cuda"), on_gpu, copy=False)
    on_gpu.set(-GRID)
    assert np.array_equal(alias.numpy(), -GRID)
    with pytest.raises(BufferError, match="not on cuda:0"):
        gl.from_dlpack(ctx, GRID, copy=False)
