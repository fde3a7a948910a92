"""Has C repeat what Python has worked out for a call, since a training step on a GPU waits for its host.

A function in Python serves each new call, and a plan then gives its *shortcut*: an expression of functions
that are all written in C. That serves the later calls whose arguments and switches are the same, tensors'
values apart. Where _shortcuts.c is not built, the function serves them all.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from convengine._support.extensions import optional_extension
from convengine.arrays.torch import PLAIN_TYPES
from convengine.engine import Engine
from convengine.errors import ArgumentError, ArgumentTypeError
from convengine.torch.engines import SWITCHES
from convengine.torch.observers import OBSERVERS, is_observed
from convengine.torch.passes import Pass, engine_of

_exchange = getattr(Tensor, "__dlpack_c_exchange_api__", None)
extension = optional_extension("convengine.dispatch._shortcuts") if _exchange else None

# The position of one of the call's arguments, or what `constant`, `applied` or `together` gives.
Expression: TypeAlias = int | tuple[object] | list[Any]
NOTHING: Expression = (None,)

# How a key describes a value of each type. A call with one of another type has no shortcut.
readers: dict[type, object] = {
    **dict.fromkeys(PLAIN_TYPES, _exchange),
    Engine: operator.attrgetter("_number"),
    torch.dtype: id,
    torch.DispatchKeySet: torch.DispatchKeySet.raw_repr,
}
_functions: weakref.WeakSet[Any] = weakref.WeakSet()


class _Host(NamedTuple):
    """What _shortcuts.c needs of PyTorch. All of its functions are written in C."""

    switches: tuple[Callable[[], object], ...] = ()  # All that a plan may read, beside its arguments.
    readers: dict[type, object] = readers
    is_grad_enabled: object = torch.is_grad_enabled
    set_grad_enabled: object = torch._C._set_grad_enabled
    set_frame_hook: object = torch._C._dynamo.eval_frame.set_eval_frame
    # If a shortcut raises one of these, the function takes the call. The last is for an engine that is gone.
    retried_errors: tuple[type[Exception], ...] = ArgumentError, ArgumentTypeError, ReferenceError
    capacity: int = 4096  # Of a table, which is emptied when it is full.


_HOST = _Host()


def with_shortcuts(
    function: Callable[..., Any], plan: Callable[..., Expression | None], *switches: Callable[[], object]
) -> Callable[..., Any]:
    """The function, with shortcuts. `plan` gets the arguments of a call that has succeeded.

    Its tensors are then plain and have data. Beside those of engines, modes and transforms, a plan may read
    only the `switches` that are given here.
    """
    if not extension:
        return function

    def unless_observed(*arguments: Any) -> Expression | None:
        return None if is_observed() else plan(*arguments)

    host = _Host((torch.is_grad_enabled, *OBSERVERS, *SWITCHES, *switches))
    _functions.add(quick := functools.partial(extension.recall, host, {}, function, unless_observed))
    return quick


def forget_shortcuts() -> None:
    """Empties every table."""
    for function in _functions:
        function.args[1].clear()


def constant(value: object) -> Expression:
    """The value itself."""
    return (value,)


def applied(function: Callable[..., Any], *operands: Expression) -> Expression:
    """The function's result."""
    return [function, *operands]


def together(*items: Expression) -> Expression:
    """A tuple."""
    return [None, *items]


def item(sequence: Expression, index: int) -> Expression:
    """One of a tuple's items."""
    return applied(operator.itemgetter(index), sequence)


def as_function(expression: Expression) -> Callable[..., Any]:
    """A function in C that evaluates the expression."""
    assert extension
    return functools.partial(extension.evaluate, expression)


def runner(pass_: Pass, first: Tensor) -> Callable[..., Tensor]:
    """`compute` for the pass under the present switches, as a function in C of two inputs and a bias."""
    assert extension
    engine = weakref.proxy(engine_of(pass_, first))
    return functools.partial(extension.run_pass, _HOST, engine, pass_.kind, pass_.options())


def gradients_of(
    passes: Sequence[Pass], x: Tensor, needed: Sequence[bool], dy: Expression, *inputs: Expression
) -> list[Expression]:
    """The gradients of x, w and the bias, given the first two's passes and the expressions for x and w."""
    operands = (dy, inputs[1]), (inputs[0], dy)
    gradients = [
        applied(runner(each, x), *pair, NOTHING) for each, pair in zip(passes, operands, strict=True)
    ]
    total = functools.partial(Tensor.sum, dtype=x.dtype)  # Or autocast would give it another type.
    gradients.append(applied(total, dy, constant((0, *range(2, x.dim())))))
    return [each if is_needed else NOTHING for each, is_needed in zip(gradients, needed, strict=True)]
