"""The operator's derivatives in both modes, and its batching rule.

They are kernels of the dispatcher, as those of PyTorch's own operators are, so `torch.func` applies them at
each of its levels, in any nesting. `register_autograd` has no forward mode, and an `autograd.Function` round
the operator cannot be functionalized.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from convengine.torch.operator import OPERATOR, dispatch, library, read_pass
from convengine.torch.passes import INPUTS, Pass, sum_by_channel


def gradients(
    pass_: Pass, inputs: Sequence[Tensor], gradient: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of a pass's two inputs and its bias.

    That of x, w or y is itself a pass, on the other two.
    """
    roles = INPUTS[pass_.result]
    tensors = {roles[0]: inputs[0], roles[1]: inputs[1], pass_.result: gradient}

    def of(role: str) -> Tensor:
        first, second = INPUTS[role]
        return dispatch(pass_.derivative(role, tensors[role]), tensors[first], tensors[second], None)

    return (
        of(roles[0]) if needed[0] else None,
        of(roles[1]) if needed[1] else None,
        sum_by_channel(gradient) if needed[2] else None,
    )


class Convolution(_SingleLevelFunction):
    """The autograd function that records the operator for one level of autograd.

    `below()` runs it for all the others.
    """

    @staticmethod
    def forward(
        ctx: Any, first: Tensor, second: Tensor, bias: Tensor | None, pass_: Pass, below: Callable[[], Tensor]
    ) -> Tensor:
        """Runs the operator, and saves its inputs for both modes of differentiation."""
        result = below()
        ctx.pass_, ctx.shape = pass_, result.shape
        ctx.save_for_backward(first, second)
        ctx.save_for_forward(first, second)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of the two inputs and the bias."""
        if gradient is None:
            return (None,) * 5
        return *gradients(ctx.pass_, ctx.saved_tensors, gradient, ctx.needs_input_grad), None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        """The result's tangent, which by bilinearity is a sum of one pass for each input's tangent."""
        of_first, of_second, of_bias = tangents[:3]
        # PyTorch turns forward mode off here, which would hide these operations from an outer `jvp`.
        with forward_ad._set_fwd_grad_enabled(True):
            first, second = (forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors)
            pairs = (of_first, second), (first, of_second)
            terms = [dispatch(ctx.pass_, a, b, None) for a, b in pairs if a is not None and b is not None]
            if of_bias is not None:
                terms.append(of_bias.reshape(-1, *[1] * (len(ctx.shape) - 2)).expand(ctx.shape).clone())
            return sum(terms[1:], terms[0])


_apply = cast(Any, Convolution).apply


def _record(keys: Any, first: Tensor, second: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def below() -> Tensor:
        # A Function turns both modes off, and the outer levels of `torch.func` need them as they were.
        with (
            torch.set_grad_enabled(backward_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            result: Tensor = OPERATOR.redispatch(
                keys & torch._C._after_autograd_keyset, first, second, bias, *arguments
            )
        return result

    with enable_single_level_autograd_function():
        recorded: Tensor = _apply(first, second, bias, read_pass(*arguments), below)
    return recorded


def _batched(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Tensor, int]:
    """The operator's rule for `vmap`.

    The mapped axis joins the samples if the weights and the bias are shared, and otherwise the groups.
    """
    first, second, bias = (
        t if axis is None else t.movedim(axis, 0) for t, axis in zip(arguments[:3], axes, strict=False)
    )
    pass_, count = read_pass(*arguments[3:]), info.batch_size
    if pass_.result != "w" and axes[1] is None and axes[2] is None:
        shape = pass_.shape and (count * pass_.shape[0], *pass_.shape[1:])
        result = dispatch(pass_._replace(shape=shape), first.flatten(0, 1), second, bias)
        return result.unflatten(0, first.shape[:2]), 0

    def as_groups(tensor: Tensor, mapped: int | None, role: str) -> Tensor:
        tensor = tensor.expand(count, *tensor.shape) if mapped is None else tensor
        return tensor.flatten(0, 1) if role in ("w", "bias") else tensor.movedim(0, 1).flatten(1, 2)

    axis = int(pass_.result != "w")  # The one that has the groups.
    shape = pass_.shape and tuple(n * count if i == axis else n for i, n in enumerate(pass_.shape))
    geometry = pass_.geometry._replace(groups=pass_.geometry.groups * count)
    first, second = map(as_groups, (first, second), axes[:2], INPUTS[pass_.result])
    bias = None if bias is None else as_groups(bias, axes[2], "bias")
    result = dispatch(pass_._replace(geometry=geometry, shape=shape), first, second, bias)
    return result.unflatten(axis, (count, result.shape[axis] // count)), axis


library.impl("convolution", _record, "Autograd", with_keyset=True)
torch.library.register_vmap(OPERATOR, _batched, lib=library)
