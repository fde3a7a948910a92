"""Makes one node of a quantized squeeze-and-excite block, which is four launches on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from convengine.graph import operations as ops
from convengine.graph.nodes import Network, Node
from convengine.graph.passes.patterns import either_way
from convengine.ir.formula import Function
from convengine.ir.tensor import DType
from convengine.runtimes.graph_steps import MAX_GATE_CHANNELS, Gate, GateLayer

_MAX_WEIGHTS = 2**18  # Of a layer. They are read again for each sample.


def fuse_gates(network: Network) -> Network:
    """It finds the block once each of its nodes rounds its own result."""

    def rule(node: Node, is_private: Callable[[Node], bool]) -> Node | None:
        for x, gates in either_way(node, Function.MULTIPLY) if node.encoding else ():
            if not (_is_small_layer(gates) and _is_small_layer(hidden := gates.inputs[0])):
                continue
            mean = (means := hidden.inputs[0]).operation
            spatial = tuple(range(2, len(x.shape)))
            is_mean = isinstance(mean, ops.Reduce) and (mean.reduction, mean.axes) == ("mean", spatial)
            is_whole = is_mean and means.inputs == (x,) and gates.shape == means.shape
            in_bytes = all(each.encoding and each.encoding.dtype is DType.UINT8 for each in (x, means))
            if is_whole and in_bytes and all(map(is_private, (means, hidden, gates))):
                parts: Any = mean, (hidden.operation, gates.operation)
                return Node(ops.Excite(*parts, encoding=node.encoding), [x], node.name)
        return None

    return network.rewritten(rule)


def _is_small_layer(node: Node) -> bool:
    conv = node.operation
    if not (isinstance(conv, ops.Conv) and conv.w_scale is not None and conv.encoding):
        return False
    inputs, outputs = conv.channels
    is_plain = (
        conv.roles == ("x",) and conv.slope is None and not (conv.transposed or any(map(any, conv.padding)))
    )
    rounds_once = not conv.sums or (
        conv.table and conv.table.encoding == conv.encoding and not conv.activation
    )
    is_small = max(inputs, outputs) <= MAX_GATE_CHANNELS and 0 < inputs * outputs <= _MAX_WEIGHTS
    is_pointwise = conv.groups == 1 and conv.weights.size == inputs * outputs
    return bool(is_plain and rounds_once and is_small and is_pointwise)


def gate_of(excite: ops.Excite) -> Gate:
    """The node's constants, as its step takes them."""
    assert excite.mean.encoding
    squeezing, exciting = map(_layer_of, excite.layers)
    return Gate(excite.mean.encoding, (squeezing, exciting))


def _layer_of(conv: ops.Conv) -> GateLayer:
    assert conv.encoding
    assert conv.w_scale is not None
    weights = conv.weights.reshape(conv.weights.shape[:2])
    bias = np.zeros(len(weights)) if conv.bias is None else conv.bias
    entries = conv.table.table if conv.table else bytes(range(256))
    return GateLayer(
        weights, conv.w_scale, bias, conv.activation, conv.sums or conv.encoding, entries, conv.encoding
    )
