"""The eager path: a forward pass and its first derivatives, with no tracer, transform or mode at work.

A host-bound training step pays for every line here in each layer, so all else is worked out once.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.ir.arguments import Options
from convengine.ir.problem import is_signal_filter
from convengine.torch.autograd import gradients
from convengine.torch.engines import engine_for
from convengine.torch.observers import is_intercepted
from convengine.torch.operator import dispatch
from convengine.torch.passes import Pass, is_recorded, sum_by_channel
from convengine.torch.profiling import call
from convengine.torch.shortcuts import (
    NOTHING,
    Expression,
    applied,
    as_function,
    constant,
    extension,
    gradients_of,
    item,
    readers,
    runner,
    together,
    with_shortcuts,
)

F = TypeVar("F", bound=Callable[..., Any])

_SHAPE = Options._fields.index("result_shape")
_numbers = itertools.count()


def outside_dynamo(function: F) -> F:
    """The function, untraced when PyTorch calls it back, as in a compiled step's `backward`."""
    return cast(F, torch.compiler.disable(function))


class Prepared:
    """A layer's forward pass on inputs of one layout, with the engine's arguments for all three passes."""

    def __init__(self, pass_: Pass, x: Tensor, w: Tensor) -> None:
        self.pass_, self.number = pass_, next(_numbers)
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
                own, (kind, options) = engine or engine_for(x, self.is_filter), self.forward
                if is_recorded(x, w, bias):
                    return _recorded((self, engine), functools.partial(call, own, kind, options), x, w, bias)
                return call(own, kind, options, x, w, bias)
            except (ArgumentError, ArgumentTypeError):
                pass  # The dispatcher gives data to tensors that have none, such as a batch of gradients.
        return dispatch(self.pass_._replace(engine=engine), x, w, bias)

    def shortcut(
        self, engine: Engine | None, tensors: Sequence[Any], given_engine: Expression, *operands: Expression
    ) -> Expression:
        """That of `run` for the tensors x, w and bias, given the expressions for the engine and for them."""
        run = runner(self.pass_._replace(engine=engine), tensors[0])
        if not is_recorded(*tensors):
            return applied(run, *operands)
        return applied(_recorded, together(constant(self), given_engine), constant(run), *operands)


readers[Prepared] = operator.attrgetter("number")
Held: TypeAlias = tuple[Prepared, Engine | None]


def backward_in_python(
    held: Held, saved: Sequence[Tensor], needed: Sequence[bool], dy: Tensor
) -> tuple[Any, ...]:
    """Runs the backward passes that are needed, through the dispatcher if they must be recorded."""
    (prepared, engine), (x, w), needed = held, saved, needed[2:]
    if not (torch.compiler.is_compiling() or torch.is_grad_enabled() or is_intercepted()):
        own, dx, dw = engine or engine_for(x, prepared.is_filter), None, None
        try:
            if needed[0]:
                kind, before, after = prepared.backward_data
                dx = call(own, kind, (*before, tuple(x.shape), *after), dy, w)
            if needed[1]:
                kind, options = prepared.backward_filter
                dw = call(own, kind, options, x, dy)
            return None, None, dx, dw, sum_by_channel(dy) if needed[2] else None
        except (ArgumentError, ArgumentTypeError):
            pass  # As in `Prepared.run`.
    return None, None, *gradients(prepared.pass_._replace(engine=engine), (x, w), dy, needed)


def plan_backward(
    held: Held, saved: Sequence[Tensor], needed: Sequence[bool], _: Tensor
) -> Expression | None:
    """The shortcut of `backward_in_python`."""
    if torch.is_grad_enabled():
        return None
    (prepared, engine), (x, w) = held, saved
    pass_ = prepared.pass_._replace(engine=engine)
    passes = pass_.derivative("x", x), pass_.derivative("w", w)
    return together(NOTHING, NOTHING, *gradients_of(passes, x, needed[2:], 3, item(1, 0), item(1, 1)))


class EagerConvolution(torch.autograd.Function):
    """The autograd function of the eager path.

    It has no `setup_context`, whose binding of arguments would cost more than a launch does.
    """

    @staticmethod
    def forward(ctx: Any, held: Held, run: Callable[..., Tensor], x: Tensor, w: Tensor, bias: Any) -> Tensor:
        """Runs the forward pass on the engine, and saves its inputs."""
        ctx.held, ctx.to_save = held, (x, w)
        return run(x, w, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients. Compiled autograd traces this."""
        return backward_in_python(ctx.held, ctx.saved_tensors, ctx.needs_input_grad, dy)


def put_in_c(function: Any, result: Expression, gradients: Callable[..., Any]) -> None:
    """Gives an autograd function its two methods in C.

    `result` has the arguments of `EagerConvolution.forward`, and `gradients` those of `backward_in_python`.
    """
    function.forward = as_function(item(together(applied(setattr, 0, constant("held"), 1), result), 1))
    held = (applied(operator.attrgetter(name), 0) for name in ("held", "saved_tensors", "needs_input_grad"))
    backward = as_function(applied(gradients, *held, 1))
    # Autograd calls the context's `apply`. A function in C does not bind as a method does, so this binds it.
    function._backward_cls.apply = property(functools.partial(functools.partial, backward))


if extension:
    _saving = applied(setattr, 0, constant("to_save"), together(3, 4))
    _result = item(together(_saving, applied(operator.call, 2, 3, 4, 5)), 1)
    put_in_c(EagerConvolution, _result, with_shortcuts(backward_in_python, plan_backward))

# Skips the Python part of Function.apply, which only `torch.func`'s transforms need.
_recorded: Callable[..., Tensor] = super(torch.autograd.Function, EagerConvolution).apply
