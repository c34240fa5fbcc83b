"""`gradloom finetune`."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from .._frontend import Context

# The keywords of `gl.llm.finetune`, each with its type, its placeholder and its help.
_OPTIONS: dict[str, tuple[type, str, str]] = {
    "epochs": (int, "N", "default: enough for 100 steps, from 1 to 20"),
    "max_steps": (int, "N", "end after this many steps"),
    "lr": (float, "X", "the highest learning rate; default: 5e-4, or 2e-4 for over 500 steps"),
    "warmup": (int, "N", "steps over which the rate rises; default: 5%% of them"),
    "clip": (float, "X", "the largest norm of the gradients, or 0 for no limit; default: 1"),
    "weight_decay": (float, "X", "default: 0"),
    "rank": (int, "N", "default: 16"),
    "alpha": (float, "X", "the adapters are scaled by alpha / rank; default: twice the rank"),
    "layers": (str, "NAMES", "such as q_proj,v_proj; default: all linear layers but the output"),
    "dropout": (float, "P", "on the adapters' input; default: 0"),
    "context": (int, "N", "the most tokens in a row; default: 512, or what the longest example needs"),
    "batch_size": (int, "N", "rows that run at once; default: 1"),
    "accumulate": (int, "N", "batches in a step, over all ranks; default: 1 with --batch-size, or else 2 to 8"),
    "validation": (str, "SHARE|FILE", "a share of the examples to hold out, or a file; default: 0.05 from 100 on"),
    "memory": (str, "SIZE", "the most that the whole process may take, such as 800M or 2G"),
    "checkpoint_every": (int, "N", "save after every N steps; default: each minute"),
}


def _share_or_file(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _finetune(arguments: argparse.Namespace) -> None:
    from .. import llm
    from ..training._world import world

    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if "layers" in options:
        options["layers"] = options["layers"].replace(",", " ").split()
    if "validation" in options:
        options["validation"] = _share_or_file(options["validation"])
    with world().failing_together():
        ctx = Context(arguments.backend, arguments.threads, seed=arguments.seed, fast_math=not arguments.exact)
        model = llm.load(ctx, arguments.model, arguments.adapter)
        llm.finetune(model, arguments.data, arguments.output, restart=arguments.restart, verbose=True, **options)


def add_command(command: Callable[[str, Callable[[argparse.Namespace], None], str], argparse.ArgumentParser]) -> None:
    parser = command("finetune", _finetune, "train a low-rank adapter for a language model")
    parser.add_argument("model", metavar="MODEL", help="a .gguf file, or a Hugging Face folder or name")
    parser.add_argument("data", metavar="DATA", help="text, or JSON Lines of messages, prompt and completion, or text")
    parser.add_argument("-o", "--output", required=True, metavar="ADAPTER", help=".gguf, or a folder for peft")
    for name, (kind, placeholder, summary) in _OPTIONS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=placeholder, help=summary)
    parser.add_argument("--adapter", metavar="FILE", help="train this adapter further")
    parser.add_argument("--restart", action="store_true", help="drop an unfinished run's checkpoint")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    parser.add_argument("--backend", default="cpu", help="cpu (the default), reference, cuda or cuda:N")
    parser.add_argument("--threads", type=int, help="default: the cores that this process may use")
    parser.add_argument("--exact", action="store_true", help="keep activations in float32")
