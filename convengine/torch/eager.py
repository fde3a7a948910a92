"""The commonest call: a forward pass and its first derivatives, with no tracer, transform or mode at work.

A step that is bound by the host pays for every line here in each layer, so all else is worked out once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.torch.autograd import is_intercepted, run
from convengine.torch.engines import engine_for
from convengine.torch.passes import Pass, gradients, sum_by_channel


class Prepared:
    """A forward pass for inputs of one shape and layout, with the engine's arguments for all three passes."""

    def __init__(self, pass_: Pass, x: Tensor, w: Tensor) -> None:
        self.pass_ = pass_
        self.forward, self.backward_data, self.backward_filter = (
            (each.kind, each.options())
            for each in (pass_, pass_.derivative("x", x), pass_.derivative("w", w))
        )

    def run(self, engine: Engine | None, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        if not is_intercepted():
            try:
                if torch.is_grad_enabled() and (
                    x.requires_grad or w.requires_grad or (bias is not None and bias.requires_grad)
                ):
                    return _recorded((self, engine), x, w, bias)
                kind, options = self.forward
                y: Tensor = (engine or engine_for(x))._call(kind, (x, w, bias, None, None), None, options)
                return y
            except (ArgumentError, ArgumentTypeError):
                pass
        return run(self.pass_._replace(engine=engine), x, w, bias)


class EagerConvolution(torch.autograd.Function):
    """Without `setup_context`, whose binding of arguments would cost more than a launch does."""

    @staticmethod
    def forward(ctx: Any, held: tuple[Prepared, Engine | None], x: Tensor, w: Tensor, bias: Any) -> Any:
        prepared, engine = ctx.held = held
        ctx.save_for_backward(x, w)
        kind, options = prepared.forward
        return (engine or engine_for(x))._call(kind, (x, w, bias, None, None), None, options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (prepared, engine), (x, w), needed = ctx.held, ctx.saved_tensors, ctx.needs_input_grad
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled() or is_intercepted()):
            call, dx, dw = (engine or engine_for(x))._call, None, None
            try:
                if needed[1]:
                    kind, options = prepared.backward_data
                    dx = call(kind, (dy, w, None, None, None), None, options)
                if needed[2]:
                    kind, options = prepared.backward_filter
                    dw = call(kind, (x, dy, None, None, None), None, options)
                return None, dx, dw, sum_by_channel(dy) if needed[3] else None
            except (ArgumentError, ArgumentTypeError):
                pass
        return None, *gradients(run, prepared.pass_._replace(engine=engine), (x, w), dy, needed[1:])


# Past Function.apply's own Python, which is all for the transforms.
_recorded: Callable[..., Tensor] = super(torch.autograd.Function, EagerConvolution).apply
