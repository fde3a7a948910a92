"""The arenas of a graph's runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from convengine.arrays import ArrayAdapter, adapters
from convengine.dispatch.streams import hold_producers
from convengine.dispatch.workspace import Allocator, scratch_factory
from convengine.ir.tensor import align_scratch
from convengine.runtimes import Runtime
from convengine.runtimes.base import StreamOrdered


class ArenaPool:
    """On a CPU, it keeps an arena for each thread that has run at once, as large as any size has needed.

    On a GPU, each run takes one from its arrays' library, on its own stream. An engine's allocator, if it has
    one, is asked in each run instead.
    """

    def __init__(self, allocator: Allocator | None) -> None:
        self._allocator = allocator
        self._idle: list[tuple[int, object, int]] = []  # The size, owner and address of each.

    @contextlib.contextmanager
    def lend(self, nbytes: int, runtime: Runtime, adapter: ArrayAdapter, stream: int) -> Iterator[int]:
        """The address of that many bytes, which no other run uses during the block's work."""
        try:
            size, owner, address = self._idle.pop()
        except IndexError:
            size = -1
        if size < nbytes:
            size, owner = nbytes, None
            runtime.require_free(nbytes)
            owner, address = scratch_factory(nbytes, adapter, self._allocator, runtime.device)(stream)
        try:
            yield align_scratch(address)
        finally:
            if runtime.device == "cpu":
                self._idle += [(size, owner, address)] * (self._allocator is None)
            elif not isinstance(owner, StreamOrdered) and not (
                adapters[type(owner)] is adapter and adapter.orders_reuse
            ):
                hold_producers(runtime, [owner], stream)
                runtime.keep(owner, stream)
