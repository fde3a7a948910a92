"""Each operation's meaning, in float64 on NumPy. It folds constants, and kernels are tested against it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convengine import reference
from convengine.graph import operations as ops
from convengine.graph.extents import Values, symbol_of
from convengine.graph.nodes import Network, Node
from convengine.ir.encoding import Encoding
from convengine.ir.formula import Formula, Term
from convengine.ir.problem import Kind, Problem
from convengine.ir.tensor import Ints, TensorSpec

Array: TypeAlias = NDArray[Any]


def run(network: Network, feeds: Mapping[str, Array], values: Values | None = None) -> dict[str, Array]:
    """The network's outputs. `values` has those of any symbols that its inputs do not give."""
    values = dict(values or {})
    arrays: dict[Node, Array] = {node: np.asarray(feeds[node.name], np.float64) for node in network.inputs}
    for node, array in arrays.items():
        values.update(zip(map(symbol_of, node.shape), array.shape, strict=True))
    for node in network.nodes:
        if node not in arrays:
            arrays[node] = compute(node.operation.at(values), *(arrays[each] for each in node.inputs))
    outputs = {name: arrays[node] for name, node in network.outputs.items()}
    return outputs | {
        name: Encoding(dtype=dtype).encode(outputs[name]) for name, dtype in network.integers.items()
    }


@np.errstate(all="ignore")
def compute(operation: Any, *inputs: Array) -> Array:
    """The result of an operation that holds no expression."""
    values = _unrounded(operation, *inputs)
    return operation.encoding.rounded(values) if getattr(operation, "encoding", None) else values


