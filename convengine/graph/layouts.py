"""Chooses the order of each tensor's axes in memory, and which tensors lie inside a concat's result.

Convolutions, norms and pools are fastest with channels innermost, and their wish travels back through the
nodes that can write any order at no cost. Every step can read any strides, so a wish that is not met costs at
most one copy.
"""

from __future__ import annotations

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.ir.tensor import Ints

_MAX_NESTED_CONCATS = 128


def channels_last(rank: int) -> Ints:
    """The order with axis 1 innermost."""
    return (0, *range(2, rank), 1) if rank > 1 else tuple(range(rank))


class Layouts:
    """What can be decided about a network's tensors before their extents are known."""

    def __init__(self, network: Network) -> None:
        self.wishes: dict[Node, Ints] = {}  # The order that a node's readers prefer, outermost axis first.
        self.hosts: dict[Node, Node] = {}  # The concat in whose result a node may be written.
        depths: dict[Node, int] = {}
        for node in reversed(network.nodes):
            if (wish := self._wish_for_inputs(node)) is not None:
                for source in node.inputs:
                    self.wishes.setdefault(source, wish)
            if isinstance(node.operation, ops.Concat) and depths.get(node, 0) < _MAX_NESTED_CONCATS:
                for source in node.inputs:
                    if self.hosts.setdefault(source, node) is node:
                        depths[source] = depths.get(node, 0) + 1

    def _wish_for_inputs(self, node: Node) -> Ints | None:
        own = self.wishes.get(node)
        match node.operation:
            case ops.Conv() | ops.Excite() | ops.GroupNorm() | ops.Pool() | ops.AdaptivePool():
                return channels_last(len(node.shape))
            case ops.LayerNorm():
                return tuple(range(len(node.shape)))
            case ops.Transpose(axes) if own:
                return tuple(axes[axis] for axis in own)
            case (
                ops.Pointwise()
                | ops.Quantize()
                | ops.Lookup()
                | ops.Reinterpret()
                | ops.Concat()
                | ops.Slice()
                | ops.Pad()
                | ops.Resize()
            ):
                return own
        return None
