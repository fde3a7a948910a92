"""Replaces elementwise work between two quantized tensors by a table, if it reads only one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.graph import operations as ops
from convengine.graph import reference
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import gives_bare_sums, number_of
from convengine.ir.tensor import DType


class _Function(NamedTuple):
    """A node's value for each integer of `x`."""

    x: Node
    values: NDArray[Any]
    names: tuple[str, ...] = ()


def tabulate(network: Network) -> Network:
    """A table includes any rounding on the way, and so gives just what its nodes would."""
    functions: dict[Node, _Function] = {}

    def function_of(node: Node) -> _Function | None:
        if node not in functions and node.encoding and node.encoding.dtype is DType.UINT8:
            return _Function(node, node.encoding.decode(np.arange(256)))
        return functions.get(node)

    def rule(node: Node, is_private: object) -> Node | None:
        if not isinstance(node.operation, ops.Pointwise | ops.Quantize):
            return None
        known = {each: function_of(each) for each in node.inputs if number_of(each) is None}
        sources = [each for each in known.values() if each]
        if (
            len(sources) < len(known)
            or len({each.x for each in sources}) != 1
            or sources[0].x.shape != node.shape
        ):
            return None
        arguments = (
            own.values if (own := known.get(each)) else np.full(256, number_of(each)) for each in node.inputs
        )
        x, values = sources[0].x, reference.compute(node.operation, *arguments)
        names = tuple(dict.fromkeys([name for each in sources for name in each.names]))
        if not node.encoding:
            functions[node] = _Function(x, values, (*names, str(node.operation)))
            return None
        assert x.encoding
        table = node.encoding.encode(values).astype(np.uint8).tobytes()
        lookup = ops.Lookup(x.encoding, table, ", ".join(names) or "another scale", encoding=node.encoding)
        functions[node := Node(lookup, [x], node.name)] = _Function(x, values, names)
        return node

    return network.rewritten(rule)


def fuse_tables(network: Network) -> Network:
    """Has a convolution look up its own rounded sums. It is for a GPU, where that saves a launch."""

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        if not isinstance(lookup := node.operation, ops.Lookup):
            return None
        rounded = node.inputs[0]
        if not (isinstance(rounded.operation, ops.Quantize) and is_private(rounded)):
            return None
        if not (gives_bare_sums(x := rounded.inputs[0]) and is_private(x)):
            return None
        fused = x.changed(sums=rounded.encoding, table=lookup)
        return Node(ops.Quantize(encoding=lookup.encoding), [fused], node.name)

    return network.rewritten(rule)
