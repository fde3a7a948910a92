"""Folds constant scales and shifts, such as a batch norm's, into the convolution or norm before them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import Affine, affine_of, channel_vector, scaled_weights
from convengine.graph.rounding import fits


def fold_affines(network: Network) -> Network:
    """Scales weights, and scales and shifts biases."""

    @np.errstate(over="ignore")
    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        if not (affine := affine_of(node)) or not is_private(affine.x):
            return None
        wide = network.dtype.accumulator.numpy
        changes = {name: each.astype(wide, copy=False) for name, each in _changes(affine).items()}
        is_finite = all(fits(each, network.dtype) for each in changes.values())
        return affine.x.changed(None, **changes) if changes and is_finite else None

    return network.rewritten(rule)


def _changes(affine: Affine) -> dict[str, NDArray[Any]]:
    shape: Any = affine.x.shape
    match operation := affine.x.operation:
        case ops.LayerNorm(axes, _, scale, shift):
            own = affine.scale.shape[-axes:]
            if own == shape[-axes:] and affine.scale.size == np.prod(own):
                factor, offset = affine.scale.reshape(own), affine.shift.reshape(own)
                return {
                    "scale": factor * (1 if scale is None else scale),
                    "shift": factor * (0 if shift is None else shift) + offset,
                }
        case ops.Conv() | ops.GroupNorm() if not operation.activation:
            factors, offsets = (channel_vector(each, shape[1]) for each in affine[1:])
            if factors is None or offsets is None:
                return {}
            if isinstance(operation, ops.GroupNorm):
                return {"scale": factors * operation.scale, "shift": factors * operation.shift + offsets}
            return _conv_changes(operation, factors, offsets)
    return {}


def _conv_changes(conv: ops.Conv, factors: NDArray[Any], offsets: NDArray[Any]) -> dict[str, NDArray[Any]]:
    if conv.sums:
        return {}
    changes = {"bias": offsets + factors * (0 if conv.bias is None else conv.bias)}
    if (factors == 1).all():
        return changes
    if "side_input" in conv.roles:
        return {}
    if conv.w_scale is not None:
        return changes | {"w_scale": conv.w_scale * factors} if (factors > 0).all() else {}
    return changes | {"weights": scaled_weights(conv, factors)}
