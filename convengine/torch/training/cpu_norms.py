"""Runs a norm's steps on PyTorch's tensors, on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from convengine.arrays import adapters
from convengine.executor import Run
from convengine.ir.roles import Operands
from convengine.ir.tensor import Layout, TensorSpec
from convengine.runtimes import runtime_for
from convengine.runtimes.graph_steps import STATISTICS, GroupStatistics, span_sums_bytes
from convengine.runtimes.training_steps import SUMS, NormGradient, NormResult, NormSums
from convengine.torch.training.norm import Gradients, Kernels, Norm, Parameters, Saved
from convengine.torch.training.tensors import addresses, is_dense

_relu_backward = torch.ops.aten.threshold_backward


class CpuNorm(Kernels):
    """The Kernels of a CPU. The mask is the result itself, and all tensors have one type."""

    def __init__(self, norm: Norm, shape: torch.Size, dtype: torch.dtype) -> None:
        tensor, build = norm.spec_of(shape, dtype), runtime_for("cpu").build
        samples, _, channels = tensor.shape
        fields = tensor, norm.groups, norm.epsilon
        self._statistics = build(GroupStatistics(tensor, norm.groups or channels, norm.epsilon))
        self._result = build(NormResult(*fields, norm.activation))
        # Without a mask, and with one.
        self._backward = [
            (build(NormSums(*fields, each)), build(NormGradient(*fields, each)))
            for each in (norm.activation, None)
        ]
        self._norm, self._plane, self._workspace_bytes = norm, (samples, channels), span_sums_bytes(tensor)
        self._count = tensor.shape[1]
        # A large tensor reuses a buffer, whose pages need not be faulted in.
        self._factory = adapters[Tensor].factory(TensorSpec(shape, dtype).dense(Layout.CHANNELS_LAST))

    def dense(self, x: Tensor) -> Tensor:
        return x if is_dense(x) else self._empty().copy_(x)

    def forward(
        self, x: Tensor, parameters: Parameters, residual: Tensor | None, masks: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        statistics, y = x.new_empty(STATISTICS, *self._plane), self._empty()
        scale, shift = (
            x.new_full(x.shape[1:2], otherwise) if each is None else each.resolve_neg().contiguous()
            for each, otherwise in zip(parameters[:2], (1, 0), strict=True)
        )
        mean, variance = parameters[2:]
        if self._norm.groups:
            self._summing(self._statistics, x, Operands(*addresses(x, scale, statistics, shift)))
            if mean is not None and variance is not None:
                # Through `data`, since PyTorch's own update leaves their versions alone too.
                mean.data.lerp_(statistics[0, 0], self._norm.momentum)
                variance.data.lerp_(statistics[4, 0] * (self._count / (self._count - 1)), self._norm.momentum)
        else:
            factor = scale if variance is None else scale * (variance + self._norm.epsilon).rsqrt()
            planes = 0 if mean is None else mean, factor, shift, 0, 1 if variance is None else variance
            for index, plane in enumerate(planes):
                statistics[index] = plane
        residual = residual if residual is None else self.dense(residual)
        self._result(Operands(*addresses(x, statistics, y, None, residual)), 0, 0)
        return y, statistics, y if masks else None

    def backward(
        self, saved: Saved, gradients: Gradients, needed: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        (dy, second, addend), (of_sums, of_gradient) = gradients, self._backward[saved.mask is not None]
        own = None if second is None and saved.mask is None else self._empty()
        dy = dy if second is None else torch.add(dy, second, out=own)
        dy = self.dense(dy) if saved.mask is None else _relu_backward(dy, saved.mask, 0, grad_input=own)
        x, statistics = dy if saved.x is None else self.dense(saved.x), saved.statistics
        sums = dx = None
        if self._norm.groups or any(needed[2:4]):
            sums = dy.new_empty(SUMS, *self._plane)
            self._summing(of_sums, dy, Operands(*addresses(x, statistics, sums, None, dy)))
            if any(needed[2:3]) and not self._norm.groups:
                sums[1] *= (statistics[4] + self._norm.epsilon).rsqrt()
        if needed[0]:
            dx = self._empty()
            of_gradient(Operands(*addresses(x, statistics, dx, sums, dy)), 0, 0)
            dx = dx if addend is None else dx.add_(addend)
        if sums is None:
            return dx, dy, None, None
        of_shift, of_scale = (
            sums[:2].sum(1) if self._norm.groups or not self._norm.is_per_sample else sums[:2]
        )
        return dx, dy, of_scale, of_shift

    def _empty(self) -> Tensor:
        tensor: Tensor = self._factory(0)[0]
        return tensor

    def _summing(self, run: Run, like: Tensor, operands: Operands) -> None:
        workspace = like.new_empty(self._workspace_bytes, dtype=torch.uint8)
        run(operands, workspace.data_ptr(), 0)
