"""The threads that compile kernels beside their callers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_MAX_WORKERS = 16


@functools.cache
def worker_count() -> int:
    """How many tasks run at once. One core is left to the caller."""
    return min(max(len(os.sched_getaffinity(0)) - 1, 1), _MAX_WORKERS)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_count(), "convengine")


def start(task: Callable[[], T]) -> Future[T] | None:
    """Has a worker run `task`. It returns None if there can be no thread, as when Python is exiting."""
    try:
        return _pool().submit(task)
    except RuntimeError:
        return None


os.register_at_fork(after_in_child=_pool.cache_clear)
