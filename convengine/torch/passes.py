"""The description of one pass, and its computation on plain tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.ir.problem import KINDS, Kind, is_signal_filter
from convengine.torch.engines import engine_for
from convengine.torch.profiling import call

INPUTS = {kind.result: kind.inputs for kind in Kind}


class Geometry(NamedTuple):
    """A layer's stride, padding, dilation and groups, which all three of its passes share."""

    is_deconv: bool
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output_padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def result_shape(self, x: Sequence[int], w: Sequence[int]) -> tuple[int, ...]:
        """The shape of the forward pass's result.

        Extents may be symbolic, and come out below 1 for bad arguments.
        """
        extents = []
        steps = self.stride, self.padding, self.output_padding, self.dilation
        for extent, taps, stride, ends, extra, dilation in zip(x[2:], w[2:], *steps, strict=True):
            overhang = (taps - 1) * dilation + 1 - sum(ends)
            extents.append(
                (extent - 1) * stride + overhang + extra
                if self.is_deconv
                else (extent - overhang) // stride + 1
            )
        return x[0], w[1] * self.groups if self.is_deconv else w[0], *extents


class Pass(NamedTuple):
    """One pass of a layer, apart from its tensors.

    The result's layout is settled here, since `torch.compile` must know it before any kernel is chosen.
    """

    geometry: Geometry
    engine: Engine | None
    channels_last: bool
    result: str = "y"
    shape: tuple[int, ...] | None = None  # Of a backward pass's result.

    def options(
        self, activation: str | None = None, alpha: float | None = None, beta: float | None = None
    ) -> tuple[Any, ...]:
        """The fields of Options for this pass, as the plain tuple that the engine takes."""
        layout = "channels_last" if self.channels_last else "row_major"
        return *self.geometry[1:], None, self.shape, 1.0, 1.0, activation, alpha, beta, layout

    @property
    def kind(self) -> Kind:
        """Which of the six passes this is."""
        return KINDS[self.geometry.is_deconv, self.result]

    def empty_result(self, first: Tensor, second: Tensor) -> Tensor:
        """A tensor with the shape, strides and type of the result, for tracing."""
        shape = self.shape or self.geometry.result_shape(first.shape, second.shape)
        order = (0, *range(2, len(shape)), 1) if self.channels_last else tuple(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)

    def derivative(self, role: str, tensor: Tensor) -> Pass:
        """The pass that gives the gradient of `tensor`, the input in that role."""
        channels_last = is_channels_last(tensor) if role == "w" else self.channels_last
        shape = None if role == "y" else tuple(tensor.shape)
        return Pass(self.geometry, self.engine, channels_last, role, shape)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch's convolutions take the tensor for channels-last, as they never do a 1-D one."""
    strides = tensor.stride()
    return len(strides) > 3 and strides[1] == 1 and strides[2] > 1


def is_recorded(first: Tensor, second: Tensor, bias: Tensor | None) -> bool:
    """Whether autograd records a pass on those tensors."""
    return torch.is_grad_enabled() and (
        first.requires_grad or second.requires_grad or (bias is not None and bias.requires_grad)
    )


def engine_of(pass_: Pass, first: Tensor) -> Engine:
    """The pass's own engine, or else the one that follows PyTorch's switches."""
    x_shape = pass_.shape if pass_.shape and pass_.result == "x" else first.shape
    return pass_.engine or engine_for(first, is_signal_filter(x_shape, pass_.geometry.groups))


def compute(pass_: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    """Runs a pass on its engine."""
    return call(engine_of(pass_, first), pass_.kind, pass_.options(), first, second, bias)


def sum_by_channel(gradient: Tensor) -> Tensor:
    """Sums over all axes but the channels, which turns a result's gradient into its bias's."""
    return gradient.sum((0, *range(2, gradient.dim())))
