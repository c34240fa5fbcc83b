"""Fine-tuning against PyTorch with peft: rank 16 on all linear layers, and 512 tokens a step."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gradloom as gl

from .measure import SETTLE_SECONDS, Table, cores, peak_mb, processor

TOKENS = 512
PEER = "peft float32"
OTHER_PEERS = ("peft float32+checkpointing", "peft bfloat16")
# By a model's layers and width: gradloom's limits on memory, each with its target.
TARGETS = {
    (30, 576): {"gradloom": "1.8x (goal 3x), 1,100 MB", "gradloom 450M": "1.3x, 450 MB"},
    (16, 2048): {"gradloom 1300M": "1.2x (goal 2x), 1,300 MB"},
}


class Turns(gl.training.Callback):
    """A side's end of the talk: it answers each line on standard input with the seconds of one more step."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def wait(self) -> bool:
        print(time.perf_counter() - self._began, flush=True)
        is_wanted = bool(sys.stdin.readline())
        self._began = time.perf_counter()
        return is_wanted

    def on_step(self, progress: gl.training.Progress) -> None:
        if not self.wait():
            progress.stop()


def tune(path: Path, text: Path, threads: int, fast_math: bool = True, **options: Any) -> gl.training.History:
    model = gl.llm.load(gl.Context(threads=threads, fast_math=fast_math), path)
    with tempfile.TemporaryDirectory() as folder:
        return gl.llm.finetune(model, text, Path(folder, "adapter.gguf"), batch_size=1, **options)


def gradloom_side(path: Path, threads: int, memory: str) -> None:
    """All that the command does: its peak includes the tokenizer, a checkpoint and writing the adapter."""
    with tempfile.TemporaryDirectory() as folder:
        (text := Path(folder, "text.txt")).write_text(topics["specialnames"] + topics["compound"], "utf-8")
        options = {"context": TOKENS, "max_steps": 1000, "checkpoint_every": 1000, "validation": 0}
        tune(path, text, threads, memory=memory or None, callbacks=[Turns()], **options)


def peft_side(path: Path, threads: int, mode: str) -> None:
    """A Llama of the same sizes, with random weights."""
    import peft
    import torch
    import transformers

    torch.set_num_threads(threads)
    sizes, (dtype, _, checkpointing) = gl.llm.load(gl.Context(), path).config, mode.partition("+")
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=sizes.vocab_size,
        hidden_size=sizes.hidden_size,
        intermediate_size=sizes.intermediate_size,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        tie_word_embeddings=sizes.is_tied,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    if checkpointing:
        model.activation_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], 2e-4, fused=True)
    ids, turns = torch.randint(sizes.vocab_size, (1, TOKENS)), Turns()
    while True:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not turns.wait():
            break


def take_turns(path: Path, sides: list[str], threads: int, rounds: int) -> Iterator[tuple[str, float, float]]:
    """Each side's median seconds and peak megabytes. Each has a process, and its first step is not counted."""
    with contextlib.ExitStack() as stack:
        processes: dict[str, Any] = {}
        seconds: dict[str, list[float]] = {side: [] for side in sides}

        def answer(side: str) -> float:
            if not (line := processes[side].stdout.readline()):
                raise SystemExit(f"{side} failed")
            return float(line)

        for side in sides:
            command = [sys.executable, "-m", __spec__.name, str(path), f"--threads={threads}", f"--side={side}"]
            processes[side] = stack.enter_context(subprocess.Popen(command, 0, None, subprocess.PIPE, subprocess.PIPE))
            answer(side)
        for side in sides * rounds:
            time.sleep(SETTLE_SECONDS)
            processes[side].stdin.write(b"\n")
            seconds[side].append(answer(side))
        for side in sides:
            yield side, statistics.median(seconds[side]), float(processes[side].communicate()[0])


def compare_speed(paths: list[Path], threads: int, rounds: int, other_peers: bool) -> None:
    print(f"{processor()}, {threads} threads. The ratio is the time of {PEER} over that of the side.\n")
    table = Table({"Model": 20, "Side": 26, "Step": 7, "Ratio": 6, "Peak": 8, "Target": 24})
    for path in paths:
        config = gl.llm.load(gl.Context(), path).config
        targets = TARGETS.get((config.layers, config.hidden_size), {"gradloom": ""})
        results = list(take_turns(path, [PEER, *targets], threads, rounds))
        for side in OTHER_PEERS if other_peers else ():  # One at a time, as each takes gigabytes.
            results += take_turns(path, [side], threads, min(rounds, 2))
        for side, seconds, peak in results:
            ratio = f"{results[0][1] / seconds:.2f}x"
            table.row([path.stem, side, f"{seconds:.2f} s", ratio, f"{peak:,.0f} MB", targets.get(side, "")])


def compare_losses(paths: list[Path], text: Path, threads: int, context: int) -> None:
    table = Table({"Model": 20, "Fast math": 9, "Exact": 9, "Difference": 10, "Target": 9})
    options = {"context": context, "max_steps": 200, "validation": 0.02}
    for path in paths:
        results = (tune(path, text, threads, fast_math, **options).validation for fast_math in (True, False))
        fast, exact = (result.loss for result in results if result)
        table.row([path.stem, f"{fast:.4f}", f"{exact:.4f}", f"{fast / exact - 1:+.2%}", "within 1%"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetune", description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--float32-only", action="store_true", help="leave out peft's other modes")
    parser.add_argument("--losses", type=Path, metavar="TEXT", help="compare fast math's validation loss instead")
    parser.add_argument("--context", type=int, default=128, help="the tokens in each of the 200 steps of --losses")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        name, _, mode = options.side.partition(" ")
        (peft_side if name == "peft" else gradloom_side)(options.models[0], options.threads, mode)
        print(peak_mb())
    elif options.losses:
        compare_losses(options.models, options.losses, options.threads, options.context)
    else:
        compare_speed(options.models, options.threads, options.rounds, not options.float32_only)


if __name__ == "__main__":
    main()
