"""A GPU's warm calls under autocast, whose node of autograd also casts the weights and their gradients.

Each cast of PyTorch's would be a node of its own, and cost the host a third of what a convolution does. These
shortcuts give the same bits and save the same tensors as the first call, which goes that way.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.executor import step_list
from convengine.ir.roles import SLOTS
from convengine.ir.tensor import MAX_ALIGNMENT, TensorSpec
from convengine.runtimes import Elementwise
from convengine.torch.eager import Held, Prepared, backward_in_python, plan_backward, put_in_c
from convengine.torch.shortcuts import (
    Expression,
    applied,
    as_function,
    constant,
    extension,
    item,
    runner,
    together,
    with_shortcuts,
)
from convengine.torch.training import kernels
from convengine.torch.training.tensors import REMEMBERED


@functools.lru_cache(REMEMBERED)
def _caster(
    count: int, old: torch.dtype, new: torch.dtype, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """`Tensor.to`, as a function in C, for an aligned tensor whose `count` elements leave no gap."""
    assert step_list.extension
    result, source = (TensorSpec((count,), each, str(device)) for each in (new, old))
    kernel = kernels.Kernel(Elementwise(result, source), device)
    table: list[Expression] = [constant(0)] * (len(SLOTS) + 1)
    table[SLOTS["x"]], table[SLOTS["y"]] = applied(Tensor.data_ptr, 0), applied(Tensor.data_ptr, 1)
    context = applied(operator.attrgetter("context"), constant(kernel.steps.native))
    launch = applied(step_list.extension.run, context, together(*table), applied(kernel.stream))
    copy = as_function(item(together(launch, 1), 1))
    return as_function(applied(copy, 0, applied(functools.partial(torch.empty_like, dtype=new), 0)))


def _cast(value: Expression, like: Tensor | None, old: torch.dtype, new: torch.dtype) -> Expression:
    if like is None:
        return value
    # A call's key does not show that PyTorch has negated a tensor lazily.
    return applied(_caster(like.numel(), old, new, like.device), applied(Tensor.resolve_neg, value))


def _backward(
    held: tuple[Held, Tensor, Any], saved: Sequence[Tensor], needed: Sequence[bool], dy: Tensor
) -> Any:
    """The gradients, which autograd then casts. `held` has the weights and the bias as they were given."""
    x, w = saved
    if torch.is_grad_enabled():  # A second derivative must reach the weights through their copy.
        w = w + (held[1] - held[1].detach()).to(w.dtype)
    return backward_in_python(held[0], (x, w), needed, dy)


def _plan_backward(
    held: Any, saved: Sequence[Tensor], needed: Sequence[bool], dy: Tensor
) -> Expression | None:
    plan: Any = plan_backward(held[0], saved, needed, dy)
    if plan:
        for place, given in zip((-2, -1), held[1:], strict=True):
            plan[place] = _cast(plan[place], given if needed[place] else None, dy.dtype, torch.float32)
    expression: Expression | None = plan
    return expression


class CastingConvolution(torch.autograd.Function):
    """An EagerConvolution whose `run` gives the result and the copy of the weights."""

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        """The gradients. Compiled autograd traces this."""
        return _backward(ctx.held, ctx.saved_tensors, ctx.needs_input_grad, dy)


if extension:
    # Its arguments are the context, x, and what `run` gives.
    _finish = as_function(
        item(together(applied(setattr, 0, constant("to_save"), together(1, item(2, 1))), item(2, 0)), 1)
    )
    put_in_c(
        CastingConvolution,
        applied(_finish, 0, 3, applied(operator.call, 2, 3, 4, 5)),
        with_shortcuts(_backward, _plan_backward),
    )

_recorded: Callable[..., Tensor] = super(torch.autograd.Function, CastingConvolution).apply


def can_cast(*weights: Tensor | None) -> bool:
    """Whether `shortcut` takes the weights and the bias."""
    return step_list.extension is not None and all(each is None or _is_castable(each) for each in weights)


def _is_castable(w: Tensor) -> bool:
    is_dense = w.is_contiguous() or w.movedim(1 % w.dim(), -1).is_contiguous()
    return kernels.on_gpu(w) and w.dtype is torch.float32 and is_dense and not w.data_ptr() % MAX_ALIGNMENT


def shortcut(
    prepared: Prepared,
    engine: Engine | None,
    tensors: Sequence[Any],
    given_engine: Expression,
    *operands: Expression,
) -> Expression:
    """As `Prepared.shortcut`, for a recorded call whose weights and bias are yet to get x's type."""
    x, w, bias = tensors
    run = runner(prepared.pass_._replace(engine=engine), x)
    both = as_function(together(applied(run, 0, 1, 2), 1))
    cast = as_function(applied(both, 0, _cast(1, w, w.dtype, x.dtype), _cast(2, bias, w.dtype, x.dtype)))
    held = together(together(constant(prepared), given_engine), *operands[1:])
    return applied(_recorded, held, constant(cast), *operands)
