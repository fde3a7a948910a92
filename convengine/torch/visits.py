"""The record of what one call of a frozen or compiled model ran."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from convengine.torch.capture.folded import Folded


class Visit(NamedTuple):
    """One run of a captured graph."""

    folded: Folded | None
    obstacle: str  # Why nothing is folded.
    end: str  # The cause of a graph break.
    time_s: float
    has_prepared: bool  # The time includes folding.


class Trip(NamedTuple):
    """One call of a model."""

    visits: list[Visit]
    obstacle: str  # Why nothing was captured.
    time_s: float


visits: ContextVar[list[Visit] | None] = ContextVar("visits", default=None)
# Whether a frozen model has left its caller's inference mode.
is_inferring = ContextVar("is_inferring", default=False)


@contextlib.contextmanager
def recording() -> Iterator[list[Visit]]:
    """Collects the visits of a block, in which all that Dynamo captures must be for convengine."""
    seen: list[Visit] = []
    token = visits.set(seen)
    try:
        yield seen
    finally:
        visits.reset(token)


def is_recording() -> bool:
    """Whether this thread is in such a block."""
    return visits.get() is not None


vars(is_recording)["_dynamo_marked_constant"] = True  # As in handbacks.py.
