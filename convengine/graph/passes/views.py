"""Merges transposes and reshapes, and moves transposes past elementwise work, which can then be fused."""

from __future__ import annotations

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.ir.tensor import Ints


def merge_views(network: Network) -> Network:
    """Removes transposes that a transpose reads or that hinder fusion, and reshapes that a reshape reads."""
    return network.rewritten(_rule)


def inverse(axes: Ints) -> Ints:
    """The transposition that undoes that one."""
    return tuple(axes.index(axis) for axis in range(len(axes)))


def transposed(x: Node, axes: Ints) -> Node:
    """The transpose of x, in as few nodes as will do."""
    if isinstance(earlier := x.operation, ops.Transpose):
        x, axes = x.inputs[0], tuple([earlier.axes[axis] for axis in axes])
    if axes == tuple(sorted(axes)):
        return x
    if x.constant is not None:
        return Node(ops.Constant(x.constant.transpose(axes)), name=x.name)
    return Node(ops.Transpose(axes), [x], x.name)


def _rule(node: Node, is_private: object) -> Node | None:
    match node.operation, *(each.operation for each in node.inputs):
        case ops.Transpose(axes), ops.Transpose():
            return transposed(node.inputs[0], axes)
        case ops.Reshape(), ops.Reshape():
            (x,) = node.inputs[0].inputs
            return x if x.shape == node.shape else node.changed([x])
        case ops.Pointwise(), *_:
            # It follows an operand that it may be fused with, be that transposed or not.
            fusable = [x for x in node.inputs if _may_fuse(x)]
            for axes in (
                x.operation.axes for x in fusable or node.inputs if isinstance(x.operation, ops.Transpose)
            ):
                return transposed(node.changed(transposed(x, inverse(axes)) for x in node.inputs), axes)
    return None


def _may_fuse(x: Node) -> bool:
    base = x.inputs[0] if isinstance(x.operation, ops.Transpose) else x
    return isinstance(base.operation, ops.Conv | ops.Pointwise)
