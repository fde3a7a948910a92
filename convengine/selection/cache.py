"""A lazy, bounded, thread-safe cache that makes each selection once."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

from convengine.selection.locks import KeyedLock, lock_across_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_Key = TypeVar("_Key", contravariant=True)

_evicting = lock_across_fork()


class Store(Protocol[_Key, V]):
    """Where selections outlive the process."""

    def get(self, key: _Key) -> V | None: ...

    def put(self, key: _Key, value: V) -> None: ...

    def claim(self, key: _Key) -> AbstractContextManager[object]:
        """Keeps other processes from selecting for `key` at the same time."""


def _always(_value: object) -> bool:
    return True


class SelectionCache(Generic[K, V]):
    """Keeps the `capacity` most recently used values in memory, in front of an optional store.

    None is not a value. A hit takes no lock, so it never waits for a selection.
    """

    def __init__(self, capacity: int = 1000, store: Store[K, V] | None = None) -> None:
        if capacity < 1:
            raise ValueError(f"capacity is {capacity}; expected at least 1")
        self._capacity = capacity
        self._store = store
        self._values: OrderedDict[K, V] = OrderedDict()
        self._selecting: KeyedLock[K] = KeyedLock()

    def __len__(self) -> int:
        return len(self._values)

    def keys(self) -> list[K]:
        """The keys in memory, the least recently used first."""
        while True:
            try:
                return list(self._values)
            except RuntimeError:  # Another thread changed the order meanwhile.
                continue

    def recall(self, key: K) -> V | None:
        """The value in memory, which now counts as the most recently used."""
        try:
            self._values.move_to_end(key)
            return self._values[key]
        except KeyError:
            return None

    def get(self, key: K, accept: Callable[[V], bool] = _always) -> V | None:
        """The value in memory, else the stored one. One that `accept` refuses is a miss."""
        remembered = self.recall(key)
        if remembered is not None and accept(remembered):
            return remembered
        stored = self._store.get(key) if self._store else None
        if stored is None or stored == remembered or not accept(stored):
            return None
        self._remember(key, stored)
        return stored

    def get_or_select(self, key: K, select: Callable[[], V], accept: Callable[[V], bool] = _always) -> V:
        """The value for `key`, from `select()` if there is none.

        Threads that want the same key wait for the first, as do processes that share the store. Only
        that key is locked, so `select` may use this cache for others. If it raises, nothing is kept.
        """
        value = self.recall(key)
        if value is not None and accept(value):
            return value
        with self._selecting.hold(key):
            value = self.get(key, accept)
            if value is not None:
                return value
            if self._store is None:
                value = select()
            else:
                with self._store.claim(key):
                    value = self.get(key, accept)
                    if value is None:
                        value = select()
                        self._store.put(key, value)
            self._remember(key, value)
            return value

    def discard(self, key: K) -> None:
        """Forgets the value in memory."""
        self._values.pop(key, None)

    def clear(self) -> None:
        """Forgets all values in memory."""
        self._values.clear()

    def _remember(self, key: K, value: V) -> None:
        with _evicting:
            self._values[key] = value
            self.recall(key)
            # Evicted values die after the lock is released: their finalizers may take time.
            evicted = [self._values.popitem(last=False) for _ in range(len(self._values) - self._capacity)]
        del evicted
