"""The adapter for CuPy arrays. Results and scratch come from its memory pool, on its current stream."""

from __future__ import annotations

import contextlib
from typing import Any

import cupy

from convengine.arrays.adapter import ArrayAdapter, Factory, Inspected, Located
from convengine.errors import ArgumentError, OutOfMemoryError
from convengine.ir.tensor import MAX_ALIGNMENT, TensorSpec


class _Stream:
    """Another library's stream, in the form that CuPy takes."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


def _using(stream: int) -> Any:
    """A context that makes `stream` CuPy's current one.

    CuPy's pool reuses a block in the order of the stream that it was allocated on.
    """
    if stream == cupy.cuda.get_current_stream().ptr:
        return contextlib.nullcontext()
    if not stream:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Stream(stream))
    return cupy.cuda.ExternalStream(stream)


class CupyAdapter(ArrayAdapter):
    """Reads CuPy arrays directly, and allocates from CuPy's memory pool."""

    orders_reuse = True

    def empty(self, spec: TensorSpec, stream: int) -> Any:
        return self.factory(spec)(stream)[0]

    def current_stream(self, array: Any) -> int:
        return int(cupy.cuda.get_current_stream(array.data.device_id).ptr)

    def locate(self, array: Any, stream: int) -> Located:
        data = array.data
        key = cupy.ndarray, array.shape, array.strides, array.dtype, data.device_id, data.ptr % MAX_ALIGNMENT
        return data.ptr, key, array

    def inspect(self, array: Any, stream: int) -> Inspected:
        if any(stride % array.itemsize for stride in array.strides):
            raise ArgumentError(
                f"its strides are {array.strides} bytes; expected multiples of {array.itemsize}"
            )
        strides = [stride // array.itemsize for stride in array.strides]
        device = f"cuda:{array.data.device_id}"
        return Inspected.at(array.data.ptr, array.shape, array.dtype, device, strides)

    def factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        index, dtype, nbytes = int(spec.device.partition(":")[2]), spec.dtype.numpy, spec.span_bytes
        strides = tuple(stride * dtype.itemsize for stride in spec.strides)

        def make(stream: int) -> tuple[Any, int]:
            with cupy.cuda.Device(index), _using(stream):
                try:
                    memory = cupy.cuda.alloc(nbytes)
                except MemoryError as error:
                    raise OutOfMemoryError(f"{nbytes} bytes do not fit on {spec.device}") from error
                return cupy.ndarray(spec.shape, dtype, memory, strides if nbytes else None), memory.ptr

        return make
