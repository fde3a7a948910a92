"""Lets a concat start with an earlier one, so that a dense block's features are never copied."""

from __future__ import annotations

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node


def nest_concats(network: Network) -> Network:
    """Turns `concat(a, b, c)` into `concat(concat(a, b), c)`, where the network has `concat(a, b)`."""
    earlier: dict[tuple[int, tuple[Node, ...]], Node] = {}

    def rule(node: Node, is_private: object) -> Node | None:
        if not isinstance(node.operation, ops.Concat):
            return None
        axis, parts = node.operation.axis, node.inputs
        if len(parts) == 1:
            return parts[0]
        for count in range(len(parts), 1, -1):
            if start := earlier.get((axis, parts[:count])):
                node = node.changed([start, *parts[count:]]) if parts[count:] else start
                break
        return earlier.setdefault((axis, parts), node)

    return network.rewritten(rule)
