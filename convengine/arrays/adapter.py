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
    """An array's TensorSpec, with the other facts that decide whether a call may use the array."""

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
        """Describes an array whose first element lies at `address`, which may be any byte."""
        element = DType.of(dtype)
        misaligned = address % element.itemsize != 0
        spec = TensorSpec(shape, element, device, strides, alignment_of(0 if misaligned else address))
        return cls(spec, writable and not misaligned, misaligned=misaligned and spec.size > 0)


class FastReader(NamedTuple):
    """How the C fast path reads one type of array, in place of calling `ArrayAdapter.locate`."""

    # Gives the part of an array's key that `access` does not show, as numbers or strings. It gives None for
    # an array that only `locate` can read.
    label: Callable[[Any], object]
    # The capsule of DLPack's exchange API, None for the buffer protocol, or the attribute with the address.
    access: object


class ArrayAdapter(ABC):
    """The engine's interface to one array library: it reads that library's arrays and allocates new ones.

    By default it reads them through DLPack or an array interface, so a subclass need only define `empty`.
    """

    # Whether the library's allocator is stream-ordered: memory that a caller drops is reused only after the
    # work on its stream, so the engine need not keep it alive.
    orders_reuse = False

    @abstractmethod
    def empty(self, spec: TensorSpec, stream: int) -> Any:
        """A new array with exactly `spec`'s shape, type, device and strides, for use on `stream`."""

    def current_stream(self, array: Any) -> int:
        """The handle of the stream that the library would now use for `array`. 0 is the default one."""
        return 0

    def locate(self, array: Any, stream: int) -> Located:
        """The array's address, a key for its description, and the owner that keeps the address valid.

        It is called for each array of each call. Work on `stream` must see the array's values.
        """
        exported = protocols.export(array, stream)
        key: tuple[object, ...] = self, type(array), exported.address % MAX_ALIGNMENT, *exported[1:-1]
        return exported.address, key, exported.owner

    def inspect(self, array: Any, stream: int) -> Inspected:
        """The array's full description, which is asked for only when `locate` has given a new key."""
        address, shape, strides, dtype, device, read_only, _ = protocols.export(array, stream)
        return Inspected.at(address, shape, dtype, device, strides, writable=not read_only)

    def locate_buffer(self, array: Any, stream: int) -> tuple[int, str, int]:
        """The address, device and size in bytes of a scratch buffer, which may have any element type."""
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
        """A function that allocates an array like `spec` on a stream, and returns it with its address.

        `private` arrays are scratch, used within one call.
        """

        def make(stream: int) -> tuple[Any, int]:
            array = self.empty(spec, stream)
            made = self.inspect(array, stream).spec
            if made.canonical() != spec.canonical():
                raise ArgumentError(f"{type(self).__name__}.empty made {made}; expected {spec}")
            return array, self.locate(array, stream)[0]

        return make

    def mark_written(self, array: Any, stream: int) -> None:  # noqa: B027
        """Tells the library that `array` is being written on `stream`, as `out` or as a result on a GPU."""

    def _one_off_factory(self, spec: TensorSpec, private: bool = False) -> Factory:
        """The version of `factory` for a size that may never come again."""
        return self.factory(spec, private)

    def _fast_reader(self, array_type: type) -> FastReader | None:
        return None

    def _maker(self, spec: TensorSpec, stream: int, private: bool = False) -> Callable[[], Any]:
        """The C fast path's version of `factory`, bound to `stream`, which is the library's current one."""
        return functools.partial(self.factory(spec, private), stream)


def stream_handle(stream: Any) -> int:
    """The integer handle of a `stream` argument. CUDA's legacy default stream, 0 or 1, becomes 0."""
    protocol = getattr(stream, "__cuda_stream__", None)
    handle = stream if protocol is None else (protocol() if callable(protocol) else protocol)[1]
    if isinstance(handle, bool) or not isinstance(handle, int):
        raise ArgumentTypeError(f"stream is {stream!r}; expected an integer handle, or __cuda_stream__")
    if not 0 <= handle < 2**64 or 2 < handle < 4096:  # Above 2, handles are addresses.
        raise ArgumentError(f"stream is {handle}; expected a CUDA stream's handle")
    return 0 if handle == 1 else handle
