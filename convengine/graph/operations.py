"""What a graph's nodes compute, and the shape that each gives. None knows a device or a layout.

A shape's rule takes unknown extents too, and checks as much as is known. It runs again for each size.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Any, Self

from numpy.typing import NDArray

from convengine.errors import ArgumentError
from convengine.graph.extents import Expression, Extent, Shape, Values, broadcast, call, evaluate, is_known
from convengine.ir.encoding import Encoding
from convengine.ir.formula import Formula, Term
from convengine.ir.tensor import Ints

Pads = tuple[tuple[Extent, Extent], ...]  # Before and after, for each axis.


@dataclass(frozen=True, eq=False)
class Operation:
    """The base of all operations."""

    def shape(self, *shapes: Shape) -> Shape:
        """The result's shape, for inputs of those shapes. It raises ArgumentError if they do not fit."""
        return shapes[0]

    def encoding_for(self, *encodings: Encoding | None) -> Encoding | None:
        """The integers that hold the result exactly, if any do, for inputs that are held so."""
        return None

    def at(self, values: Values) -> Self:
        """The operation with numbers in place of its expressions."""
        attributes = ((each.name, getattr(self, each.name)) for each in fields(self))
        changes = {name: evaluate(value, values) for name, value in attributes if not is_known(value)}
        return replace(self, **changes) if changes else self

    def __str__(self) -> str:
        return type(self).__name__.lower()


@dataclass(frozen=True, eq=False)
class Encodable(Operation):
    """An operation whose result is rounded to `encoding`, if it has one, and is then held as integers."""

    encoding: Encoding | None = field(default=None, kw_only=True)

    def encoding_for(self, *encodings: Encoding | None) -> Encoding | None:
        return self.encoding


@dataclass(frozen=True, eq=False)
class View(Operation):
    """An operation that only shows its input's elements in other places."""

    def encoding_for(self, *encodings: Encoding | None) -> Encoding | None:
        return encodings[0]


@dataclass(frozen=True, eq=False)
class Resampling(Encodable):
    """An operation whose every element combines a few of its input's, near one place."""

    @property
    def only_picks(self) -> bool:
        """Whether each element is one of the input's, or zero."""
        return False

    def encoding_for(self, *encodings: Encoding | None) -> Encoding | None:
        return self.encoding or (encodings[0] if self.only_picks else None)


def _require(condition: object, *extents: Extent, message: str) -> None:
    """Raises unless the condition holds, or depends on an extent that is not known yet."""
    if not condition and is_known(extents):
        raise ArgumentError(message)


def _is_below(extent: Extent, least: int) -> bool:
    return not isinstance(extent, Expression) and extent < least


@dataclass(frozen=True, eq=False)
class Input(Encodable):
    """A tensor that the caller provides. If it holds integers, they stand for themselves."""

    extents: Shape

    def shape(self, *shapes: Shape) -> Shape:
        return self.extents


@dataclass(frozen=True, eq=False)
class Constant(Operation):
    """A tensor that never changes."""

    array: NDArray[Any]

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(self.array.shape)


