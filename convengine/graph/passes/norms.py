"""Recognises norms that an exporter has spelt out."""

from __future__ import annotations

import numpy as np

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import either_way, number_of, operands
from convengine.graph.passes.views import inverse, transposed
from convengine.ir.formula import Function
from convengine.ir.tensor import Ints


def recognise_norms(network: Network) -> Network:
    """Replaces the nodes of each group norm and layer norm by one."""
    return network.rewritten(lambda node, is_private: _group_norm(node) or _layer_norm(node))


def _group_norm(node: Node) -> Node | None:
    """An instance norm of x as [sample, group, the rest], which is then given x's shape again."""
    if not isinstance(node.operation, ops.Reshape) or len(node.shape) < 2:
        return None
    norm = node.inputs[0].operation
    if not isinstance(norm, ops.GroupNorm):
        return None
    grouped, channels = node.inputs[0].inputs[0], node.shape[1]
    if not isinstance(grouped.operation, ops.Reshape) or grouped.inputs[0].shape != node.shape:
        return None
    if grouped.shape[0] != node.shape[0] or not isinstance(channels, int) or channels % norm.scale.size:
        return None
    scale, shift = (np.repeat(each, channels // each.size) for each in (norm.scale, norm.shift))
    return node.inputs[0].changed(grouped.inputs, scale=scale, shift=shift) if channels else None


def _layer_norm(node: Node) -> Node | None:
    """`d / sqrt(mean(d * d) + epsilon)`, where d is `x - mean(x)`."""
    if not (quotient := operands(node, Function.DIVIDE)):
        return None
    centred, deviation = quotient
    difference, root = operands(centred, Function.SUBTRACT), operands(deviation, Function.SQRT)
    if not (difference and root):
        return None
    x, mean = difference
    if not (axes := _averaged_axes(mean)) or mean.inputs != (x,):
        return None
    for variance, other in either_way(root[0], Function.ADD):
        if _averaged_axes(variance) != axes or (epsilon := number_of(other)) is None:
            continue
        square = operands(variance.inputs[0], Function.MULTIPLY)
        if square and all(operands(each, Function.SUBTRACT) == difference for each in square):
            order = *(axis for axis in range(len(x.shape)) if axis not in axes), *axes
            norm = Node(ops.LayerNorm(len(axes), epsilon), [transposed(x, order)], node.name)
            return transposed(norm, inverse(order))
    return None


def _averaged_axes(node: Node) -> Ints:
    reduce = node.operation
    return reduce.axes if isinstance(reduce, ops.Reduce) and reduce.reduction is ops.Reduction.MEAN else ()
