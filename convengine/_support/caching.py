"""A cached property for values that are made by the thousand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class cached(Generic[T]):
    """`functools.cached_property` without the lock that it has in Python 3.11, which costs more than a miss.

    Two threads may both compute the value, and a fork cannot leave anything held.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._compute(instance)
        object.__setattr__(instance, self._compute.__name__, value)  # Unlike `vars`, this makes no dict.
        return value
