"""Makes the nodes and weights of a quantized graph. Inside a graph, all integers are held as uint8."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convengine.errors import ArgumentError, ArgumentTypeError, brief
from convengine.graph import operations as ops
from convengine.graph.nodes import Node
from convengine.ir.encoding import Encoding, checked_scales

_MAX_WEIGHT = 2**24  # float32 holds each integer up to this.


class Dequantized(np.ndarray[Any, Any]):
    """A front end's constant in float32, which remembers its integers. What is computed from it does not."""

    integers: NDArray[Any] | None = None  # Less their zero points.
    scales: NDArray[Any]

    @classmethod
    def of(cls, integers: NDArray[Any], scales: NDArray[Any], zero_points: NDArray[Any]) -> Dequantized:
        """The scales and zero points have no axis, or one that is followed by axes of length 1."""
        is_small = integers.itemsize == 1
        if zero_points.any():
            integers = np.asarray(integers.astype(np.int16 if is_small else np.int64) - zero_points)
            integers.flags.writeable = False
        values = np.asarray(np.multiply(integers, scales, dtype=np.float32)).view(cls)
        values.integers, values.scales = integers if is_small else None, scales
        values.flags.writeable = False
        return values


def integer_weights(
    w: NDArray[Any], output_axis: int, repeats: int = 1
) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """`w` and `w_scale` for a Graph: integers, if w has scales that vary only along that axis.

    A deconvolution's groups are so many `repeats` of the axis.
    """
    if isinstance(w, Dequantized) and w.integers is not None and w.scales.ndim in (0, w.ndim - output_axis):
        return w.integers, np.tile(
            w.scales.reshape(-1), min(max(repeats, 1), len(w)) if w.scales.size > 1 else 1
        )
    return w, None


def quantized(x: Node, encoding: Encoding, name: str) -> Node:
    """The nearest values to x that the encoding holds."""
    held = encoding.unsigned
    return x if x.encoding == held else Node(ops.Quantize(encoding=held), [x], name)


def integers_of(x: Node, encoding: Encoding, name: str) -> Node:
    """The integers that encode x."""
    return _reinterpreted(quantized(x, encoding, name), encoding.plain, name)


def reals_of(x: Node, encoding: Encoding, name: str) -> Node:
    """What the integers in x stand for."""
    return _reinterpreted(quantized(x, encoding.plain, name), encoding, name)


def _reinterpreted(x: Node, encoding: Encoding, name: str) -> Node:
    if isinstance(earlier := x.operation, ops.Reinterpret) and x.inputs[0].encoding == earlier.source:
        x = x.inputs[0]
    assert x.encoding
    return (
        x
        if x.encoding == encoding.unsigned
        else Node(ops.Reinterpret(x.encoding, encoding.unsigned), [x], name)
    )


def checked_weights(w: ArrayLike) -> NDArray[Any]:
    """Integers, as int8 if that holds them. They are copied, unless they are read-only."""
    values = np.asarray(w)
    low, high = (
        (int(values.min(initial=0)), int(values.max(initial=0))) if values.dtype.kind in "iu" else (0, 2**63)
    )
    if max(-low, high) > _MAX_WEIGHT:
        raise ArgumentTypeError(f"w is {brief(w)}; expected small integers, since w_scale is given")
    return values.astype(np.int8 if low >= -128 and high <= 127 else np.int32, copy=values.flags.writeable)


def scaled(conv: ops.Conv, w_scale: ArrayLike | None) -> ops.Conv:
    """The convolution with those scales for its weights, if there are any."""
    if w_scale is None:
        return conv
    scales, channels = checked_scales("w", w_scale).reshape(-1), conv.channels[1]
    if scales.size not in (1, channels):
        raise ArgumentError(
            f"w_scale has {scales.size} items; expected one, or {channels}: one an output channel"
        )
    return replace(conv, w_scale=np.broadcast_to(scales, channels))
