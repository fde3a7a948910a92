"""Runs a program on a call's arrays. Everything that does not depend on addresses is settled beforehand."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from convengine.arguments import argument_names
from convengine.arrays import adapters
from convengine.errors import ArgumentError, BackendError, CaptureError, DeviceError
from convengine.kernel import Kernel, Operands
from convengine.operands import Request, require_stream_fits, share_memory
from convengine.packed import PackedWeights
from convengine.planning.offers import scratch_bytes
from convengine.planning.planner import Program
from convengine.registry import describe_error
from convengine.scratch import Allocator, locate_buffer, scratch_factory
from convengine.tensor import SCRATCH_ALIGNMENT

_SIDE_INPUT, _OUT = 3, 4
_new_tuple = tuple.__new__
# A captured graph names a kernel's code and constants for as long as it lives, which we cannot see.
_captured: set[Launch] = set()


class Launch:
    """`kernel` is the program's own, or that with copies round it for arrays of other layouts."""

    def __init__(
        self,
        request: Request,
        program: Program,
        kernel: Kernel,
        arrays: Sequence[Any],
        allocator: Allocator | None,
    ) -> None:
        problem, adapter = request.problem, adapters[type(arrays[0])]
        self.program = program
        self._runtime = program.runtime
        self._kernel = kernel
        self._names = argument_names(problem.kind)
        self._result = request.result
        self._specs = (*request.specs[:_OUT], request.result)
        self._bounds = [
            (position, *spec.bounds) for position, spec in enumerate(self._specs) if spec and spec.size
        ]
        self._new_result = adapter.factory(request.result)
        self._new_scratch = scratch_factory(kernel.workspace_bytes, adapter, allocator, problem.device)
        roles = (*problem.kind.inputs, "bias", "side_input", problem.kind.result, "packed")
        self._by_role = operator.itemgetter(*map(roles.index, Operands._fields))
        side_input = problem.epilogue.side_input
        self._may_be_in_place = side_input is not None and side_input.strides == problem.y.strides
        self._on_gpu = problem.device != "cpu"
        self._asks_allocator = self._on_gpu and allocator is not None
        others = (array for array in arrays if array is not None and not isinstance(array, PackedWeights))
        self._borrows_memory = self._on_gpu and not all(
            adapter.orders_reuse and adapters[type(array)] is adapter for array in others
        )

    def run(
        self,
        arrays: Sequence[Any],
        addresses: tuple[int, ...],
        owners: object,
        stream: int,
        stream_given: bool,
        workspace: Any = None,
    ) -> Any:
        runtime, kernel = self._runtime, self._kernel
        if not runtime.is_current():
            with runtime.activate():
                return self.run(arrays, addresses, owners, stream, stream_given, workspace)
        if stream:
            require_stream_fits(stream, runtime.device)
            if runtime.is_capturing(stream):
                _captured.add(self)
        first, second, bias, side_input, address = addresses
        result = arrays[_OUT]
        if result is None:
            result, address = self._new_result(stream)
        else:
            self._refuse_overlap(addresses)

        if workspace is not None:
            scratch, start = self._locate_workspace(workspace, addresses, stream)
        elif kernel.workspace_bytes:
            scratch, start = self._new_scratch(stream)
        else:
            scratch, start = None, 0
        if self._borrows_memory:
            self._wait_for_other_libraries(arrays, stream)
        try:
            packed = arrays[1]._packed(kernel.packing, runtime, stream) if kernel.packing else 0
            operands = _new_tuple(Operands, self._by_role((first, second, bias, side_input, address, packed)))
            kernel.run(operands, -(-start // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT, stream)
        except (CaptureError, DeviceError, MemoryError):
            raise
        except Exception as error:
            name, problem = self.program.built.choice.name, self.program.problem
            raise BackendError(f"{name} raised {describe_error(error)}, on {problem}") from error

        if arrays[_OUT] is not None:
            adapters[type(result)].mark_written(result, stream)
        if self._on_gpu and (
            self._borrows_memory
            or (stream_given and stream != adapters[type(arrays[0])].current_stream(arrays[0]))
            or ((self._asks_allocator or workspace is not None) and not _orders_reuse(scratch))
        ):
            # The caller may drop these at once, and their library would reuse them under our kernel.
            lent = scratch if self._asks_allocator or workspace is not None else None
            runtime.keep((owners, result, lent), stream)
        return result

    def _wait_for_other_libraries(self, arrays: Sequence[Any], stream: int) -> None:
        """DLPack has done so already for the libraries that have no streams of their own here."""
        own = adapters[type(arrays[0])]
        for array in arrays[1:]:
            adapter = adapters[type(array)]
            if adapter is not own and adapter.orders_reuse and not isinstance(array, PackedWeights):
                self._runtime.order(adapter.current_stream(array), stream)

    def _locate_workspace(
        self, workspace: Any, addresses: tuple[int, ...], stream: int
    ) -> tuple[object, int]:
        nbytes, device = scratch_bytes(self._kernel.workspace_bytes), self._runtime.device
        owner, start = locate_buffer("workspace", workspace, nbytes, device, stream)
        for position, low, high in self._bounds:
            at = addresses[position]
            if nbytes and at and at + low < start + nbytes and start < at + high:
                raise ArgumentError(f"workspace overlaps {self._names[position]}; expected memory of its own")
        return owner, start

    def _refuse_overlap(self, addresses: tuple[int, ...]) -> None:
        out, address = self._result, addresses[_OUT]
        if not self._bounds or self._bounds[-1][0] != _OUT:  # It is empty.
            return
        *inputs, (_, out_low, out_high) = self._bounds
        for position, low, high in inputs:
            at = addresses[position]
            if at + low >= address + out_high or address + out_low >= at + high:
                continue
            if position == _SIDE_INPUT and at == address and self._may_be_in_place:
                continue
            spec = self._specs[position]
            if spec and share_memory(out, address, spec, at):
                raise ArgumentError(
                    f"out overlaps {self._names[position]}; expected memory of its own, or side_input itself"
                )


def _orders_reuse(scratch: object) -> bool:
    return scratch is None or adapters[type(scratch)].orders_reuse
