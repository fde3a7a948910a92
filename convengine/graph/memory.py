"""The arenas of a graph's runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from convengine.arrays import adapters
from convengine.dispatch.workspace import Allocator, scratch_factory
from convengine.ir.tensor import align_scratch
from convengine.runtimes import runtime_for


class ArenaPool:
    """Keeps an arena for each thread that has run at once, as large as the largest size has needed.

    An engine's allocator, if it has one, is asked in each run instead.
    """

    def __init__(self, allocator: Allocator | None) -> None:
        self._allocator = allocator
        self._idle: list[tuple[int, object, int]] = []  # The size, owner and address of each.

    @contextlib.contextmanager
    def lend(self, nbytes: int) -> Iterator[int]:
        """The address of that many bytes, which no other run uses during the block."""
        try:
            size, owner, address = self._idle.pop()
        except IndexError:
            size = -1
        if size < nbytes:
            size, owner = nbytes, None
            runtime_for("cpu").require_free(nbytes)
            owner, address = scratch_factory(nbytes, adapters[np.ndarray], self._allocator, "cpu")(0)
        try:
            yield align_scratch(address)
        finally:
            if self._allocator is None:
                self._idle.append((size, owner, address))