def _unrounded(operation: Any, *inputs: Array) -> Array:
    shape: Any = operation.shape(*(each.shape for each in inputs))
    x = np.asarray(inputs[0], np.float64) if inputs else np.zeros(())
    match operation:
        case ops.Constant(array):
            return array.astype(np.float64)
        case ops.Conv():
            return _conv(operation, dict(zip(operation.roles, inputs, strict=True)))
        case ops.Pointwise(formula):
            return np.broadcast_to(formula.evaluate(inputs, np.float64), shape)
        case ops.Lookup(source, table, encoding=encoding) if encoding:
            return encoding.decode(np.frombuffer(table, np.uint8)[source.encode(x).astype(int)])
        case ops.Excite(mean, (squeezing, exciting)):
            return np.asarray(x * compute(exciting, compute(squeezing, compute(mean, x))))
        case ops.Reinterpret(source, target):
            return target.decode(source.encode(x))
        case ops.GroupNorm(groups, epsilon, scale, shift, activation):
            normal = _normalised(x.reshape(len(x), groups, math.prod(shape[1:]) // groups), (2,), epsilon)
            return _activated(
                normal.reshape(shape) * _by_channel(scale, x) + _by_channel(shift, x), activation
            )
        case ops.LayerNorm(axes, epsilon, scale, shift):
            normal = _normalised(x, tuple(range(-axes, 0)), epsilon)
            return np.asarray(normal * (1 if scale is None else scale) + (0 if shift is None else shift))
        case ops.Softmax(axis, is_log):
            shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
            logs: Array = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
            return logs if is_log else np.exp(logs)
        case ops.Reduce(reduction, axes):
            return reduced(x, reduction, axes)
        case ops.Pool():
            return _pool(operation, x, shape)
        case ops.AdaptivePool(is_max):
            return _adaptive_pool(x, shape, ops.Reduction.MAX if is_max else ops.Reduction.MEAN)
        case ops.Resize():
            return _resize(operation, x)
        case ops.Pad():
            return _pad(operation, x)
        case ops.Concat(axis):
            return np.concatenate(inputs, axis, dtype=np.float64)
        case ops.Slice():
            return x[
                (slice(None),) * operation.axis + (slice(operation.start, operation.stop, operation.step),)
            ]
        case ops.Transpose(axes):
            return x.transpose(axes)
        case _:
            return x.reshape(shape)


def reduced(x: Array, reduction: ops.Reduction, axes: Ints) -> Array:
    """A reduction that keeps its axes."""
    if reduction in ("max", "min"):
        sign = 1 if reduction == "max" else -1
        return np.asarray(sign * (sign * x).max(axes, keepdims=True, initial=-np.inf))
    terms = np.abs(x) if reduction == "l1" else x * x if reduction in ("l2", "sum_of_squares") else x
    total = np.asarray(terms.sum(axes, keepdims=True))
    if reduction == "mean":
        return np.asarray(total / math.prod(x.shape[axis] for axis in axes))
    return np.sqrt(total) if reduction == "l2" else total


def _by_channel(vector: Array, like: Array) -> Array:
    return vector.reshape(-1, *[1] * (like.ndim - 2))


def _activated(x: Array, activation: Term | None) -> Array:
    return Formula(1, (activation,) if activation else ()).evaluate([x], np.float64)


def _normalised(x: Array, axes: Ints, epsilon: float) -> Array:
    centred = x - reduced(x, ops.Reduction.MEAN, axes)
    return np.asarray(centred / np.sqrt(reduced(centred**2, ops.Reduction.MEAN, axes) + epsilon))


def _conv(conv: Any, given: Mapping[str, Array]) -> Array:
    x = _activated(given["x"] * given.get("x_scale", 1.0) + given.get("x_shift", 0.0), conv.x_activation)
    y = np.zeros(replace(conv, roles=("x",)).shape(x.shape))
    arrays = {role: array[..., None] for role, array in (("x", x), ("w", conv.weights), ("y", y))}
    if y.size:
        specs = (TensorSpec(array.shape, "float64") for array in arrays.values())
        geometry: Any = *specs, (*conv.stride, 1), (*conv.padding, (0, 0)), (*conv.dilation, 1), conv.groups
        reference.compute(Problem(Kind.DECONV if conv.transposed else Kind.CONV, *geometry), arrays)
    y = y if conv.w_scale is None else y * _by_channel(conv.w_scale, y)
    y = y if conv.bias is None else y + _by_channel(conv.bias, y)
    y = conv.sums.rounded(y) if conv.sums else y
    y = (compute(conv.table, y) if conv.table else y) + given.get("side_input", 0.0)
    return (
        _activated(y, conv.activation)
        if conv.slope is None
        else np.where(y < 0, y * _by_channel(conv.slope, y), y)
    )


def _pool(pool: Any, x: Array, shape: Ints) -> Array:
    """It pads the input and an array of ones, with room for any overhang, and slides over both."""
    pads, room = [(0, 0), (0, 0), *pool.padding], [(0, 0), (0, 0), *((0, stride) for stride in pool.stride)]
    blank = -np.inf if pool.is_max else 0
    padded = np.pad(np.pad(x, pads, constant_values=blank), room, constant_values=blank)
    counted = np.pad(np.pad(np.ones_like(x), pads, constant_values=pool.counts_padding), room)
    result, count = np.full(shape, blank, np.float64), np.zeros(shape)
    for taps in itertools.product(*map(range, pool.window)):
        rows = zip(taps, pool.dilation, pool.stride, shape[2:], strict=True)
        at: Any = ..., *(slice(tap * gap, tap * gap + (n - 1) * step + 1, step) for tap, gap, step, n in rows)
        result = np.maximum(result, padded[at]) if pool.is_max else result + padded[at]
        count += counted[at]
    return result if pool.is_max else result / np.maximum(count, 1)


def _adaptive_pool(x: Array, shape: Ints, reduction: ops.Reduction) -> Array:
    for axis in range(2, x.ndim):
        old, new = x.shape[axis], shape[axis]
        windows = (x.take(range(i * old // new, -(-(i + 1) * old // new)), axis) for i in range(new))
        x = np.concatenate([reduced(window, reduction, (axis,)) for window in windows], axis)
    return x


def _resize(resize: Any, x: Array) -> Array:
    for axis, (new, given) in enumerate(zip(resize.extents, resize.scales, strict=True)):
        old, samples = x.shape[axis], []
        if new == old and given in (None, 1):
            continue
        for i in range(new):
            place = min(max(_source_place(resize.coordinates, i, old, new, given), 0), old - 1)
            low, high = math.floor(place), math.ceil(place)
            share = {
                "linear": place - low,
                "floor": 0,
                "ceil": 1,
                "round_prefer_floor": place - low > 0.5,
                "round_prefer_ceil": place - low >= 0.5,
            }[resize.interpolation]
            samples.append(sum(w * x.take([j], axis) for j, w in ((low, 1 - share), (high, share)) if w))
        x = np.concatenate([x.take([], axis), *samples], axis)
    return x


def _source_place(coordinates: str, i: int, old: int, new: int, scale: float | None) -> float:
    length = old * scale if scale else new
    if coordinates == "align_corners":
        return i * (old - 1) / (length - 1) if length > 1 else 0
    if coordinates == "asymmetric":
        return i * old / length
    if coordinates == "pytorch_nearest":
        return float(np.float32(i) * (np.float32(old) / np.float32(length)))
    if coordinates == "pytorch_half_pixel" and new == 1:
        return 0
    margin = old / 2 * (1 - new / length) if coordinates == "half_pixel_symmetric" else 0
    return margin + (i + 0.5) * old / length - 0.5


def _pad(pad: Any, x: Array) -> Array:
    ends = zip(x.shape, pad.padding, strict=True)
    kept = x[tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in ends)]
    value = {"constant_values": pad.value} if pad.border == "constant" else {}
    return np.asarray(np.pad(kept, np.maximum(pad.padding, 0), pad.border.value, **value))
