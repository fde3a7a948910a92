"""The fast path: launches that are simple enough for _fast_path.c to run on its own."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from convengine.arrays import fast_readers
from convengine.dispatch.call_key import extension
from convengine.dispatch.repeat import Repeat
from convengine.executor import Native
from convengine.ir.problem import Kind
from convengine.runtimes import thread_count

_MAX_FAST_PATHS = 2**16  # A launch has one for each stream that it meets.


class FastPath(NamedTuple):
    """All that _fast_path.c needs to do the work of `Launch.run` on one stream.

    If anything fails before the kernel runs, the call is left to `Launch.run`.
    """

    lru_updates: tuple[Callable[[], object], ...]
    is_ready: Callable[[], bool]
    new_result: Callable[[], Any]  # Gives an array with its address, or a bare one that `access` reads.
    new_scratch: Callable[[], Any] | None
    access: object
    mark_written: Callable[[Any], None]
    packing_key: int | None
    binding: bytes
    steps: Native  # Keeps alive what `binding` points to.
    packed_form: object  # Keeps the packed weights alive.


def pack_binding(steps: Native, order: Sequence[int], bounds: Sequence[tuple[int, int, int]]) -> bytes:
    """The bytes of _fast_path.c's `Binding`: the kernel, its operands' order and their byte ranges."""
    integers = *order, len(bounds), *itertools.chain.from_iterable(bounds)
    return struct.pack(f"2P{len(integers)}q", steps.function, steps.context, *integers)


def _decline(kind: Kind, arrays: Sequence[Any], stream: object, options: object) -> None:
    return None


class FastPaths:
    """A dispatcher's fast paths, by call key and stream.

    `call` runs a call and returns its result, or returns None if it declines the call, or raises what the
    kernel raised. Fast paths keep their kernels alive, so they must be discarded with their launches.
    """

    def __init__(self) -> None:
        self._paths: dict[bytes, FastPath] = {}
        # By call key and stream. They leave with their launches too.
        self.repeats: dict[Hashable, dict[int, Repeat | None]] = {}
        self._names: dict[Hashable, list[bytes]] = {}
        self.call: Callable[[Kind, Sequence[Any], object, object], Any] = (
            functools.partial(extension.call, fast_readers, thread_count, self._paths)
            if extension
            else _decline
        )

    def add(self, key: Hashable, stream: int, make: Callable[[], FastPath | None]) -> None:
        """Adds the fast path that `make` gives, unless there is one already or the key was not made in C."""
        if not isinstance(key, bytes) or (name := key + struct.pack("P", stream)) in self._paths:
            return
        if len(self._paths) >= _MAX_FAST_PATHS:
            self.clear()
        if path := make():
            self._paths[name] = path
            self._names.setdefault(key, []).append(name)

    def discard(self, key: Hashable) -> None:
        """Drops the fast paths of a call key, for all streams."""
        self.repeats.pop(key, None)
        for name in self._names.pop(key, ()):
            self._paths.pop(name, None)

    def clear(self) -> None:
        """Drops all the fast paths."""
        self._paths.clear()
        self._names.clear()
        self.repeats.clear()
