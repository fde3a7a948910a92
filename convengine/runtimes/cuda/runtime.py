"""One GPU, through its primary context, which PyTorch, JAX and CuPy use too."""

from __future__ import annotations

import contextlib
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.executor import Run, StepList
from convengine.ir.tensor import TensorSpec, align_scratch
from convengine.plugin_api.gpu import Source
from convengine.runtimes.base import Runtime
from convengine.runtimes.cuda import calls, group_norm, memory, own_steps, spectra
from convengine.runtimes.cuda.card import Card
from convengine.runtimes.cuda.driver import check, cu
from convengine.runtimes.graph_steps import GroupNorm
from convengine.runtimes.steps import Copy, Fourier, Step

_THREADS = 256
_MAX_PATTERN_BLOCKS = 2048
# A tiny kernel comes back in some 50 microseconds. Beside a busy process, it waits out that one's time slice.
_CROWDED_TRIP_S = 3e-4
_TRIPS = 3
_HEAD_START, _HEAD_START_S = 1.3, 1e-4  # The host gets so many times what it should need, and so much more.
PATTERNS = Source.of(__package__, "patterns.cu", THREADS=_THREADS)
_pack_pattern = struct.Struct("6Q").pack


class CudaRuntime(Runtime):
    """The Runtime of one GPU."""

    fast_copies = True
    compiles = True
    call_s = 6e-6
    scratch_s = 3e-6

    def __init__(self, card: Card) -> None:
        self.gpu, self.model, self.unit = card.gpu, card.model, card.unit
        self.device = f"cuda:{card.index}"
        self._context = check(cu.cuDevicePrimaryCtxRetain(card.handle))
        self.is_current = self.readiness_test(0)
        self._crowded_s = 0.0
        self._crowded_at: float | None = None  # The time of the last probe, if that found the GPU busy.
        with self.activate():
            self._memory = memory.Memory(card.index, self._context)
        card.gpu.compile_ahead(PATTERNS)  # Every check needs it.

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @contextlib.contextmanager
    def helping(self) -> Iterator[None]:
        with self.activate():
            calls.ignore_other_captures()
            yield

    def allocate(self, nbytes: int, stream: int, private: bool = False) -> tuple[object, int]:
        return self._memory.allocate(nbytes, stream, private)

    def build(self, step: Step) -> Run:
        match step:
            case Copy(nbytes):
                return calls.copy(nbytes)
            case Fourier():
                return spectra.fourier(self.device, step)
        return own_steps.build(self, self.gpu, step)

    def fuses(self, norm: GroupNorm) -> bool:
        return group_norm.prepare(self.gpu, norm) is not None

    def workspace_bytes(self, step: Step) -> int:
        return own_steps.workspace_bytes(self.gpu, step)

    def activating(self, steps: StepList) -> Run:
        if calls.extension and steps.has_native:
            return calls.activating(int(self._context), steps.native)
        return super().activating(steps)

    def readiness_test(self, stream: int) -> Callable[[], bool]:
        return calls.readiness_test(int(self._context), stream)

    def waited_s(self, stream: int) -> float:
        """Probes the GPU. All the time between two probes counts, if both had to wait for another process."""
        self.synchronize(stream)
        is_crowded = all(self._round_trip_s(stream) > _CROWDED_TRIP_S for _ in range(_TRIPS))
        earlier, now = self._crowded_at, time.monotonic()
        self._crowded_at = now if is_crowded else None
        if is_crowded and earlier is not None:
            self._crowded_s += now - earlier
        return self._crowded_s

    def _round_trip_s(self, stream: int) -> float:
        start = time.monotonic()
        self._pause(0, stream)
        self.synchronize(stream)
        return time.monotonic() - start

    def measure(self, issue: Callable[[], object], expected_s: float, stream: int) -> tuple[float, float]:
        """Holds the stream while the host issues the work, so that the GPU then never waits for the host."""
        self.synchronize(stream)
        self._pause(_HEAD_START * expected_s + _HEAD_START_S, stream)
        start, started_at = memory.Event(stream, is_timed=True), time.perf_counter()
        issue()
        issued_s, end = time.perf_counter() - started_at, memory.Event(stream, is_timed=True)
        self.synchronize(stream)
        return issued_s, float(check(cu.cuEventElapsedTime(start.handle, end.handle))) / 1e3

    def _pause(self, seconds: float, stream: int) -> None:
        self.gpu.load(PATTERNS, "pause", 1).launcher(1)(
            _pack_pattern(0, 0, 0, int(seconds * 1e9), 0, 0), stream
        )

    def synchronize(self, stream: int) -> None:
        check(cu.cuStreamSynchronize(stream))

    def is_capturing(self, stream: int) -> bool:
        return memory.is_capturing(stream)

    # No event may cross a capture's bounds. There, the order is for the caller who captures to settle.
    def mark(self, stream: int) -> object:
        return None if memory.is_capturing(stream) else memory.Event(stream)

    def wait(self, mark: object, stream: int) -> None:
        if isinstance(mark, memory.Event) and not memory.is_capturing(stream):
            check(cu.cuStreamWaitEvent(stream, mark.handle, 0))

    def keep(self, owners: object, stream: int) -> None:
        self._memory.keep(owners, stream)

    def download(self, address: int, nbytes: int, stream: int) -> NDArray[np.uint8]:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            check(cu.cuMemcpyDtoHAsync(data.ctypes.data, address, nbytes, stream))
            self.synchronize(stream)
        return data

    def upload(self, address: int, data: NDArray[Any], stream: int) -> None:
        if data.nbytes:
            check(cu.cuMemcpyHtoDAsync(address, data.ctypes.data, data.nbytes, stream))
            self.synchronize(stream)

    def fill(self, address: int, count: int, pattern: NDArray[Any], stream: int) -> None:
        self._run_pattern("fill", address, count, pattern.itemsize, pattern, 0, stream)

    def count_matches(self, address: int, count: int, pattern: NDArray[Any], stream: int) -> int:
        total = self._run_pattern("count_matches", address, count, pattern.itemsize, pattern, 8, stream)
        return int(total.view(np.uint64)[0])

    def gather(self, spec: TensorSpec, address: int, offsets: NDArray[np.int64], stream: int) -> NDArray[Any]:
        count, itemsize = offsets.size, spec.dtype.itemsize
        data = self._run_pattern("gather", address, count, itemsize, offsets, count * itemsize, stream)
        return data.view(spec.dtype.numpy).reshape(offsets.shape)

    def _run_pattern(
        self,
        name: str,
        address: int,
        count: int,
        itemsize: int,
        table: NDArray[Any],
        result_bytes: int,
        stream: int,
    ) -> NDArray[np.uint8]:
        """Runs a kernel of patterns.cu, whose result starts as zeros, and fetches that result."""
        staged = np.zeros(align_scratch(table.nbytes) + result_bytes, np.uint8)
        staged[: table.nbytes] = np.ascontiguousarray(table).reshape(-1).view(np.uint8)
        _owner, start = self.allocate(staged.size, stream, private=True)
        result = start + align_scratch(table.nbytes)
        check(cu.cuMemcpyHtoDAsync(start, staged.ctypes.data, staged.size, stream))
        arguments = _pack_pattern(address, start, result, count, table.size, itemsize)
        blocks = min(count // _THREADS + 1, _MAX_PATTERN_BLOCKS)
        self.gpu.load(PATTERNS, name, _THREADS).launcher(blocks)(arguments, stream)
        return self.download(result, result_bytes, stream)
