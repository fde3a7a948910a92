"""The work of a contest that other threads can do on a GPU's host: listing candidates and building them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from convengine._support import workers
from convengine.runtimes import Runtime
from convengine.selection.tuner import Steps

T = TypeVar("T")

_STEP_S = 0.001  # How long one step waits for a worker.


class Errands:
    """Runs a contest's tasks ahead of their turn, side by side.

    If the contest is `sliced` over a server's calls, no task runs on the caller's thread. On a device that
    compiles nothing, all do, since a worker would take a core from the kernels.
    """

    def __init__(self, runtime: Runtime, sliced: bool) -> None:
        self._runtime = runtime
        self._sliced = sliced
        self._started: dict[Hashable, Future[Any]] = {}

    def start(self, key: Hashable, task: Callable[[], object]) -> None:
        """Hands a task to a worker, if the device compiles."""

        def run() -> object:
            with self._runtime.helping():
                return task()

        if self._runtime.compiles and key not in self._started and (future := workers.start(run)):
            self._started[key] = future

    def is_pending(self, key: Hashable) -> bool:
        """Whether a worker has the task, and has not finished it."""
        return key in self._started and not self._started[key].done()

    def is_done(self, key: Hashable) -> bool:
        """Whether a worker has finished the task."""
        return key in self._started and self._started[key].done()

    def result(self, key: Hashable, task: Callable[[], T]) -> Steps[T]:
        """What the task gives or raises, whether it has been started under `key` or not."""
        if self._sliced:
            self.start(key, task)
        if (future := self._started.pop(key, None)) is None or (not self._sliced and future.cancel()):
            return task()
        while not wait([future], _STEP_S if self._sliced else None).done:
            yield
        result: T = future.result()
        return result

    def cancel(self) -> None:
        """Drops the tasks whose results nobody has asked for."""
        while self._started:
            self._started.popitem()[1].cancel()
