"""What fine-tuning shows while it runs."""

from __future__ import annotations

import sys
import time
from typing import Any

from ..training import Callback, Progress

_SECONDS_PER_LINE = 10
_FORMAT = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}"


class Report(Callback):
    """A line for each epoch on standard output. On standard error, one bar for the whole run or, in a log, lines."""

    def __init__(self, steps: int, tokens_per_step: float) -> None:
        from tqdm import tqdm

        self._tokens_per_step, self._is_terminal = tokens_per_step, sys.stderr.isatty()
        hidden: dict[str, Any] = {} if self._is_terminal else {"delay": float("inf"), "ncols": 100, "ascii": True}
        self._bar = tqdm(total=steps, bar_format=_FORMAT, leave=False, dynamic_ncols=self._is_terminal, **hidden)
        self._first_step, self._began, self._shown_at = 0, time.monotonic(), -float("inf")

    def on_step(self, progress: Progress) -> None:
        bar, now = self._bar, time.monotonic()
        step_seconds = (now - self._began) / max(progress.step - self._first_step if self._first_step else 1, 1)
        if not self._first_step:  # It includes planning, and so is left out of later estimates.
            self._first_step, self._began = progress.step, now
            if progress.step > 1:
                self._print(f"resumed after step {progress.step - 1}")
        speed, left = (
            self._tokens_per_step / step_seconds,
            bar.format_interval((bar.total - progress.step) * step_seconds),
        )
        bar.n = progress.step
        bar.set_postfix_str(f"loss {progress.train.loss:.3f}, {speed:.0f} tokens/s, {left} left", self._is_terminal)
        if not self._is_terminal and (now - self._shown_at > _SECONDS_PER_LINE or progress.step == bar.total):
            self._shown_at = now
            print(f"step {bar.n}/{bar.total}, {bar.postfix}", file=sys.stderr, flush=True)

    def on_epoch(self, progress: Progress) -> None:
        validation = f" val_loss={progress.validation.loss:.4f}" if progress.validation else ""
        self._print(f"epoch {progress.epoch}: train_loss={progress.train.loss:.4f}{validation}")

    def close(self) -> None:
        self._bar.close()

    def _print(self, line: str) -> None:
        if self._is_terminal:
            self._bar.clear()
        print(line, flush=True)
