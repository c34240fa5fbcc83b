"""`gradloom finetune --backend cuda`."""

import gradloom as gl
import numpy as np
import pytest
from gradloom._cli import main


def test_a_quantized_model_is_tuned_as_on_the_reference_backend(gpu, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    from support.adapters import PAIRS, with_peft, write_pairs
    from support.decoders import reference, write_gguf

    monkeypatch.chdir(tmp_path)
    gl.llm.convert(write_gguf("f32.gguf", reference("llama")), "base.gguf", "q8_0")
    with_peft("llama", "start", target_modules=["q_proj", "k_proj", "v_proj"])
    write_pairs("data.jsonl", PAIRS[:2])

    def tuned(backend):
        options = ["--adapter=start", "--epochs=2", "--lr=1e-2", "--exact", "--memory=4G", f"--backend={backend}"]
        assert main(["finetune", "base.gguf", "data.jsonl", "-o", backend, *options]) == 0
        return gl.load(f"{backend}/adapter_model.safetensors")

    gpu.rehearse(lambda: tuned("cuda"))
    found, expected, start = tuned("cuda"), tuned("reference"), gl.load("start/adapter_model.safetensors")
    for name in start:
        assert np.linalg.norm(found[name] - expected[name]) < 0.002 * np.linalg.norm(expected[name] - start[name])
