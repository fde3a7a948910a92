"""The CPU's Runtime."""

from __future__ import annotations

import contextlib
import functools
import platform
import re
import struct
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.errors import OutOfMemoryError
from convengine.executor import Run, StepList, native_run
from convengine.ir.formula import Formula
from convengine.ir.tensor import TensorSpec, host_array
from convengine.runtimes import graph_steps
from convengine.runtimes.base import Runtime
from convengine.runtimes.cpu import frames, native_steps, numpy_steps
from convengine.runtimes.cpu.graph import native_steps as native_graph_steps
from convengine.runtimes.cpu.graph import numpy_steps as numpy_graph_steps
from convengine.runtimes.cpu.memory import free_bytes, host_bytes
from convengine.runtimes.cpu.openmp import openmp
from convengine.runtimes.graph_steps import GraphStep, Pointwise
from convengine.runtimes.steps import Elementwise, FrameSum, Step
from convengine.runtimes.training_steps import NormStep, NormSums, Windows

_MIN_CHECKED_BYTES = 1 << 25
_COMPARE_BLOCK = 1 << 18
_INSTRUCTION_SETS = re.compile(r"sse|ssse|avx|fma|f16c|amx|asimd|sve|bf16")


def thread_count() -> int:
    """How many threads a kernel that this thread starts now would get."""
    library = openmp()
    if library is None:
        return 1
    threads: int = library.max_threads()
    return threads if threads < library.thread_limit else library.thread_limit


@functools.cache
def cpu_runtime(threads: int) -> CpuRuntime:
    """The one runtime for that number of threads."""
    return CpuRuntime(threads)


@functools.cache
def _processor() -> str:
    """The processor's name, with a checksum of its model number and instruction sets.

    The name alone is not enough, since virtual machines give different processors the same one.
    """
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        first = ""
    facts = dict(re.findall(r"^(.*?)\s*: (.*)$", first, re.MULTILINE))
    sets = sorted(filter(_INSTRUCTION_SETS.match, facts.get("flags", facts.get("Features", "")).split()))
    details = [facts.get(name, "") for name in ("cpu family", "model", "CPU part")] + sets
    name = facts.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({zlib.crc32(' '.join(details).encode()):08x})"


class CpuRuntime(Runtime):
    """The Runtime of the host's processors, with a fixed number of threads."""

    device = unit = "cpu"
    fast_copies = False  # Its memory is slow beside its arithmetic.

    def __init__(self, threads: int) -> None:
        self.model = f"{_processor()}, {threads} thread{'s' * (threads > 1)}"
        self._threads = threads
        self._openmp = openmp()
        self.is_current = self._has_its_threads

    def _has_its_threads(self) -> bool:
        library = self._openmp
        return library is None or (library.max_threads() == self._threads and not library.is_dynamic())

    def activate(self) -> AbstractContextManager[None]:
        return self._openmp.exactly(self._threads) if self._openmp else contextlib.nullcontext()

    def allocate(self, nbytes: int, stream: int, private: bool = False) -> tuple[object, int]:
        memory = host_bytes(nbytes + 64)
        return memory, (memory.ctypes.data + 63) & ~63

    def require_free(self, nbytes: int) -> None:
        if nbytes >= _MIN_CHECKED_BYTES and nbytes > (free := free_bytes()):
            raise OutOfMemoryError(f"{nbytes} bytes do not fit in the {free} that the host has free")

    def waited_s(self, stream: int) -> float:
        """The time that this process's threads were ready but not running, as Linux's scheduler counts it.

        With one thread it is 0, since the best of a few samples is then free of the noise.
        """
        waited_ns = 0
        for path in Path("/proc/self/task").glob("*/schedstat") if self._threads > 1 else ():
            with contextlib.suppress(OSError):
                waited_ns += int(path.read_bytes().split()[1])
        return waited_ns / 1e9

    def build(self, step: Step) -> Run:
        if isinstance(step, FrameSum):
            return frames.build(step, self.build)
        if isinstance(step, NormStep | Windows):
            return native_graph_steps.build_training(step)
        if isinstance(step, Elementwise) and step.source and step.source.dtype.is_integer:
            step = Pointwise(step.result, (step.source,), Formula())  # Integers are only ever copied.
        if isinstance(step, GraphStep):
            return native_graph_steps.build(step) or numpy_graph_steps.build(step)
        assert not isinstance(step, graph_steps.GpuStep)
        return native_steps.build(step) or numpy_steps.build(step, self._threads)

    def activating(self, steps: StepList) -> Run:
        if self._openmp is None:
            return steps
        if not ((module := native_steps.extension()) and steps.has_native):
            return super().activating(steps)
        inner = steps.native
        scope = struct.pack("6Pl", *self._openmp.addresses, inner.function, inner.context, self._threads)
        return native_run(module.RUN_WITH_THREADS, scope, None, inner)

    def readiness_test(self, stream: int) -> Callable[[], bool]:
        return self.is_current

    def workspace_bytes(self, step: Step) -> int:
        if isinstance(step, NormSums):
            return graph_steps.span_sums_bytes(step.tensor)
        return graph_steps.workspace_bytes(step)

    def download(self, address: int, nbytes: int, stream: int) -> NDArray[np.uint8]:
        return host_array(address, nbytes, np.dtype(np.uint8)).copy()

    def upload(self, address: int, data: NDArray[Any], stream: int) -> None:
        host_array(address, data.size, data.dtype)[:] = data.reshape(-1)

    def fill(self, address: int, count: int, pattern: NDArray[Any], stream: int) -> None:
        periods, rest = _periods(address, count, pattern)
        periods[...] = pattern
        rest[...] = pattern[: rest.size]

    def count_matches(self, address: int, count: int, pattern: NDArray[Any], stream: int) -> int:
        periods, rest = _periods(address, count, pattern)
        step = max(_COMPARE_BLOCK // pattern.size, 1)
        counts = (np.count_nonzero(periods[i : i + step] == pattern) for i in range(0, len(periods), step))
        return int(sum(counts) + np.count_nonzero(rest == pattern[: rest.size]))

    def gather(self, spec: TensorSpec, address: int, offsets: NDArray[np.int64], stream: int) -> NDArray[Any]:
        itemsize, low = spec.dtype.itemsize, spec.bounds[0]
        span = host_array(address + low, spec.span_bytes // itemsize, spec.dtype.numpy)
        return span[offsets - low // itemsize]


def _periods(address: int, count: int, pattern: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Memory as rows of the pattern's length, and what is left after the last whole row."""
    memory = host_array(address, count, pattern.dtype)
    whole = count - count % pattern.size
    return memory[:whole].reshape(-1, pattern.size), memory[whole:]
