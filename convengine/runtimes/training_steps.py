"""The steps that train a norm with its activation, on dense tensors of [sample, position, channel].

Each reads the norm's input as `x`, and as `w` the statistics that a GroupStatistics step writes. A batch norm
is one sample, with a group for each channel.
"""

from __future__ import annotations

from dataclasses import dataclass

from convengine.ir.formula import Term
from convengine.ir.tensor import TensorSpec

SUMS = 4  # The planes that a NormSums step writes.


@dataclass(frozen=True)
class NormStep:
    """What the three steps share.

    With no groups, the statistics do not depend on x, and only their first three planes are read.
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
    NormGradient needs. Its workspace has `span_sums_bytes`.
    """


class NormGradient(NormStep):
    """Writes the gradient of x. It reads the result's as `side_input`, and with groups the sums as `bias`."""
