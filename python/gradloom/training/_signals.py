"""Holding back Ctrl-C and SIGTERM until a checkpoint is saved."""

from __future__ import annotations

import signal
import threading
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class HeldSignals:
    """Inside `with`, a signal is only noted in `received`. On the way out, its usual handler gets it."""

    def __init__(self, is_wanted: bool) -> None:
        self.received: set[int] = set()
        self._is_wanted = is_wanted and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> HeldSignals:
        for number in SIGNALS if self._is_wanted else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, lambda received, frame: self.received.add(received))
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.received and kind is None:
            signal.raise_signal(max(self.received))
