"""`gradloom finetune` on tiny models. tests/llm tunes a real one."""

import math
import re
import signal
import subprocess
import sys
from pathlib import Path

import gradloom as gl
import numpy as np
import pytest
import torch
from gradloom._cli import main
from support.adapters import PAIRS, loss_of, with_peft, write_pairs
from support.decoders import TOKENS, reference, write_gguf
from support.mpi import mpiexec
from support.training_runs import After

COMMAND = ["finetune", "base.gguf", "data.jsonl", "--threads=1"]
# Dies while a checkpoint is being written.
KILLED = """
import itertools, os, signal, sys
from gradloom._cli import main
saves = itertools.count(1)
os.fsync = lambda _: next(saves) == 7 and os.kill(os.getpid(), signal.SIGKILL)
main(sys.argv[1:])
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_gguf("base.gguf", reference("llama"))
    write_pairs("data.jsonl")


def load(adapter=None):
    return gl.llm.load(gl.Context(threads=1), "base.gguf", adapter)


def alone(prompt, reply):
    """The ids and labels of one chat, spelled out by hand."""

    def letters(text):
        return [TOKENS.index(letter) for letter in text.replace("\n", "Ċ")]

    before = [0, 1, *letters(f"user\n{prompt}"), 2, *letters("\n"), 1, *letters("assistant\n")]
    counted = [*letters(reply), 2]
    return [(before + counted)[:-1]], [[-100] * (len(before) - 1) + counted]


@pytest.mark.parametrize(
    "options", [{"accumulate": 12}, {"batch_size": 5, "accumulate": 3, "memory": "100G"}, {"batch_size": 12}]
)
def test_packed_and_accumulated_steps_are_pefts_on_each_example_alone(options, monkeypatch):
    monkeypatch.setattr("gradloom.llm._training_rows._LEAST_ROWS", 4 if "memory" not in options else 12)
    theirs, examples = with_peft("llama", "start"), [alone(*pair) for pair in PAIRS]
    params = [param for param in theirs.parameters() if param.requires_grad]
    optimizer, expected = torch.optim.AdamW(params, weight_decay=0.1), []

    def mean_loss(examples):
        total = sum(loss_of(theirs, *example, "sum") for example in examples)
        return total / sum(np.sum(np.array(labels) >= 0) for _, labels in examples)

    for share in [0.5, 1, *(0.1 + 0.45 * (1 + math.cos(math.pi * step / 3)) for step in range(3))]:
        optimizer.param_groups[0]["lr"] = 3e-3 * share
        optimizer.zero_grad()
        (loss := mean_loss(examples)).backward()
        assert torch.nn.utils.clip_grad_norm_(params, 0.5) > 0.5
        optimizer.step()
        expected.append(loss.item())
    settings = {"epochs": 5, "lr": 3e-3, "warmup": 2, "clip": 0.5, "weight_decay": 0.1}
    validation = write_pairs("held.jsonl", PAIRS[3:8])
    history = gl.llm.finetune(load("start"), "data.jsonl", "out", validation=validation, **settings, **options)
    np.testing.assert_allclose([epoch.train.loss for epoch in history], expected, rtol=1e-4)
    assert history.validation.loss == pytest.approx(mean_loss(examples[3:8]).item(), rel=1e-4)


def test_a_quantized_model_learns_its_replies_and_stops(capsys):
    gl.llm.convert("base.gguf", "base.gguf", "q8_0")
    write_pairs("data.jsonl", pairs := [("Sky?", "Blue"), ("Grass?", "Green")])
    assert main([*COMMAND, "-o", "out.gguf", "--epochs=80", "--lr=5e-3", "--validation=data.jsonl"]) == 0
    out, err = capsys.readouterr()
    assert "of which 11 count" in out and "val_loss=" in out and out.endswith("wrote out.gguf\n")
    assert re.search(r"step 80/80, loss [\d.]+, \d+ tokens/s, 00:00 left", err)
    assert sorted(path.name for path in Path().iterdir()) == ["base.gguf", "data.jsonl", "out.gguf"]
    for prompt, reply in pairs:
        assert "".join(load("out.gguf").generate([{"role": "user", "content": prompt}], 20, 0)) == reply


def test_a_killed_run_resumes_to_the_same_bits(capsys):
    command = [*COMMAND, "--epochs=2", "--dropout=0.1", "--validation=0.2", "--checkpoint-every=1"]
    assert main([*command, "-o", "whole.gguf"]) == 0
    killed = subprocess.run([sys.executable, "-c", KILLED, *command, "-o", "out.gguf"], capture_output=True)
    assert killed.returncode == -signal.SIGKILL and not Path("out.gguf").exists()
    capsys.readouterr()
    assert main([*command, "-o", "out.gguf", "--lr=1e-3"]) == 1
    assert re.search(r"its learning rate is 0.0005, not 0.001; --restart drops it", capsys.readouterr().err)
    assert main([*command, "-o", "out.gguf"]) == 0
    assert "resumed after step" in capsys.readouterr().out and not Path("out.gguf.checkpoint").exists()
    assert Path("out.gguf").read_bytes() == Path("whole.gguf").read_bytes()


def test_a_checkpoint_of_other_data_is_refused_unless_it_is_dropped():
    with pytest.raises(ZeroDivisionError):
        gl.llm.finetune(load(), "data.jsonl", "out", checkpoint_every=1, callbacks=[After(2, lambda _: 1 / 0)])
    write_pairs("data.jsonl", [("0+0?", "1"), *PAIRS[1:]])
    with pytest.raises(ValueError, match="its data's checksum"):
        gl.llm.finetune(load(), "data.jsonl", "out")
    assert gl.llm.finetune(load(), "data.jsonl", "out", max_steps=1, restart=True)[-1].step == 1


def test_ranks_share_each_step():
    command = [*COMMAND, "--max-steps=6", "--accumulate=3", "--validation=0.2", "--exact", "--memory=4G"]
    assert main([*command, "-o", "one.gguf"]) == 0
    job = mpiexec(2, "-m", "gradloom", *command, "-o", "two.gguf")
    assert job.returncode == 0 and job.stdout.count("wrote two.gguf") == 1, job.stderr
    one, two = gl.load("one.gguf"), gl.load("two.gguf")
    assert np.abs(one["blk.0.attn_q.weight.lora_b"]).max() > 1e-3
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=2e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_bounds_the_whole_process():
    write_gguf(
        "base.gguf", reference("llama", num_hidden_layers=8, intermediate_size=1024, max_position_embeddings=2048)
    )
    Path("data.jsonl").write_text(('{"text": "%s"}\n' % ("abc" * 500)) * 2)
    script = "import sys; from gradloom._cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"

    def run(*options):
        command = [
            sys.executable,
            "-c",
            script,
            *COMMAND,
            "-o",
            "out.gguf",
            "--batch-size=1",
            "--max-steps=1",
            *options,
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        return int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) / 1024, done.stderr

    least = int(re.search(r"limited to 10M, and this run needs (\d+)M", run("--memory=10M")[1])[1])
    assert not Path("out.gguf").exists()
    peak, _ = run(f"--memory={least}M")
    bounded = Path("out.gguf").read_bytes()
    assert 0.75 * least < peak <= least < run()[0] and Path("out.gguf").read_bytes() == bounded


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--context=30"], r"data.jsonl, line 2: the example has 31 tokens, and the context is 30"),
        (["--context=999"], "a context of 320 tokens, not 999"),
        (["--epochs=0"], "epochs must be at least 1"),
        (["--lr=nan"], "learning rate must be positive"),
        (["--lr=1e30", "--clip=0"], "NaN|infinite"),
        (["--warmup=1000"], "warm-up"),
        (["--dropout=1"], "dropout"),
        (["--layers=q"], "no linear layer is called 'q'"),
        (["--validation=1"], "share"),
        (["--validation=absent.jsonl"], "absent.jsonl"),
        (["--memory=lots"], "such as 800M"),
        (["-o", "base.gguf"], "the model itself"),
        (["-o", "data.jsonl"], "a .gguf file, or as a folder"),
        (["-o", "absent/out.gguf"], "absent/out.gguf"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(capsys, options, message):
    assert main([*COMMAND, "-o", "out.gguf", *options]) == 1
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
    assert sorted(path.name for path in Path().iterdir()) == ["base.gguf", "data.jsonl"]
