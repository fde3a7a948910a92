"""The buffers that kernels are checked and timed on, in place of the caller's arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convengine.ir.precision import Precision, tolerance
from convengine.ir.problem import Problem
from convengine.ir.tensor import MAX_ALIGNMENT, DType, TensorSpec, align_scratch
from convengine.planning.integer_oracle import IntegerOracle
from convengine.planning.oracle import Oracle
from convengine.plugin_api.kernel import Kernel, Operands
from convengine.runtimes import Runtime

# From a number of bytes to their owner and an address that `align_scratch` leaves as it is.
Allocate: TypeAlias = Callable[[int], tuple[object, int]]

_GUARD_BYTES = 4096
_SAMPLED_ELEMENTS = 4096
_MAX_ASYNCHRONOUS_CALLS = 10  # In a sample. Such a device has a precise clock of its own.
_MAX_ISSUE_S = 2e-4
# Repeated, it is a NaN in all four types, and one that no arithmetic makes from numbers.
_POISON = {size: np.frombuffer(b"\xfa\x7f" * (size // 2), f"u{size}") for size in (2, 4, 8)}
# Any byte may be a result, so a kernel that writes bytes runs on this and then on the other.
_POISON[1], _OTHER_BYTE = np.array([[0xFA], [0x05]], np.uint8)


@dataclass(frozen=True)
class DeviceContext:
    """The runtime, allocator and stream that kernels are verified and timed with."""

    runtime: Runtime
    allocate: Allocate
    stream: int


class WrongResult(Exception):
    """A kernel ran, but its result was wrong or it wrote where it must not."""

    def __init__(self, reason: str, error: float | None = None) -> None:
        super().__init__(reason)
        self.error = error


class Verdict(NamedTuple):
    """The error of a kernel that passed its check, and how long that run took."""

    error: float
    first_run_s: float


class _Buffer:
    """Memory between two guard bands."""

    def __init__(
        self, context: DeviceContext, nbytes: int, shift_bytes: int = 0, of_bytes: bool = False
    ) -> None:
        self._context = context
        self._poison = _POISON[1 if of_bytes else 2]
        self.nbytes = nbytes
        self._owner, start = context.allocate(align_scratch(nbytes + shift_bytes) + 2 * _GUARD_BYTES)
        self.address = start + _GUARD_BYTES + shift_bytes

    def fill(self, pattern: NDArray[Any]) -> None:
        """Fills the buffer with repeats of `pattern`."""
        bits = pattern.view(f"u{pattern.itemsize}")
        self._context.runtime.fill(self.address, self.nbytes // bits.itemsize, bits, self._context.stream)

    def count_changed(self, pattern: NDArray[Any]) -> int:
        """How many elements differ from what `fill(pattern)` would write."""
        bits = pattern.view(f"u{pattern.itemsize}")
        count = self.nbytes // bits.itemsize
        return count - self._context.runtime.count_matches(self.address, count, bits, self._context.stream)

    def sample(self) -> bytes:
        """Evenly spaced parts of its contents."""
        count = self.nbytes // 2 or 1
        spec = TensorSpec((count,), DType.FLOAT16, self._context.runtime.device)
        offsets = np.arange(0, count, count // _SAMPLED_ELEMENTS + 1)
        return self._context.runtime.gather(spec, self.address, offsets, self._context.stream).tobytes()

    def poison(self, used_bytes: int) -> None:
        """Fills the first `used_bytes`, and the guard bands round them, with a recognisable NaN."""
        count = -(-(used_bytes + 2 * _GUARD_BYTES) // self._poison.itemsize)
        self._context.runtime.fill(self.address - _GUARD_BYTES, count, self._poison, self._context.stream)

    def guards_hold(self, used_bytes: int) -> bool:
        """Whether the guard bands that `poison(used_bytes)` wrote are untouched."""
        runtime, count = self._context.runtime, _GUARD_BYTES // self._poison.itemsize
        starts = self.address - _GUARD_BYTES, self.address + used_bytes + used_bytes % self._poison.itemsize
        return all(
            runtime.count_matches(at, count, self._poison, self._context.stream) == count for at in starts
        )


class Profiler:
    """Verifies and times one problem's kernels, on buffers of its own.

    Making it, and using a kernel that needs more scratch, allocate memory.

    `exhaustive` compares every element, on operands with the least alignment that they may have.
    """

    def __init__(
        self, problem: Problem, context: DeviceContext, precision: Precision, exhaustive: bool = False
    ) -> None:
        self._problem = problem
        self._context = context
        self._bound = tolerance(problem.result.dtype, precision, problem.terms)
        self._buffers: dict[str, _Buffer] = {}
        addresses = {}
        context.runtime.require_free(sum(spec.span_bytes for spec in problem.tensors.values()))
        for role, spec in problem.tensors.items():
            # A CPU's problem does not tell alignments apart, and is timed on the usual, good one.
            shift = spec.alignment % MAX_ALIGNMENT if exhaustive or spec.device != "cpu" else 0
            low = spec.bounds[0]
            buffer = _Buffer(context, spec.span_bytes, (shift + low) % MAX_ALIGNMENT, spec.dtype.is_integer)
            self._buffers[role], addresses[role] = buffer, buffer.address - low
        self._operands = Operands(**addresses)
        self._result = self._buffers[problem.kind.result]
        self._workspace = _Buffer(context, 0)
        self._packed: dict[str, _Buffer] = {}
        oracle = IntegerOracle if problem.encodings else Oracle
        self._oracle = oracle(problem, exhaustive)
        is_strict = problem.encodings or precision == "strict"
        self._hostile_oracle = oracle(problem, exhaustive, is_hostile=True) if is_strict else None
        self._loaded: Oracle | None = None
        self._issue_s: dict[int, float] = {}  # What the host took for each kernel's last call.

    def verify(self, kernel: Kernel) -> Verdict:
        """Runs the kernel and raises WrongResult unless it wrote the right values, and nothing else."""
        problem = self._problem
        try:
            if self._hostile_oracle:
                situation = "on extreme values, " if problem.encodings else "with NaNs in its input, "
                self._check(kernel, self._hostile_oracle, situation)
            verdict = self._check(kernel, self._oracle)
            if problem.may_be_in_place:
                self._check(kernel, self._oracle, "when out is side_input, ", in_place=True)
        except BaseException:
            self._loaded = None  # It may have written anywhere.
            self._packed.clear()
            raise
        return verdict

    def measure(self, kernel: Kernel, calls: int) -> float:
        """The seconds that `calls` runs of the kernel take back to back, on the host and on the device.

        On an asynchronous device, calls take the longer of the host's time, with its dispatch, and the
        device's. In a captured graph they take only the device's. This is the geometric mean of those two.
        """
        self._load(self._oracle)
        runtime = self._context.runtime
        made = min(calls, _MAX_ASYNCHRONOUS_CALLS) if runtime.call_s else calls
        issued_s, device_s = self._run(kernel, self.prepare(kernel), made)
        host_s = issued_s + made * (runtime.call_s + runtime.scratch_s * bool(kernel.workspace_bytes))
        both_s = math.sqrt(device_s * host_s) if host_s > device_s else device_s
        return both_s * (calls / made)

    def _load(self, oracle: Oracle) -> None:
        if self._loaded is not oracle:
            for role, pattern in oracle.patterns.items():
                buffer = self._buffers[role]
                buffer.poison(buffer.nbytes)  # So that a read past the end shows.
                buffer.fill(pattern)
            self._loaded = oracle

    def prepare(self, kernel: Kernel) -> Operands:
        """Gives the kernel its scratch and packed weights, if it lacks them, and returns its operands."""
        if kernel.workspace_bytes > self._workspace.nbytes:
            self._context.runtime.require_free(kernel.workspace_bytes)
            self._workspace = _Buffer(self._context, kernel.workspace_bytes)
        packing = kernel.packing
        if packing is None:
            return self._operands
        if packing.key not in self._packed:
            self._load(self._loaded or self._oracle)
            packed = _Buffer(self._context, packing.nbytes)
            packed.poison(packing.nbytes)
            loaded, self._loaded = self._loaded, None  # If it fails, it may have written anywhere.
            packing.run(self._operands.w, packed.address, self._context.stream)
            self._loaded = loaded
            self._packed[packing.key] = packed
        return self._operands._replace(packed=self._packed[packing.key].address)

    def _run(self, kernel: Kernel, operands: Operands, calls: int) -> tuple[float, float]:
        """The seconds that the host takes to issue the calls, and that the device takes to do them."""
        stream, workspace = self._context.stream, self._workspace.address

        def issue() -> None:
            for _ in range(calls):
                kernel.run(operands, workspace, stream)

        expected_s = calls * self._issue_s.get(id(kernel), 0)
        times_s = self._context.runtime.measure(issue, expected_s, stream)
        self._issue_s[id(kernel)] = min(times_s[0] / calls, _MAX_ISSUE_S)
        return times_s

    def _count_written(self, kernel: Kernel, operands: Operands) -> int:
        """How many elements the kernel has just set in a result that was poisoned."""
        result, size = self._result, self._problem.result.dtype.itemsize
        changed = result.count_changed(_POISON[size])
        if size > 1:
            return changed
        result.fill(_OTHER_BYTE)
        self._run(kernel, operands, 1)
        return changed + result.nbytes - result.count_changed(_POISON[1])

    def _check(self, kernel: Kernel, oracle: Oracle, situation: str = "", in_place: bool = False) -> Verdict:
        spec, role = self._problem.result, self._problem.kind.result
        self._load(oracle)
        operands = self.prepare(kernel)
        guarded = {
            "result": (self._result, spec.span_bytes),
            "workspace": (self._workspace, kernel.workspace_bytes),
        }
        for buffer, used_bytes in guarded.values():
            buffer.poison(used_bytes)
        packed = self._packed[kernel.packing.key] if kernel.packing else None
        if packed:
            guarded["packed weights"] = packed, packed.nbytes
        packed_before = packed and packed.sample()
        if in_place:
            self._result.fill(oracle.patterns["side_input"])
            operands = operands._replace(side_input=operands.y)
        elapsed_s = max(self._run(kernel, operands, 1))

        for name, (buffer, used_bytes) in guarded.items():
            if not buffer.guards_hold(used_bytes):
                raise WrongResult(f"{situation}it wrote outside its {name}")
        for name, pattern in oracle.patterns.items():
            if self._buffers[name].count_changed(pattern):
                raise WrongResult(f"{situation}it changed its input {name}")
        if packed and packed.sample() != packed_before:
            raise WrongResult(f"{situation}it changed its packed weights")
        written = spec.size if in_place else self._count_written(kernel, operands)
        if written != spec.size:
            raise WrongResult(f"{situation}it set {written} elements of a result that has {spec.size}")
        actual = self._context.runtime.gather(
            spec, getattr(operands, role), oracle.offsets, self._context.stream
        )
        error = oracle.error(actual)
        if error == np.inf:
            raise WrongResult(f"{situation}its NaNs or infinities are not those of the reference")
        if error > self._bound:
            raise WrongResult(
                f"{situation}its error is {error:.1e}, and the bound is {self._bound:.1e}", error
            )
        return Verdict(error, elapsed_s)
