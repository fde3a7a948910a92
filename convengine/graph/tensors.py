"""Where a graph's values lie, for one size of its inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.arrays import to_device
from convengine.executor import Address
from convengine.ir.encoding import Encoding
from convengine.ir.roles import WORKSPACE
from convengine.ir.tensor import MAX_ALIGNMENT, DType, Ints, TensorSpec, dense_strides


def placed(values: NDArray[Any], device: str) -> tuple[object, int]:
    """The owner and address of contiguous values on a device: themselves on a CPU, and otherwise a copy."""
    if device == "cpu":
        return values, values.ctypes.data
    copy = to_device(values.reshape(-1), device)
    return copy, copy._address


class Buffer:
    """Memory that is a caller's array, a constant or, by default, a part of the arena."""

    __slots__ = "constant", "nbytes", "offset", "slot"

    def __init__(self, nbytes: int = 0, slot: str | int | None = WORKSPACE) -> None:
        self.nbytes = nbytes
        self.slot = slot
        self.offset = 0
        self.constant: object = None  # The owner of its memory.

    @property
    def is_in_arena(self) -> bool:
        """Whether the arena's plan gives it its offset."""
        return self.slot == WORKSPACE


class Tensor(NamedTuple):
    """A view of a buffer. `start` counts elements. Just those that hold integers have an `encoding`."""

    buffer: Buffer
    spec: TensorSpec
    start: int = 0
    encoding: Encoding | None = None

    @classmethod
    def dense(
        cls,
        shape: Ints,
        held: DType | Encoding,
        device: str,
        order: Sequence[int],
        slot: str | int = WORKSPACE,
    ) -> Tensor:
        """A buffer of its own, with the axes in `order` from the outermost to the innermost."""
        dtype, encoding = (held.dtype, held) if isinstance(held, Encoding) else (held, None)
        spec = TensorSpec._of(shape, dtype, device, dense_strides(shape, order), MAX_ALIGNMENT)
        return cls(Buffer(spec.size * dtype.itemsize, slot), spec, 0, encoding)

    @classmethod
    def of_constant(
        cls, values: NDArray[Any], dtype: DType, device: str, order: Sequence[int] | None = None
    ) -> Tensor:
        """The values, which a CPU copies only if they are not dense in that order."""
        order = range(values.ndim) if order is None else order
        tensor = cls.dense(values.shape, dtype, device, order)
        stored = np.require(values.transpose(order), dtype.numpy, ["C", "A"])
        tensor.buffer.slot, (tensor.buffer.constant, tensor.buffer.offset) = None, placed(stored, device)
        return tensor

    @property
    def address(self) -> Address:
        """Its first element's, once the arena is planned."""
        return self.buffer.slot, self.buffer.offset + self.start * self.spec.dtype.itemsize

    @property
    def order(self) -> Ints:
        """The axes, from the outermost in memory to the innermost."""
        return tuple(self.spec.axis_order)

    def has_order(self, order: Sequence[int]) -> bool:
        """Whether its axes lie in that order. Those of length 1 do not count."""
        steps = [abs(self.spec.strides[axis]) for axis in order if self.spec.shape[axis] > 1]
        return steps == sorted(steps, reverse=True)

    def transposed(self, axes: Sequence[int]) -> Tensor:
        """The view that `numpy.transpose` gives."""
        return Tensor(self.buffer, self.spec.permuted(axes), self.start, self.encoding)

    def sliced(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        """The view that Python's slice of one axis gives."""
        shape, strides = list(self.spec.shape), list(self.spec.strides)
        indices, stride = range(shape[axis])[start:stop:step], strides[axis]
        shape[axis], strides[axis] = len(indices), stride * (step if len(indices) > 1 else 1)
        return self._as(tuple(shape), tuple(strides), indices[0] * stride if indices else 0)

    def reshaped(self, shape: Ints) -> Tensor | None:
        """The view with that shape of the elements in row-major order, if strides can express it."""
        strides = [1] * len(shape)
        pending = [pair for pair in zip(self.spec.shape, self.spec.strides, strict=True) if pair[0] > 1]
        left = step = 1  # Of the run of evenly spaced elements that new axes are being cut from.
        for axis in reversed(range(len(shape) * bool(self.spec.size))):
            while left % shape[axis]:
                extent, stride = pending.pop()
                if left > 1 and stride != left * step:
                    return None
                left, step = left * extent, step if left > 1 else stride
            strides[axis] = step
            left, step = left // shape[axis], step * shape[axis]
        return self._as(shape, tuple(strides))

    def merged(self, groups: Sequence[Sequence[int]]) -> Tensor | None:
        """The view with one axis for each group of axes, if there is one whose elements are adjacent."""
        shape = tuple(math.prod(self.spec.shape[axis] for axis in group) for group in groups)
        view = self.transposed([axis for group in groups for axis in group]).reshaped(shape)
        steps = [step for n, step in zip(shape, view.spec.strides, strict=True) if n > 1] if view else []
        return view if steps[-1:] in ([], [1]) else None

    def _as(self, shape: Ints, strides: Ints, skipped: int = 0) -> Tensor:
        old = self.spec
        spec = TensorSpec._of(
            shape, old.dtype, old.device, strides, math.gcd(old.alignment, skipped * old.dtype.itemsize)
        )
        return Tensor(self.buffer, spec, self.start + skipped, self.encoding)
