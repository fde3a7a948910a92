"""Runs a norm's steps on PyTorch's tensors, on a GPU."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from convengine.ir.tensor import MAX_ALIGNMENT, DType
from convengine.runtimes.cuda.reductions import lanes_of
from convengine.runtimes.cuda.training.norms import mask_bytes
from convengine.runtimes.graph_steps import STATISTICS
from convengine.runtimes.training_steps import NormBackward, NormForward
from convengine.torch.training.kernels import Images, Kernel, maker, reducer
from convengine.torch.training.norm import Gradients, Kernels, Norm, Parameters, Saved
from convengine.torch.training.tensors import has_plain_values


class GpuNorm(Kernels):
    """The Kernels of a GPU. The mask has a bit for each element."""

    def __init__(
        self,
        norm: Norm,
        shape: torch.Size,
        dtype: torch.dtype,
        parameter_dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._norm, self._shape, self._device = norm, shape, device
        self._tensor = tensor = norm.spec_of(shape, dtype)
        self._types: Any = DType.of(norm.dtype or dtype), DType.of(parameter_dtype)
        self._inputs, self._results = Images(shape, dtype, device), Images(shape, norm.dtype or dtype, device)
        (samples, _, channels), self._lanes = tensor.shape, lanes_of(tensor, 2)
        plane = (samples, channels) if norm.is_per_sample else (channels,)
        self._statistics = maker((STATISTICS, samples, channels), tensor.dtype.accumulator, device)
        self._plane = maker(plane, parameter_dtype, device)
        self._sum = None
        if norm.groups and norm.is_per_sample:
            self._sum = reducer((1, samples, channels), (channels,), "sum", parameter_dtype, device)
        self._mask = maker((mask_bytes(tensor),), torch.uint8, device)
        self._forwards: dict[tuple[object, ...], Kernel] = {}
        self._backwards: dict[tuple[object, ...], Kernel] = {}

    def dense(self, x: Tensor) -> Tensor:
        return self._inputs.dense(x)

    def forward(
        self, x: Tensor, parameters: Parameters, residual: Tensor | None, masks: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        norm, (scale, shift, mean, variance) = self._norm, map(self._packed, parameters)
        strides = (0, 0) if norm.groups else (self._sample_stride(scale), self._sample_stride(shift))
        variant: Any = masks, residual is not None, norm.momentum, strides
        if not (kernel := self._forwards.get(variant)):
            step = NormForward(
                self._tensor, norm.groups, norm.epsilon, norm.activation, *self._types, *variant
            )
            kernel = self._forwards[variant] = Kernel(step, self._device)
        y, statistics, mask = self._results.empty(), self._statistics(), self._mask() if masks else None
        residual = residual if residual is None else self._results.dense(residual)
        kernel(x, scale, shift, residual, mean, variance, y, statistics, mask)
        for running, copy in (parameters.mean, mean), (parameters.variance, variance):
            if running is not None and copy is not None and copy is not running:
                running.data.copy_(copy)
        return y, statistics, mask

    def backward(
        self, saved: Saved, gradients: Gradients, needed: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        (x, statistics, mask), (*terms, addend), norm = saved, gradients, self._norm
        dy, second, strides = self._arranged(*terms)
        _, of_residual, of_scale, of_shift = (*needed, False, False, False)[:4]
        keeps = of_residual and (mask is not None or second is not None)
        flags = mask is not None, x is not None, of_scale or of_shift, addend is not None, keeps
        variant: Any = *flags, *strides
        if not (kernel := self._backwards.get(variant)):
            activation = norm.activation if mask is None else None
            step = NormBackward(self._tensor, norm.groups, norm.epsilon, activation, *self._types, *variant)
            kernel = self._backwards[variant] = Kernel(step, self._device)
        x, addend = x if x is None else self.dense(x), addend if addend is None else self.dense(addend)
        dx, kept = self._inputs.empty(), self._results.empty() if keeps else None
        planes = self._plane() if of_scale else None, self._plane() if of_shift else None
        kernel(x, statistics, mask, dy, second, addend, dx, kept, *planes)
        sums = [each if each is None else self._sum(each) for each in planes] if self._sum else planes
        return dx, kept if keeps else dy, *sums

    def _arranged(self, dy: Any, second: Any) -> tuple[Tensor | None, Tensor | None, tuple[int, int, int]]:
        """The result's gradients as a NormBackward reads them, with its last three fields."""
        if second is None and self._results.has(dy):
            return dy, None, (self._shape[1], 0, 0)
        if self._image_stride(dy):
            dy, second = second, dy
        dy, dy_stride = (None, 0) if dy is None else self._rows(dy)
        if second is None:
            return dy, None, (dy_stride, 0, 0)
        if stride := self._image_stride(second):
            return dy, second, (dy_stride, stride, math.prod(self._shape[2:]))
        second, stride = self._rows(second)
        return dy, second, (dy_stride, stride, 0)

    def _packed(self, values: Tensor | None) -> Tensor | None:
        """A parameter with all of its channels side by side."""
        if values is None:
            return None
        if values.is_contiguous() and values.shape[-1] == self._shape[1] and not values.is_neg():
            return values
        return values.expand(*values.shape[:-1], self._shape[1]).resolve_neg().contiguous()

    def _sample_stride(self, values: Tensor | None) -> int:
        return 0 if values is None or values.numel() == self._shape[1] else self._shape[1]

    def _rows(self, dy: Tensor) -> tuple[Tensor, int]:
        """A gradient with the stride of its positions. Some channels of a larger one need no copy."""
        channels = self._shape[1]
        if self._results.has(dy):
            return dy, channels
        step, strides = dy.stride(-1), self._results.strides
        wider = tuple(1 if axis == 1 else each // channels * step for axis, each in enumerate(strides))
        if dy.stride() == wider and self._is_aligned(dy, step):
            return dy, step
        return self._results.dense(dy), channels

    def _image_stride(self, dy: Tensor) -> int:
        """That of a gradient that is the same at all positions of an image, as a mean's is, and else 0."""
        step, of_channels, *others = dy.stride()
        return step if of_channels == 1 and not any(others) and self._is_aligned(dy, step) else 0

    def _is_aligned(self, dy: Tensor, step: int) -> bool:
        is_whole = step > 0 and not step % self._lanes
        is_readable = dy.dtype is self._results.dtype and has_plain_values(dy)
        return is_whole and is_readable and not dy.data_ptr() % MAX_ALIGNMENT
