"""Finds the fastest of several alternatives with few measurements."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator, Hashable, Mapping
from typing import Generic, TypeAlias, TypeVar

T = TypeVar("T", bound=Hashable)
R = TypeVar("R")
# Work that may be paused wherever it yields, and that returns a result.
Steps: TypeAlias = Generator[None, None, R]

_SAMPLE_S = 4e-4  # Quicker calls are repeated, so that a sample is long beside the clock's cost.
_MAX_CALLS = 40
_AGREEMENT = 1.5
# An entrant leaves when it is this many times slower than the leader, after each further round.
_MARGINS = (1.7, 1.3, 1.15, 1.07, 1.0)


def complete(steps: Steps[R]) -> R:
    """Takes all the steps without a pause, and returns their result."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: R = end.value
        return result


def calls_in_a_sample(call_s: float) -> int:
    """How many calls of `call_s` seconds each to time together as one sample."""
    return min(math.ceil(_SAMPLE_S / max(call_s, 1e-9)), _MAX_CALLS)


class Race(Generic[T]):
    """Times entrants in interleaved rounds, and drops the slow ones early.

    `measure(entrant, calls)` gives the seconds that so many calls take back to back, or None if the
    entrant failed. Noise only ever adds time, so an entrant's time is its best. A lone entrant is
    never measured, and a tie goes to the earlier one.
    """

    def __init__(
        self, measure: Callable[[T, int], float | None], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._measure = measure
        self._clock = clock
        self._running: list[T] = []
        self.times_s: dict[T, float] = {}
        self._failed: set[T] = set()
        self._entered: list[T] = []
        self._first_runs_s: dict[T, float] = {}

    def enter(self, entrant: T, sample_s: float | None = None) -> None:
        """Adds an entrant and, unless it is alone or comes with one, takes its first sample."""
        self._entered.append(entrant)
        self._running.append(entrant)
        if sample_s is not None:
            self.times_s[entrant] = sample_s
        for unmeasured in [other for other in self._running if other not in self.times_s]:
            if len(self._running) > 1:
                self._sample(unmeasured)

    def _enter_after(self, entrant: T, first_run_s: float) -> None:
        """What `enter` does, for an entrant that has run once. That may have included starting up."""
        self._first_runs_s[entrant] = first_run_s
        self.enter(entrant)

    def leader_s(self) -> float:
        """The best time so far. If a lone entrant has not been measured yet, this measures it."""
        for unmeasured in [entrant for entrant in self._running if entrant not in self.times_s]:
            self._sample(unmeasured)
        return min(self.times_s.values(), default=math.inf)

    def finish(self, deadline: float = math.inf) -> T | None:
        """Runs rounds until one entrant is left or `clock()` reaches `deadline`, and returns the fastest.

        It returns None if all failed.
        """
        return complete(self._finishing(deadline))

    def _finishing(self, deadline: float) -> Steps[T | None]:
        """What `finish` does, with a pause before each sample."""
        for margin in _MARGINS:
            limit_s = margin * min((self.times_s.get(e, math.inf) for e in self._running), default=0)
            self._running = [e for e in self._running if self.times_s.get(e, 0) <= limit_s]
            if len(self._running) < 2 or margin == 1:
                break
            for entrant in list(self._running):
                if self._clock() < deadline:
                    yield
                    self._sample(entrant)
        sound = [entrant for entrant in self._entered if entrant not in self._failed]
        if len(self._entered) == 1:
            self.times_s.clear()
        return min(sound, key=lambda entrant: self.times_s.get(entrant, math.inf), default=None)

    def _sample(self, entrant: T) -> None:
        known_s = self.times_s.get(entrant)
        calls = 1 if known_s is None else calls_in_a_sample(known_s)
        elapsed_s = self._measure(entrant, calls)
        if elapsed_s is None:
            self._failed.add(entrant)
            self._running.remove(entrant)
            self.times_s.pop(entrant, None)
            return
        self.times_s[entrant] = min(elapsed_s / calls, math.inf if known_s is None else known_s)
        # One short call is too noisy to be dropped on, unless an earlier one bears it out.
        is_borne_out = _SAMPLE_S < elapsed_s <= self._first_runs_s.get(entrant, 0) < _AGREEMENT * elapsed_s
        if known_s is None and elapsed_s < 10 * _SAMPLE_S and not is_borne_out:
            self._sample(entrant)


def fastest(functions: Mapping[T, Callable[[], object]], budget_s: float = math.inf) -> T:
    """The key of the function that takes the least time. Each must finish its work before it returns."""

    def measure(key: T, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            functions[key]()
        return time.perf_counter() - start

    deadline = time.perf_counter() + budget_s
    race = Race(measure)
    for number, key in enumerate(functions):
        if number == 0 or time.perf_counter() < deadline:
            race.enter(key)
    winner = race.finish(deadline)
    if winner is None:
        raise ValueError("functions is empty; expected at least one")
    return winner
