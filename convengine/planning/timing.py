"""Keeps other tuning off a device while kernels are timed on it, and notices other work there."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from convengine._support.locks import KeyedLock
from convengine.ir.problem import Problem
from convengine.ir.roles import Operands
from convengine.ir.tensor import TensorSpec
from convengine.planning.nvtx import nvtx_range
from convengine.planning.profiler import DeviceContext
from convengine.planning.records import Selection
from convengine.planning.store import SelectionStore
from convengine.runtimes import Elementwise

_NOISY_SHARE = 0.25  # Of the wall time, that this process's threads spent waiting for a processor.
_MIN_WAIT_S = 0.004
_PROBE_S = 0.03
_PROBE_ELEMENTS = 2**19  # Enough for a copy to use all threads.

_timing: KeyedLock[str] = KeyedLock()  # By device, for all the engines of a process.


class Stopwatch:
    """Adds up how long one problem's tuning has held the device, and how much of that it had to wait."""

    def __init__(self, problem: Problem, context: DeviceContext, store: SelectionStore | None) -> None:
        self._problem = problem
        self._context = context
        self._store = store
        self.elapsed_s = self._waited_s = 0.0

    @contextlib.contextmanager
    def running(self, waits: bool) -> Iterator[bool]:
        """Locks the device against other tuning, and counts the block. It yields False if it has no lock."""
        runtime, stream = self._context.runtime, self._context.stream
        lock = _timing.hold(runtime.unit)
        with contextlib.ExitStack() as held:
            if alone := lock.acquire(blocking=waits):
                held.callback(lock.release)
                alone = not self._store or held.enter_context(self._store.device_lock(runtime.unit, waits))
            held.enter_context(nvtx_range(f"convengine tuning: {self._problem}"))
            waited_s, start = runtime.waited_s(stream), time.monotonic()
            yield alone
            self._waited_s += max(runtime.waited_s(stream) - waited_s, 0)  # A thread may have ended.
            self.elapsed_s += time.monotonic() - start

    def noting_noise(self, selection: Selection) -> Selection:
        """The selection, marked as noisy if it rests on timings that other work has disturbed."""
        is_noisy = selection.time_s and self._waited_s > max(_NOISY_SHARE * self.elapsed_s, _MIN_WAIT_S)
        return selection.model_copy(update={"noisy": True}) if is_noisy else selection


def is_quiet(context: DeviceContext) -> bool:
    """Whether the device is clearly free now. It keeps the device busy for a moment, to find out."""
    runtime, spec = context.runtime, TensorSpec((_PROBE_ELEMENTS,), device=context.runtime.device)
    try:
        (_source, x), (_target, y) = (context.allocate(spec.span_bytes) for _ in range(2))
    except MemoryError:
        return False
    copy = runtime.build(Elementwise(spec, spec))
    waited_s, end = runtime.waited_s(context.stream), time.monotonic() + _PROBE_S
    while time.monotonic() < end:
        copy(Operands(x, 0, y), 0, context.stream)
        runtime.synchronize(context.stream)
    return runtime.waited_s(context.stream) - waited_s < _NOISY_SHARE / 2 * _PROBE_S
