"""Runs a norm's steps on PyTorch's tensors, on the CPU."""

from __future__ import annotations

import torch
from torch import Tensor

from convengine.runtimes.graph_steps import STATISTICS, GroupStatistics
from convengine.runtimes.training_steps import SUMS, NormGradient, NormResult, NormSums
from convengine.torch.training.kernels import Images, Kernel, maker
from convengine.torch.training.norm import Gradients, Kernels, Norm, Parameters, Saved

_CPU = torch.device("cpu")


class CpuNorm(Kernels):
    """The Kernels of a CPU. The mask is the result itself, and the large tensors have one type."""

    def __init__(
        self, norm: Norm, shape: torch.Size, dtype: torch.dtype, parameter_dtype: torch.dtype
    ) -> None:
        tensor = norm.spec_of(shape, dtype)
        (samples, self._count, channels), fields = tensor.shape, (tensor, norm.groups, norm.epsilon)
        self._norm, self._images, self._parameter_dtype = norm, Images(shape, dtype, _CPU), parameter_dtype
        self._new_statistics = maker((STATISTICS, samples, channels), tensor.dtype.accumulator, _CPU)
        self._statistics = Kernel(GroupStatistics(tensor, norm.groups or channels, norm.epsilon), _CPU)
        self._result = Kernel(NormResult(*fields, norm.activation), _CPU)
        self._backward = [  # Without a mask, and with one.
            [Kernel(step(*fields, each), _CPU) for step in (NormSums, NormGradient)]
            for each in (norm.activation, None)
        ]

    def dense(self, x: Tensor) -> Tensor:
        return self._images.dense(x)

    def forward(
        self, x: Tensor, parameters: Parameters, residual: Tensor | None, masks: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        norm, (mean, variance) = self._norm, parameters[2:]
        statistics, y = self._new_statistics(), self._images.empty()
        scale, shift = (
            statistics.new_full(x.shape[1:2], otherwise)
            if each is None
            else each.to(statistics.dtype).resolve_neg().contiguous()
            for each, otherwise in zip(parameters[:2], (1, 0), strict=True)
        )
        if norm.groups:
            self._statistics(x, scale, statistics, shift)
            if mean is not None and variance is not None:
                _move(mean, statistics[0, 0], norm.momentum)
                _move(variance, statistics[4, 0] * (self._count / (self._count - 1)), norm.momentum)
        else:
            statistics[0], statistics[2], statistics[3] = 0 if mean is None else mean, shift, 0
            statistics[4] = 1 if variance is None else variance
            statistics[1] = scale * (statistics[4] + norm.epsilon).rsqrt()
        self._result(x, statistics, y, None, residual if residual is None else self.dense(residual))
        return y, statistics, y if masks else None

    def backward(
        self, saved: Saved, gradients: Gradients, needed: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        (x, statistics, mask), (dy, second, addend), norm = saved, gradients, self._norm
        of_sums, of_gradient = self._backward[mask is not None]
        if second is not None and not (self._images.has(dy) and self._images.has(second)):
            dy, second = torch.add(dy, second, out=self._images.empty()), None
        dy, sums, dx = self.dense(dy), None, None
        x, mask = dy if x is None else self.dense(x), mask if mask is None else self.dense(mask)
        joined = None if second is None and mask is None else self._images.empty()
        if norm.groups or any(needed[2:4]) or joined is not None:
            sums = statistics.new_empty(SUMS, *statistics.shape[1:])
            of_sums(x, statistics, sums, None, dy, second, mask, joined)
            dy = dy if joined is None else joined
        if needed[0]:
            of_gradient(x, statistics, dx := self._images.empty(), sums, dy)
            dx = dx if addend is None else dx.add_(addend)
        if sums is None or not any(needed[2:4]):
            return dx, dy, None, None
        if not norm.groups:
            sums[1] *= (statistics[4] + norm.epsilon).rsqrt()
        planes = sums[:2].sum(1) if norm.groups or not norm.is_per_sample else sums[:2]
        of_shift, of_scale = planes.to(self._parameter_dtype)
        return dx, dy, of_scale, of_shift


def _move(running: Tensor, value: Tensor, momentum: float) -> None:
    """Through `data`, since PyTorch's own update leaves the version alone too."""
    running.data.copy_(running.to(value.dtype).lerp(value, momentum))
