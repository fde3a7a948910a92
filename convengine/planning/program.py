"""A problem with its kernel, and for how long that kernel serves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Self

from convengine.ir.problem import Problem
from convengine.planning.offers import Built
from convengine.planning.records import Selection
from convengine.runtimes import Runtime

CALLS_BEFORE_TUNING = 100


class Origin(StrEnum):
    """Where a program's kernel came from."""

    TUNED = "tuned by this engine"
    RETUNED = "tuned again, since its first timings were noisy"
    RECALLED = "recalled from the cache"
    BORROWED = "borrowed from a similar problem"
    RANKED = "taken by rank, without timing"
    TRIVIAL = "there is nothing to multiply"


class Status(Enum):
    """Whether a program is to be replaced. Only the program's own methods change it."""

    SETTLED = auto()  # It serves for good, or at least for very many calls.
    INTERIM = auto()  # It is a stand-in or provisional, and serves some more calls.
    RECURRING = auto()  # It is a stand-in that has served those. It goes on while its problem is tuned.
    DUE = auto()  # The next call replaces it, unless a graph is being captured.
    FAILED = auto()  # Its kernel raised, or its scratch could not be had. It serves no more calls.


@dataclass(eq=False, slots=True, weakref_slot=True)
class Program:
    """A problem with its built kernel, where that came from, and whether it is to be replaced."""

    problem: Problem
    runtime: Runtime
    built: Built
    origin: Origin
    selection: Selection | None = None
    key: str = ""
    retries: int = 0  # How many provisional or noisy programs came before it.
    is_stand_in: bool = False  # It serves in place of a kernel that is tuned for the problem.
    outclassed: frozenset[str] = frozenset()  # The algorithms that such a tuning need not time.
    countdown: Iterator[int] | None = field(default=None, init=False)  # Of a settled one's calls.
    _successor: Program | None = field(default=None, init=False)
    _status: Status = field(default=Status.SETTLED, init=False)
    _calls_to_serve: int = field(default=0, init=False)

    @property
    def status(self) -> Status:
        """Whether the program serves for good, or is to be replaced."""
        return Status.DUE if self._successor and self._status is not Status.FAILED else self._status

    def replace_at_call(self, number: int) -> Self:
        """Marks a program as interim: it serves the calls before call `number`.

        That call replaces it or, for a stand-in, starts to tune its problem.
        """
        self._status, self._calls_to_serve, self.countdown = Status.INTERIM, number - 1, None
        return self

    def doubt_after(self, calls: int) -> None:
        """Has a settled program become a stand-in after that many calls, which may take the fast path."""
        self.countdown = iter(range(calls))

    def count_call(self) -> None:
        """Counts one call, which brings the program nearer to its replacement."""
        if (countdown := self.countdown) and next(countdown, None) is None:
            self.is_stand_in = True
            self.replace_at_call(CALLS_BEFORE_TUNING)
        if self._status is Status.INTERIM:
            self._calls_to_serve -= 1
            if self._calls_to_serve <= 0:
                self._status = Status.RECURRING if self.is_stand_in else Status.DUE

    def give_way(self, successor: Program) -> None:
        """Has the next call take `successor`, which this program keeps alive until then."""
        self._successor, self.countdown = successor, None

    def fail(self) -> None:
        """Withdraws the program from all further calls."""
        self._status = Status.FAILED
