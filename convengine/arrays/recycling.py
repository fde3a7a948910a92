"""Reuses large host buffers whose arrays have gone.

The C library gives such blocks back to the system, and faulting their pages in again can take longer than
the convolution that fills them.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

MIN_BYTES = 2**18
_CAPACITY_BYTES = 2**29  # Of all the buffers kept for reuse, whether or not they are in use.
_MAX_SHARED_BYTES = _CAPACITY_BYTES // 4


class BufferSource(NamedTuple):
    """How to allocate one library's host buffers, and to tell when one may be reused.

    `allocate(nbytes)` gives a buffer with its address, or raises MemoryError.
    """

    allocate: Callable[[int], tuple[Any, int]]
    is_unused: Callable[[Any], bool]  # By the library, once no Python object refers to it.
    is_intact: Callable[[Any, int, int], bool]  # Whether it is as good as new, at that address and size.


def _references(entry: tuple[Any, int]) -> int:
    return sys.getrefcount(entry[0])


_UNSHARED = _references((object(), 0))
_lock = threading.Lock()  # Never waited for, so neither a fork nor a signal's handler can deadlock on it.
# The buffers kept for reuse, by library and size. The dict and each list are in LRU order, oldest first.
_pool: dict[tuple[BufferSource, int], list[tuple[Any, int]]] = {}


def recycler(source: BufferSource, nbytes: int) -> Callable[[], tuple[Any, int]]:
    """A function that gives a buffer of `nbytes` with its address, reusing an earlier one if it is free.

    Its first buffer is not kept for reuse, so that tuning and single calls leave nothing behind.
    """
    uses = itertools.count()
    return lambda: (_recycle if next(uses) else _allocate)(source, nbytes)


def shared_size(nbytes: int) -> int:
    """The size of a buffer that holds `nbytes` of scratch, and that the scratch of many layers shares."""
    rounded = 1 << (nbytes - 1).bit_length()
    return rounded if rounded <= _MAX_SHARED_BYTES else nbytes


def one_off_allocator(source: BufferSource, nbytes: int, private: bool) -> Callable[[], tuple[Any, int]]:
    """Like `recycler`, for a size that may never come again, whose own buffers would only clog the pool.

    Scratch takes a buffer that many sizes share. A result cannot, since saving it would save all of that.
    """
    if private and MIN_BYTES <= shared_size(nbytes) <= _MAX_SHARED_BYTES:
        return functools.partial(_recycle, source, shared_size(nbytes))
    return functools.partial(_allocate, source, nbytes)


def _recycle(source: BufferSource, nbytes: int) -> tuple[Any, int]:
    if not (nbytes <= _CAPACITY_BYTES and _lock.acquire(blocking=False)):
        return _allocate(source, nbytes)
    try:
        return _take(source, nbytes)
    finally:
        _lock.release()


def forget_buffers() -> None:
    """Stops keeping buffers for reuse, so that each is freed with its last array."""
    if _lock.acquire(blocking=False):
        _pool.clear()
        _lock.release()


def _allocate(source: BufferSource, nbytes: int) -> tuple[Any, int]:
    try:
        return source.allocate(nbytes)
    except MemoryError:
        forget_buffers()
        return source.allocate(nbytes)


def _take(source: BufferSource, nbytes: int) -> tuple[Any, int]:
    entries = _pool[source, nbytes] = _pool.pop((source, nbytes), [])
    for index in reversed(range(len(entries))):
        entry = entries[index]
        if _references(entry) == _UNSHARED and source.is_unused(entry[0]):
            del entries[index]
            if source.is_intact(*entry, nbytes):
                entries.append(entry)
                return entry[0], entry[1]  # A new pair, whose reference marks the buffer as taken.
    try:
        buffer, address = source.allocate(nbytes)
    except MemoryError:
        _pool.clear()
        return source.allocate(nbytes)
    entries.append((buffer, address))
    excess = sum(size * len(each) for (_, size), each in _pool.items()) - _CAPACITY_BYTES
    while excess > 0:
        oldest = next(iter(_pool))
        excess -= oldest[1] * len(_pool[oldest][:1])
        del _pool[oldest][:1]
        if not _pool[oldest]:
            del _pool[oldest]
    return buffer, address
