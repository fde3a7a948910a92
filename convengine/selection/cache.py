"""A lazy, bounded, thread-safe cache that makes each selection once."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Generic, Protocol, TypeVar

from convengine._support.locks import KeyedLock, lock_across_fork

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_Key = TypeVar("_Key", contravariant=True)

_changing = lock_across_fork()


class Store(Protocol[_Key, V]):
    """Persistent storage behind a SelectionCache, where selections outlive the process."""

    def get(self, key: _Key) -> V | None:
        """The stored value for `key`, or None."""

    def put(self, key: _Key, value: V) -> None:
        """Stores `value` under `key`."""

    def claim(self, key: _Key) -> AbstractContextManager[object]:
        """Keeps other processes from selecting for `key` at the same time."""


class _Entry(Generic[V]):
    """A cached value, hashed by identity so that a hit hashes and compares its key only once."""

    __slots__ = "value", "weight"

    def __init__(self, value: V, weight: int) -> None:
        self.value = value
        self.weight = weight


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
        self._weight = 0
        self._store = store
        self._entries: dict[K, _Entry[V]] = {}
        self._by_use: OrderedDict[_Entry[V], K] = OrderedDict()
        self._selecting: KeyedLock[K] = KeyedLock()

    def __len__(self) -> int:
        return len(self._entries)

    def keys(self) -> list[K]:
        """The keys in memory, the least recently used first."""
        while True:
            try:
                return list(self._by_use.values())
            except RuntimeError:  # Another thread changed the order meanwhile.
                continue

    def recall(self, key: K) -> V | None:
        """The value in memory, which now counts as the most recently used."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        try:  # noqa: SIM105 - suppress would double the cost of a hit.
            self._by_use.move_to_end(entry)
        except KeyError:  # It is being added or evicted.
            pass
        return entry.value

    def _lru_updates(self, key: K) -> tuple[Callable[[], None], ...]:
        """Functions that mark `key` as just used, as `recall` does, but without the lookup.

        They raise once the value has been evicted.
        """
        entry = self._entries.get(key)
        return (functools.partial(self._by_use.move_to_end, entry),) if entry else ()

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

    def clear(self) -> None:
        """Forgets all values in memory."""
        with _changing:
            forgotten, self._entries, self._by_use = self._entries, {}, OrderedDict()
            self._weight = 0
        del forgotten

    def _weigh(self, value: V) -> int:
        """How much of the capacity a value takes. The newest stays, even if that is more than all of it."""
        return 1

    def _drop(self, key: K) -> None:
        """Is told of each key whose value has been evicted or replaced."""

    def _put(self, key: K, value: V) -> None:
        """Keeps and stores a value that was selected without `get_or_select`."""
        if self._store:
            self._store.put(key, value)
        self._remember(key, value)

    def _forget(self, key: K) -> None:
        """Evicts a value from memory, if it is there."""
        with _changing:
            if entry := self._entries.pop(key, None):
                del self._by_use[entry]
                self._weight -= entry.weight
        self._drop(key)

    def _remember(self, key: K, value: V) -> None:
        entry = _Entry(value, self._weigh(value))
        with _changing:
            evicted = {key: self._entries[key]} if key in self._entries else {}
            for old in evicted.values():
                del self._by_use[old]
                self._weight -= old.weight
            self._entries[key], self._by_use[entry] = entry, key
            self._weight += entry.weight
            while self._weight > self._capacity and len(self._entries) > 1:
                old, oldest = self._by_use.popitem(last=False)
                evicted[oldest] = self._entries.pop(oldest)
                self._weight -= old.weight
        for each in evicted:  # Outside the lock, like the values' finalizers, which may take time.
            self._drop(each)
