"""Runs the steps of a norm on PyTorch's tensors."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from convengine.arrays import adapters
from convengine.arrays.adapter import Factory
from convengine.executor import Run
from convengine.ir.formula import Term
from convengine.ir.roles import Operands
from convengine.ir.tensor import Layout, TensorSpec
from convengine.runtimes import runtime_for
from convengine.runtimes.graph_steps import STATISTICS, GroupStatistics, span_sums_bytes
from convengine.runtimes.training_steps import SUMS, NormGradient, NormResult, NormSums

_REMEMBERED = 2048  # Sizes of layers.


class Norm(NamedTuple):
    """A norm, apart from its tensors."""

    groups: int  # Of channels, each with statistics of its own. With 0 it only scales and shifts.
    is_per_sample: bool
    epsilon: float = 0.0
    activation: Term | None = None


@functools.lru_cache(_REMEMBERED)
def _factory(shape: torch.Size, dtype: torch.dtype) -> Factory:
    return adapters[Tensor].factory(TensorSpec(shape, dtype).dense(Layout.CHANNELS_LAST))


def empty_like(x: Tensor) -> Tensor:
    """A dense, channels-last tensor. A large one reuses a buffer, whose pages need not be faulted in."""
    tensor: Tensor = _factory(x.shape, x.dtype)(0)[0]
    return tensor


def dense(x: Tensor) -> Tensor:
    """The tensor as the kernels read it, which is a copy if it is not dense and channels-last."""
    is_dense = x.movedim(1, -1).is_contiguous() and not x.is_neg() and not x._is_zerotensor()
    return x if is_dense else empty_like(x).copy_(x)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


class Kernels:
    """Those of one norm at one size. The large tensors that they take must be `dense`."""

    def __init__(self, norm: Norm, shape: torch.Size, dtype: torch.dtype) -> None:
        samples, channels = shape[0] if norm.is_per_sample else 1, shape[1]
        tensor = TensorSpec((samples, math.prod(shape) // (samples * channels), channels), dtype)
        build, fields = runtime_for("cpu").build, (tensor, norm.groups, norm.epsilon, norm.activation)
        self._statistics = build(GroupStatistics(tensor, norm.groups or channels, norm.epsilon))
        self._result, self._sums, self._gradient = (
            build(step(*fields)) for step in (NormResult, NormSums, NormGradient)
        )
        self._plane, self._workspace_bytes = (samples, channels), span_sums_bytes(tensor)

    def statistics(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """The statistics of x, as a GroupStatistics step writes them."""
        scale, shift = scale.resolve_neg().contiguous(), shift.resolve_neg().contiguous()
        y = x.new_empty(STATISTICS, *self._plane)
        self._summing(self._statistics, x, Operands(*map(_address, (x, scale, y, shift))))
        return y

    def given_statistics(self, centre: Tensor | None, scale: Tensor, shift: Tensor) -> Tensor:
        """The statistics of a norm without groups, from tensors that broadcast to [sample, channel]."""
        y = scale.new_empty(3, *self._plane)
        y[0], y[1], y[2] = 0 if centre is None else centre, scale, shift
        return y

    def result(self, x: Tensor, statistics: Tensor, residual: Tensor | None) -> Tensor:
        """The norm's result, after the residual and the activation."""
        y = empty_like(x)
        self._result(Operands(*map(_address, (x, statistics, y, None, residual))), 0, 0)
        return y

    def sums(self, x: Tensor, statistics: Tensor, dy: Tensor) -> Tensor:
        """What a NormSums step writes."""
        y = x.new_empty(SUMS, *self._plane)
        self._summing(self._sums, x, Operands(*map(_address, (x, statistics, y, None, dy))))
        return y

    def gradient(self, x: Tensor, statistics: Tensor, sums: Tensor | None, dy: Tensor) -> Tensor:
        """The gradient of x."""
        y = empty_like(x)
        self._gradient(Operands(*map(_address, (x, statistics, y, sums, dy))), 0, 0)
        return y

    def _summing(self, run: Run, x: Tensor, operands: Operands) -> None:
        workspace = x.new_empty(self._workspace_bytes, dtype=torch.uint8)
        run(operands, workspace.data_ptr(), 0)


kernels_for = functools.lru_cache(_REMEMBERED)(Kernels)
