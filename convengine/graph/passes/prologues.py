"""Fuses the scale, shift and activation that precede a convolution into it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import (
    activation_of,
    affine_of,
    channel_vector,
    either_way,
    fits,
    scaled_weights,
)
from convengine.graph.rounding import exact_gains
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Function
from convengine.ir.tensor import DType

# A norm of a larger mean, in units of its result, would lose digits as `scale * x + shift`.
_MAX_SHIFT = 64
_HOMOGENEOUS = Activation.RELU, Activation.LEAKY_RELU


def fuse_prologues(network: Network) -> Network:
    """Fuses where nothing else reads the values in between, and a whole pass over them is then saved."""

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        conv = node.operation
        if not isinstance(conv, ops.Conv) or conv.has_prologue:
            return None
        x, *others = node.inputs

        def is_free(each: Node) -> bool:
            return is_private(each) and each not in others

        activation = activation_of(x) if is_free(x) else None
        x = x.inputs[0] if activation else x
        gate, weights = _gate(x, is_free), conv.weights
        x, extras = gate or (x, {})
        # In 16 bits, a norm needs an activation that a positive factor can pass through.
        is_narrow = network.dtype.accumulator is not network.dtype
        if not gate and not (is_narrow and activation and activation.function not in _HOMOGENEOUS):
            x, affine = _norm(x, conv.channels[0], network.dtype, is_free)
            if affine and is_narrow:
                gains = exact_gains(affine[0], affine[1], network.dtype)
                affine, weights = (
                    [each * gains for each in affine],
                    scaled_weights(conv, 1 / gains, of_inputs=True),
                )
            shape, wide = (1, -1, *(1,) * (len(x.shape) - 2)), network.dtype.accumulator.numpy
            constants = (Node(ops.Constant(each.astype(wide).reshape(shape))) for each in affine)
            extras = dict(zip(("x_scale", "x_shift"), constants, strict=False))
        if x is node.inputs[0] or (isinstance(x.operation, ops.Pointwise) and is_free(x)):
            return None
        if weights is not conv.weights and not fits(weights, network.dtype):
            return None
        changes = {"roles": (*conv.roles, *extras), "x_activation": activation, "weights": weights}
        return node.changed([x, *others, *extras.values()], **changes)

    return network.rewritten(rule)


def _gate(node: Node, is_free: Callable[[Node], bool]) -> tuple[Node, dict[str, Node]] | None:
    """A product with a computed value for each channel, as in squeeze-and-excite."""
    samples, channels, *extents = node.shape
    ones = (1,) * len(extents)
    for x, gate in either_way(node, Function.MULTIPLY) if is_free(node) else ():
        is_gate = gate.shape in ((1, channels, *ones), (samples, channels, *ones))
        if is_gate and gate.constant is None and x.shape == node.shape:
            return x, {"x_scale": gate}
    return None


@np.errstate(over="ignore", invalid="ignore")
def _norm(
    node: Node, channels: int, dtype: DType, is_free: Callable[[Node], bool]
) -> tuple[Node, list[NDArray[Any]]]:
    """A run of constant scales and shifts for each channel, as one of each."""
    x, scale, shift = node, np.ones(channels), np.zeros(channels)
    while is_free(x) and (affine := affine_of(x)):
        factors, offsets = (channel_vector(each, channels) for each in affine[1:])
        if factors is None or offsets is None:
            break
        x, scale, shift = affine.x, scale * factors, scale * offsets + shift
    if x is node or not (abs(shift).max() <= _MAX_SHIFT and fits(2 * scale, dtype)):
        return node, []
    return x, [scale, shift]
