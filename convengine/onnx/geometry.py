"""What ONNX's operators that move elements mean, for constants and for nodes alike."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from convengine.errors import brief
from convengine.graph import extents
from convengine.graph.extents import Extent, Shape
from convengine.onnx.calls import Call, axes_in, axis_in
from convengine.onnx.values import Declined

_ENDLESS = 2**62  # Exporters write the largest integer for "to the end".
RESHAPES = "Reshape", "Flatten", "Squeeze", "Unsqueeze"


def reshaped(call: Call) -> list[Extent]:
    """The shape that one of RESHAPES gives. One extent may be -1."""
    shape = call.shape()
    if call.op == "Flatten":
        axis = call.integer("axis", 1)
        axis = axis if axis == len(shape) else axis_in(axis, len(shape))
        return [math.prod(shape[:axis]), math.prod(shape[axis:])]
    if call.op == "Reshape":
        wanted, keeps_zeros = call.extents(1, "shape"), call.integer("allowzero", 0)
        if any(isinstance(n, int) and n < -1 for n in wanted) or (
            0 in wanted[len(shape) :] and not keeps_zeros
        ):
            raise ValueError(f"its input has shape {shape}, which cannot be reshaped to {brief(wanted)}")
        return [shape[i] if n == 0 and not keeps_zeros else n for i, n in enumerate(wanted)]
    axes = call.listed("axes", 1)
    if call.op == "Unsqueeze":
        rank, rest = len(shape) + len(axes), iter(shape)
        new = axes_in(axes, rank)
        return [1 if axis in new else next(rest) for axis in range(rank)]
    if not axes and not extents.is_known(shape):
        raise Declined("the rank of its result depends on the size of its input")
    gone = axes_in(axes, len(shape)) or [axis for axis, n in enumerate(shape) if n == 1]
    if any(isinstance(shape[axis], int) and shape[axis] != 1 for axis in gone):
        raise ValueError(f"its input has shape {shape}; expected 1 on the axes {axes}")
    return [n for axis, n in enumerate(shape) if axis not in gone]


def permutation(call: Call) -> list[int]:
    """A Transpose's order of axes."""
    rank = len(call.shape())
    return call.integers("perm", list(reversed(range(rank))))


def slices(call: Call) -> Iterator[tuple[int, Any, Any, int]]:
    """Each axis that a Slice cuts, with Python's start, stop and step."""
    shape, is_old = call.shape(), call.opset < 10
    starts: list[Any] = call.integers("starts") if is_old else call.extents(1, "start")
    stops: list[Any] = call.integers("ends") if is_old else call.extents(2, "end")
    axes = axes_in(call.listed("axes", 3) or range(len(starts)), len(shape))
    steps = call.fixed(4, "step") if call.has(4) else [1] * len(starts)
    if not len(starts) == len(stops) == len(axes) == len(steps) or 0 in steps:
        raise ValueError("expected as many starts, ends, axes and steps, and no step of 0")
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        if step < 0 and start != -1:  # ONNX moves a start that lies before the first element onto it.
            start = extents.call(max, start, -shape[axis])
        is_endless = isinstance(stop, int) and (stop if step > 0 else -stop) >= _ENDLESS
        yield axis, start, None if is_endless else stop, step


def split_lengths(call: Call) -> tuple[int, list[Extent]]:
    """A Split's axis, and the length of each part."""
    shape, count = call.shape(), len(call.outputs)
    axis = axis_in(call.integer("axis", 0), len(shape))
    lengths: list[Any] = call.extents(1, "split") if call.has(1) else call.integers("split", [])
    if not count or call.integer("num_outputs", count) != count or len(lengths) not in (0, count):
        raise ValueError(f"it has {count} outputs; expected one for each part")
    if not lengths:
        each = (shape[axis] + count - 1) // count
        lengths = [each] * (count - 1) + [shape[axis] - each * (count - 1)]
    left = shape[axis] - sum(lengths)
    if (isinstance(left, int) and left) or any(isinstance(n, int) and n < 0 for n in lengths):
        raise ValueError(f"an extent of {shape[axis]} cannot be split into {brief(lengths)}")
    return axis, lengths


def broadcast(*shapes: Shape) -> Shape:
    """The shape that these broadcast to."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(extents.broadcast(*column) for column in zip(*padded, strict=True))
