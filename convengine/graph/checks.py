"""Checks the arguments of a Graph's methods."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from convengine._support.limits import MAX_RANK, MAX_STEP
from convengine.errors import ArgumentError, ArgumentTypeError, brief, nearest_known
from convengine.graph.extents import Expression, Extent, Shape, call
from convengine.graph.nodes import Node
from convengine.graph.operations import Pads
from convengine.ir.tensor import DType, Ints

E = TypeVar("E", bound=StrEnum)


def node(name: str, value: object, ranks: range = range(MAX_RANK + 1)) -> Node:
    """A node with one of those numbers of axes."""
    if not isinstance(value, Node):
        raise ArgumentTypeError(f"{name} is {brief(value)}; expected a node of the graph")
    if len(value.shape) not in ranks:
        raise ArgumentError(f"{name} has shape {value.shape}; expected {ranks[0]} to {ranks[-1]} axes")
    return value


def array(name: str, value: Any, dtype: DType, shape: Shape | None = None) -> NDArray[Any]:
    """Numbers in the graph's type. They are copied, unless the array is read-only."""
    try:
        values = np.asarray(value)
        values = values.astype(dtype.numpy, casting="same_kind", copy=values.flags.writeable)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentTypeError(
            f"{name} is {brief(value)}; expected an array of real numbers: {error}"
        ) from None
    if shape is not None and values.shape != shape:
        raise ArgumentError(f"{name} has shape {values.shape}; expected {shape}")
    return values


def choice(name: str, value: object, choices: Iterable[E]) -> E:
    """The member with that name."""
    known = {str(each): each for each in choices}
    if not isinstance(value, str) or value not in known:
        raise ArgumentError(f"{name} is {brief(value)}, which is unknown. {nearest_known(str(value), known)}")
    return known[value]


def real(name: str, value: Any) -> float:
    """A number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} is {brief(value)}; expected a number")
    return float(value)


def integer(name: str, value: Any, least: float, most: float = MAX_STEP) -> int:
    """An integer in a range."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} is {brief(value)}; expected an integer")
    if not least <= int(value) <= most:
        raise ArgumentError(f"{name} is {value}; expected at least {least} and at most {most}")
    return int(value)


def extent(name: str, value: Any, least: float = 0, most: float = 2**63) -> Extent:
    """An integer in a range, or an expression."""
    return value if isinstance(value, Expression) else integer(name, value, least, most)


def items(name: str, value: Any, count: int | None = None) -> list[Any]:
    """A sequence. If it must have `count` items, one value may stand for all."""
    is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if not is_sequence and count is None:
        raise ArgumentTypeError(f"{name} is {brief(value)}; expected a sequence")
    if is_sequence and count not in (None, len(value)):
        raise ArgumentError(f"{name} is {brief(value)}; expected one value, or {count}")
    return list(value) if is_sequence else [value] * (count or 0)


def steps(name: str, value: Any, count: int, least: int = 1) -> Ints:
    """An integer for each of `count` axes."""
    return tuple(integer(name, each, least) for each in items(name, value, count))


def axis(value: Any, x: Node) -> int:
    """An axis of `x`, which may count from the end."""
    return integer("axis", value, -len(x.shape), len(x.shape) - 1) % len(x.shape)


def pads(value: Any, count: int, least: int) -> Pads:
    """Each axis's padding before and after, from one number for all, or from one or two for each axis."""
    pairs = (items("padding", each, 2) for each in items("padding", value, count))
    return tuple(
        (extent("padding", a, least, MAX_STEP), extent("padding", b, least, MAX_STEP)) for a, b in pairs
    )


def window_pads(value: Any, extents: Shape, taps: Ints, stride: Ints, dilation: Ints) -> Pads:
    """The padding of a sliding window, which may also be "valid", "same" or "same_lower"."""
    if not isinstance(value, str):
        return pads(value, len(extents), least=0)
    if value not in ("valid", "same", "same_lower"):
        raise ArgumentError(f"padding is {brief(value)}; expected 'valid', 'same', 'same_lower' or integers")
    totals = (
        0 if value == "valid" else call(max, (count - 1) * gap - (length - 1) % step, 0)
        for length, count, step, gap in zip(extents, taps, stride, dilation, strict=True)
    )
    return tuple((t - t // 2, t // 2) if value == "same_lower" else (t // 2, t - t // 2) for t in totals)
