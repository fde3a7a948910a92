"""The adapter for NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.arrays.adapter import ArrayAdapter, Factory, FastReader, Inspected, Located
from convengine.arrays.recycling import MIN_BYTES, BufferSource, one_off_allocator, recycler
from convengine.errors import ArgumentTypeError
from convengine.ir.tensor import ALL_DTYPES, TensorSpec
from convengine.runtimes.cpu.memory import host_bytes

_CACHE_LINE = 64
_HEADER_BYTES = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def _address(array: NDArray[Any]) -> int:
    """The address of an array's data, read from the field that NumPy's PyArray_DATA macro reads.

    That costs a tenth of `array.ctypes.data`.
    """
    return _word_at(id(array) + _HEADER_BYTES).value


def _readable(array: NDArray[Any]) -> NDArray[Any]:
    """The array itself, or a copy if a TensorSpec cannot describe it.

    That is so for the other byte order, and for strides that are not whole elements, as in a field of
    records.
    """
    has_whole_steps = array.flags.aligned or not any(stride % array.itemsize for stride in array.strides)
    if has_whole_steps and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="))


@functools.lru_cache(16)
def _label_of(dtype: np.dtype[Any]) -> int | None:
    """A number for each of our types, in the machine's own byte order."""
    return {name: number for number, name in enumerate(ALL_DTYPES)}.get(str(dtype))


def _allocate(nbytes: int) -> tuple[NDArray[Any], int]:
    memory = host_bytes(nbytes)
    return memory, _address(memory)


_BUFFER_SOURCE = BufferSource(
    _allocate,
    is_unused=lambda memory: True,
    is_intact=lambda memory, address, nbytes: (
        memory.flags.writeable and _address(memory) == address and memory.nbytes == nbytes
    ),
)


class NumpyAdapter(ArrayAdapter):
    """Reads NumPy arrays directly, and allocates results that start on a cache line."""

    array_type = np.ndarray

    def empty(self, spec: TensorSpec, stream: int) -> Any:
        return self.factory(spec)(stream)[0]

    def locate(self, array: NDArray[Any], stream: int) -> Located:
        flags, dtype = array.flags, array.dtype
        readable = array if flags.aligned and dtype.isnative else _readable(array)
        key: tuple[object, ...] = (
            type(array),
            array.shape,
            array.strides,
            dtype,
            flags.writeable,
            flags.aligned,
        )
        return _address(readable), key, readable

    def inspect(self, array: NDArray[Any], stream: int) -> Inspected:
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise ArgumentTypeError("it is a masked array, whose mask would be lost; expected a plain one")
        readable = _readable(array)
        strides = [stride // max(readable.itemsize, 1) for stride in readable.strides]
        writable = array.flags.writeable and readable is array
        return Inspected.at(_address(readable), array.shape, readable.dtype, "cpu", strides, writable)

    def locate_buffer(self, array: NDArray[Any], stream: int) -> tuple[int, str, int]:
        if array.flags.c_contiguous and array.flags.writeable and not array.dtype.hasobject:
            return _address(array), "cpu", array.nbytes
        return super().locate_buffer(array, stream)

    def factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        nbytes = spec.span_bytes + _CACHE_LINE
        allocate = (
            recycler(_BUFFER_SOURCE, nbytes) if nbytes >= MIN_BYTES else functools.partial(_allocate, nbytes)
        )
        return self._factory_on(allocate, spec, private)

    def _one_off_factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        allocate = one_off_allocator(_BUFFER_SOURCE, spec.span_bytes + _CACHE_LINE, private)
        return self._factory_on(allocate, spec, private)

    def _factory_on(
        self, allocate: Callable[[], tuple[Any, int]], spec: TensorSpec, private: bool
    ) -> Factory:
        shape, dtype = spec.shape, spec.dtype.numpy
        strides = tuple(stride * dtype.itemsize for stride in spec.strides) if spec.size else None

        def make(stream: int) -> tuple[Any, int]:
            memory, address = allocate()
            # NumPy aligns to 16 bytes, which would make vector stores straddle cache lines.
            offset = -address % _CACHE_LINE
            return memory if private else np.ndarray(shape, dtype, memory, offset, strides), address + offset

        return make

    def _fast_reader(self, array_type: type) -> FastReader | None:
        return FastReader(lambda array: _label_of(array.dtype), None) if array_type is np.ndarray else None
