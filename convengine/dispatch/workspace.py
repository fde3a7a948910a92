"""Where scratch comes from: the caller's workspace, the engine's allocator, or the arrays' library."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from convengine.arrays import ArrayAdapter, adapters
from convengine.arrays.adapter import Factory
from convengine.dispatch.request import naming
from convengine.errors import AllocatorError, ArgumentError, ArgumentTypeError, OutOfMemoryError
from convengine.ir.tensor import align_scratch, scratch_spec
from convengine.planning.offers import scratch_bytes
from convengine.planning.profiler import DeviceContext
from convengine.runtimes import Runtime

# `allocator(nbytes, device, stream)` returns a dense array of any library and type, of at least that size.
Allocator: TypeAlias = Callable[[int, str, int], Any]


def locate_buffer(name: str, buffer: Any, nbytes: int, device: str, stream: int) -> tuple[object, int]:
    """The owner and address of a buffer that the caller provides."""
    with naming(name):
        address, found_device, size = adapters[type(buffer)].locate_buffer(buffer, stream)
    if found_device != device:
        raise ArgumentError(f"{name} is on {found_device}; expected {device}, where the operands are")
    if size < nbytes:
        raise ArgumentError(f"{name} has {size} bytes; expected at least {nbytes}")
    return buffer, address


def scratch_factory(
    kernel_bytes: int, adapter: ArrayAdapter, allocator: Allocator | None, device: str, one_off: bool = False
) -> Factory:
    """A Factory of buffers that hold `kernel_bytes` once their address has been through `align_scratch`."""
    if allocator is None:
        factory = adapter._one_off_factory if one_off else adapter.factory
        return factory(scratch_spec(kernel_bytes, device), private=True)
    nbytes = scratch_bytes(max(kernel_bytes, 1))

    def make(stream: int) -> tuple[object, int]:
        try:
            buffer = allocator(nbytes, device, stream)
        except Exception as error:
            if isinstance(error, MemoryError) or "OutOfMemory" in type(error).__name__:
                raise OutOfMemoryError(f"the allocator has no room for {nbytes} bytes on {device}") from error
            raise AllocatorError(f"the allocator raised {error!r} for {nbytes} bytes on {device}") from error
        try:
            return locate_buffer("the allocator's buffer", buffer, nbytes, device, stream)
        except (ArgumentError, ArgumentTypeError) as error:
            raise AllocatorError(str(error)) from error

    return make


def device_context(
    runtime: Runtime, adapter: ArrayAdapter, allocator: Allocator | None, stream: int
) -> DeviceContext:
    """The DeviceContext for tuning, whose buffers come from the same source as a call's scratch."""

    def allocate(nbytes: int) -> tuple[object, int]:
        owner, address = scratch_factory(nbytes, adapter, allocator, runtime.device)(stream)
        return owner, align_scratch(address)

    return DeviceContext(runtime, allocate, stream)
