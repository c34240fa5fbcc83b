"""gl.quantize, QuantizedArray, and files that stay mapped. The gguf package says what blocks mean."""

import subprocess
import sys
import warnings

import gguf
import gradloom as gl
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

PLAIN = ["q4_0", "q5_0", "q5_1", "q8_0"]
# The RMS error of llama-quantize on standard normal values.
GAUSSIAN_ERRORS = {"q4_k": 0.0713, "q5_k": 0.0361, "q6_k": 0.0177}
WRITTEN = [*PLAIN, *GAUSSIAN_ERRORS]
READ = [*WRITTEN, "q4_1", "q2_k", "q3_k", "iq4_nl", "iq4_xs"]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def expanded(array):
    return gguf.dequantize(array.blocks, Type[array.dtype.upper()])


def write_random_blocks(path, types):
    writer, rng, expected = gguf.GGUFWriter(path, "test"), np.random.default_rng(0), {}
    for name, type in types.items():
        kind = Type[type.upper()]
        blocks = rng.integers(0, 256, (3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        blocks[:, 1::2] &= 0xBF  # No float16 is infinite.
        writer.add_tensor(name, blocks, raw_dtype=kind)
        expected[name] = gguf.dequantize(blocks, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return expected


@pytest.mark.parametrize("type", PLAIN)
def test_blocks_of_32_have_the_usual_bytes(type):
    values = normal(1100, 256) * np.logspace(-12, 3, 1100, dtype="f")[:, None]  # Enough for several threads.
    values[0], values[1], values[2] = 0, np.arange(256) % 32 / 2 - 7.5, np.where(np.arange(256) % 2, 127, -2.5)
    np.testing.assert_array_equal(gl.quantize(values, type).blocks, gguf.quantize(values, Type[type.upper()]))


@pytest.mark.parametrize("scale", [1e-3, 1, 1e5])
@pytest.mark.parametrize("type", GAUSSIAN_ERRORS)
def test_k_types_are_as_close_as_llama_quantize(type, scale):
    values = scale * normal(2, 64, 512)
    array = gl.quantize(values, type.upper())
    assert (array.shape, array.dtype, array.nbytes) == (values.shape, type, array.blocks.size)
    assert (expanded(array) - values).std() < 1.02 * GAUSSIAN_ERRORS[type] * scale


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type", WRITTEN)
def test_zeros_tiny_values_and_constant_blocks(type):
    sizes = np.append(0, 10.0 ** np.arange(-50, 5))[:, None]
    multiple = 63 * 15 if type == "q4_k" else 127  # Of a float16 scale, whose finest spacing is 2**-24.
    for row, tolerance in [(np.linspace(-1, 0.5, 256), 0.07), (np.ones(256), 2e-3), (-np.ones(256), 2e-3)]:
        found = expanded(gl.quantize(sizes * row, type))
        assert np.all(np.abs(found - sizes * row) <= sizes * tolerance + multiple * 2**-25)
        assert not found[:40].any()


@pytest.mark.parametrize("type", ["q8_0", "q4_k"])
def test_any_real_array_is_quantized_as_its_float32(type):
    values = np.round(20 * normal(256, 256))
    expected = gl.quantize(values, type).blocks
    for same in (values.astype(">f8"), values.astype(ml_dtypes.bfloat16), values.astype("i2"), values.T.copy().T):
        np.testing.assert_array_equal(gl.quantize(same, type).blocks, expected)
    for shape in [(0, 256), (2, 0), (256,)]:
        assert gl.quantize(np.zeros(shape), type).dequantize().shape == shape


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type", WRITTEN)
@pytest.mark.parametrize(("bad", "cause"), [(np.nan, "NaN"), (-np.inf, "inf"), (1e9, "too large"), (1e99, "too large")])
def test_values_that_a_type_cannot_hold(type, bad, cause):
    values = np.zeros((1025, 256))
    values[-1, 77] = bad
    with pytest.raises(ValueError, match=cause):
        gl.quantize(values, type)


def test_bad_arguments():
    for error, cause, call in [
        (ValueError, r"multiple of 256.*\(4, 96\)", lambda: gl.quantize(normal(4, 96), "q4_k")),
        (ValueError, r"multiple of 32.*\(\)", lambda: gl.quantize(1.0, "q8_0")),
        (ValueError, "'q2_k'.*q4_k", lambda: gl.quantize(normal(256), "q2_k")),
        (TypeError, "complex", lambda: gl.quantize(np.zeros(32, complex), "q8_0")),
        (ValueError, "'q9'", lambda: gl.QuantizedArray(np.zeros(34, "u1"), "q9")),
        (ValueError, "34 bytes", lambda: gl.QuantizedArray(np.zeros(35, "u1"), "q8_0")),
        (TypeError, "uint8", lambda: gl.QuantizedArray(np.zeros(34), "q8_0")),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_types_with_kernels_stay_quantized_and_others_warn_once(tmp_path):
    path = tmp_path / "model.gguf"
    expected = write_random_blocks(path, {type: type for type in READ} | {"a": "tq2_0", "b": "tq2_0", "c": "iq3_s"})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain, weights = gl.load(path), dict(gl.load(path, quantized=True))
    assert [("IQ3_S" in str(it.message), "TQ2_0" in str(it.message)) for it in caught] == [(True, False), (False, True)]
    assert {name: it.dtype for name, it in weights.items() if isinstance(it, gl.QuantizedArray)} == {t: t for t in READ}
    for name, values in expected.items():
        np.testing.assert_array_equal(np.asarray(weights[name]), values, strict=True)
        np.testing.assert_array_equal(plain[name], values, strict=True)


def test_saving_keeps_blocks_and_falls_back_for_short_rows(tmp_path):
    path, array = tmp_path / "model.gguf", gl.quantize(normal(4, 256), "q5_k")
    gl.save(path, {"w": array})
    np.testing.assert_array_equal(gguf.GGUFReader(path).tensors[0].data, array.blocks)
    gl.save(tmp_path / "model.safetensors", {"w": array})
    np.testing.assert_array_equal(gl.load(tmp_path / "model.safetensors")["w"], expanded(array))
    for type, fallback in [("q4_k", "Q5_0"), ("q5_k", "Q5_1"), ("q6_k", "Q8_0")]:
        gl.save(path, {"w": array, "short": normal(2, 96), "odd": normal(2, 7), "bias": normal(256)}, type=type)
        assert [t.tensor_type.name for t in gguf.GGUFReader(path).tensors] == [type.upper(), fallback, "F32", "F32"]
    with pytest.raises(ValueError, match="tensor 'w': q6_k cannot hold NaN"):
        gl.save(path, {"w": np.full((1, 256), np.nan)}, type="q6_k")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_quantized_array_in_a_context(backend):
    ctx, array, x = gl.Context(backend), gl.quantize(normal(8, 256), "q4_k"), normal(3, 256)
    values, weight = expanded(array), ctx.constant(array, name="w")
    assert (weight.shape, weight.dtype, ctx["w"] is weight) == ((8, 256), np.float32, True)
    np.testing.assert_array_equal(ctx.param(array).numpy(), values)
    np.testing.assert_array_equal(ctx.constant(array, "float16").numpy(), values.astype("float16"))
    for given in (weight, array):
        product = gl.linear(ctx.constant(x), given)
        assert "dequantize" in product.context.graph(product).to_dot()
        np.testing.assert_allclose(product.numpy(), x @ values.T, atol=1e-4)
        np.testing.assert_array_equal(gl.embedding(ctx.constant([5, 0]), given).numpy(), values[[5, 0]])
    array.blocks[:] = 0  # They were copied, as they lie in no file.
    np.testing.assert_array_equal(weight.numpy(), values)
    with pytest.raises(ValueError):
        weight.set(values)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_constants_share_a_file_only_when_asked_and_outlive_it(tmp_path, name):
    path, ctx = tmp_path / name, gl.Context()
    tensors = {dtype: normal(4, 32).astype(dtype) for dtype in ("float32", "float16", "bfloat16", "float64")}
    gl.save(path, tensors | {"empty": normal(0, 3), "scalar": normal()})
    weights, plain = gl.load(path, quantized=True), gl.load(path)
    constants = {name: ctx.constant(array) for name, array in weights.items()}
    if name.endswith(".gguf"):
        gl.save(tmp_path / "q.gguf", tensors, type="q8_0")
        array = gl.load(tmp_path / "q.gguf", quantized=True)["float32"]
        leaf, _ = ctx.graph(ctx.constant(array)).nodes
        assert leaf._handle.share()[1] == array.blocks.ctypes.data
    for dtype in ("float32", "float16", "bfloat16"):
        assert constants[dtype]._handle.share()[1] == weights[dtype].ctypes.data
        array = plain[dtype]
        assert ctx.constant(array)._handle.share()[1] != array.ctypes.data
    view = weights["float32"]
    misaligned = view.reshape(-1).view("u1")[2:10].view("f4")
    for other, dtype in [(view.T, None), (view[:, ::2], None), (view, "float16"), (misaligned, None)]:
        np.testing.assert_array_equal(ctx.constant(other, dtype).numpy(), other.astype(dtype or "f4"), strict=True)
    gl.save(path, {"other": np.zeros(1)})
    del weights, plain, view, misaligned, other
    for dtype, values in tensors.items():
        np.testing.assert_array_equal((constants[dtype].astype("float32") + 0).numpy(), values.astype("f"))


def test_reading_imports_neither_gguf_nor_ml_dtypes(tmp_path):
    write_random_blocks(tmp_path / "model.gguf", {type: type for type in READ})
    code = "import sys, gradloom as gl; dict(gl.load('model.gguf')); assert not {'gguf', 'ml_dtypes'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
