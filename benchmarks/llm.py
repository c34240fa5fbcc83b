"""Language models against llama.cpp: prompts, decoding, memory, and the time to the first token."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gradloom as gl
import numpy as np
from gradloom import _core

from .measure import SETTLE_SECONDS, Table, cores, processor, times

MB = 2**20
# Runs the command in this process, so that its own peak can be printed.
_MEASURED_COMMAND = (
    "import sys; from gradloom._cli import main; main(sys.argv[1:]);"
    "from benchmarks.measure import peak_mb; print(peak_mb(), file=sys.stderr)"
)


class Test(NamedTuple):
    depth: int  # The tokens that the cache holds at the start.
    prompt: int
    decoded: int
    target: str


TESTS = {
    "prompt": Test(0, 512, 0, "1.3x; 2x with VNNI"),
    "decoding": Test(0, 0, 128, "1.1x"),
    "at-4096": Test(4096, 0, 32, "1.3x"),
}


def llama_cpp_rates(program: Path, model: Path, test: Test, threads: int, flash_attention: int) -> list[float]:
    """Tokens per second. It warms up by itself, and fills the cache before it starts the clock."""
    options = {"m": model, "t": threads, "d": test.depth, "p": test.prompt, "n": test.decoded, "fa": flash_attention}
    arguments = [str(part) for name, value in options.items() for part in (f"-{name}", value)]
    output = subprocess.run([program, *arguments, "-r", "2", "-o", "json"], capture_output=True, check=True).stdout
    rates: list[float] = json.loads(output)[0]["samples_ts"]
    return rates


def compare(model: gl.llm.LanguageModel, path: Path, test: Test, program: Path, rounds: int) -> tuple[float, float]:
    """The median rates of gradloom and of llama.cpp, at the better of its two kinds of attention."""
    ids = np.random.default_rng(0).integers(0, model.config.vocab_size, sum(test[:3])).tolist()
    session = model.session()
    if test.depth:
        session.feed(ids[: test.depth])

    def once() -> None:
        session.rewind(test.depth)
        for piece in [ids[test.depth :]] if test.prompt else [[token] for token in ids[test.depth :]]:
            session.feed(piece)

    ours: list[float] = []
    theirs: list[list[float]] = [[], []]
    for _ in range(rounds):
        for flash_attention, rates in enumerate(theirs):
            ours += [(test.prompt + test.decoded) / seconds for seconds in times(once, 0, at_least=2)]
            time.sleep(SETTLE_SECONDS)
            rates += llama_cpp_rates(program, path, test, model.context.threads, flash_attention)
    return statistics.median(ours), max(map(statistics.median, theirs))


def bandwidth(threads: int) -> float:
    """Bytes per second, at the best of a float32 matrix-vector product and a sum that no cache holds."""
    with gl.Context(threads=threads) as ctx:
        matrix, vector = ctx.input((32768, 4096)), ctx.input((1, 4096))
        matrix.set(np.ones(matrix.shape, np.float32))
        vector.set(np.ones(vector.shape, np.float32))
        graphs = ctx.graph(gl.linear(vector, matrix)), ctx.graph(gl.sum(matrix, axis=1))
        return 4 * matrix.size / min(statistics.median(times(graph.compute, 1)) for graph in graphs)


def command_rows(model: gl.llm.LanguageModel, path: Path) -> Iterator[list[str]]:
    def generate(prompt: str, tokens: int, *start: str) -> subprocess.Popen[bytes]:
        options = ["--max-tokens", str(tokens), "--temperature", "0", "--threads", str(model.context.threads)]
        command = [sys.executable, *start, "generate", str(path), prompt, *options]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def seconds_to_first_token() -> float:
        start = time.perf_counter()
        with generate("The capital of France is", 1, "-m", "gradloom") as process:
            assert process.stdout and process.stdout.read(1), "the command printed nothing"
            seconds = time.perf_counter() - start
            process.communicate()
        return seconds

    seconds = statistics.median(seconds_to_first_token() for _ in range(7))
    yield ["first token", f"{seconds:.2f} s", "", "", "135M: under 1 s"]
    prompt, config = " ".join(map(str, range(155))), model.config
    peak = float(generate(prompt, 128, "-c", _MEASURED_COMMAND).communicate()[1].split()[-1])
    cache = (len(model.tokenizer.encode(prompt)) + 128) * config.layers * config.kv_heads * config.head_dim * 4 / MB
    yield ["peak - file - cache", f"{peak - path.stat().st_size / MB - cache:.0f} MB", "", "", "150 MB"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llm", description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="llama.cpp's llama-bench, compiled for this machine")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument("--tests", nargs="+", choices=[*TESTS, "command"], default=[*TESTS, "command"])
    parser.add_argument("--threads", type=int, default=cores())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{processor()}, {options.threads} threads, {_core.default_isa()}. Rates are tokens per second.\n")
    table = Table({"Model": 22, "Test": 19, "gradloom": 8, "llama.cpp": 9, "Ratio": 30, "Target": 18})
    for path in options.models:
        model = gl.llm.load(gl.Context(threads=options.threads, fast_math=True), path)
        for name in (name for name in options.tests if name in TESTS):
            ours, theirs = compare(model, path, TESTS[name], options.llama_bench, options.rounds)
            ratio = f"{ours / theirs:.2f}x"
            if name == "decoding":
                most = bandwidth(options.threads)
                ratio += f" ({ours * path.stat().st_size / most:.0%} of {most / 1e9:.0f} GB/s)"
            table.row([path.stem, name, f"{ours:.1f}", f"{theirs:.1f}", ratio, TESTS[name].target])
        for row in command_rows(model, path) if "command" in options.tests else ():
            table.row([path.stem, *row])


if __name__ == "__main__":
    main()
