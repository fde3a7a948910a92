"""Computes what depends on constants alone."""

from __future__ import annotations

import math
from typing import Any

from convengine.graph import operations as ops
from convengine.graph import reference
from convengine.graph.extents import is_known
from convengine.graph.nodes import Network, Node

_MAX_GROWTH = 2**16  # In elements. A result that is larger than its inputs by more is computed in each run.


def fold_constants(network: Network) -> Network:
    """Replaces each node whose inputs are all constant by its value, unless it is held as integers."""

    def rule(node: Node, is_private: object) -> Node | None:
        arrays: list[Any] = [each.constant for each in node.inputs]
        if not arrays or any(each is None for each in arrays) or node.encoding:
            return None
        shape: Any = node.shape
        if isinstance(node.operation, ops.Reshape) and is_known(shape):
            return Node(ops.Constant(arrays[0].reshape(shape)), name=node.name)
        if not is_known((shape, *vars(node.operation).values())):
            return None
        if math.prod(shape) > sum(each.size for each in arrays) + _MAX_GROWTH:
            return None
        value = reference.compute(node.operation, *arrays).astype(network.dtype.accumulator.numpy)
        return Node(ops.Constant(value), name=node.name)

    return network.rewritten(rule)
