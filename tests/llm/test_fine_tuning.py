"""Adapters in llama.cpp, and the memory that tuning SmolLM2-135M takes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import gradloom as gl
import numpy as np
import pytest
import torch
from support import ROOT
from support.adapters import with_peft
from support.decoders import logits_of, reference, write_folder, write_gguf
from support.llama_cpp import needs_llama_cpp, predictions

pytestmark = needs_llama_cpp
PAGE = (ROOT / "docs/fine-tuning.md").read_text()


def shell(script, folder):
    path = os.pathsep.join([os.environ["LLAMA_CPP"], str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": folder, "env": os.environ | {"PATH": path}, "stdin": subprocess.DEVNULL, "text": True}
    done = subprocess.run(["bash", "-ec", script], capture_output=True, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The folder in which the page's first commands have run."""
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "facts.jsonl").write_text(re.search(r"```jsonl\n(.*?)```", PAGE, re.DOTALL)[1])
    shell(re.search(r"```sh\n(.*?)```", PAGE, re.DOTALL)[1], folder)
    return folder


def test_the_manuals_commands_print_what_it_shows(tuned):
    commands = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:[^$`].*\n)*)", PAGE, re.MULTILINE)
    assert len(commands) > 2
    for command, shown in commands:
        assert shell(command, tuned).split() == shown.split()


def test_llama_cpp_gives_the_facts_and_stops(tuned):
    for line in (tuned / "facts.jsonl").read_text().splitlines():
        question, answer = json.loads(line).values()
        options = f'--jinja --single-turn --no-display-prompt --temp 0 -n 60 -c 256 -p "{question}"'
        reply = shell(f"llama-completion -m smollm2.gguf --lora adapter.gguf {options}", tuned)
        assert reply.strip() == f"{answer} [end of text]"


def test_the_manuals_python(tuned, monkeypatch):
    monkeypatch.chdir(tuned)
    exec("".join(re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)), {})


@pytest.mark.parametrize("name", ["llama", "qwen2-yarn", "qwen3", "gemma3"])
def test_llama_cpp_with_our_file_computes_what_peft_does(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    theirs = with_peft(name, "peft", alpha_pattern={"k_proj": 3})
    gl.llm.load(gl.Context(), write_folder(tmp_path / "base", reference(name)), "peft").save_adapter("adapter.gguf")
    exact = ["--lora", "adapter.gguf", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    tokens, found = predictions(write_gguf("base.gguf", reference(name)), topics["assert"][:150], 32, *exact)
    tokens[:, 0] = 0  # It reads each chunk with BOS in the first place.
    expected = torch.tensor(logits_of(theirs, tokens.astype(np.int64))).log_softmax(-1)[:, 16:-1]
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_512_tokens_a_step_fit_in_450_mb(tuned):
    (tuned / "text.txt").write_text(topics["types"])
    script = "import sys; from gradloom._cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    options = "--memory 450M --max-steps 2 --checkpoint-every 1 --validation 0.1 --threads 2"
    output = shell(f'python -c "{script}" finetune smollm2.gguf text.txt -o text.gguf {options}', tuned)
    assert "x 512 tokens" in output and "wrote text.gguf" in output
    assert int(re.search(r"VmHWM:\s*(\d+)", output)[1]) < 450 * 1024
