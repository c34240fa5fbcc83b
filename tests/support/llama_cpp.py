"""Running llama.cpp's programs, which `make test-llm` installs."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

needs_llama_cpp = pytest.mark.skipif(
    "LLAMA_CPP" not in os.environ, reason="LLAMA_CPP does not name its programs' folder"
)


def llama(program, *arguments):
    command = [Path(os.environ["LLAMA_CPP"], f"llama-{program}"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def predictions(model, text, context=32, *options):
    """The text's tokens as (chunks, context), and the log-probabilities after each chunk's second half but its last.

    They come from a file in the current folder, as the program may exit before its log is out.
    """
    Path("text.txt").write_text(text)
    sizes = ["-c", context, "-b", context, "-t", 1]
    llama("perplexity", "-m", model, "-f", "text.txt", *sizes, *options, "--save-all-logits", "logits")
    context, vocabulary, chunks = np.fromfile("logits", "<i4", 3, offset=8)
    row = np.dtype([("scale", "<f4"), ("least", "<f4"), ("steps", "<u2", vocabulary + vocabulary % 2)])
    rows = np.fromfile("logits", row, offset=20 + 4 * context * chunks)
    result = rows["least"][:, None] + rows["scale"][:, None] * rows["steps"][:, :vocabulary]
    tokens = np.fromfile("logits", "<i4", context * chunks, offset=20).reshape(chunks, context)
    return tokens, result.reshape(chunks, -1, vocabulary)


def log_probabilities(model):
    """Of each token at many places in a text."""
    result = np.concatenate(predictions(model, "The quick brown fox jumps over the lazy dog. " * 3)[1])
    assert len(result) > 50 and np.allclose(np.exp(result).sum(axis=1), 1, atol=1e-3)
    return result
