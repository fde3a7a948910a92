"""The clock that a tuning budget runs on. It leaves out what a process pays only once."""

from __future__ import annotations

import contextlib
import resource
import time
from collections.abc import Iterator

from convengine.selection.tuner import R, Steps


def _disk_reads() -> int:
    """How often the process has waited for a page from disk, as it does for code that has not run lately."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt


class BudgetClock:
    """The clock of one search, which leaves out loading libraries and each kernel's first run.

    Otherwise a machine that has just started would try fewer candidates, and store the choice for good.
    `done` holds the steps that the engine has taken before, and gains those that it takes now.
    """

    def __init__(self, done: set[str]) -> None:
        self._done = done
        self._refunded_s = 0.0
        self._steps_begun = 0

    def now(self) -> float:
        """The time in seconds, less all that has been refunded."""
        return time.perf_counter() - self._refunded_s

    def refund(self, seconds: float) -> None:
        """Takes time that has passed off the clock, so that it does not count against the budget."""
        self._refunded_s += seconds

    def pausing(self, steps: Steps[R]) -> Steps[R]:
        """The same steps, with the time between them refunded."""
        try:
            while True:
                next(steps)
                paused = time.perf_counter()
                yield
                self.refund(time.perf_counter() - paused)
        except StopIteration as end:
            result: R = end.value
            return result

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Refunds the time of the block if that may have loaded a library.

        That is assumed of the first block of each name, and of any that reads from disk. A block with other
        steps inside it is not refunded itself: only those are.
        """
        self._steps_begun += 1
        number, start, reads = self._steps_begun, self.now(), _disk_reads()
        try:
            yield
        finally:
            if number == self._steps_begun and (name not in self._done or _disk_reads() > reads):
                self.refund(self.now() - start)
            self._done.add(name)
