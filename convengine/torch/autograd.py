"""Runs any pass in the way that records what PyTorch now needs of it. eager.py has a shorter way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.torch.operator import dispatch
from convengine.torch.passes import INPUTS, Pass, compute, gradients

_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode AD is at work. An operator would silently lose their tangents."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_intercepted() -> bool:
    """Whether a transform or a dispatch mode must see the call."""
    return forward_ad._current_level >= 0 or _are_transforms_active() or _count_dispatch_modes() > 0


def run(pass_: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        return dispatch(pass_, first, second, bias)
    needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in (first, second, bias))
    if is_transformed() or (needs_gradient and torch.is_grad_enabled()):
        return _transformable(pass_, first, second, bias)
    return _unrecorded(pass_, first, second, bias)


def _unrecorded(pass_: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    if not _count_dispatch_modes():
        try:
            return compute(pass_, first, second, bias)
        except (ArgumentError, ArgumentTypeError):
            pass  # The dispatcher can give data to tensors that have none, such as batches of gradients.
    return dispatch(pass_, first, second, bias)


class _Opaque:
    """Keeps `torch.func` from taking a Pass for a tree of arguments."""

    def __init__(self, pass_: Pass) -> None:
        self.pass_ = pass_


class TransformableConvolution(torch.autograd.Function):
    @staticmethod
    def forward(held: _Opaque, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
        return _unrecorded(held.pass_, first, second, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.pass_, ctx.shape = inputs[0].pass_, output.shape
        ctx.save_for_backward(*inputs[1:3])
        ctx.save_for_forward(*inputs[1:3])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 4
        return None, *gradients(
            _transformable, ctx.pass_, ctx.saved_tensors, gradient, ctx.needs_input_grad[1:]
        )

    @staticmethod
    def jvp(ctx: Any, _held: None, *tangents: Tensor | None) -> Tensor:
        (first, second), (of_first, of_second, of_bias) = ctx.saved_tensors, tangents
        pairs = (of_first, second), (first, of_second)
        terms = [_transformable(ctx.pass_, a, b, None) for a, b in pairs if a is not None and b is not None]
        if of_bias is not None:
            terms.append(_along_channels(of_bias, len(ctx.shape) - 2).expand(ctx.shape).clone())
        return sum(terms[1:], terms[0])

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], held: _Opaque, *tensors: Any) -> tuple[Tensor, int]:
        first, second, bias = (
            t if axis is None else t.movedim(axis, 0) for t, axis in zip(tensors, axes[1:], strict=True)
        )
        pass_, count = held.pass_, info.batch_size
        if pass_.result != "w" and axes[2] is None and axes[3] is None:  # More samples.
            shape = pass_.shape and (count * pass_.shape[0], *pass_.shape[1:])
            result = _transformable(pass_._replace(shape=shape), first.flatten(0, 1), second, bias)
            return result.unflatten(0, first.shape[:2]), 0

        def as_groups(tensor: Tensor, mapped: int | None, role: str) -> Tensor:
            tensor = tensor.expand(count, *tensor.shape) if mapped is None else tensor
            return tensor.flatten(0, 1) if role in ("w", "bias") else tensor.movedim(0, 1).flatten(1, 2)

        axis = int(pass_.result != "w")  # The one that has the groups.
        shape = pass_.shape and tuple(n * count if i == axis else n for i, n in enumerate(pass_.shape))
        geometry = pass_.geometry._replace(groups=pass_.geometry.groups * count)
        first, second = map(as_groups, (first, second), axes[1:3], INPUTS[pass_.result])
        bias = None if bias is None else as_groups(bias, axes[3], "bias")
        result = _transformable(pass_._replace(geometry=geometry, shape=shape), first, second, bias)
        return result.unflatten(axis, (count, result.shape[axis] // count)), axis


def _along_channels(bias: Tensor, spatial_axes: int) -> Tensor:
    return bias.reshape(-1, *[1] * spatial_axes)


def _transformable(pass_: Pass, first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = _apply_transformable(_Opaque(pass_), first, second, bias)
    return result


_apply_transformable: Any = TransformableConvolution.apply
