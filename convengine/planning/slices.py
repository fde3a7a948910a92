"""Tuning that is spread over the calls of a model that is serving, so that none of them stalls."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from convengine._support.locks import KeyedLock
from convengine.planning.profiler import DeviceContext
from convengine.selection.tuner import Steps

_SLICE_S = 0.004  # A slice takes steps until this has passed, so it may be longer by one step.
_REST = 11  # After a slice, so many times its length pass without one.
_ABANDONED_S = 5.0  # Then a job that no call has taken further gives way to another.


@dataclass(eq=False)
class Job:
    """One problem's tuning, between its slices. Each slice runs inside `guard()`, if that yields True."""

    context: DeviceContext
    steps: Steps[None]
    guard: Callable[[], AbstractContextManager[bool]]
    last_slice_at: float = field(default_factory=lambda: time.perf_counter())


class Slicer:
    """Runs one job at a time, in slices that take less than a tenth of the wall time.

    Slices run on the callers' threads, since a kernel must be timed with the threads that it will run on.
    """

    def __init__(self) -> None:
        self._job: Job | None = None
        self._resumes_at = -math.inf
        self._busy: KeyedLock[None] = KeyedLock()

    def is_ready(self, has_work: bool) -> bool:
        """Whether it is time for a slice: of the job in hand, or of a new one if the caller `has_work`."""
        return (has_work or self._job is not None) and time.perf_counter() >= self._resumes_at

    def advance(self, context: DeviceContext, new_job: Callable[[], Job] | None) -> None:
        """Runs a slice of the job in hand, if that is for this context, or else starts `new_job()`."""
        lock = self._busy.hold(None)
        if not lock.acquire(blocking=False):
            return
        try:
            job, now = self._job, time.perf_counter()
            if job and (job.context.runtime, job.context.stream) == (context.runtime, context.stream):
                self._run_slice(job)
            elif new_job and (job is None or now > max(job.last_slice_at, self._resumes_at) + _ABANDONED_S):
                self._job, self._resumes_at = new_job(), now + _REST * _SLICE_S
        finally:
            lock.release()

    def cancel(self) -> None:
        """Drops the job in hand, with its buffers."""
        self._job = None

    def _run_slice(self, job: Job) -> None:
        # Meanwhile the job is not in hand, so neither an error nor a fork leaves a broken one behind.
        self._job, start = None, time.perf_counter()
        try:
            with job.guard() as may_run:
                end = start + _SLICE_S
                is_unfinished = not may_run or any(time.perf_counter() >= end for _ in job.steps)
            self._job = job if is_unfinished else None
        finally:
            job.last_slice_at = end = time.perf_counter()
            self._resumes_at = end + _REST * max(end - start, _SLICE_S)
