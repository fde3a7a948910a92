"""Locks between threads and between processes, none of which a fork or a kill leaves held."""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)

_POLL_S = 0.005
_keyed_locks: weakref.WeakSet[KeyedLock[Any]] = weakref.WeakSet()
_open_lock_files: dict[int, tuple[Path, int]] = {}  # By descriptor: the path, and the thread that has it.


def lock_across_fork() -> threading.Lock:
    """A module's lock for short work that must not be cut in two by a fork, which waits for it."""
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
    holder = path, threading.get_ident()
    if holder in list(_open_lock_files.values()):
        yield True
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _guard:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            _open_lock_files[descriptor] = holder
    except OSError:
        descriptor = None
    try:
        yield descriptor is None or _wait_for(descriptor, timeout_s)
    finally:
        with _guard:
            if descriptor in _open_lock_files:
                del _open_lock_files[descriptor]
                os.close(descriptor)


def is_locked(path: Path) -> bool:
    """Whether someone is inside `file_lock(path)` at this moment."""
    try:
        with _guard, path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _wait_for(descriptor: int, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)
        except OSError:  # The file system has no locks.
            return True
        else:
            return True


def _forget_parents_locks() -> None:
    for keyed in _keyed_locks:
        keyed._locks = weakref.WeakValueDictionary()
    while _open_lock_files:
        os.close(_open_lock_files.popitem()[0])


os.register_at_fork(after_in_child=_forget_parents_locks)
