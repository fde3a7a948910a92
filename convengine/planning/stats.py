"""The counts that `Engine.stats` gives."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass
from typing import Any

from convengine._support.locks import lock_across_fork

log = logging.getLogger("convengine")

_counting = lock_across_fork()


@dataclass(frozen=True)
class Stats:
    """Counts of how callers' problems got their kernels, and of what took a slower path.

    Warm calls count nothing.
    """

    tunings: int = 0
    recalls: int = 0
    borrowings: int = 0
    rankings: int = 0
    failures: int = 0  # Kernels that raised after they had won.
    tuning_s: float = 0.0
    handbacks: int = 0  # Calls that a front end left to its framework's own convolution.
    realignments: int = 0  # Problems whose every call copies an operand to an aligned address.
    retunings: int = 0  # Problems that were tuned again, since their first timings were noisy.
    rebuilds: int = 0  # Calls whose plan had been evicted, and was built again.
    unfused: int = 0  # Frozen or compiled parts of PyTorch models that took a slower way.
    dequantized: int = 0  # Layers of quantized networks that run in floats.


class Counters:
    """Keeps an engine's Stats up to date. The engine's variants add to the same one."""

    def __init__(self) -> None:
        self._totals: dict[str, Any] = asdict(Stats())
        self._logged: set[str] = set()

    @property
    def stats(self) -> Stats:
        """The counts so far."""
        return Stats(**self._totals)

    def __getitem__(self, name: str) -> Any:
        return self._totals[name]

    def add(self, **increments: float) -> None:
        """Adds to the named fields of the stats, from any thread."""
        with _counting:
            for name, more in increments.items():
                self._totals[name] += more

    def count_fallback(self, counter: str, message: str) -> None:
        """Adds one to `counter`, and logs `message` the first time, so that must not vary with the shapes."""
        self.add(**{counter: 1})
        with _counting:
            is_new = message not in self._logged
            self._logged.add(message)
        if is_new:
            log.warning("%s. stats().%s counts these", message, counter)
