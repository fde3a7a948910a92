"""The layer that is a norm with its residual and its activation."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from convengine.ir.formula import Term
from convengine.torch.training import kernels
from convengine.torch.training.cpu_norms import CpuNorm
from convengine.torch.training.gpu_norms import GpuNorm
from convengine.torch.training.layer import Layer, Tensors
from convengine.torch.training.norm import Gradients, Kernels, Norm, Parameters, Saved
from convengine.torch.training.tensors import REMEMBERED


@functools.lru_cache(REMEMBERED)
def kernels_for(
    norm: Norm,
    shape: torch.Size,
    dtype: torch.dtype,
    parameter_dtype: torch.dtype,
    device: torch.device | None,
) -> Kernels:
    """Those of that GPU, or else of the CPU."""
    return (
        GpuNorm(norm, shape, dtype, parameter_dtype, device)
        if device
        else CpuNorm(norm, shape, dtype, parameter_dtype)
    )


class FusedNorm(Layer):
    """Computes a Norm. With no groups and no tensors but x, that is an activation alone.

    The backward pass computes the activation's argument again from x. Where it would need the residual for
    that, or x for nothing else, the activation is a ReLU, and it reads a mask instead.
    """

    adds_gradients = True

    def __init__(self, is_per_sample: bool, activation: Term | None, dtype: torch.dtype) -> None:
        self._is_per_sample, self._activation, self._dtype = is_per_sample, activation, dtype
        self._is_relu = activation is not None and activation.function == "relu"

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        mean: Tensor | None = None,
        variance: Tensor | None = None,
        groups: int | None = 0,
        epsilon: float = 0.0,
        momentum: float = 0.0,
    ) -> tuple[Tensor, Any, Tensors]:
        """Without a number of groups, each channel is one."""
        groups = x.shape[1] if groups is None else groups
        norm = Norm(groups, self._is_per_sample, epsilon, self._activation, momentum, self._dtype)
        like = scale if scale is not None else shift if shift is not None else x if mean is None else mean
        own = kernels_for(norm, x.shape, x.dtype, like.dtype, x.device if kernels.on_gpu(x) else None)
        needs_x = bool(groups) or any(self.needed[2:3])
        masks = self._is_relu and (residual is not None or not needs_x)
        x = own.dense(x)
        y, statistics, mask = own.forward(x, Parameters(scale, shift, mean, variance), residual, masks)
        return y, own, (x if needs_x or (self._activation and not masks) else None, statistics, mask)

    def backward(self, memo: Kernels, saved: Any, gradients: Any, side: object) -> Tensors:
        x, statistics, mask = saved
        # A hook may have stored them in any form.
        return memo.backward(Saved(x, statistics.contiguous(), mask), Gradients(*gradients), self.needed)


class Scaling(FusedNorm):
    """`x * scale + shift`, where those two are alike at all positions, as in a gate or a frozen norm."""

    def forward(self, x: Tensor, residual: Tensor | None, *factors: Any) -> tuple[Tensor, Any, Tensors]:  # type: ignore[override]
        planes = [each.reshape((*[1] * (x.dim() - each.dim()), *each.shape)[:2]) for each in factors]
        y, own, saved = super().forward(x, residual, *planes)
        shapes = [(plane.shape, each.shape) for plane, each in zip(planes, factors, strict=True)]
        return y, (own, shapes), saved

    def backward(self, memo: Any, saved: Any, gradients: Any, side: object) -> Tensors:
        own, shapes = memo
        dx, of_residual, *planes = super().backward(own, saved, gradients, side)
        of_factors = (
            None if each is None else each.reshape(-1, each.shape[-1]).sum_to_size(plane).reshape(shape)
            for each, (plane, shape) in zip(planes, shapes, strict=False)
        )
        return dx, of_residual, *of_factors

    def again(self, memo: Any, saved: Any) -> Tensor:
        x, statistics, _ = saved
        return super().forward(x, None, statistics[1], statistics[2])[0]
