"""Whether an engine is warming up or serving, which decides if a call may wait for tuning."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from convengine.ir.problem import Problem
from convengine.planning.slices import Slicer


class Phase:
    """The state that an engine and its variants tune by. It is one for all threads."""

    def __init__(self) -> None:
        self.slicer = Slicer()
        self.warm_ups: list[object] = []  # One item for each block that is open, on any thread.
        self.watchers: list[Callable[[Problem], None]] = []  # Each is told of every problem that is tuned.
        self.is_serving = False  # The user's own warm-up has ended.

    @contextlib.contextmanager
    def warming_up(self, then_serves: bool) -> Iterator[None]:
        """A block in which calls tune at once."""
        self.warm_ups.append(None)
        try:
            yield
        finally:
            self.is_serving |= then_serves
            self.warm_ups.pop()
