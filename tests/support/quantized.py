"""Random blocks of every quantized format, with the values that gguf-py gives them."""

import gguf
import numpy as np
from gradloom import _core

FORMATS = tuple(_core.quantized_formats())
# Where a block's float16 numbers lie.
_HALVES = {
    "q4_1": (0, 2),
    "q5_1": (0, 2),
    "q2_k": (80, 82),
    "q3_k": (108,),
    "q4_k": (0, 2),
    "q5_k": (0, 2),
    "q6_k": (208,),
}


def block_length(name):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]][0]


def random_blocks(name, rows, columns, seed=0, fill=None):
    """The bytes, and their values. With `fill`, all bytes but the float16 ones have that value."""
    rng, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType[name.upper()]
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows, columns // length, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    for start in _HALVES.get(name, (0,)):
        blocks[..., start : start + 2] = rng.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    blocks = blocks.reshape(rows, -1)
    return blocks, gguf.dequantize(blocks, kind)


def quantized_tensor(ctx, name, blocks):
    return ctx._wrap(_core.dequantize(ctx.constant(blocks)._handle, name))
