"""What the emulator cannot show: DLPack, NCCL, threads, very large tensors and training on real digits."""

import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gradloom as gl
import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("real_gpu")
SLEEP_CYCLES = 100_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"])
def test_memory_is_shared_with_pytorch_both_ways(torch, dtype):
    theirs = (torch.arange(6, device="cuda").reshape(2, 3) % 2).to(getattr(torch, dtype)).T
    ours = gl.from_dlpack(gl.Context("cuda"), theirs)
    back = torch.from_dlpack(ours)
    assert (back.data_ptr(), back.stride(), back.dtype) == (theirs.data_ptr(), theirs.stride(), theirs.dtype)
    np.testing.assert_array_equal(ours.numpy().astype("f"), theirs.float().cpu().numpy())


def test_memory_is_shared_with_cupy_and_outlives_the_context():
    import cupy

    with gl.Context("cuda") as ctx:
        ours = ctx.state(np.arange(4.0))
        theirs = cupy.from_dlpack(ours)
        theirs *= 2
        assert (ours + 1).numpy().tolist() == [1, 3, 5, 7]
        assert (gl.from_dlpack(ctx, theirs[1:]) + 0.5).numpy().tolist() == [2.5, 4.5, 6.5]
        assert gl.from_dlpack(ctx, theirs[::-2]).numpy().tolist() == [6, 2]
        with pytest.raises(BufferError):
            gl.from_dlpack(ctx, theirs[::2], copy=False)
    del ours
    gc.collect()
    gl.Context("cuda").state(np.full(4, -1.0)).numpy()
    assert theirs.tolist() == [0, 2, 4, 6]


def test_an_import_waits_for_the_producers_stream(torch):
    ctx = gl.Context("cuda")
    for value in (1, 2):  # The first round loads kernels, which waits anyway.
        with torch.cuda.stream(torch.cuda.Stream()):
            theirs = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(SLEEP_CYCLES)
            theirs += value
            ours = gl.from_dlpack(ctx, theirs)
        assert (ours.numpy() == value).all()


def test_an_export_makes_the_consumers_stream_wait(torch):
    ctx = gl.Context("cuda")
    counter, large = ctx.state(np.zeros(1, "f")), ctx.state(np.ones((4096, 4096), "f"))
    slow = ctx.graph().assign({counter: counter + (large @ large).max() / 4096})
    for done in (10, 20):
        for _ in range(10):
            slow.compute()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.from_dlpack(counter).item() == done


def test_nccl_with_one_rank():
    ctx = gl.Context("cuda")
    tensor = ctx.state(np.arange(5.0))
    ctx._device.all_reduce(0, 1, lambda value: value)(tensor)
    assert tensor.numpy().tolist() == [0, 1, 2, 3, 4]


def test_threads_share_a_gpu():
    def count(step):
        ctx = gl.Context("cuda")
        total = ctx.state(np.zeros(4, "f"))
        graph = ctx.graph().assign({total: total + gl.softmax(total) * 4 * step})
        for _ in range(50):
            graph.compute()
        return total.numpy()[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == [50 * step for step in range(8)]


def test_more_than_2_to_the_31_elements():
    ctx = gl.Context("cuda")
    large = ctx.input((3, 2**30), "uint8")
    large.set([7], offset=3 * 2**30 - 1)
    ctx.graph().assign({large: large + 1}).compute()
    assert large.sum(1).numpy().tolist() == [2**30, 2**30, 2**30 + 7]


@pytest.mark.parametrize(("model", "least"), [("mnist-fc", 97.5), ("mnist-cnn", 98.0)])
def test_mnist(data_dir, tmp_path, model, least):
    def command(name, *arguments, part):
        files = [next((data_dir / "mnist").glob(f"{part}-{kind}*")) for kind in ("images", "labels")]
        line = [sys.executable, "-m", f"gradloom_examples.mnist.{name}", *arguments, *files, "--backend", "cuda"]
        result = subprocess.run(line, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        print(result.stdout[-400:])
        return result.stdout

    command("train", model, tmp_path / "model.gguf", part="train")
    report = command("evaluate", tmp_path / "model.gguf", part="t10k")
    assert float(re.findall(r"acc\w*\W+([\d.]+)", report)[-1]) >= least


@pytest.mark.parametrize("first", range(0, 360, 15))
def test_random_graphs(first):
    from support.random_programs import expressions, networks

    for seed in range(first, first + 15):
        (networks if seed % 3 == 0 else expressions).check(seed, {"cuda": gl.Context("cuda")}, [])
