"""What the engine needs from an array library."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from convengine.arrays import protocols
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.tensor import MAX_ALIGNMENT, DType, TensorSpec, alignment_of

# An array's address, a key that is equal only for arrays that `inspect` sees alike, and what must stay
# alive while the address is in use.
Located: TypeAlias = tuple[int, Hashable, object]
# Takes a stream, and gives a new array with its address.
Factory: TypeAlias = Callable[[int], tuple[Any, int]]


class Inspected(NamedTuple):
    spec: TensorSpec
    writable: bool = True
    needs_gradient: bool = False
    misaligned: bool = False  # Its address is no multiple of its elements' size. `spec` is then a copy's.

    @classmethod
    def at(
        cls,
        address: int,
        shape: Sequence[int],
        dtype: object,
        device: object,
        strides: Sequence[int] | None,
        writable: bool = True,
    ) -> Inspected:
        """An array whose first element lies at `address`, which may be any byte."""
        misaligned = address % DType.of(dtype).itemsize != 0
        spec = TensorSpec(shape, dtype, device, strides, alignment_of(0 if misaligned else address))
        return cls(spec, writable and not misaligned, misaligned=misaligned and spec.size > 0)


class Shortcut(NamedTuple):
    """How _fast_path.c reads one type of array, in place of `locate`."""

    # Numbers or strings for what the access does not show, or None if only `locate` can read this array.
    label: Callable[[Any], object]
    # The capsule of DLPack's exchange API, None for the buffer protocol, or the attribute with the address.
    access: object


class ArrayAdapter(ABC):
    """Reads arrays through DLPack or an array interface. A subclass need only say how to make one."""

    # Whether memory that a caller drops may be reused only after the work on its stream, so that the
    # engine need not keep it alive.
    orders_reuse = False

    @abstractmethod
    def empty(self, spec: TensorSpec, stream: int) -> Any:
        """A new array with exactly `spec`'s shape, type, device and strides, for use on `stream`."""

    def current_stream(self, array: Any) -> int:
        """The handle of the stream that the library would now use for `array`. 0 is the default one."""
        return 0

    def locate(self, array: Any, stream: int) -> Located:
        """Called for each array of each call. Work on `stream` must see the array's values."""
        exported = protocols.export(array, stream)
        key: tuple[object, ...] = self, type(array), exported.address % MAX_ALIGNMENT, *exported[1:-1]
        return exported.address, key, exported.owner

    def inspect(self, array: Any, stream: int) -> Inspected:
        """Called when `locate` has given a new key."""
        address, shape, strides, dtype, device, read_only, _ = protocols.export(array, stream)
        return Inspected.at(address, shape, dtype, device, strides, writable=not read_only)

    def locate_buffer(self, array: Any, stream: int) -> tuple[int, str, int]:
        """The address, device and size in bytes of scratch, which may have any type of element."""
        address, shape, strides, dtype, device, read_only, _ = protocols.export(array, stream)
        pairs = sorted(
            (stride, extent) for stride, extent in zip(strides or (), shape, strict=False) if extent > 1
        )
        steps = itertools.accumulate((extent for _, extent in pairs), operator.mul, initial=1)
        if read_only or any(stride != step for (stride, _), step in zip(pairs, steps, strict=False)):
            raise ArgumentError("it is read-only or has gaps; expected a dense array that can be written")
        bits = re.search(r"\d+", dtype)
        return address, device, math.prod(shape) * (int(bits[0]) // 8 if bits else 1)

    def factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        """Prepares to make many arrays alike. `private` ones are scratch, used within one call."""

        def make(stream: int) -> tuple[Any, int]:
            array = self.empty(spec, stream)
            made = self.inspect(array, stream).spec
            if made.canonical() != spec.canonical():
                raise ArgumentError(f"{type(self).__name__}.empty made {made}; expected {spec}")
            return array, self.locate(array, stream)[0]

        return make

    def mark_written(self, array: Any, stream: int) -> None:  # noqa: B027
        """Tells the library that `array` is being written on `stream`, as `out` or as a result on a GPU."""

    def _shortcut(self, array_type: type) -> Shortcut | None:
        return None

    def _maker(self, spec: TensorSpec, stream: int, private: bool = False) -> Callable[[], Any]:
        """A route's `factory`, for the library's current stream."""
        return functools.partial(self.factory(spec, private), stream)


def stream_handle(stream: Any) -> int:
    """The handle of a `stream` argument. The legacy default stream, which has two, is 0."""
    protocol = getattr(stream, "__cuda_stream__", None)
    handle = stream if protocol is None else (protocol() if callable(protocol) else protocol)[1]
    if isinstance(handle, bool) or not isinstance(handle, int):
        raise ArgumentTypeError(f"stream is {stream!r}; expected an integer handle, or __cuda_stream__")
    if not 0 <= handle < 2**64 or 2 < handle < 4096:  # Above 2, handles are addresses.
        raise ArgumentError(f"stream is {handle}; expected a CUDA stream's handle")
    return 0 if handle == 1 else handle
