"""Launches that are so plain that _fast_path.c can run them without Python's help."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from convengine.arrays import shortcuts
from convengine.dispatch.call_key import native
from convengine.ir.problem import Kind
from convengine.plugin_api.kernel import Operands
from convengine.runtimes import thread_count

_MAX_ROUTES = 4096  # A launch has one for each stream that it meets.


class Route(NamedTuple):
    """What `Launch.run` does on one stream. If a step before `run` fails, the call is left to it."""

    touches: tuple[Callable[[], object], ...]  # Keep the caches' order of use.
    is_ready: Callable[[], bool]
    new_result: Callable[[], Any]  # Gives an array with its address, or a bare one that `access` reads.
    new_scratch: Callable[[], Any] | None
    access: object
    bounds: tuple[tuple[int, int, int], ...]  # Each array's position and bytes, with the result's last.
    mark_written: Callable[[Any], None]
    packing_key: str | None
    order: tuple[int, ...]  # The position of each field of Operands, the packed weights' being 5.
    new_operands: Callable[[tuple[int, ...]], Operands]
    run: Callable[[Operands, int, int], None]


def _decline(kind: Kind, arrays: Sequence[Any], stream: object, options: object) -> None:
    return None


class Routes:
    """`follow` gives a call's result, or None, or raises what its kernel raised.

    Routes hold their kernels, so they are cleared whenever a launch may leave.
    """

    def __init__(self) -> None:
        self._routes: dict[bytes, Route] = {}
        self.clear = self._routes.clear
        self.follow: Callable[[Kind, Sequence[Any], object, object], Any] = (
            functools.partial(native.follow, shortcuts, thread_count, self._routes) if native else _decline
        )

    def learn(self, key: Hashable, stream: int, find: Callable[[], Route | None]) -> None:
        if not isinstance(key, bytes) or (name := key + struct.pack("P", stream)) in self._routes:
            return
        if len(self._routes) >= _MAX_ROUTES:
            self.clear()
        if route := find():
            self._routes[name] = route
