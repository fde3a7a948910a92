"""A norm, a residual and an activation as one node of autograd."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convengine.arrays.torch import PLAIN_TYPES
from convengine.engine import Engine
from convengine.torch.eager import outside_dynamo
from convengine.torch.handbacks import count_unfused
from convengine.torch.observers import is_intercepted
from convengine.torch.training.kernels import Norm, dense, empty_like, kernels_for

_relu_backward = torch.ops.aten.threshold_backward


class _FusedNorm(torch.autograd.Function):
    """Computes `activation(norm(x) * scale + shift + residual)`, and gives the statistics too.

    The backward pass computes the activation's argument again from x. Where it would need the residual for
    that, or x for nothing else, the activation is a ReLU, and it reads the result instead.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Tensor,
        residual: Tensor | None,
        centre: Tensor | None,
        norm: Norm,
        activate: Callable[[Tensor], Tensor] | None,
        engine: Engine | None,
    ) -> tuple[Tensor, Tensor]:
        """`activate` is the activation as PyTorch computes it. Without groups, `centre` is the mean."""
        kernels = kernels_for(norm, x.shape, x.dtype)
        statistics = (
            kernels.statistics(x, scale, shift)
            if norm.groups
            else kernels.given_statistics(centre, scale, shift)
        )
        y = kernels.result(x, statistics, residual if residual is None else dense(residual))
        needs_x = norm.groups or ctx.needs_input_grad[1]
        reads_y = (
            norm.activation and norm.activation.function == "relu" and (residual is not None or not needs_x)
        )
        if reads_y:
            norm, activate = norm._replace(activation=None), None
        ctx.held = norm, activate, engine
        ctx.save_for_backward(
            x if needs_x or activate else None, scale, shift, statistics, y if reads_y else None
        )
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return y, statistics

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        """The gradients of x, the scale, the shift and the residual."""
        if dy is None:
            return (None,) * 8
        (x, *saved, y), needed = ctx.saved_tensors, ctx.needs_input_grad
        norm, activate, engine = ctx.held
        if _is_plain(dy):
            dy = dense(dy) if y is None else _relu_backward(dy, y, 0, grad_input=empty_like(dy))
            gradients = _natively(norm, dy if x is None else dense(x), saved, dy, needed)
        else:
            count_unfused(engine, "a norm's backward pass is recorded, batched or traced, so PyTorch runs it")
            dy = dy if y is None else _relu_backward(dy, y, 0)
            x = torch.zeros(dy.shape, dtype=dy.dtype, device="cpu") if x is None else x
            gradients = _by_autograd(norm, activate, x, saved, dy)
        return *(each if need else None for each, need in zip((*gradients, dy), needed, strict=False)), *[
            None
        ] * 4


def _is_plain(dy: Tensor) -> bool:
    if torch.is_grad_enabled() or is_intercepted():
        return False
    return type(dy) in PLAIN_TYPES and torch._C._has_storage(dy) and dy.layout is torch.strided


def _natively(
    norm: Norm, x: Tensor, saved: list[Tensor], dy: Tensor, needed: tuple[bool, ...]
) -> tuple[Tensor | None, ...]:
    (scale, shift, statistics), kernels = saved, kernels_for(norm, dy.shape, dy.dtype)
    statistics = statistics.contiguous()  # A hook may have stored it in any form.
    sums = kernels.sums(x, statistics, dy) if norm.groups or needed[1] or needed[2] else None
    dx = kernels.gradient(x, statistics, sums, dy) if needed[0] else None
    if sums is None:
        return dx, None, None
    return dx, sums[1].sum_to_size(scale.shape), sums[0].sum_to_size(shift.shape)


def _by_autograd(
    norm: Norm, activate: Callable[[Tensor], Tensor] | None, x: Tensor, saved: list[Tensor], dy: Tensor
) -> tuple[Tensor, ...]:
    """Differentiates the definition, in a way that PyTorch can differentiate again."""
    is_recorded, spatial = torch.is_grad_enabled(), [None] * (x.dim() - 2)
    with torch.enable_grad(), torch._C._DisableAutocast():
        # Aliases, since the scale may itself depend on x.
        inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in (x, *saved[:2])]
        x, scale, shift = inputs
        if norm.groups:
            grouped = x.unflatten(1, (norm.groups, -1))
            axes = [0] * (not norm.is_per_sample) + list(range(2, grouped.dim()))
            variance, mean = torch.var_mean(grouped, axes, correction=0, keepdim=True)
            normal = ((grouped - mean) * (variance + norm.epsilon).rsqrt()).flatten(1, 2)
        else:
            normal = x - saved[2][0][..., *spatial]
        y = normal * scale[..., *spatial] + shift[..., *spatial]
        y = activate(y) if activate else y
    return torch.autograd.grad(y, inputs, dy, create_graph=is_recorded)


_apply: Callable[..., tuple[Tensor, Tensor]] = _FusedNorm.apply


def fused_norm(
    x: Tensor, scale: Tensor, shift: Tensor, residual: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor | None]:
    """Applies _FusedNorm. An empty x has no statistics, and must reach no kernel."""
    if not x.numel():
        return x * (scale.sum() + shift.sum()) + (0 if residual is None else residual), None
    # The shift is saved, and PyTorch's norms leave theirs free to be written.
    return _apply(dense(x), scale, shift.clone(), residual, *rest)
