"""Operators that move, repeat or resample elements, as nodes of a graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from convengine._support.limits import MAX_RANK
from convengine.graph.nodes import Node
from convengine.graph.operations import Border, Coordinates
from convengine.onnx import geometry
from convengine.onnx.calls import Call, Table, axes_in, axis_in
from convengine.onnx.values import Declined, Stretched, Value
from convengine.onnx.weights import numpy_type

MOVEMENT = Table()


def _require_rank(shape: Sequence[Any]) -> None:
    if len(shape) > MAX_RANK:
        raise Declined(f"its result has more than {MAX_RANK} axes")


@MOVEMENT.of("Identity")
def _identity(call: Call) -> Node:
    return call.tensor()


@MOVEMENT.of("Dropout")
def _dropout(call: Call) -> Node:
    call.ignore("ratio", "seed")
    if call.has(2) and call.constant(2, "training mode").any():
        raise Declined("it is in training mode")
    return call.tensor()


@MOVEMENT.of("Cast", "CastLike")
def _cast(call: Call) -> Node:
    call.ignore("saturate", "round_mode")
    dtype = numpy_type(call.integer("to")) if call.op == "Cast" else call.scope.dtype_of(call.value(1))
    if dtype is None or dtype != call.scope.dtype:
        raise Declined(f"it casts to {dtype or 'an unknown type'}")
    return call.tensor()


@MOVEMENT.of(*geometry.RESHAPES)
def _reshape(call: Call) -> Node:
    x, shape = call.tensor(), geometry.reshaped(call)
    _require_rank(shape)
    return call.graph.reshape(x, shape)


@MOVEMENT.of("Transpose")
def _transpose(call: Call) -> Node:
    return call.graph.transpose(call.tensor(), geometry.permutation(call))


@MOVEMENT.of("Expand")
def _expand(call: Call) -> Value:
    x = call.tensor()
    _require_rank(shape := geometry.broadcast(x.shape, tuple(call.extents(1, "shape"))))
    if any(isinstance(extent, int) and extent < 0 for extent in shape):
        raise ValueError(f"its shape is {shape}; expected no negative extent")
    return x if shape == x.shape else Stretched(x, shape)


@MOVEMENT.of("Concat")
def _concat(call: Call) -> Node:
    parts = [call.tensor(index) for index in range(max(len(call.names), 1))]
    return call.graph.concat(parts, call.integer("axis"))


@MOVEMENT.of("Split")
def _split(call: Call) -> list[Node]:
    x, (axis, lengths) = call.tensor(), geometry.split_lengths(call)
    return call.graph.split(x, lengths, axis)


@MOVEMENT.of("Slice")
def _slice(call: Call) -> Node:
    x = call.tensor()
    for bounds in geometry.slices(call):
        x = call.graph.slice(x, *bounds)
    return x


@MOVEMENT.of("Gather")
def _gather(call: Call) -> Node:
    indices, x, graph = call.constant(1, "index"), call.tensor(), call.graph
    axis, listed = axis_in(call.integer("axis", 0), len(x.shape)), indices.reshape(-1).tolist()
    if isinstance(extent := x.shape[axis], int):
        if not all(-extent <= index < extent for index in listed):
            raise ValueError(f"an index lies outside the {extent} elements of axis {axis}")
        listed = [index % extent for index in listed]
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    if not listed or step < 1 or listed != list(range(listed[0], listed[-1] + 1, step)[: len(listed) + 1]):
        raise Declined("its indices are not those of a slice")
    if listed[0] < 0 <= listed[-1]:
        raise Declined("its indices wrap around")
    _require_rank(shape := (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return graph.reshape(graph.slice(x, axis, listed[0], listed[-1] + 1 or None, step), shape)


@MOVEMENT.of("Pad")
def _pad(call: Call) -> Node:
    x, is_old = call.tensor(), call.opset < 11
    rank = len(x.shape)
    amounts: list[Any] = call.integers("pads") if is_old else call.extents(1, "padding")
    axes = axes_in(call.fixed(3, "list of axes"), rank) if call.has(3) else list(range(rank))
    if len(amounts) != 2 * len(axes):
        raise ValueError(f"it has {len(amounts)} pads; expected two for each of {len(axes)} axes")
    pairs = dict(zip(axes, zip(amounts, amounts[len(axes) :], strict=False), strict=True))
    value = call.constant(2, "value").item() if call.has(2) else call.real("value", 0.0)
    border = call.choice("mode", *Border)
    if all(amount == 0 for amount in amounts):
        return x
    return call.graph.pad(x, [pairs.get(axis, (0, 0)) for axis in range(rank)], border, value)


@MOVEMENT.of("DepthToSpace", "SpaceToDepth")
def _blocks(call: Call) -> Node:
    x, side, graph = call.tensor(), call.integer("blocksize"), call.graph
    if len(x.shape) != 4 or side < 1:
        raise ValueError(
            f"its input has shape {x.shape} and its blocksize is {side}; expected 4 axes, and 1 or more"
        )
    (n, c, h, w), is_depth_first = x.shape, call.choice("mode", "DCR", "CRD") == "DCR"
    if call.op == "SpaceToDepth":
        blocks = graph.reshape(x, (n, c, h // side, side, w // side, side))
        blocks = graph.transpose(blocks, (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4))
        return graph.reshape(blocks, (n, c * side * side, h // side, w // side))
    if not is_depth_first:
        return graph.pixel_shuffle(x, side)
    blocks = graph.transpose(graph.reshape(x, (n, side, side, c // side**2, h, w)), (0, 3, 4, 1, 5, 2))
    return graph.reshape(blocks, (n, c // side**2, h * side, w * side))


@MOVEMENT.of("Resize", "Upsample")
def _resize(call: Call) -> Node:
    # These change only cubic interpolation, and cropping.
    call.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")
    x, is_old = call.tensor(), call.op == "Upsample" or call.opset < 11
    if call.integer("antialias", 0):
        raise Declined("it has antialiasing")
    rounding = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    modes = (each for each in Coordinates if each is not Coordinates.PYTORCH_NEAREST)
    coordinates = call.choice("coordinate_transformation_mode", *modes)
    rounding, coordinates = ("floor", "asymmetric") if is_old else (rounding, coordinates)
    interpolation = "linear" if call.choice("mode", "nearest", "linear") == "linear" else rounding
    call.choice("keep_aspect_ratio_policy", "stretch")
    axes = axes_in(call.integers("axes", range(len(x.shape))), len(x.shape))

    def spread(given: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        if len(given) != len(axes):
            raise ValueError(f"it has {len(given)} scales or sizes; expected {len(axes)}")
        return [given[axes.index(axis)] if axis in axes else other for axis, other in enumerate(others)]

    if call.has(3) and (sizes := call.extents(3, "size")):
        return call.graph.resize(
            x, spread(sizes, x.shape), interpolation=interpolation, coordinates=coordinates
        )
    if call.opset < 9:
        scales = call.attribute("scales", onnx.AttributeProto.FLOATS)
    else:
        scales = call.constant(1 if is_old else 2, "scale").reshape(-1).tolist()
    if is_old and interpolation != "linear" and min(scales, default=1) < 1:
        raise Declined("its opset does not say which pixel is nearest")
    scales = spread(scales, [1.0] * len(x.shape))
    return call.graph.resize(x, scales=scales, interpolation=interpolation, coordinates=coordinates)
