"""The eager path: a forward pass and its first derivatives, with no tracer, transform or mode at work.

A host-bound training step pays for every line here in each layer, so all else is worked out once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.arguments import Options
from convengine.ir.problem import is_signal_filter
from convengine.torch.autograd import gradients
from convengine.torch.engines import engine_for
from convengine.torch.operator import dispatch
from convengine.torch.passes import Pass, sum_by_channel
from convengine.torch.profiling import call

F = TypeVar("F", bound=Callable[..., Any])

_SHAPE = Options._fields.index("result_shape")
_are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_pre_dispatch_mode = functools.partial(
    torch._C._dispatch_tls_is_dispatch_key_included, torch._C.DispatchKey.PreDispatch
)


def has_dispatch_mode() -> bool:
    """Whether a dispatch mode is at work, such as a tracer's, before autograd or after it."""
    return _count_dispatch_modes() > 0 or _has_pre_dispatch_mode()


def is_intercepted() -> bool:
    """Whether forward-mode AD, `torch.func` or a dispatch mode must see the call."""
    return forward_ad._current_level >= 0 or _are_transforms_active() or has_dispatch_mode()


def outside_dynamo(function: F) -> F:
    """The function, untraced when PyTorch calls it back, as in a compiled step's `backward`."""
    return cast(F, torch.compiler.disable(function))


class Prepared:
    """A layer's forward pass on inputs of one layout, with the engine's arguments for all three passes."""

    def __init__(self, pass_: Pass, x: Tensor, w: Tensor) -> None:
        self.pass_ = pass_
        self.is_filter = is_signal_filter(x.shape, pass_.geometry.groups)
        self.forward, (kind, options), self.backward_filter = (
            (each.kind, each.options())
            for each in (pass_, pass_.derivative("x", x), pass_.derivative("w", w))
        )
        self.backward_data = kind, options[:_SHAPE], options[_SHAPE + 1 :]  # The input's shape goes between.

    def run(self, engine: Engine | None, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        """Runs the forward pass: straight on the engine if it can, else through PyTorch's dispatcher."""
        if not is_intercepted():
            try:
                if torch.is_grad_enabled() and (
                    x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)
                ):
                    return _recorded((self, engine), x, w, bias)
                kind, options = self.forward
                return call(engine or engine_for(x, self.is_filter), kind, options, x, w, bias)
            except (ArgumentError, ArgumentTypeError):
                pass  # The dispatcher gives data to tensors that have none, such as a batch of gradients.
        return dispatch(self.pass_._replace(engine=engine), x, w, bias)


class EagerConvolution(torch.autograd.Function):
    """The autograd function of the eager path.

    It has no `setup_context`, whose binding of arguments would cost more than a launch does.
    """

    @staticmethod
    def forward(ctx: Any, held: tuple[Prepared, Engine | None], x: Tensor, w: Tensor, bias: Any) -> Any:
        """Runs the forward pass on the engine, and saves its inputs."""
        prepared, engine = ctx.held = held
        ctx.save_for_backward(x, w)
        kind, options = prepared.forward
        return call(engine or engine_for(x, prepared.is_filter), kind, options, x, w, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Runs the backward passes that are needed, through the dispatcher if they must be recorded."""
        (prepared, engine), (x, w), needed = ctx.held, ctx.saved_tensors, ctx.needs_input_grad
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled() or is_intercepted()):
            own, dx, dw = engine or engine_for(x, prepared.is_filter), None, None
            try:
                if needed[1]:
                    kind, before, after = prepared.backward_data
                    dx = call(own, kind, (*before, tuple(x.shape), *after), dy, w)
                if needed[2]:
                    kind, options = prepared.backward_filter
                    dw = call(own, kind, options, x, dy)
                return None, dx, dw, sum_by_channel(dy) if needed[3] else None
            except (ArgumentError, ArgumentTypeError):
                pass  # As in `Prepared.run`.
        return None, *gradients(prepared.pass_._replace(engine=engine), (x, w), dy, needed[1:])


# Skips the Python part of Function.apply, which only `torch.func`'s transforms need.
_recorded: Callable[..., Tensor] = super(torch.autograd.Function, EagerConvolution).apply
