"""The records of a contest's results. These are stored as JSON, and validated whenever they are read."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import pydantic

CHAIN = " > "  # Joins a rewrite's name to that of the kernel inside it.
# Validation stops at the first error, since a million errors would take far more memory than their file.
_FAIL_FAST = pydantic.FailFast()


class Record(pydantic.BaseModel):
    """The base of what is stored: a frozen pydantic model whose numbers are finite."""

    model_config = pydantic.ConfigDict(frozen=True, allow_inf_nan=False)


class Choice(Record):
    """Names a backend's candidate, or a rewrite's with a choice for each of its inner problems.

    It only ever picks among what is on offer, so nothing that was stored reaches a backend.
    """

    candidate: str
    backend: str | None = None
    inner: Annotated[tuple[Choice, ...], _FAIL_FAST] = ()

    @property
    def label(self) -> str:
        """The candidate's name, after "backend:" unless it is a rewrite's."""
        return f"{self.backend}:{self.candidate}" if self.backend else self.candidate

    @property
    def chain(self) -> tuple[Choice, ...]:
        """The rewrites from the outside in, then the kernel of the first inner problem."""
        return (self, *self.inner[0].chain) if self.inner else (self,)

    @property
    def leaf(self) -> Choice:
        """The backend's candidate inside all the rewrites."""
        return self.chain[-1]

    @property
    def name(self) -> str:
        """The labels of the whole `chain`, joined by " > "."""
        return CHAIN.join(link.label for link in self.chain)

    @property
    def backends(self) -> set[str]:
        """The names of all the backends that it uses, in any inner problem."""
        return {self.backend} if self.backend else set().union(*(choice.backends for choice in self.inner))


class Outcome(StrEnum):
    """How a candidate's trial ended."""

    WON = "won"
    SLOWER = "slower"
    SKIPPED = "skipped"  # The budget ran out, or an earlier candidate was taken untimed.
    DECLINED = "declined"
    FORBIDDEN = "forbidden"  # By the config.
    OVER_LIMIT = "over limit"
    OUT_OF_MEMORY = "out of memory"
    FAILED = "failed"
    WRONG = "wrong"


class Trial(Record):
    """How one candidate fared. A rewrite's time includes its copies; those of its `inner` trials do not."""

    name: str
    backend: str | None = None
    outcome: Outcome
    reason: str = ""
    time_s: float | None = None
    workspace_bytes: Annotated[int, pydantic.Field(ge=0, lt=2**128)] | None = None
    error: float | None = None
    inner: Annotated[tuple[Trial, ...], _FAIL_FAST] = ()


class Selection(Record):
    """The stored result of selecting for one problem: the winner, and every candidate's trial."""

    problem: str  # The one that was verified, with its scales.
    choice: Choice
    fingerprints: dict[str, str]  # Of every competitor.
    leak_free: Choice | None = None  # What one-off shapes borrow, if not `choice`.
    fallback: bool = False  # No first-tier candidate worked.
    budget_s: float | None = None  # The tuning budget, if a larger one could try more.
    trials: Annotated[tuple[Trial, ...], _FAIL_FAST] = ()
    noisy: bool = False  # Other work competed for the device while it was timed.
    timed: bool = pydantic.Field(default=True, exclude=True)  # All that are stored were.
    # Made while memory was short, a backend was failing or the device was busy, so it is never stored.
    provisional: bool = pydantic.Field(default=False, exclude=True)

    @property
    def winner(self) -> Trial | None:
        """The trial of the candidate that won."""
        return next((trial for trial in self.trials if trial.outcome is Outcome.WON), None)

    @property
    def time_s(self) -> float:
        """The winner's time, or 0 if it was not timed."""
        winner = self.winner
        return (winner and winner.time_s) or 0


def flatten(trials: tuple[Trial, ...], depth: int = 0) -> list[tuple[int, Trial]]:
    """Every trial with its depth, each rewrite followed by its inner ones."""
    return [row for trial in trials for row in [(depth, trial), *flatten(trial.inner, depth + 1)]]
