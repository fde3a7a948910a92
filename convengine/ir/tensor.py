"""What an array looks like, apart from its data: type, shape, strides, device and alignment."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import EnumType, StrEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convengine._support.caching import cached
from convengine.errors import ArgumentError, ArgumentTypeError

Ints: TypeAlias = tuple[int, ...]
_set_field = object.__setattr__

MAX_ALIGNMENT = 16  # Bytes. No kernel gains from more, so larger alignments are not told apart.
SCRATCH_ALIGNMENT = 256  # Bytes. Every workspace and packed buffer starts on a multiple of this.

# All of host memory as one buffer, from which NumPy cuts a view of any address in one cheap step.
# It starts above 0 because NumPy takes a null buffer for no buffer.
_HOST_START = 64
_HOST_MEMORY: Any = (ctypes.c_char * (sys.maxsize - _HOST_START)).from_address(_HOST_START)


class _ListsFloats(EnumType):
    """Plugins for interface 1 loop over DType, and know only its floats."""

    def __iter__(cls) -> Iterator[Any]:
        members: Mapping[str, Any] = cls.__members__
        return (member for name, member in members.items() if "FLOAT" in name)

    def __len__(cls) -> int:
        return sum(1 for _ in cls.__iter__())


class DType(StrEnum, metaclass=_ListsFloats):
    """The element types. A loop over them leaves out the integers, which only quantized tensors have."""

    FLOAT64 = "float64"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"
    UINT8 = "uint8"

    @classmethod
    def of(cls, dtype: object) -> DType:
        """The DType for a name, or for a NumPy or PyTorch type."""
        name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
        try:
            return ALL_DTYPES[name]
        except KeyError:
            raise ArgumentTypeError(f"dtype is {name}; expected one of {', '.join(ALL_DTYPES)}") from None

    @cached
    def numpy(self) -> np.dtype[Any]:
        """The matching NumPy type, which for bfloat16 is that of ml_dtypes."""
        if self is not DType.BFLOAT16:
            return np.dtype(self.value)
        import ml_dtypes  # It takes longer than all other imports together.

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16

    @cached
    def itemsize(self) -> int:
        """The size of one element, in bytes."""
        return 1 if self.is_integer else int(self[-2:]) // 8

    @cached
    def is_integer(self) -> bool:
        """Whether it is int8 or uint8."""
        return self.endswith("int8")

    @property
    def accumulator(self) -> DType:
        """The floating-point type that arithmetic on this one is done in."""
        return self if self is DType.FLOAT64 else DType.FLOAT32


ALL_DTYPES = {dtype.value: dtype for dtype in DType.__members__.values()}


class Layout(StrEnum):
    """The two dense layouts that have names. Axis 1 holds the channels."""

    ROW_MAJOR = "row_major"
    CHANNELS_LAST = "channels_last"

    def strides(self, shape: Ints) -> Ints:
        """The strides, in elements, of a dense tensor of `shape` in this layout."""
        return _layout_strides(self, tuple(shape))


@functools.lru_cache(256)
def _layout_strides(layout: Layout, shape: Ints) -> Ints:
    order = list(range(len(shape)))
    if layout is Layout.CHANNELS_LAST and len(shape) > 2:
        order.append(order.pop(1))
    return dense_strides(shape, order)


def dense_strides(shape: Ints, order: Sequence[int]) -> Ints:
    """Strides without gaps, for axes that `order` lists from the outermost to the innermost."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def clipped_indices(start: int, step: int, count: int, extent: int) -> tuple[range, range]:
    """Clips the indices `start + i * step`, for `i` below `count`, to an axis of `extent`.

    It returns the indices that are left, and their values of `i`.
    """
    first = max(0, -(start // step))
    stop = max(min(count, (extent - 1 - start) // step + 1), first)
    return range(first * step + start, stop * step + start, step), range(first, stop)


def alignment_of(address: int) -> int:
    """The largest power of two, up to MAX_ALIGNMENT, that divides `address`."""
    return math.gcd(address, MAX_ALIGNMENT)


def align_scratch(offset: int) -> int:
    """Rounds an address or a size up to SCRATCH_ALIGNMENT."""
    return -(-offset // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT


def device_name(device: object) -> str:
    """Spells a device as "cpu" or "cuda:N"."""
    if (name := str(device)) == "cpu":
        return name
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,3}))?", name):
        raise ArgumentError(f"device is {name!r}; expected 'cpu', 'cuda' or 'cuda:N'")
    return "cuda:0" if name == "cuda" else name


def _ints(name: str, values: Sequence[int]) -> Ints:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise ArgumentTypeError(f"{name} is {values!r}; expected a sequence of integers") from None


@dataclass(frozen=True, init=False)
class TensorSpec:
    """An array's shape, type, device, strides and alignment, without its data.

    It stands for an array in `Engine.plan`, and describes one to a backend.

    `strides` count elements and default to row-major. `alignment` is the number of bytes that the address of
    the first element is a multiple of.
    """

    shape: Ints
    dtype: DType
    device: str
    strides: Ints
    alignment: int

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object = "float32",
        device: object = "cpu",
        strides: Sequence[int] | None = None,
        alignment: int = MAX_ALIGNMENT,
    ) -> None:
        shape = _ints("shape", shape)
        if shape and min(shape) < 0:
            raise ArgumentError(f"shape is {shape}; expected no negative extent")
        strides = Layout.ROW_MAJOR.strides(shape) if strides is None else _ints("strides", strides)
        if len(strides) != len(shape):
            raise ArgumentError(f"strides is {strides}; expected one for each axis of shape {shape}")
        dtype = dtype if isinstance(dtype, DType) else DType.of(dtype)
        if not isinstance(alignment, int) or alignment < 1 or alignment % dtype.itemsize:
            raise ArgumentError(
                f"alignment is {alignment!r} bytes; expected a multiple of {dtype.itemsize} for {dtype}"
            )
        self._set(shape, dtype, device_name(device), strides, alignment_of(alignment))

    @classmethod
    def _of(cls, shape: Ints, dtype: DType, device: str, strides: Ints, alignment: int) -> TensorSpec:
        """A spec of fields that are known to be valid."""
        spec = object.__new__(cls)
        spec._set(shape, dtype, device, strides, alignment)
        return spec

    def _set(self, shape: Ints, dtype: DType, device: str, strides: Ints, alignment: int) -> None:
        """Not through `vars`, which would make a dict for each of the many specs that caches hold."""
        _set_field(self, "shape", shape)
        _set_field(self, "dtype", dtype)
        _set_field(self, "device", device)
        _set_field(self, "strides", strides)
        _set_field(self, "alignment", alignment)

    @cached
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @cached
    def bounds(self) -> tuple[int, int]:
        """The bytes that hold the elements, as a half-open range from the first element's address."""
        if not self.size:
            return 0, 0
        low, high = 0, 1
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low * self.dtype.itemsize, high * self.dtype.itemsize

    @cached
    def span_bytes(self) -> int:
        """The length of `bounds`: the bytes from the lowest element to the end of the highest."""
        low, high = self.bounds
        return high - low

    @property
    def axis_order(self) -> list[int]:
        """The axes, from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda axis: (-abs(self.strides[axis]), -self.shape[axis]))

    @cached
    def layout(self) -> Layout | None:
        """The named layout that the strides have, if any: row-major where both fit."""
        if self.has_layout(Layout.ROW_MAJOR):
            return Layout.ROW_MAJOR
        return Layout.CHANNELS_LAST if self.has_layout(Layout.CHANNELS_LAST) else None

    @property
    def likely_layout(self) -> Layout:
        """The nearest named layout: channels-last if channels are the innermost axis longer than 1.

        Otherwise it is row-major.
        """
        steps = [abs(stride) for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1]
        innermost = min(filter(None, steps), default=None)
        if len(self.shape) > 2 and self.shape[1] > 1 and abs(self.strides[1]) == innermost:
            return Layout.CHANNELS_LAST
        return Layout.ROW_MAJOR

    @property
    def is_nested(self) -> bool:
        """Whether strides are positive and each axis steps over all those inside it, gaps allowed."""
        reach = 1
        for axis in reversed(self.axis_order):
            if self.shape[axis] > 1:
                if self.strides[axis] < reach:
                    return False
                reach = self.strides[axis] * self.shape[axis]
        return True

    def has_layout(self, layout: Layout) -> bool:
        """Whether the tensor is dense in `layout`. The strides of axes of length 1 do not count."""
        dense = _layout_strides(layout, self.shape)
        if self.strides == dense or 1 not in self.shape:
            return self.strides == dense
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense, strict=True))

    def dense(
        self, layout: Layout | None = None, *, shape: Ints | None = None, dtype: DType | None = None
    ) -> TensorSpec:
        """The spec of a new dense, aligned tensor like this one, by default in its `likely_layout`."""
        shape = self.shape if shape is None else shape
        strides = (layout or self.likely_layout).strides(shape)
        return TensorSpec(shape, dtype or self.dtype, self.device, strides)

    def permuted(self, axes: Sequence[int]) -> TensorSpec:
        """The same memory with its axes in the order `axes`, as in `numpy.transpose`."""
        shape, strides = tuple([self.shape[i] for i in axes]), tuple([self.strides[i] for i in axes])
        if shape == self.shape and strides == self.strides:
            return self
        return self._of(shape, self.dtype, self.device, strides, self.alignment)

    def canonical(self) -> TensorSpec:
        """The same elements, without the differences that no kernel can see.

        Those are the strides of axes of length 1 or of an empty array, and alignment on a CPU.
        """
        layout = self.layout if self.size else Layout.ROW_MAJOR
        if layout:
            strides = layout.strides(self.shape)
        else:
            pairs = list(zip(self.shape, self.strides, strict=True))
            beyond = max(extent * abs(stride) for extent, stride in pairs if extent > 1)
            strides = tuple(stride if extent > 1 else beyond for extent, stride in pairs)
        alignment = self.dtype.itemsize if self.device == "cpu" else self.alignment
        if (strides, alignment) == (self.strides, self.alignment):
            return self
        spec = self._of(self.shape, self.dtype, self.device, strides, alignment)
        if self.size:
            _set_field(spec, "layout", layout)
        return spec

    def as_numpy(self, address: int) -> NDArray[Any]:
        """A view of the host memory at `address`. It does not keep that memory alive."""
        dtype = self.dtype.numpy
        if not self.size:
            return np.empty(self.shape, dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, _HOST_MEMORY, address - _HOST_START, strides)


class Described:
    """The base of Array and PackedWeights, which gives them a read-only shape, dtype and device."""

    _spec: TensorSpec

    @property
    def shape(self) -> Ints:
        """The extent of each axis."""
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._spec.dtype

    @property
    def device(self) -> str:
        """Where the data is: "cpu" or "cuda:N"."""
        return self._spec.device

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, device={self.device})"


def host_array(address: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """A flat view of host memory. It does not keep that memory alive."""
    return np.ndarray((count,), dtype, _HOST_MEMORY, address - _HOST_START)


def scratch_spec(nbytes: int, device: str) -> TensorSpec:
    """An array that holds `nbytes` after its address has been rounded up by `align_scratch`."""
    return TensorSpec._of(
        (-(-(nbytes + SCRATCH_ALIGNMENT) // 4),), DType.FLOAT32, device, (1,), MAX_ALIGNMENT
    )
