"""Locks between threads and between processes, none of which a fork or a kill leaves held."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_POLL_S = 0.005
_keyed_locks: weakref.WeakSet[KeyedLock[Any]] = weakref.WeakSet()


def lock_across_fork() -> threading.Lock:
    """A new module-level lock that `fork` waits for, so that it never interrupts the short work inside."""
    lock = threading.Lock()
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_guard = lock_across_fork()


class KeyedLock(Generic[K]):
    """A reentrant lock for each key, which exists only while some thread wants it."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[K, threading.RLock] = weakref.WeakValueDictionary()
        _keyed_locks.add(self)

    def hold(self, key: K) -> threading.RLock:
        """The key's lock, for a `with` statement."""
        with _guard:
            return self._locks.setdefault(key, threading.RLock())


@contextlib.contextmanager
def file_lock(path: Path, timeout_s: float) -> Iterator[bool]:
    """Locks `path` against other processes. Yields False if another still held it after `timeout_s`.

    Where the file cannot be made or locked there is nobody to wait for, and it yields True. So it does
    in a thread that holds the lock already.
    """
    import filelock  # Slow to import, and a warm store takes no lock.

    with contextlib.ExitStack() as held:
        try:
            # The file stays, since a process that waits for it may have it open.
            lock = filelock.FileLock(path, is_singleton=True, preserve_lock_file=True)
            held.enter_context(lock.acquire(timeout_s, _POLL_S))
            is_free = True
        except (OSError, NotImplementedError) as error:
            is_free = not isinstance(error, filelock.Timeout)
        yield is_free


def is_locked(path: Path) -> bool:
    """Whether someone is inside `file_lock(path)` at this moment."""
    try:
        with _guard, path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _forget_parents_locks() -> None:
    for keyed in _keyed_locks:
        keyed._locks = weakref.WeakValueDictionary()


os.register_at_fork(after_in_child=_forget_parents_locks)
