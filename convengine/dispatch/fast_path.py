"""Launches that are so plain that _fast_path.c can run them without Python's help."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from convengine.arrays import shortcuts
from convengine.dispatch.call_key import extension
from convengine.executor import Native
from convengine.ir.problem import Kind
from convengine.runtimes import thread_count

_MAX_FAST_PATHS = 4096  # A launch has one for each stream that it meets.


class FastPath(NamedTuple):
    """What `Launch.run` does on one stream. If anything before the kernel fails, the call is left to that."""

    lru_updates: tuple[Callable[[], object], ...]
    is_ready: Callable[[], bool]
    new_result: Callable[[], Any]  # Gives an array with its address, or a bare one that `access` reads.
    new_scratch: Callable[[], Any] | None
    access: object
    mark_written: Callable[[Any], None]
    packing_key: str | None
    numbers: bytes
    steps: Native  # Keeps alive what `numbers` points to.


def pack_numbers(steps: Native, order: Sequence[int], bounds: Sequence[tuple[int, int, int]]) -> bytes:
    """The Numbers of _fast_path.c."""
    integers = *order, len(bounds), *itertools.chain.from_iterable(bounds)
    return struct.pack(f"2P{len(integers)}q", steps.function, steps.context, *integers)


def _decline(kind: Kind, arrays: Sequence[Any], stream: object, options: object) -> None:
    return None


class FastPaths:
    """A dispatcher's fast paths. `call` gives a call's result, or None, or raises what its kernel raised.

    They hold their kernels, so they are cleared whenever a launch may leave.
    """

    def __init__(self) -> None:
        self._paths: dict[bytes, FastPath] = {}
        self.clear = self._paths.clear
        self.call: Callable[[Kind, Sequence[Any], object, object], Any] = (
            functools.partial(extension.call, shortcuts, thread_count, self._paths) if extension else _decline
        )

    def add(self, key: Hashable, stream: int, make: Callable[[], FastPath | None]) -> None:
        """Adds what `make` gives for calls with that key, unless it is there or C cannot make the key."""
        if not isinstance(key, bytes) or (name := key + struct.pack("P", stream)) in self._paths:
            return
        if len(self._paths) >= _MAX_FAST_PATHS:
            self.clear()
        if path := make():
            self._paths[name] = path
