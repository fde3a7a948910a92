"""A norm, a residual and an activation as one node of autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.ir.formula import Term
from convengine.torch.eager import outside_dynamo
from convengine.torch.handbacks import count_unfused
from convengine.torch.training import gpu
from convengine.torch.training.cpu_norms import CpuNorm
from convengine.torch.training.gpu_norms import GpuNorm
from convengine.torch.training.norm import Gradients, Kernels, Norm, Parameters, Saved
from convengine.torch.training.tensors import REMEMBERED, applier, are_plain


@dataclass
class Surroundings:
    """What a graph has round one norm.

    With an alias, the node returns a tensor once more, for some of its readers. Their gradient then comes
    apart from the others', and a kernel adds the two as it reads them.
    """

    engine: Engine | None
    activation: Term | None = None
    activate: Callable[[Tensor], Tensor] | None = None  # The same, as the model calls it.
    dtype: torch.dtype | None = None  # As in Norm.
    has_aliases: bool = False  # Of the result and of x, which follow the result in that order.


@functools.lru_cache(REMEMBERED)
def kernels_for(
    norm: Norm,
    shape: torch.Size,
    dtype: torch.dtype,
    parameter_dtype: torch.dtype,
    device: torch.device | None,
) -> Kernels:
    """Those of that GPU, or else of the CPU."""
    return GpuNorm(norm, shape, dtype, parameter_dtype, device) if device else CpuNorm(norm, shape, dtype)


class _FusedNorm(torch.autograd.Function):
    """Computes a Norm.

    The backward pass computes the activation's argument again from x. Where it would need the residual for
    that, or x for nothing else, the activation is a ReLU, and it reads a mask instead.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        held: tuple[Kernels, Norm, Surroundings, Parameters],
    ) -> Any:
        """The result, with any aliases."""
        kernels, norm, around, parameters = ctx.held = held
        needs_x = bool(norm.groups) or ctx.needs_input_grad[2]
        is_relu = norm.activation is not None and norm.activation.function == "relu"
        masks = is_relu and (residual is not None or not needs_x)
        y, statistics, mask = kernels.forward(x, parameters, residual, masks)
        needs_x = needs_x or (norm.activation is not None and not masks)
        # The shift is only held, since PyTorch's norms leave theirs free to be written.
        ctx.save_for_backward(x if needs_x else None, statistics, mask, scale, y if masks else None)
        ctx.set_materialize_grads(False)
        return (y, y.detach(), x.detach()) if around.has_aliases else y

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, dy: Any, second: Any = None, addend: Any = None) -> tuple[Tensor | None, ...]:
        """The gradients of x, the residual, the scale and the shift."""
        if dy is None:
            dy, second = second, None
        if dy is None:
            return addend, None, None, None, None
        (x, statistics, mask, scale, y), needed = ctx.saved_tensors, ctx.needs_input_grad
        kernels, norm, around, (_, shift, *_) = ctx.held
        if are_plain(dy, second, addend):
            saved = Saved(x, statistics.contiguous(), mask)  # A hook may have stored them in any form.
            found = kernels.backward(saved, Gradients(dy, second, addend), needed)
        else:
            count_unfused(
                around.engine, "a norm's backward pass is recorded, batched or traced, so PyTorch runs it"
            )
            dy = dy if second is None else dy + second
            dy = dy if y is None else torch.ops.aten.threshold_backward(dy, y, 0)
            activate = around.activate if y is None else None
            dx, *of_parameters = _by_autograd(norm, activate, x, scale, shift, statistics, dy)
            found = dx if addend is None else dx + addend, dy, *of_parameters
        return (
            found[0] if needed[0] else None,
            found[1] if needed[1] else None,
            _summed(found[2], scale) if needed[2] else None,
            _summed(found[3], shift) if needed[3] else None,
            None,
        )


def _summed(gradient: Tensor, parameter: Tensor) -> Tensor:
    """A gradient that may be one for each sample and channel, in the parameter's shape."""
    if gradient.shape == parameter.shape:
        return gradient
    return (gradient if gradient.dim() > 1 else gradient[None]).sum_to_size(parameter.shape)


def _by_autograd(
    norm: Norm,
    activate: Callable[[Tensor], Tensor] | None,
    x: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    statistics: Tensor,
    dy: Tensor,
) -> tuple[Tensor, ...]:
    """The gradients of x, the scale and the shift, in a way that PyTorch can differentiate again."""
    is_recorded, spatial = torch.is_grad_enabled(), [None] * (dy.dim() - 2)
    centre, factor, offset, remainder, variance = statistics
    with torch.enable_grad(), torch._C._DisableAutocast():
        x = statistics.new_zeros(dy.shape) if x is None else x
        scale = torch.ones_like(factor) if scale is None else scale
        shift = offset + remainder * factor + (0 if shift is None else shift - shift.detach())  # As it was.
        # Aliases, since the scale may itself depend on x.
        inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (x, scale, shift)]
        x, scale, shift = (each.to(statistics.dtype) for each in inputs)
        if norm.groups:
            grouped = x.unflatten(1, (norm.groups, -1))
            axes = [0] * (not norm.is_per_sample) + list(range(2, grouped.dim()))
            variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
            normal = ((grouped - mean) * (variance + norm.epsilon).rsqrt()).flatten(1, 2)
        else:
            normal = (x - centre[..., *spatial]) * (variance + norm.epsilon).rsqrt()[..., *spatial]
        y = normal * scale[..., *spatial] + shift[..., *spatial]
        y = (activate(y) if activate else y).to(dy.dtype)
    return torch.autograd.grad(y, inputs, dy, create_graph=is_recorded)


_apply = applier(_FusedNorm)


def fused_norm(
    norm: Norm, around: Surroundings, x: Tensor, parameters: Parameters, residual: Tensor | None
) -> Any:
    """Applies _FusedNorm. An empty x has no statistics, and must reach no kernel."""
    given = [each for each in parameters if each is not None]
    if not x.numel():
        y = (x * sum(each.sum() for each in given)).to(norm.dtype) + (0 if residual is None else residual)
        return (y, y, x) if around.has_aliases else y
    kernels = kernels_for(
        norm, x.shape, x.dtype, (given[0] if given else x).dtype, x.device if gpu.holds(x) else None
    )
    return _apply(
        kernels.dense(x), residual, parameters.scale, parameters.shift, (kernels, norm, around, parameters)
    )
