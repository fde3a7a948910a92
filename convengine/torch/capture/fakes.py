"""The fake result of a convolution that Dynamo traces, with extents that stay simple.

Padding that depends on the input, as TensorFlow's "same" does, nests an extent's expression deeper in each
layer, and PyTorch's algebra then takes minutes. Yet such a layer only divides its extent by the stride.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException
from torch.utils._sympy.functions import FloorDiv

from convengine.torch.passes import Pass

_MAX_EXTENT = 2**16  # Of a model's input. Up to here, a simpler expression is checked at every value.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: functools.reduce(np.multiply, factors),
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
    "FloorDiv": np.floor_divide,
    "CleanDiv": np.floor_divide,
    "Mod": np.mod,
    "PythonMod": np.mod,
    "IntTrueDiv": np.true_divide,
    "CeilToInt": np.ceil,
    "FloorToInt": np.floor,
}


def fake_result(pass_: Pass, x: Tensor, w: Tensor) -> Tensor:
    """What a forward pass gives."""
    shape = pass_.geometry.result_shape(x.shape, w.shape)
    return pass_._replace(shape=(*shape[:2], *map(_simplified, shape[2:]))).empty_result(x, w)


def require_tractable(x: Tensor) -> None:
    """Breaks the graph after an image has been scaled by its own extents, as in torchvision's detectors.

    The next graph then starts with new symbols.
    """
    shape: Any = x.shape
    for extent in (each.node.expr for each in shape if isinstance(each, torch.SymInt)):
        if len(extent.free_symbols) > 1 and any(
            not part.is_integer for part in sympy.preorder_traversal(extent)
        ):
            raise UnsupportedFakeTensorException("a convolution's extents were computed with fractions")


def _simplified(extent: Any) -> Any:
    if not isinstance(extent, torch.SymInt) or extent.node.hint is None:
        return extent
    simple, shapes = _as_quotient(extent.node.expr), extent.node.shape_env
    if simple is None or not shapes.evaluate_expr(sympy.Le(*simple.free_symbols, _MAX_EXTENT)):
        return extent
    return shapes.create_symintnode(simple, hint=extent.node.hint)


@functools.lru_cache(1024)
def _as_quotient(expression: Any) -> Any:
    """The expression as `(symbol + offset) // divisor`, or None if it is no such thing or is as simple."""
    kinds = {
        type(part).__name__
        for part in sympy.preorder_traversal(expression)
        if not (part.is_Integer or part.is_Symbol)
    }
    if (
        len(expression.free_symbols) != 1
        or kinds <= {"Add", "Mul", "FloorDiv"}
        or not kinds <= _FUNCTIONS.keys()
    ):
        return None
    inputs = np.arange(2, _MAX_EXTENT + 1)  # Dynamo never leaves an extent of 0 or 1 open.
    with np.errstate(all="ignore"):
        values = _evaluated(expression, inputs)
    if len(rises := np.flatnonzero(np.diff(values))) < 2:
        return None
    divisor = int(rises[-1] - rises[-2])
    offset = int(values[rises[-1] + 1] * divisor - inputs[rises[-1] + 1])
    if not np.array_equal(values, (inputs + offset) // divisor):
        return None
    # In the form that a layer with fixed padding gives, so that two branches' extents are seen to be equal.
    whole, rest = divmod(offset + 1, divisor)
    return FloorDiv(next(iter(expression.free_symbols)) + rest - 1, divisor) + whole


def _evaluated(expression: Any, inputs: Any) -> Any:
    if not expression.args:
        return inputs if expression.is_Symbol else int(expression)
    return _FUNCTIONS[type(expression).__name__](*(_evaluated(each, inputs) for each in expression.args))
