"""What a fused norm computes, and what the kernels of either device offer for it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from convengine.ir.formula import Term
from convengine.ir.tensor import TensorSpec


class Norm(NamedTuple):
    """`activation((x - mean) / sqrt(variance + epsilon) * scale + shift + residual)`."""

    groups: int  # Of channels, each with statistics of its own. With 0 the statistics are given.
    is_per_sample: bool
    epsilon: float = 0.0
    activation: Term | None = None
    momentum: float = 0.0
    dtype: torch.dtype | None = None  # Of the result and the residual. By default it is that of x.

    def spec_of(self, shape: torch.Size, dtype: torch.dtype) -> TensorSpec:
        """A channels-last x as the steps see it."""
        samples, channels = shape[0] if self.is_per_sample else 1, shape[1]
        return TensorSpec((samples, math.prod(shape) // (samples * channels), channels), dtype)


class Parameters(NamedTuple):
    """A norm's small tensors, which have one type. With groups, the last two are its running statistics.

    Without groups, the first two may be [sample, channel], and may broadcast to that.
    """

    scale: Tensor | None
    shift: Tensor | None
    mean: Tensor | None = None
    variance: Tensor | None = None


class Saved(NamedTuple):
    """What a backward pass reads. With a mask, it does not compute the activation's argument."""

    x: Tensor | None
    statistics: Tensor
    mask: Tensor | None


class Gradients(NamedTuple):
    """Those that come to a norm: of its result from two sets of readers, and of x from its other readers."""

    dy: Tensor
    second: Tensor | None = None
    addend: Tensor | None = None


class Kernels(ABC):
    """Those of one norm at one size."""

    @abstractmethod
    def dense(self, x: Tensor) -> Tensor:
        """The tensor as the kernels read it, which may be a copy."""

    @abstractmethod
    def forward(
        self, x: Tensor, parameters: Parameters, residual: Tensor | None, masks: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The result for a `dense` x, the statistics, and if it `masks` what shows where a ReLU was flat."""

    @abstractmethod
    def backward(
        self, saved: Saved, gradients: Gradients, needed: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        """The gradients of x, the residual, the scale and the shift.

        Without groups, the last two are not summed over the samples.
        """
