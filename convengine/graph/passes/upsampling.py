"""Folds a doubling by the nearest pixel into the convolution that reads it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.rounding import fits

_REPEATING = ops.Coordinates.ASYMMETRIC, ops.Coordinates.PYTORCH_NEAREST


def fold_upsampling(network: Network) -> Network:
    """Makes a deconvolution of the two. For 3x3 taps, that has 4 products in place of 9.

    It is for a GPU: on a CPU, Winograd's transform saves more.
    """

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        conv = node.operation
        if not isinstance(conv, ops.Conv) or conv.transposed or conv.has_prologue or conv.groups > 1:
            return None
        if conv.w_scale is not None:
            return None
        doubled, *others = node.inputs
        taps = conv.weights.shape[2:]
        if not (_doubles(doubled) and is_private(doubled) and {*conv.stride, *conv.dilation} == {1}):
            return None
        ends = [(count, end) for count, pair in zip(taps, conv.padding, strict=True) for end in pair]
        if not all(isinstance(end, int) and 0 <= end < count for count, end in ends):
            return None
        weights = np.flip(conv.weights, tuple(range(2, 2 + len(taps)))).swapaxes(0, 1)
        for axis in range(2, weights.ndim):  # Each pixel meets two neighbouring taps.
            widths = [(0, int(each == axis)) for each in range(weights.ndim)]
            weights = np.pad(weights, widths) + np.pad(weights, [pair[::-1] for pair in widths])
        padding = tuple(
            (n - 1 - before, n - 1 - after) for n, (before, after) in zip(taps, conv.padding, strict=True)
        )
        changes = {"weights": weights, "stride": (2,) * len(taps), "padding": padding, "transposed": True}
        return node.changed([*doubled.inputs, *others], **changes) if fits(weights, network.dtype) else None

    return network.rewritten(rule)


def _doubles(node: Node) -> bool:
    resize = node.operation
    if not isinstance(resize, ops.Resize) or resize.interpolation is not ops.Interpolation.FLOOR:
        return False
    old = node.inputs[0].shape
    factors = 1, 1, *[2] * (len(old) - 2)
    return resize.coordinates in _REPEATING and all(
        new == extent * factor and scale in (None, factor)
        for new, extent, factor, scale in zip(node.shape, old, factors, resize.scales, strict=True)
    )
