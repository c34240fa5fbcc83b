"""Training a language model's adapters on a file of examples, with `fit`."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .. import nn, optim
from .._arrays import Array
from .._files import PathLike, naming
from ..data import Dataset
from ..training import History, fit
from ..training._reports import Callbacks
from ..training._world import World, world
from ._adapter_files import check_destination
from ._examples import read_examples
from ._memory import arena_budget, needs_of, parse_size
from ._model import LanguageModel
from ._packing import IGNORED, Example
from ._progress import Report
from ._training_rows import USUAL_LENGTH, TokenLosses, mean_loss, row_length, rows_of

# By default, a small data set is repeated until it gives this many steps.
_WANTED_STEPS, _MOST_EPOCHS = 100, 20
_LEAST_EXAMPLES_TO_HOLD_OUT, _HELD_OUT_SHARE, _MOST_HELD_OUT = 100, 0.05, 256


def finetune(
    model: LanguageModel,
    data: PathLike,
    output: PathLike,
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    lr: float | None = None,
    warmup: int | None = None,
    clip: float = 1.0,
    weight_decay: float = 0.0,
    rank: int | None = None,
    alpha: float | None = None,
    layers: str | Iterable[str] | None = None,
    dropout: float | None = None,
    context: int | None = None,
    batch_size: int | None = None,
    accumulate: int | None = None,
    validation: float | PathLike | None = None,
    memory: int | str | None = None,
    checkpoint_every: int | None = None,
    restart: bool = False,
    callbacks: Callbacks = (),
    verbose: bool = False,
) -> History:
    """Trains the model's adapters, or new ones, on the file `data`, and saves them as `output`.

    This is `gradloom finetune`, and the keywords are its flags. The seed is the context's. A run that did not finish
    goes on from the folder `output` + ".checkpoint". `verbose` prints the plan, the progress and each epoch's losses.
    """
    ranks = world()
    with ranks.failing_together():
        if not isinstance(model, LanguageModel):
            raise TypeError(f"finetune takes a model from gl.llm.load, not {type(model).__name__}")
        _check_counts(
            epochs=epochs,
            max_steps=max_steps,
            context=context,
            batch_size=batch_size,
            accumulate=accumulate,
            checkpoint_every=checkpoint_every,
        )
        if lr is not None and not 0 < lr < math.inf:
            raise ValueError(f"the learning rate must be positive, not {lr}")
        optimizer = optim.AdamW(weight_decay=weight_decay, max_grad_norm=clip)
        limit = None if memory is None else parse_size(memory)
        verbose = verbose and ranks.rank == 0
        say: Callable[[str], None] = partial(print, flush=True) if verbose else lambda line: None
        _adapt(model, dropout, rank=rank, alpha=alpha, layers=layers)
        if ranks.rank == 0:
            check_destination(output, model._source, bool(model.lm_head._adapters))
        rows, held_out, tokens = _read(model, data, validation, context, say)

        # The ranks share a step's rows.
        if accumulate is None:
            accumulate = 1 if batch_size else max(min(len(rows) // 64, 8), 2, ranks.size)
        step_rows = min((batch_size or 1) * accumulate, len(rows))
        rank_rows = math.ceil(step_rows / ranks.size)
        batch_size, epoch_steps = min(batch_size or 1, rank_rows), math.ceil(len(rows) / step_rows)
        if step_rows < ranks.size and ranks.rank == 0:
            warnings.warn(f"a step has {step_rows} rows for {ranks.size} ranks, so some are idle", stacklevel=2)
        steps, lr, warmup = _duration_and_rate(epoch_steps, epochs, max_steps, lr, warmup)

        length = rows._arrays[0].shape[1]
        say(f"{steps:,} steps, {epoch_steps:,} to an epoch, of {step_rows} x {length:,} tokens, at a rate of {lr:g}")
        bounded: contextlib.AbstractContextManager[int | None] = contextlib.nullcontext()
        if limit is not None:
            bounded = arena_budget(limit, needs_of(model, rows, held_out, optimizer, batch_size, step_rows, ranks.size))
        identity = _identity(model, rows, held_out) | {"number of steps": steps, "learning rate": lr, "warm-up": warmup}
        identity |= {"clipping": clip, "weight decay": weight_decay, "number of rows in a step": step_rows}
        with (
            _checkpoint_beside(Path(output), restart, ranks) as checkpoint,
            bounded as budget,
            contextlib.ExitStack() as stack,
        ):
            if verbose:
                callbacks = [stack.enter_context(contextlib.closing(Report(steps, tokens / epoch_steps))), *callbacks]
            history = fit(
                model.context,
                TokenLosses(model),
                rows,
                optimizer,
                steps=steps,
                batch_size=step_rows,
                physical_batch_size=batch_size,
                loss=mean_loss,
                validation=held_out,
                schedule=optim.cosine_schedule(lr, steps, warmup_steps=warmup, final_lr=lr / 10),
                callbacks=callbacks,
                progress=False,
                checkpoint=checkpoint,
                checkpoint_every=checkpoint_every,
                resume=True,
                resident=False,  # A step is far longer than feeding it.
                memory_budget=budget,
                identity=identity,
            )
            if ranks.rank == 0:
                model.save_adapter(output)
        say(f"wrote {output}")
        return history


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and operator.index(count) < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")


def _adapt(model: LanguageModel, dropout: float | None, **settings: Any) -> None:
    if dropout is not None and not 0 <= dropout < 1:
        raise ValueError(f"the dropout must be at least 0 and less than 1, not {dropout}")
    given = {name: value for name, value in settings.items() if value is not None}
    if not any(module._adapters for module in model.modules()):
        nn.lora(model, **{"rank": 16, "alpha": 2 * given.get("rank", 16)} | given)
    elif given:
        raise ValueError(f"the model has an adapter already, which decides the {min(given)}")
    for module in model.modules():
        if module._adapters and dropout is not None:
            module._adapters = {key: replace(it, dropout=dropout) for key, it in module._adapters.items()}


def _read(
    model: LanguageModel,
    data: PathLike,
    validation: float | PathLike | None,
    context: int | None,
    say: Callable[[str], None],
) -> tuple[Dataset, Dataset | None, int]:
    """The rows to train on, those to validate on, and the number of tokens in the first."""
    if context and context > model.context_length:
        raise ValueError(f"the model has a context of {model.context_length} tokens, not {context}")
    tokenizer = model._source.tokenizer()  # The model's own would stay in memory.
    usual = context or min(USUAL_LENGTH, model.context_length)
    examples = read_examples(data, tokenizer, context or model.context_length, usual)
    if not examples:
        raise ValueError(f"{data} has nothing to learn")
    if isinstance(validation, str | os.PathLike):
        others = read_examples(validation, tokenizer, context or model.context_length, usual)
    else:
        examples, others = _split(examples, validation, model.context.seed)
    tokens = sum(len(example.tokens) for example in examples)
    counted = sum(np.count_nonzero(example.labels != IGNORED) for example in examples)
    say(f"{len(examples):,} examples with {tokens:,} tokens, of which {counted:,} count; {len(others):,} held out")
    length = row_length(examples, usual)
    held_out = rows_of(others, row_length(others, length)) if others else None
    return rows_of(examples, length), held_out, tokens


def _split(examples: list[Example], share: float | None, seed: int) -> tuple[list[Example], list[Example]]:
    if share is None:
        is_large = len(examples) >= _LEAST_EXAMPLES_TO_HOLD_OUT
        share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(examples)) if is_large else 0
    if not 0 <= share < 1:
        raise ValueError(f"the validation share must be at least 0 and less than 1, not {share}")
    if not share:
        return examples, []
    if len(examples) < 2:
        raise ValueError("there is only one example, so none can be held out for validation")
    kept, held = Dataset(np.arange(len(examples))).split(share, seed)
    return [examples[index] for index in kept.indices()], [examples[index] for index in held.indices()]


def _duration_and_rate(
    epoch_steps: int, epochs: int | None, max_steps: int | None, lr: float | None, warmup: int | None
) -> tuple[int, float, int]:
    if epochs is None and max_steps:
        steps = max_steps
    else:
        steps = (epochs or min(math.ceil(_WANTED_STEPS / epoch_steps), _MOST_EPOCHS)) * epoch_steps
        steps = min(steps, max_steps or steps)
    if warmup is not None and not 0 <= warmup < steps:
        raise ValueError(f"the warm-up must be from 0 to {steps - 1} steps, as there are {steps}, not {warmup}")
    return steps, lr or (5e-4 if steps <= 500 else 2e-4), steps // 20 if warmup is None else warmup


def _checksum(arrays: Iterable[Array]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def _identity(model: LanguageModel, rows: Dataset, held_out: Dataset | None) -> dict[str, object]:
    """What a checkpoint does not hold, and must find unchanged. Of the base, the last row of each tensor is enough."""
    weights = (model._source.tensor(name) for name, _ in model.config.shapes())
    adapters = [adapter for module in model.modules() for adapter in module._adapters.values()]
    return {
        "seed": model.context.seed,
        "base model's checksum": _checksum(getattr(weight, "blocks", weight)[-1:] for weight in weights),
        "data's checksum": _checksum(array for part in (rows, held_out) if part for array in part._arrays),
        "arithmetic": "fast" if model.context.fast_math else "exact",
        "number of adapted layers": len(adapters),
        "rank": _distinct([adapter.lora_A.out_features for adapter in adapters]),
        "alpha": _distinct([adapter.alpha for adapter in adapters]),
        "dropout": _distinct([adapter.dropout for adapter in adapters]),
        "first adapter's checksum": _checksum(param.numpy() for param in model.parameters()),
    }


def _distinct(values: Sequence[float]) -> str:
    return " and ".join(f"{value:.9g}" for value in sorted(set(values)))


@contextlib.contextmanager
def _checkpoint_beside(output: Path, restart: bool, ranks: World) -> Iterator[Path]:
    """It has a folder of its own, so that what a kill leaves of a save goes with it when the run has finished."""
    folder = output.resolve().with_name(f"{output.resolve().name}.checkpoint")
    file = folder / "state.safetensors"
    if ranks.rank == 0:
        with naming(folder):
            folder.mkdir(exist_ok=True)
            if restart:
                file.unlink(missing_ok=True)
    try:
        yield file
    except FloatingPointError as error:
        raise FloatingPointError(str(error).partition(", or pass debug")[0]) from None
    except ValueError as error:
        if not str(error).startswith(str(file)):
            raise
        raise ValueError(f"{error}; --restart drops it") from None
    finally:
        if ranks.rank == 0 and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
    if ranks.rank == 0:
        shutil.rmtree(folder, ignore_errors=True)
