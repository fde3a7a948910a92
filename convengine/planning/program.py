"""A problem with its kernel, and for how long that kernel serves."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from typing import Self

from convengine.ir.problem import Problem
from convengine.planning.offers import Built
from convengine.planning.records import Selection
from convengine.runtimes import Runtime


class Origin(StrEnum):
    """Where a program's kernel came from."""

    TUNED = "tuned by this engine"
    RECALLED = "recalled from the cache"
    BORROWED = "borrowed from a similar problem"
    RANKED = "taken by rank, without timing"
    TRIVIAL = "there is nothing to multiply"


class Status(Enum):
    """Whether a program is to be replaced. Only the program's own methods change it."""

    SETTLED = auto()  # It serves for good.
    INTERIM = auto()  # It is borrowed or provisional, and serves some more calls.
    DUE = auto()  # It has served those. The next call replaces it, unless a graph is being captured.
    FAILED = auto()  # Its kernel raised, or its scratch could not be had. It serves no more calls.


@dataclass(eq=False)
class Program:
    """A problem with its built kernel, where that came from, and whether it is to be replaced."""

    problem: Problem
    runtime: Runtime
    built: Built
    origin: Origin
    selection: Selection | None = None
    key: str = ""
    retries: int = 0  # How many provisional programs came before it.
    _status: Status = field(default=Status.SETTLED, init=False)
    _calls_to_serve: int = field(default=0, init=False)

    @property
    def status(self) -> Status:
        """Whether the program serves for good, or is to be replaced."""
        return self._status

    def replace_at_call(self, number: int) -> Self:
        """Marks a new program as interim: it serves the calls before call `number`, which replaces it."""
        self._status, self._calls_to_serve = Status.INTERIM, number - 1
        return self

    def count_call(self) -> None:
        """Counts one call, which brings an interim program nearer to its replacement."""
        if self._status is Status.INTERIM:
            self._calls_to_serve -= 1
            if self._calls_to_serve <= 0:
                self._status = Status.DUE

    def fail(self) -> None:
        """Withdraws the program from all further calls."""
        self._status = Status.FAILED

    def may_serve(self, stream: int) -> bool:
        """Whether the program may take one more call on `stream`."""
        if self._status is Status.DUE:
            return self.runtime.is_capturing(stream)
        return self._status is not Status.FAILED
