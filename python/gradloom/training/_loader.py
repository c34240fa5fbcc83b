"""Loading batches on threads while the step runs."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, TypeVar

T = TypeVar("T")


class Loader:
    """Without workers it runs each job in the caller's thread, when its result is wanted."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._pool: futures.Executor | None = None
        self._pending: deque[futures.Future[Any]] = deque()

    def results(self, jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
        """In order. A job's exception comes in the place of its result."""
        return self._ahead(jobs) if self.workers else map(operator.call, jobs)

    def wait(self) -> None:
        """Afterwards no job runs until the next result is taken."""
        futures.wait(self._pending)

    def stop(self) -> None:
        """Ends the threads, once the jobs that have begun are done."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = None
        self._pending.clear()

    def _ahead(self, jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
        self._pool = futures.ThreadPoolExecutor(self.workers, "gradloom-loader")
        for job in jobs:
            self._pending.append(self._pool.submit(job))
            if len(self._pending) > self.workers + 1:  # One to spare evens out a slow read.
                yield self._pending.popleft().result()
        while self._pending:
            yield self._pending.popleft().result()
