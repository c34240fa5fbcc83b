"""llama.cpp runs the GGUF files that gradloom writes. `make test-llm` installs it and runs these."""

from pathlib import Path

import gguf
import gradloom as gl
import numpy as np
import pytest
from gradloom._cli import main
from huggingface_hub import hf_hub_download
from support import promises
from support.language_models import LAYERS, write_model
from support.llama_cpp import llama, log_probabilities, needs_llama_cpp

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = needs_llama_cpp


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", LAYERS)
def test_each_type_gives_what_llama_quantize_gives(kind):
    write_model("f32.gguf", kind)
    for type in ("f16", "bf16", "q8_0", "q4_0") + ("q5_0", "q5_1") * (kind == "llama"):
        assert main(["convert", "f32.gguf", "ours.gguf", "--type", type]) == 0
        llama("quantize", "--pure", "f32.gguf", "theirs.gguf", type, 1)
        np.testing.assert_array_equal(log_probabilities("ours.gguf"), log_probabilities("theirs.gguf"), type)
        ours, theirs = gguf.GGUFReader("ours.gguf"), gguf.GGUFReader("theirs.gguf")
        assert {t.name: t.tensor_type for t in ours.tensors} == {t.name: t.tensor_type for t in theirs.tensors}
        for key in ["general.file_type"] + ["general.quantization_version"] * type.startswith("q"):
            assert ours.fields[key].contents() == theirs.fields[key].contents()


@pytest.mark.parametrize("type", ["q4_k", "q5_k", "q6_k"])
def test_the_error_of_k_types_is_at_most_2_percent_over_llama_quantize(type):
    rng, real = np.random.default_rng(0), gl.load(hf_hub_download(SMOLLM2, "model.safetensors"))
    matrices = {
        "attn_q": rng.normal(0, 0.02, (256, 512)),
        "attn_k": 0.02 * rng.standard_t(3, (256, 512)),
        "attn_v": rng.uniform(-1, 3, (256, 512)),
        "attn_output": real["model.layers.0.self_attn.q_proj.weight"].reshape(-1, 256),
        "ffn_down": real["model.layers.11.mlp.down_proj.weight"],
        "ffn_gate": real["model.embed_tokens.weight"][:512].reshape(-1, 256),
        "ffn_up": real["model.layers.29.mlp.up_proj.weight"].reshape(-1, 768),
    }
    tensors = {f"blk.0.{name}.weight": matrix.astype(np.float32) for name, matrix in matrices.items()}
    metadata = gl.load(write_model("f32.gguf")).metadata
    gl.save("f32.gguf", tensors, metadata)
    gl.save("ours.gguf", tensors, metadata, type=type)
    llama("quantize", "--pure", "f32.gguf", "theirs.gguf", type, 1)
    ours, theirs = ({t.name: t for t in gguf.GGUFReader(path).tensors} for path in ("ours.gguf", "theirs.gguf"))
    for name, exact in tensors.items():
        assert ours[name].tensor_type == theirs[name].tensor_type, name
        errors = [np.linalg.norm(gguf.dequantize(t[name].data, t[name].tensor_type) - exact) for t in (ours, theirs)]
        assert errors[0] <= 1.02 * errors[1], name


def test_a_split_model_is_read_whole_and_saved_as_one():
    llama("quantize", write_model("f32.gguf"), "whole.gguf", "q5_0", 1)
    llama("gguf-split", "--split-max-tensors", 4, "--no-tensor-first-split", "whole.gguf", "part")
    first, *others = sorted(Path().glob("part-*"))
    llama("gguf-split", "--merge", first, "merged.gguf")
    expected = log_probabilities("whole.gguf")
    for source in (first, others[-1], "merged.gguf"):
        weights = gl.load(source)
        gl.save("ours.gguf", weights, weights.metadata)
        np.testing.assert_array_equal(log_probabilities("ours.gguf"), expected)


def test_metadata_and_arrays_as_python_has_them():
    weights = gl.load(write_model("f32.gguf"))
    metadata = weights.metadata | {
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "llama.rope.freq_base": 10000,
        "llama.block_count": 1.0,
        "llama.pooling_type": np.int64(0),
        "llama.attention.head_count": np.int64([2]),
        "tokenizer.ggml.scores": np.zeros(len(weights["token_embd.weight"])),
        "tokenizer.ggml.token_type": np.int64(weights.metadata["tokenizer.ggml.token_type"]),
        "split.no": 0,
        "split.count": 2,
        "notes.rows": [[1, 2], [3]],
        "notes.none": [],
    }
    for alignment in (8, 64):
        tensors = {name: array.astype("float64") for name, array in weights.items()}
        gl.save("ours.gguf", tensors, metadata | {"general.alignment": alignment})
        np.testing.assert_array_equal(log_probabilities("ours.gguf"), log_probabilities("f32.gguf"))


def test_a_model_that_went_through_half_precision_safetensors():
    write_model("f32.gguf")
    assert main(["convert", "f32.gguf", "half.safetensors", "--type", "f16"]) == 0
    for options in ([], ["--type", "q8_0"]):
        assert main(["convert", "half.safetensors", "ours.gguf", *options]) == 0
        np.testing.assert_allclose(log_probabilities("ours.gguf"), log_probabilities("f32.gguf"), atol=0.1)


def test_ggml_parses_every_kind_of_tensor_and_metadata():
    gl.save("ours.gguf", promises.tensors(), promises.metadata(".safetensors"))
    assert f"n_tensors: {len(promises.tensors())}" in llama("gguf", "ours.gguf", "r", "n")
