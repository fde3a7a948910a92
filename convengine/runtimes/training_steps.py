"""The steps that train what lies between convolutions.

A norm's tensors are a dense [sample, position, channel]. A batch norm is one sample, with a group for each
channel. A CPU has a step for each pass over the tensor. A GPU's host must make few calls, so there a step is
a whole forward or backward pass.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from convengine.ir.formula import Term
from convengine.ir.tensor import DType, TensorSpec

SUMS = 4  # The planes that a NormSums step writes.


@dataclass(frozen=True)
class NormStep:
    """What a norm's steps share. Its statistics are those that a GroupStatistics step writes.

    With no groups they are given, and do not depend on x. A CPU's steps read the norm's input as `x`, and the
    statistics as `w`.
    """

    tensor: TensorSpec
    groups: int
    epsilon: float
    activation: Term | None


class NormResult(NormStep):
    """`y = activation((x - centre) * factor + offset + side_input)`, where the side input may be absent."""


class NormSums(NormStep):
    """Sums the result's gradient, which it reads as `side_input`, back through the activation.

    It writes a dense [4, sample, channel]: the gradients of the shift and of the scale, and then what
    NormGradient needs. With no groups, the scale's is not yet divided by the deviation.

    The three places after `side_input` may hold a second gradient, a mask that is a ReLU's result, and a
    tensor for what those make of the first gradient.
    """


class NormGradient(NormStep):
    """Writes the gradient of x. It reads the result's as `side_input`, and with groups the sums as `bias`."""


@dataclass(frozen=True)
class WholeNorm(NormStep):
    """What a GPU's two steps share. Their large tensors are aligned to 16 bytes.

    Their operands take the places of Operands in order, and any may be absent that is not needed. The
    residual has the result's type, and the running statistics that of the scale and the shift. A mask has a
    bit for each element that a ReLU has let through. In the backward pass it takes the activation's place.
    """

    result_dtype: DType
    parameter_dtype: DType
    has_mask: bool


@dataclass(frozen=True)
class NormForward(WholeNorm):
    """Writes the statistics and the result, and updates the running statistics.

    Its operands are x, the scale, the shift, the residual, the running mean and variance, the result, the
    statistics and the mask. With no groups it only reads the running statistics.
    """

    has_residual: bool
    momentum: float
    parameter_strides: tuple[int, int]  # Of the scale and the shift, from one sample to the next.


@dataclass(frozen=True)
class NormBackward(WholeNorm):
    """Writes the gradients.

    It reads x, the statistics, the mask, two gradients of the result, and an addend to that of x. Its other
    operands are the gradients of x, of the residual if it `keeps_gradient`, and each sample's of the scale
    and the shift.
    """

    has_x: bool
    has_parameter_gradients: bool
    has_addend: bool
    keeps_gradient: bool
    dy_stride: int  # From one position to the next, or 0 if there is only the second gradient.
    second_stride: int  # Likewise, or 0 without a second gradient.
    image_rows: int  # If not 0, the second gradient has one row for each so many positions.


class Window(NamedTuple):
    """A pooling's windows over rows and columns. Each gives its maximum, or its sum times `factor`."""

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    is_max: bool = False
    factor: float = 1.0


@dataclass(frozen=True)
class Windows:
    """Pools a dense [image, row, column, channel] or, if it `spreads`, gives a pooling's gradient.

    Its operands are the source, the result and, for a maximum, a byte for each pooled element that names the
    tap that was taken.
    """

    result: TensorSpec
    source: TensorSpec
    window: Window
    spreads: bool
