"""Fuses the scale, shift and activation that precede a convolution into it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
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
    scaled_weights,
)
from convengine.graph.rounding import balanced, exact_gains, fits, is_exact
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
        if not isinstance(conv, ops.Conv) or conv.has_prologue or conv.w_scale is not None:
            return None
        x, *others = node.inputs

        def is_free(each: Node) -> bool:
            return is_private(each) and each not in others

        activation = activation_of(x) if is_free(x) else None
        x = x.inputs[0] if activation else x
        fused = replace(conv, x_activation=activation)
        if gate := _gate(x, is_free):
            x, extras = gate
        else:
            x, extras, fused = _with_norm(fused, x, network.dtype, is_free)
        if x is node.inputs[0] or (isinstance(x.operation, ops.Pointwise) and is_free(x)):
            return None
        return Node(replace(fused, roles=(*conv.roles, *extras)), [x, *others, *extras.values()], node.name)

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


def _with_norm(
    conv: ops.Conv, node: Node, dtype: DType, is_free: Callable[[Node], bool]
) -> tuple[Node, dict[str, Node], ops.Conv]:
    """The input of the norm that ends in `node`, its factors, and the convolution to take them."""
    x, affine = _norm(node, conv.channels[0], dtype, is_free)
    if dtype.accumulator is not dtype and not all(is_exact(each, dtype) for each in affine):
        # Rounded factors would cost several times a network's error. Exact ones leave a gain to the weights,
        # so it must pass through the activation, and the weights must have needed rounding anyway.
        term = conv.x_activation
        if (term and term.function not in _HOMOGENEOUS) or is_exact(conv.weights, dtype):
            return node, {}, conv
        gains = exact_gains(affine[0], affine[1], dtype)
        scaled = replace(conv, weights=scaled_weights(conv, 1 / gains, of_inputs=True))
        if not fits(scaled.weights, dtype):
            return node, {}, conv
        affine = [each * gains for each in affine]
        conv = replace(conv, weights=balanced(scaled, dtype, gains).astype(conv.weights.dtype))
    shape = 1, -1, *(1,) * (len(x.shape) - 2)
    constants = (Node(ops.Constant(each.astype(dtype.accumulator.numpy).reshape(shape))) for each in affine)
    return x, dict(zip(("x_scale", "x_shift"), constants, strict=False)), conv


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
