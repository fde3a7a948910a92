"""What is known of each of a model's values while it is imported.

A value is a constant (a NumPy array), a node of our graph, or one of the four dataclasses here.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convengine.graph.extents import Expression, Shape, Values, evaluate
from convengine.graph.nodes import Node


class Declined(Exception):
    """A valid node is not one that we compute. The message is the reason."""


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A small tensor that follows from the inputs' shapes. `items` holds numbers and expressions."""

    items: NDArray[Any]
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        """The tensor's own shape, which is fixed."""
        return self.items.shape


@dataclass(frozen=True, eq=False)
class Stretched:
    """A tensor that is broadcast to a shape. Arithmetic uses `base`, so it is seldom written out."""

    base: NDArray[Any] | Node
    shape: Shape


@dataclass(frozen=True, eq=False)
class Integers:
    """A tensor of int8 or uint8 that our graph computes. They are its node's values."""

    node: Node
    dtype: np.dtype[Any]

    @property
    def shape(self) -> Shape:
        """That of the node."""
        return self.node.shape


@dataclass(eq=False)
class Given:
    """A value that our graph does not compute: an input, or a result of another stage.

    `dtype` and `shape` are None where they are unknown. `type` is the TypeProto of what is not a tensor.
    """

    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None
    type: Any = None


Value: TypeAlias = NDArray[Any] | Node | Symbolic | Stretched | Integers | Given
BYTES = np.dtype(np.int8), np.dtype(np.uint8)


def symbolic(items: Any, dtype: Any) -> NDArray[Any] | Symbolic:
    """The value with those items, which is a constant if none of them is an expression."""
    array = np.asarray(items, object)
    if any(isinstance(item, Expression) for item in array.flat):
        return Symbolic(array, np.dtype(dtype))
    return array.astype(dtype)


def follows_from_shapes(value: Value) -> bool:
    """Whether the value is known once the symbols are."""
    return isinstance(value.base if isinstance(value, Stretched) else value, np.ndarray | Symbolic)


def expressions_of(value: Value) -> tuple[Any, ...]:
    """All that must be evaluated to use the value: its items if it is symbolic, and else its extents."""
    return tuple(value.items.flat) if isinstance(value, Symbolic) else tuple(value.shape or ())


def array_of(value: Any, symbols: Values) -> NDArray[Any]:
    """A new array for a value that follows from shapes."""
    if isinstance(value, Symbolic):
        return np.array(evaluate(tuple(value.items.flat), symbols), value.dtype).reshape(value.items.shape)
    if isinstance(value, Stretched):
        shape: Any = evaluate(value.shape, symbols)
        return np.broadcast_to(np.asarray(value.base), shape).copy()
    return np.array(value, order="C")