@dataclass(frozen=True, eq=False)
class Conv(Encodable):
    """A conv or deconv with constant weights, and with all that is fused into it.

    It may have no spatial axis. `roles` names the node's inputs as a Problem does: `x`, and any of
    `side_input`, `x_scale` and `x_shift`. Padding may be negative.

    With `w_scale`, the weights are int8 times that, and the sums are exact. `sums` is as in Encodings, and
    `table` then replaces the rounded sums.
    """

    weights: NDArray[Any]
    bias: NDArray[Any] | None
    stride: Ints
    padding: Pads
    dilation: Ints
    groups: int = 1
    transposed: bool = False
    roles: tuple[str, ...] = ("x",)
    x_activation: Term | None = None
    activation: Term | None = None
    slope: NDArray[Any] | None = None  # A PReLU's, for each output channel.
    w_scale: NDArray[Any] | None = None  # Likewise.
    sums: Encoding | None = None
    table: Lookup | None = None
    why_floats: str = ""  # If the model had it in integers.

    @property
    def channels(self) -> tuple[int, int]:
        """The input's channels and the result's."""
        narrow, wide = self.weights.shape[0], self.weights.shape[1] * self.groups
        return (narrow, wide) if self.transposed else (wide, narrow)

    @property
    def has_prologue(self) -> bool:
        """Whether x is scaled, shifted or activated before it is padded."""
        return bool(self.x_activation) or "x_scale" in self.roles or "x_shift" in self.roles

    def shape(self, *shapes: Shape) -> Shape:
        x, (inputs, outputs) = shapes[0], self.channels
        if len(x) != self.weights.ndim or (x[1] != inputs and is_known(x[1])):
            raise ArgumentError(
                f"its input has shape {x}; expected {self.weights.ndim} axes and {inputs} channels, "
                f"for weights of shape {self.weights.shape} with groups={self.groups}"
            )
        extents = []
        geometry = x[2:], self.weights.shape[2:], self.stride, self.dilation, self.padding
        for extent, taps, stride, dilation, (before, after) in zip(*geometry, strict=True):
            window = (taps - 1) * dilation + 1
            if self.transposed:
                extents.append((extent - 1) * stride + window - before - after)
            else:
                extents.append((extent + (before + after - window + stride)) // stride)
        if any(_is_below(extent, 1) for extent in (*extents, *x[2:])):
            raise ArgumentError(f"its input has shape {x}, which is too small for its filter and padding")
        result = x[0], outputs, *extents
        for role, shape in zip(self.roles[1:], shapes[1:], strict=True):
            _require_broadcasts(shape, result if role == "side_input" else x)
        return result

    def __str__(self) -> str:
        return "deconv" if self.transposed else "conv"


def _require_broadcasts(shape: Shape, to: Shape) -> None:
    fits = all(one in (1, other) for one, other in zip(shape, to, strict=True))
    _require(fits, *shape, *to, message=f"the shape {shape} does not broadcast to {to}")


@dataclass(frozen=True, eq=False)
class Pointwise(Encodable):
    """A formula of inputs that have one rank, and that broadcast together."""

    formula: Formula

    def shape(self, *shapes: Shape) -> Shape:
        if all(shape == shapes[0] for shape in shapes):
            return shapes[0]
        try:
            return tuple(broadcast(*extents) for extents in zip(*shapes, strict=True))
        except ArgumentError:
            raise ArgumentError(f"the shapes {', '.join(map(str, shapes))} do not broadcast") from None

    def __str__(self) -> str:
        return str(self.formula)


@dataclass(frozen=True, eq=False)
class Quantize(Encodable):
    """Only rounds: a quantization, and the dequantization that follows it."""


@dataclass(frozen=True, eq=False)
class Lookup(Encodable):
    """Rounds its input to `source`, and gives what the table's entry for each integer stands for."""

    source: Encoding
    table: bytes
    summary: str  # What the table computes.

    def __str__(self) -> str:
        return f"table of {self.summary}"


@dataclass(frozen=True, eq=False)
class Excite(Encodable):
    """Squeeze-and-excite in integers: the input, times what two 1x1 convolutions make of its means."""

    mean: Reduce
    layers: tuple[Conv, Conv]

    def __str__(self) -> str:
        return "squeeze-and-excite"


@dataclass(frozen=True, eq=False)
class Reinterpret(Operation):
    """Rounds its input to `source`, and gives what those integers stand for in `target`."""

    source: Encoding
    target: Encoding

    def encoding_for(self, *encodings: Encoding | None) -> Encoding | None:
        return self.target


@dataclass(frozen=True, eq=False)
class GroupNorm(Operation):
    """Normalises each group of a sample's channels, then scales and shifts each channel, and activates."""

    groups: int
    epsilon: float
    scale: NDArray[Any]
    shift: NDArray[Any]
    activation: Term | None = None

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        message = f"its input has shape {x}; expected {self.scale.size} channels"
        _require(x[1] == self.scale.size, x[1], message=message)
        return x[0], self.scale.size, *x[2:]

    def __str__(self) -> str:
        return "group norm" + (f", {self.activation.function}" if self.activation else "")


@dataclass(frozen=True, eq=False)
class LayerNorm(Operation):
    """Normalises over the last `axes` axes. The scale and shift, if any, have the shape of those."""

    axes: int
    epsilon: float
    scale: NDArray[Any] | None = None
    shift: NDArray[Any] | None = None

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        for each in (self.scale, self.shift):
            if each is not None:
                message = f"its input has shape {x}; expected it to end in {each.shape}"
                _require(x[-self.axes :] == each.shape, *x[-self.axes :], message=message)
        return x

    def __str__(self) -> str:
        return "layer norm"


@dataclass(frozen=True, eq=False)
class Softmax(Operation):
    """The softmax along one axis, or its logarithm."""

    axis: int
    is_log: bool = False


class Reduction(StrEnum):
    """How many values become one. reductions.c lists them in this order."""

    SUM = "sum"
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    L1 = "l1"
    L2 = "l2"
    SUM_OF_SQUARES = "sum_of_squares"


@dataclass(frozen=True, eq=False)
class Reduce(Encodable):
    """A reduction over some axes, which keep a length of 1."""

    reduction: Reduction
    axes: Ints

    def shape(self, *shapes: Shape) -> Shape:
        return tuple(1 if axis in self.axes else extent for axis, extent in enumerate(shapes[0]))

    def __str__(self) -> str:
        return self.reduction


@dataclass(frozen=True, eq=False)
class Pool(Resampling):
    """The maximum or the mean of each window, on the axes after the first two.

    With `ceil_mode`, a last window may overhang the padding, if it starts before that. `counts_padding` is
    for a mean, and never counts that overhang.
    """

    is_max: bool
    window: Ints
    stride: Ints
    padding: Pads
    dilation: Ints
    ceil_mode: bool = False
    counts_padding: bool = False

    @property
    def only_picks(self) -> bool:
        # A window that meets only padding gives minus infinity.
        ends = zip(self.padding, self.window, self.dilation, strict=True)
        return self.is_max and all(
            gap == 1 and all(_is_below(n, taps) for n in pair) for pair, taps, gap in ends
        )

    def shape(self, *shapes: Shape) -> Shape:
        x, extents = shapes[0], []
        geometry = x[2:], self.window, self.stride, self.dilation, self.padding
        for extent, taps, stride, dilation, (before, after) in zip(*geometry, strict=True):
            past = after - (taps - 1) * dilation - 1
            past = call(min, past + stride - 1, -1) if self.ceil_mode else past
            extents.append((extent + before + past) // stride + 1)
        if any(_is_below(extent, 1) for extent in (*extents, *x[2:])):
            raise ArgumentError(f"its input has shape {x}, which is too small for a window of {self.window}")
        return *x[:2], *extents

    def __str__(self) -> str:
        return "max pool" if self.is_max else "average pool"


@dataclass(frozen=True, eq=False)
class AdaptivePool(Resampling):
    """Pools the axes after the first two to given extents, with windows that divide them evenly."""

    is_max: bool
    extents: Shape

    @property
    def only_picks(self) -> bool:
        return self.is_max

    def shape(self, *shapes: Shape) -> Shape:
        return _resampled(shapes[0], (*shapes[0][:2], *self.extents))

    def __str__(self) -> str:
        return "adaptive pool"


def _resampled(x: Shape, result: Shape) -> Shape:
    for old, new in zip(x, result, strict=True):
        if _is_below(new, 0) or (old == 0 and new != 0 and is_known(new)):
            raise ArgumentError(f"its input has shape {x}, which cannot be resampled to {result}")
    return result


class Coordinates(StrEnum):
    """Where a resized pixel lies in the source. The names and meanings are ONNX's."""

    HALF_PIXEL = "half_pixel"
    PYTORCH_HALF_PIXEL = "pytorch_half_pixel"
    HALF_PIXEL_SYMMETRIC = "half_pixel_symmetric"
    ALIGN_CORNERS = "align_corners"
    ASYMMETRIC = "asymmetric"
    PYTORCH_NEAREST = "pytorch_nearest"  # Asymmetric, with the rounding errors of float32. ONNX lacks it.


class Interpolation(StrEnum):
    """Linear interpolation, or the nearest pixel by one of ONNX's four roundings."""

    LINEAR = "linear"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND_PREFER_FLOOR = "round_prefer_floor"
    ROUND_PREFER_CEIL = "round_prefer_ceil"


@dataclass(frozen=True, eq=False)
class Resize(Resampling):
    """Resamples every axis to `extents`. An axis's scale, if it has one, places the samples."""

    extents: Shape
    scales: tuple[float | None, ...]
    interpolation: Interpolation
    coordinates: Coordinates

    @property
    def only_picks(self) -> bool:
        return self.interpolation is not Interpolation.LINEAR

    def shape(self, *shapes: Shape) -> Shape:
        return _resampled(shapes[0], self.extents)


class Border(StrEnum):
    """What padding holds."""

    CONSTANT = "constant"
    REFLECT = "reflect"
    EDGE = "edge"
    WRAP = "wrap"


@dataclass(frozen=True, eq=False)
class Pad(Resampling):
    """Pads every axis. Negative padding crops, before the other end is padded."""

    padding: Pads
    border: Border = Border.CONSTANT
    value: float = 0.0

    @property
    def only_picks(self) -> bool:
        return self.border is not Border.CONSTANT or self.value == 0

    def shape(self, *shapes: Shape) -> Shape:
        x = shapes[0]
        for extent, (before, after) in zip(x, self.padding, strict=True):
            if isinstance(extent, int) and isinstance(before, int) and isinstance(after, int):
                needed = self.border is not Border.CONSTANT and max(before, after) > 0
                if extent + min(before, 0) + min(after, 0) < needed:
                    raise ArgumentError(f"its input has shape {x}, which is too small for {self.padding}")
        return tuple(n + before + after for n, (before, after) in zip(x, self.padding, strict=True))


@dataclass(frozen=True, eq=False)
class Concat(Operation):
    """Joins its inputs along one axis."""

    axis: int

    def encoding_for(self, *encodings: Encoding | None) -> Encoding | None:
        return encodings[0] if len(set(encodings)) == 1 else None

    def shape(self, *shapes: Shape) -> Shape:
        result: list[Extent] = []
        for axis, extents in enumerate(zip(*shapes, strict=True)):
            known = {extent for extent in extents if isinstance(extent, int)}
            if axis != self.axis and len(known) > 1:
                raise ArgumentError(
                    f"its inputs have the shapes {', '.join(map(str, shapes))}; "
                    f"expected them to differ only on axis {self.axis}"
                )
            result.append(sum(extents) if axis == self.axis else known.pop() if known else extents[0])
        return tuple(result)


def slice_length(extent: int, start: int | None, stop: int | None, step: int) -> int:
    """The length of Python's slice of an axis."""
    return len(range(extent)[start:stop:step])


@dataclass(frozen=True, eq=False)
class Slice(View):
    """Python's slice of one axis."""

    axis: int
    start: Extent | None
    stop: Extent | None
    step: int = 1

    def shape(self, *shapes: Shape) -> Shape:
        x = list(shapes[0])
        x[self.axis] = call(slice_length, x[self.axis], self.start, self.stop, self.step)
        return tuple(x)


@dataclass(frozen=True, eq=False)
class Transpose(View):
    """Reorders the axes, as `numpy.transpose` does."""

    axes: Ints

    def shape(self, *shapes: Shape) -> Shape:
        return tuple([shapes[0][axis] for axis in self.axes])


@dataclass(frozen=True, eq=False)
class Reshape(View):
    """Gives the elements, in row-major order, another shape."""

    extents: Shape

    def shape(self, *shapes: Shape) -> Shape:
        x, extents = shapes[0], self.extents
        if is_known((x, extents)) and (math.prod(x) != math.prod(extents) or min(extents, default=0) < 0):  # type: ignore[type-var, operator]
            raise ArgumentError(f"its input has shape {x}, which cannot be reshaped to {extents}")
        return extents
