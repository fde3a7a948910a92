"""Fuses a residual sum and an activation into the convolution before them, or an activation into a norm."""

from __future__ import annotations

from collections.abc import Callable

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import activation_of, channel_vector, either_way, operands
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Function, Term


def fuse_epilogues(network: Network) -> Network:
    """Fuses where nothing else reads the value in between."""
    depths: dict[Node, int] = {}

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node:
        fused = _fused(node, is_private, depths) or node
        depths[fused] = 1 + max((depths[each] for each in fused.inputs), default=0)
        return fused

    return network.rewritten(rule)


def _fused(node: Node, is_private: Callable[[Node], bool], depths: dict[Node, int]) -> Node | None:
    def is_open(x: Node) -> bool:
        is_linear = isinstance(x.operation, ops.Conv | ops.GroupNorm) and not x.operation.activation
        return is_linear and is_private(x) and x.shape == node.shape

    if (term := activation_of(node)) and is_open(x := node.inputs[0]):
        return x.changed(activation=term)
    if (prelu := operands(node, Function.SCALE_NEGATIVES)) and is_open(x := prelu[0]):
        conv, slopes = x.operation, prelu[1].constant
        if isinstance(conv, ops.Conv) and slopes is not None:
            slope = channel_vector(slopes, conv.channels[1])
            return None if slope is None else x.changed(activation=Term(Activation.PRELU), slope=slope)
    # The longer branch takes the sum, so that a shortcut need not wait for it.
    for x, other in sorted(either_way(node, Function.ADD), key=lambda pair: -depths[pair[0]]):
        fits, sums = other is not x and other.shape == x.shape, None
        if isinstance(x.operation, ops.Quantize) and is_private(x):
            x, sums = x.inputs[0], x.encoding
        conv = x.operation
        if not (isinstance(conv, ops.Conv) and is_open(x) and fits and "side_input" not in conv.roles):
            continue
        if conv.table and sums in (None, conv.table.encoding):
            return x.changed([*x.inputs, other], roles=(*conv.roles, "side_input"))
        if not conv.table and (conv.w_scale is not None or not sums):
            return x.changed([*x.inputs, other], roles=(*conv.roles, "side_input"), sums=sums)
    return None
