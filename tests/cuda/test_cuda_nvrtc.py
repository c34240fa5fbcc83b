"""NVRTC compiles every kernel of the headers, and generated maps with every elementwise op, to machine code."""

import contextlib
import re
from pathlib import Path

import gradloom as gl
import numpy as np
import pytest
from gradloom._cuda import jobs, lower, tiling
from gradloom._frontend import elementwise


def one_of_each_kernel(ctx):
    x, w = ctx.state(np.ones((2, 4, 6, 6))), ctx.state(np.ones((4, 4, 3, 3)))
    rows, picks = ctx.state(np.ones((3, 1100))), ctx.state(np.zeros(3, int))
    pooled = gl.avg_pool2d(gl.max_pool2d(gl.conv2d(x, w), 2), 2)
    gradients = gl.grad(gl.sum(pooled * pooled), [x, w])
    many = ctx.state(np.zeros(lower.SEARCHED_PICKS + 1, int))
    weights = [
        ctx.constant(gl.QuantizedArray(np.zeros((2, 256 // length * size), "u1"), name))
        for name, (length, size) in gl._core.quantized_formats().items()
    ]
    tokens, heads = ctx.state(np.ones((9, 256))), ctx.state(np.ones((1, 2, 9, 8)))
    attended = gl.scaled_dot_product_attention(heads, heads, heads, is_causal=True, window=4)
    return [
        *(gl.linear(tokens[:1], weight) for weight in weights),
        gl.linear(tokens, weights[0]) @ weights[1],
        weights[2] + tokens[0],
        gl.grad(gl.sum(attended * heads), heads)[0],
        gl.scaled_dot_product_attention(heads[:, :, :1], *[heads.astype("float16")] * 2, key_end=picks[0]),
        gl.rotary_embedding(heads, tokens[:, :4], tokens[:, 4:8]),
        gl.update_slice(rows, rows[:1], picks[0]),
        *gradients,
        gl.grad(gl.sum(gl.grad(gl.sum(gl.max_pool2d(x, 2) ** 2), x)[0] * x), x)[0],
        gl.conv2d(x, w[:, :1], groups=4),
        rows.reshape(1, -1) @ rows.reshape(-1, 1),
        *(op(rows, axis=1) for op in (gl.softmax, gl.log_softmax, gl.cumulative_sum, gl.argmax, gl.argsort, gl.sum)),
        gl.layer_norm(rows, (1100,)),
        gl.rms_norm(rows, (1100,), rows[0]),
        gl.cross_entropy(rows, picks),
        *(gl.grad(gl.sum(gl.take(rows, indices, axis=0) ** 2), rows)[0] for indices in (picks, many)),
        ctx.random(3) + ctx.arange(3),
    ]


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(emulated_gpu, monkeypatch, capability):
    ctx = gl.Context("cuda")
    emulated_gpu.rehearse(ctx.graph(*one_of_each_kernel(ctx)).run)
    monkeypatch.setattr(tiling, "choose", lambda *_: tiling.Tiling(*tiling.WARP_SHAPES[-1], 2, 3, 2))
    square = gl.Context("cuda", fast_math=True).state(np.ones((20, 20)))
    emulated_gpu.rehearse(gl.relu(square @ square).astype("float16").numpy)

    headers = Path(jobs.__file__).with_name("kernels").glob("*.cuh")
    entries = re.findall(r"void (\w+)\(const J& job,", "".join(path.read_text() for path in headers))
    used = "".join(kernel.body for kernel in emulated_gpu.kernels)
    assert len(entries) > 20
    assert not [name for name in (*entries, "WarpSums", "ThreadSums") if not re.search(rf"\b{name}[(<>]", used)]
    assert emulated_gpu.compile_with_nvrtc(capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("capability", [80, 90])
def test_every_elementwise_op_compiles(emulated_gpu, capability):
    ctx = gl.Context("cuda")
    reals, wholes = ([ctx.state(np.ones(3), dtype) for _ in range(2)] for dtype in ("bfloat16", "int32"))
    outputs = [gl.where(wholes[0] > 0, *reals).astype("uint8")]
    for name in sorted(set(gl._core.elementwise_names()) - {"where"}):
        built = len(outputs)
        for operands in reals[:1], reals, wholes[:1], wholes:
            with contextlib.suppress(TypeError):
                outputs.append(elementwise(name, *operands))
        assert len(outputs) > built, name
    emulated_gpu.rehearse(ctx.graph(*outputs).run)
    assert emulated_gpu.compile_with_nvrtc(capability).startswith(b"\x7fELF")
