"""How integers stand for real numbers, in a tensor and in a quantized problem."""

from __future__ import annotations

import numbers
import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.errors import ArgumentError, ArgumentTypeError, brief
from convengine.ir.epilogue import Epilogue
from convengine.ir.tensor import DType, TensorSpec

MAX_TERMS = (2**31 - 1) // (255 * 128)  # The products that an int32 is sure to hold the sum of.
_NARROW_WEIGHT = 64  # Two products of a uint8 with weights up to this fit in an int16.
_FLOAT32 = np.finfo(np.float32)
DEFAULT_ENTRIES = bytes(reversed(range(256)))  # Those of a table in a problem's line, which lists none.


class Encoding(NamedTuple):
    """An integer `q` of `dtype` stands for `scale * (q - zero_point)`."""

    scale: float = 1.0
    zero_point: int = 0
    dtype: DType = DType.UINT8

    @classmethod
    def checked(cls, name: str, scale: Any, zero_point: Any, dtype: object) -> Encoding:
        """The encoding of the tensor that messages call `name`. Its scale is rounded to float32."""
        element = DType.of(dtype)
        if not element.is_integer:
            raise ArgumentTypeError(f"{name} has dtype {element}; expected int8 or uint8")
        scales, point = checked_scales(name, scale), np.asarray(zero_point)
        if scales.size != 1 or point.size != 1:
            raise ArgumentError(f"{name} has several scales or zero points; expected one for the tensor")
        if scales.item() < _FLOAT32.smallest_normal:  # Kernels multiply by its reciprocal.
            raise ArgumentError(
                f"{name} has the scale {scales.item():.3g}; expected at least {_FLOAT32.smallest_normal:.3g}"
            )
        if isinstance(value := point.item(), bool) or not isinstance(value, numbers.Integral):
            raise ArgumentTypeError(f"the zero point of {name} is {brief(zero_point)}; expected an integer")
        low, high = cls(dtype=element).bounds
        if not low <= int(value) <= high:
            raise ArgumentError(
                f"the zero point of {name} is {value}; expected {low} to {high} for {element}"
            )
        return cls(scales.item(), int(value), element)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest integer."""
        return (-128, 127) if self.dtype is DType.INT8 else (0, 255)

    @property
    def unsigned(self) -> Encoding:
        """The encoding of the same real numbers in uint8."""
        return Encoding(self.scale, self.zero_point - self.bounds[0])

    @property
    def plain(self) -> Encoding:
        """The encoding in which each of its integers stands for itself."""
        return Encoding(dtype=self.dtype)

    def decode(self, integers: NDArray[Any]) -> NDArray[Any]:
        """What the integers stand for, in float64."""
        return (np.asarray(integers, np.float64) - self.zero_point) * self.scale

    def encode(self, values: NDArray[Any]) -> NDArray[Any]:
        """The nearest integers, as floats. Ties go to even, the ends saturate, and NaN gives the least."""
        low, high = self.bounds
        return np.asarray(np.fmin(np.fmax(np.rint(values / self.scale) + self.zero_point, low), high))

    def rounded(self, values: NDArray[Any]) -> NDArray[Any]:
        """The nearest real numbers that it can hold."""
        return self.decode(self.encode(values))

    def __str__(self) -> str:
        return f"{self.dtype}:{np.float32(self.scale)!s}:{self.zero_point}"


def finite_factor(factor: float) -> float:
    """The nearest that float32 holds. It saturates all that a larger one would, and leaves zero as it is."""
    return min(max(factor, float(_FLOAT32.min)), float(_FLOAT32.max))


def checked_scales(name: str, scales: Any) -> NDArray[np.float32]:
    """A copy of one scale or several, which must be positive and finite in float32."""
    try:
        with np.errstate(over="ignore", under="ignore"):
            values = np.asarray(scales).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError, RuntimeError):
        raise ArgumentTypeError(
            f"the scale of {name} is {brief(scales)}; expected numbers on the host"
        ) from None
    if (bad := values[~(np.isfinite(values) & (values > 0))]).size:
        raise ArgumentError(
            f"{name} has the scale {bad[0]}; expected one that is positive and finite in float32"
        )
    return values


def weight_bits(weights: NDArray[Any]) -> int:
    """7 if the weights lie from -64 to 64, as a quantizer's reduced range leaves them, and otherwise 8."""
    return 7 if max(-int(weights.min(initial=0)), int(weights.max(initial=0))) <= _NARROW_WEIGHT else 8


@dataclass(frozen=True)
class Encodings:
    """What the integers of a quantized problem stand for. A y or a side input without an encoding is float32.

    The weights are int8, times the operand `w_scale`, which has a dense float32 for each output channel.
    Products are summed exactly. The epilogue then works on real numbers, and its bias is float32.

    With `sums`, which only a graph poses, `conv_scale * value + bias` is rounded to that encoding before the
    rest of the epilogue. With a `table` too, the rounded value picks one of 256 `entries`, which takes its
    place. Those have that encoding. Both they and their order are those of uint8.
    """

    w_scale: TensorSpec
    x: Encoding
    y: Encoding | None = None
    side_input: Encoding | None = None
    sums: Encoding | None = None
    w_bits: int = 8  # As `weight_bits` gives them. Only prepacked weights are known to have 7.
    table: Encoding | None = None
    entries: bytes = b""

    @property
    def by_role(self) -> dict[str, Encoding]:
        """Those that it has of x, y, side_input, sums and table."""
        return {role: each for role, each in vars(self).items() if isinstance(each, Encoding)}

    @property
    def scalars(self) -> tuple[float, ...]:
        """All its scales and zero points, but for the weights', and a digest of any entries."""
        return *(number for each in self.by_role.values() for number in each[:2]), zlib.crc32(self.entries)

    @property
    def weight_bounds(self) -> tuple[int, int]:
        """The least and the greatest weight that there may be."""
        return (-_NARROW_WEIGHT, _NARROW_WEIGHT) if self.w_bits == 7 else (-128, 127)

    def with_default_scalars(self) -> Encodings:
        """The same with scales of 1 and zero points of 0. Those that agree in this share a selection."""
        plain: dict[str, Any] = {role: each.plain for role, each in self.by_role.items()}
        return replace(self, entries=self.entries and DEFAULT_ENTRIES, **plain)

    def finish(
        self, sums: NDArray[Any], epilogue: Epilogue, bias: Any, side_input: Any, slope: Any
    ) -> NDArray[Any]:
        """The real result, before it is encoded, for integer sums that have been multiplied by `w_scale`.

        The other arrays broadcast against the sums, or are None.
        """
        values: NDArray[Any] = sums * (self.x.scale * epilogue.conv_scale) + (0 if bias is None else bias)
        if self.sums and self.table:
            picks = self.sums.unsigned.encode(values).astype(int)
            values = self.table.unsigned.decode(np.frombuffer(self.entries, np.uint8)[picks])
        elif self.sums:
            values = self.sums.rounded(values)
        if side_input is not None:
            side = self.side_input.decode(side_input) if self.side_input else side_input
            values = values + epilogue.side_input_scale * side
        epilogue.activate(values, slope)
        return values
