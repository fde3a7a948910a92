"""Folds padding with zeros into the convolution that reads it."""

from __future__ import annotations

from convengine.graph import operations as ops
from convengine.graph.extents import Extent
from convengine.graph.nodes import Network, Node


def fold_padding(network: Network) -> Network:
    """Adds such a pad's amounts to the convolution's own."""
    return network.rewritten(_rule)


def _rule(node: Node, is_private: object) -> Node | None:
    conv = node.operation
    if not isinstance(conv, ops.Conv) or conv.transposed or conv.has_prologue:
        return None
    padded, *others = node.inputs
    pad = padded.operation
    if not isinstance(pad, ops.Pad) or pad.border is not ops.Border.CONSTANT or pad.value != 0:
        return None
    pairs = list(zip(pad.padding[2:], conv.padding, strict=True))
    if pad.padding[:2] != ((0, 0), (0, 0)) or not all(all(map(_adds_up, *pair)) for pair in pairs):
        return None
    padding = tuple((first[0] + then[0], first[1] + then[1]) for first, then in pairs)
    folded = node.changed([*padded.inputs, *others], padding=padding)
    return _rule(folded, is_private) or folded


def _adds_up(first: Extent, then: Extent) -> bool:
    """Padding does not bring back what has been cropped, and an unknown amount may crop."""
    return then == 0 or (isinstance(first, int) and first >= 0)
