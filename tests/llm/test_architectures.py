"""Tiny models of every architecture, in llama.cpp and in gradloom."""

from pathlib import Path

import gguf
import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom._cli import main
from support import decoders
from support.decoders import logits_of, reference, write_folder, write_gguf
from support.llama_cpp import llama, needs_llama_cpp, predictions

pytestmark = needs_llama_cpp
TEXT = "The quick brown fox jumps over the lazy dog. " * 4
EXACT = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
ONE_OF_EACH = ["llama", "qwen2-yarn", "qwen3", "gemma3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scored(logits):
    return torch.tensor(logits[:, 16:-1]).log_softmax(-1).numpy()


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", decoders.CONVERTIBLE)
def test_llama_cpp_computes_what_transformers_does_from_a_converted_folder(name):
    write_folder(Path("folder"), reference(name))
    assert main(["convert", "folder", "ours.gguf"]) == 0
    tokens, theirs = predictions("ours.gguf", TEXT, 32, *EXACT)
    assert tokens.ravel().tolist() == gl.llm.load(gl.Context(), "folder").tokenizer.encode(TEXT)[: tokens.size]
    # ggml looks GELU up in a table of float16.
    tolerance = 1e-2 if name.startswith("gemma") else 1e-3
    np.testing.assert_allclose(theirs, scored(logits_of(reference(name), tokens.astype(int))), atol=tolerance)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_file_from_llama_quantize_gives_the_logits_of_its_expansion(name):
    llama("quantize", write_gguf("f32.gguf", reference(name, **WIDE)), "q.gguf", "q4_k_m", 1)
    llama("quantize", "--allow-requantize", "q.gguf", "expanded.gguf", "f32", 1)
    tokens, theirs = predictions("expanded.gguf", TEXT, 32, *EXACT)
    tokens[:, 0] = 0
    ours = gl.llm.load(gl.Context(), "q.gguf")(tokens).numpy()
    np.testing.assert_allclose(scored(ours), theirs, atol=1e-2 if name == "gemma3" else 1e-3)


@pytest.mark.parametrize(
    ("name", "type"),
    [*(("llama", type) for type in ("q8_0", "q4_0", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k"))]
    + [(name, "q4_k_m") for name in ONE_OF_EACH[1:]],
)
def test_a_mixture_is_llama_quantizes_and_runs_there(name, type):
    model = reference(name, **WIDE, num_hidden_layers=9 if name == "llama" else 2)
    write_folder(Path("folder"), model)
    assert main(["convert", "folder", "ours.gguf", "--type", type]) == 0
    llama("quantize", write_gguf("f32.gguf", model), "theirs.gguf", type, 1)
    assert types_in("ours.gguf") == types_in("theirs.gguf")
    assert len({gl.load(path).metadata["general.file_type"] for path in ("ours.gguf", "theirs.gguf")}) == 1
    tokens, theirs = predictions("ours.gguf", TEXT, 32, "--chunks", 2)
    ours = scored(gl.llm.load(gl.Context(), "ours.gguf")(tokens).numpy())
    assert np.abs(ours - theirs).mean() < 0.05 * theirs.std()  # llama.cpp rounds activations to 8 bits.
