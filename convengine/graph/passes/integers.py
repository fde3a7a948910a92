"""Keeps a quantized network's tensors in integers, and gives floats to the layers that cannot be."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from convengine.graph import operations as ops
from convengine.graph.integers import quantized
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import gives_bare_sums, scaled_weights
from convengine.ir.encoding import MAX_TERMS, Encoding

_MAX_CROSSED = 8  # The nodes in a row that one rounding moves past.


def dequantize_weights(network: Network) -> Network:
    """Gives floats for weights to each convolution that cannot sum integers. A network needs this to run."""

    def rule(node: Node, is_private: object) -> Node | None:
        conv = node.operation
        if not isinstance(conv, ops.Conv):
            return None
        if conv.w_scale is None:
            is_noted = conv.why_floats or not node.inputs[0].encoding
            return (
                None
                if is_noted
                else node.changed(why_floats="its weights are not quantized by output channel")
            )
        if not (reason := _obstacle(conv, node.inputs[0])):
            return None
        wide = replace(conv, weights=conv.weights.astype(network.dtype.accumulator.numpy))
        return node.changed(weights=scaled_weights(wide, conv.w_scale), w_scale=None, why_floats=reason)

    return network.rewritten(rule)


def _obstacle(conv: ops.Conv, x: Node) -> str:
    if not x.encoding:
        return "its input is not quantized with one scale"
    if conv.weights.dtype != np.int8:
        return "its weights, less their zero points, do not fit in int8"
    if math.prod(conv.weights.shape) // conv.channels[1] > MAX_TERMS:
        return "its sums could overflow int32"
    return ""


def hoist_rounding(network: Network) -> Network:
    """Rounds before views, concats and max pools, next to what computes the values."""
    # Concats of the same parts then still share them, and can lie inside each other.
    made: dict[tuple[Node, Encoding], Node] = {}

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        if not isinstance(node.operation, ops.Quantize):
            return None
        encoding = node.encoding
        assert encoding

        @functools.cache
        def rounded(x: Node, depth: int = 0) -> Node:
            is_crossed = _commutes(x.operation) and depth < _MAX_CROSSED
            if x.encoding == encoding or not (is_crossed and is_private(x)):
                return made.setdefault((x, encoding), quantized(x, encoding, node.name))
            return x.changed([rounded(each, depth + 1) for each in x.inputs])

        new = rounded(node.inputs[0])
        return None if isinstance(new.operation, ops.Quantize) and new.inputs == node.inputs else new

    return network.rewritten(rule)


def _commutes(operation: ops.Operation) -> bool:
    """Whether rounding its inputs is the same as rounding its result, and may be quicker."""
    is_max_pool = isinstance(operation, ops.Pool) and operation.only_picks
    return is_max_pool or isinstance(operation, ops.Transpose | ops.Reshape | ops.Concat)


def decode_outputs(network: Network) -> Network:
    """Has a convolution round its sums and write them as floats, if only the caller reads them."""
    floats = (node for name, node in network.outputs.items() if name not in network.integers)
    last = {node.operation for node in floats if network.readers[node] == 1}

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        if node.operation in last and isinstance(node.operation, ops.Quantize):
            x = node.inputs[0]
            return x.changed(sums=node.encoding) if is_private(x) and gives_bare_sums(x) else None
        return None

    return network.rewritten(rule)


def fuse_rounding(network: Network) -> Network:
    """Has a node round its own result, where nothing reads that unrounded. Only `fuse_gates` may follow."""

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        if not isinstance(node.operation, ops.Quantize) or not is_private(x := node.inputs[0]):
            return None
        match x.operation:
            case ops.Encodable(encoding=encoding) if encoding:
                return None
            case ops.Conv(w_scale=None):
                return None
            case ops.Conv() | ops.Pointwise() | ops.Resampling() | ops.Reduce():
                return x.changed(encoding=node.encoding)
        return None

    return network.rewritten(rule)
