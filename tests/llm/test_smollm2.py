"""A real model, from the hub: SmolLM2-135M-Instruct."""

import io
import re
import sys
from pydoc_data.topics import topics

import gradloom as gl
import numpy as np
import pytest
from gradloom._cli import main
from support import ROOT
from support.llama_cpp import llama, needs_llama_cpp

pytestmark = needs_llama_cpp
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Q8_0 is written by gradloom, and Q4_K_M by llama-quantize."""
    folder = tmp_path_factory.mktemp("smollm2")
    paths = {type: str(folder / f"{type}.gguf") for type in ("bf16", "q8_0", "q4_k_m")}
    for type in ("bf16", "q8_0"):
        assert main(["convert", NAME, paths[type], "--type", type]) == 0
    llama("quantize", paths["bf16"], paths["q4_k_m"], "q4_k_m", 2)
    return paths


def test_logits_are_transformers(files):
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(NAME).encode(topics["assert"][:200])
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)(torch.tensor([ids]))
    for source in (NAME, files["bf16"]):
        model = gl.llm.load(gl.Context(), source)
        assert model.tokenizer.encode(topics["assert"][:200]) == ids
        np.testing.assert_allclose(model([ids]).numpy(), expected.logits, atol=1e-3)
        session = model.session()
        fed = [session.feed(ids[:-4]), *(session.feed([token]) for token in ids[-4:])]
        np.testing.assert_allclose(fed, expected.logits[0, -5:], atol=1e-3)


@pytest.mark.parametrize("type", ["q8_0", "q4_k_m"])
def test_perplexity_is_llama_cpps(files, type, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(topics["types"])
    log = llama("perplexity", "-m", files[type], "-f", "text.txt", "-c", 256, "-b", 256, "--chunks", 4, "-t", 2)
    expected = float(re.findall(r"\[4\]([\d.]+)", log)[0])
    assert main(["perplexity", files[type], "text.txt", "--context", "256", "--chunks", "4"]) == 0
    assert float(capsys.readouterr().out.removeprefix("perplexity=")) == pytest.approx(expected, rel=0.01)


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(re.findall(r"```py\n(.*?)```", (ROOT / "docs/language-models.md").read_text(), re.DOTALL)[0], {})
    assert "Paris" in capsys.readouterr().out


def test_a_chat_answers_stops_and_remembers(files, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{QUESTION}\nAnd of Italy?\n"))
    assert main(["chat", files["q8_0"], "--temperature", "0", "--max-tokens", "200"]) == 0
    out = capsys.readouterr().out
    assert out.startswith("The capital of France is Paris.") and "Rome" in out and "<|" not in out and len(out) < 600
