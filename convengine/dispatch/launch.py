"""Runs a program on a call's arrays. Everything that does not depend on addresses is settled beforehand."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from convengine._support.caching import cached
from convengine.arrays import adapters, fast_readers
from convengine.dispatch.fast_path import FastPath, pack_binding
from convengine.dispatch.packed import PackedForm, PackedWeights
from convengine.dispatch.repeat import MAX_SCRATCH_BYTES, Repeat
from convengine.dispatch.request import Request, require_stream_fits, share_memory
from convengine.dispatch.streams import are_of_one_library, hold_producers, other_libraries_streams
from convengine.dispatch.workspace import Allocator, device_context, locate_buffer, scratch_factory
from convengine.dispatch.wrapping import for_request
from convengine.errors import ArgumentError, BackendError, CaptureError, DeviceError, OutOfMemoryError
from convengine.executor import chain
from convengine.ir.arguments import argument_names
from convengine.ir.problem import Kind
from convengine.ir.roles import PACKED, POSITIONS, ROLES
from convengine.ir.tensor import SCRATCH_ALIGNMENT, TensorSpec, scratch_spec
from convengine.planning.offers import scratch_bytes
from convengine.planning.profiler import DeviceContext
from convengine.planning.program import Origin, Program
from convengine.planning.registry import describe_error
from convengine.plugin_api.kernel import Kernel, Operands
from convengine.runtimes.base import StreamOrdered

_SIDE_INPUT, _OUT = POSITIONS["side_input"], POSITIONS["out"]
_ONE_OFF_CALLS = 50  # More than the layers of one shape that a network has.
# For each pass, where each operand stands among a call's arrays, which the packed weights follow. A null
# comes last, for the roles that no call has.
_ORDERS = {
    kind: (order, operator.itemgetter(*order))
    for kind in Kind
    for given in [(*kind.call_roles, PACKED)]
    for order in [tuple(given.index(role) if role in given else len(given) for role in ROLES)]
}
_new_tuple = tuple.__new__
# Launches and packed weights that a CUDA graph has captured. They are kept for ever, since we cannot see
# when the graph is destroyed.
_captured: set[object] = set()


class ScratchShortage(OutOfMemoryError):
    """Scratch could not be allocated. Nothing has been written, so a kernel with less may take the call."""


class Launch:
    """A kernel bound to one call key: arrays of the same libraries, shapes and strides.

    `kernel` is the program's own, or that wrapped in layout conversions for arrays of other layouts.
    """

    def __init__(
        self,
        request: Request,
        program: Program,
        kernel: Kernel,
        arrays: Sequence[Any],
        allocator: Allocator | None,
    ) -> None:
        problem, adapter = request.problem, adapters[type(arrays[0])]
        kernel = for_request(kernel, request, program.runtime)
        self.program = program
        self._runtime = program.runtime
        self._kernel = kernel
        self._result = request.result
        self._problem = problem  # With the arrays' own layouts, which the program's may not have.
        self._adapter = adapter
        self._allocator = allocator
        # A borrowed kernel's size counts as a one-off for its first calls, so it keeps no buffers.
        is_borrowed = program.is_stand_in or program.origin is Origin.BORROWED
        self._one_off_calls = _ONE_OFF_CALLS * is_borrowed
        self._make_factories()
        self._order, self._by_role = _ORDERS[problem.kind]
        self._may_be_in_place = problem.may_be_in_place
        self._on_gpu = problem.device != "cpu"
        self._prepacked = problem.prepacked
        self._form = PackedForm.of(kernel.packing)
        # The prepacked weights of the calls that have come this way, and not by the fast path.
        self._served: tuple[weakref.ref[PackedWeights], ...] = ()
        plain = (array for array in arrays if array is not None and not isinstance(array, PackedWeights))
        self._one_library = are_of_one_library(adapter, plain)

    @property
    def is_one_off(self) -> bool:
        """Whether its kernel is borrowed, and has had too few calls for its size to count as recurring."""
        return self._one_off_calls > 0

    @property
    def may_be_fast(self) -> bool:
        """Whether it is worth asking for its fast path."""
        is_plain = self._allocator is None and (self._one_library or not self._on_gpu)
        return is_plain and not self.is_one_off

    @property
    def _specs(self) -> list[TensorSpec | None]:
        return [self._problem.tensors.get(role) for role in self._problem.kind.call_roles]

    @cached
    def _bounds(self) -> list[tuple[int, int, int]]:
        return [(position, *spec.bounds) for position, spec in enumerate(self._specs) if spec and spec.size]

    def _make_factories(self) -> None:
        adapter, one_off = self._adapter, self.is_one_off
        self._new_result = (adapter._one_off_factory if one_off else adapter.factory)(self._result)
        if nbytes := self._kernel.workspace_bytes:
            self._new_scratch = scratch_factory(
                nbytes, adapter, self._allocator, self._result.device, one_off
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
        """Allocates the result and scratch, runs the kernel, and returns the result."""
        runtime, kernel = self._runtime, self._kernel
        if not runtime.is_current():
            with runtime.activate():
                return self.run(arrays, addresses, owners, stream, stream_given, workspace)
        if stream:
            require_stream_fits(stream, runtime.device)
            if runtime.is_capturing(stream):
                _captured.update((self, arrays[1]) if self._prepacked else (self,))
        if self.is_one_off:
            self._one_off_calls -= 1
            if not self.is_one_off:
                self._make_factories()
        *inputs, address = addresses
        result = arrays[_OUT]
        if result is None:
            result, address = self._new_result(stream)
        else:
            self._refuse_overlap(addresses)

        if workspace is not None:
            scratch, start = self._locate_workspace(workspace, addresses, stream)
        elif kernel.workspace_bytes:
            try:
                scratch, start = self._new_scratch(stream)
            except OutOfMemoryError as error:
                raise ScratchShortage(str(error)) from error
        else:
            scratch, start = None, 0
        if self._on_gpu and not self._one_library:
            for other in other_libraries_streams(arrays):
                runtime.order(other, stream)
        try:
            packed = self._pack(arrays[1], stream) if self._prepacked else 0
            operands = _new_tuple(Operands, self._by_role((*inputs, address, packed, 0)))
            kernel.run(operands, -(-start // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT, stream)
        except Exception as error:
            self.raise_kernel_error(error)

        if arrays[_OUT] is not None:
            adapters[type(result)].mark_written(result, stream)
        if self._on_gpu and (
            not self._one_library
            or stream_given
            or workspace is not None
            or self._allocator is not None
            or (self._prepacked and arrays[1]._home_stream != stream)
        ):
            self._order_and_keep_alive(arrays, owners, result, scratch, stream, stream_given)
        return result

    def device_context(self, stream: int) -> DeviceContext:
        """The context for tuning during one of its calls."""
        return device_context(self._runtime, self._adapter, self._allocator, stream)

    def take_over(self, earlier: Launch, stream: int) -> None:
        """Packs all the weights that `earlier` has served.

        Layers of one shape share a launch. Those that ran before the swap could otherwise meet this kernel
        first while a graph is being captured, when nothing can be packed.
        """
        with self._runtime.activate():
            for weights in filter(None, (each() for each in earlier._served)):
                try:
                    self._pack(weights, stream)
                except Exception:  # Its own call will pack it, and report the error.
                    return

    def _pack(self, weights: PackedWeights, stream: int) -> int:
        if (reference := weakref.ref(weights)) not in self._served:
            self._served = reference, *(each for each in self._served if each())
        packing, form = self._kernel.packing, self._form
        return weights._packed(packing, form, self._runtime, stream) if packing and form else 0

    def raise_kernel_error(self, error: Exception) -> NoReturn:
        """Re-raises a kernel's error as a BackendError that names the kernel and the problem.

        Errors of capture, of the device and of memory are raised as they are.
        """
        if isinstance(error, CaptureError | DeviceError | MemoryError):
            raise error
        name, problem = self.program.built.choice.name, self.program.problem
        raise BackendError(f"{name} raised {describe_error(error)}, on {problem}") from error

    def fast_path(
        self, arrays: Sequence[Any], stream: int, lru_updates: tuple[Callable[[], object], ...]
    ) -> FastPath | None:
        """The FastPath for calls like this one on their current stream, or None if C cannot run them.

        It cannot run those that need `_order_and_keep_alive`.
        """
        runtime, kernel, adapter = self._runtime, self._kernel, adapters[type(arrays[0])]
        reader = fast_readers[type(arrays[0])]
        if not reader or not self._result.size:
            return None
        if self._on_gpu and self._prepacked and arrays[1]._home_stream != stream:
            return None
        scratch, steps = scratch_spec(kernel.workspace_bytes, runtime.device), chain(kernel.run).native
        return FastPath(
            lru_updates,
            runtime.readiness_test(stream),
            adapter._maker(self._result, stream),
            adapter._maker(scratch, stream, private=True) if kernel.workspace_bytes else None,
            reader.access,
            functools.partial(adapter.mark_written, stream=stream),
            self._form.key if self._form else None,
            pack_binding(steps, self._order, self._bounds),
            steps,
            self._form,
        )

    def repeat(self, stream: int, lru_updates: tuple[Callable[[], object], ...]) -> Repeat | None:
        """The Repeat of this launch, unless its scratch is large or is the allocator's to give."""
        if self._allocator or self._kernel.workspace_bytes > MAX_SCRATCH_BYTES:
            return None
        return Repeat(self._kernel, self._runtime, stream, self._by_role, lru_updates)

    def _order_and_keep_alive(
        self,
        arrays: Sequence[Any],
        owners: object,
        result: Any,
        scratch: object,
        stream: int,
        stream_given: bool,
    ) -> None:
        """Orders other streams after the queued kernel, and keeps its arrays alive until it is done.

        This is for calls that one library's stream-ordered allocator does not cover. The caller may drop any
        array at once, and its memory would be reused while the kernel runs.
        """
        own = adapters[type(arrays[0])]
        if not self._one_library:
            if arrays[_OUT] is None and not own.orders_reuse:
                own.mark_written(result, stream)
            for other in () if stream_given else other_libraries_streams(arrays):
                self._runtime.order(stream, other)
        hold_producers(self._runtime, (*arrays, result, scratch), stream)
        lent = None if scratch is None or isinstance(scratch, StreamOrdered) else scratch
        if (
            not self._one_library
            or stream != own.current_stream(arrays[0])
            or (self._prepacked and arrays[1]._home_stream != stream)
            or (lent is not None and adapters[type(lent)] is not own)
        ):
            self._runtime.keep((owners, result, lent, self._form), stream)

    def _locate_workspace(
        self, workspace: Any, addresses: tuple[int, ...], stream: int
    ) -> tuple[object, int]:
        nbytes, device = scratch_bytes(self._kernel.workspace_bytes), self._runtime.device
        owner, start = locate_buffer("workspace", workspace, nbytes, device, stream)
        for position, low, high in self._bounds:
            at = addresses[position]
            if nbytes and at and at + low < start + nbytes and start < at + high:
                name = argument_names(self.program.problem.kind)[position]
                raise ArgumentError(f"workspace overlaps {name}; expected memory of its own")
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
                name = argument_names(self.program.problem.kind)[position]
                raise ArgumentError(f"out overlaps {name}; expected memory of its own, or side_input itself")
