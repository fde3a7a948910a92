"""Elementwise operators and activations, as nodes of a graph."""

from __future__ import annotations

import functools
import math

import numpy as np

from convengine.graph.nodes import Node
from convengine.onnx import geometry
from convengine.onnx.calls import Call, Table
from convengine.onnx.values import Declined, Stretched, Value

ARITHMETIC = Table()

_BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Pow": "power"}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add", "Mean": "add"}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def _operand(call: Call, index: int) -> Node:
    """An input as a node, which may still have to be broadcast to the input's shape."""
    value = call.value(index)
    if isinstance(value, Stretched) and call.scope.dtype_of(value) == call.scope.dtype:
        return value.base if isinstance(value.base, Node) else call.graph.constant(value.base)
    if call.op == "Pow" and index and isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return call.graph.constant(value)
    return call.tensor(index)


def _is_neutral(call: Call, index: int) -> bool:
    """Whether an input is a `zeros_like` or a `ones_like` that changes nothing."""
    value = call.value(index)
    if not isinstance(value, Stretched) or isinstance(value.base, Node) or call.op not in _NEUTRAL:
        return False
    is_placed = index == 1 or call.op in ("Add", "Mul")
    return is_placed and value.base.size == 1 and value.base.item() == _NEUTRAL[call.op]


@ARITHMETIC.of(*_BINARY, *_VARIADIC)
def _combine(call: Call) -> Value:
    if not call.names or (call.op in _BINARY and len(call.names) != 2):
        raise ValueError(f"it has {len(call.names)} inputs")
    indices = range(len(call.names))
    nodes = [_operand(call, index) for index in indices]
    nodes = [nodes[index] for index in indices if not _is_neutral(call, index)] or nodes
    y = functools.reduce(functools.partial(call.graph.elementwise, (_BINARY | _VARIADIC)[call.op]), nodes)
    y = call.graph.elementwise("divide", y, len(nodes)) if call.op == "Mean" else y
    shape = geometry.broadcast(*map(call.shape, indices))
    return y if y.shape == shape else Stretched(y, shape)


@ARITHMETIC.of("Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Softplus", "Sin", "Cos")
def _function(call: Call) -> Node:
    return call.graph.elementwise("negative" if call.op == "Neg" else call.op.lower(), call.tensor())


@ARITHMETIC.of("Reciprocal")
def _reciprocal(call: Call) -> Node:
    return call.graph.elementwise("divide", 1.0, call.tensor())


@ARITHMETIC.of("Relu", "Sigmoid", "Tanh", "HardSwish", "Mish")
def _activation(call: Call) -> Node:
    return call.graph.activation(call.tensor(), call.op.lower())


@ARITHMETIC.of("LeakyRelu")
def _leaky_relu(call: Call) -> Node:
    return call.graph.activation(call.tensor(), "leaky_relu", call.real("alpha", 0.01))


@ARITHMETIC.of("PRelu")
def _prelu(call: Call) -> Node:
    return call.graph.prelu(call.tensor(), call.tensor(1))


@ARITHMETIC.of("Elu")
def _elu(call: Call) -> Node:
    return call.graph.activation(call.tensor(), "elu", call.real("alpha", 1.0))


@ARITHMETIC.of("Selu")
def _selu(call: Call) -> Node:
    y = call.graph.activation(call.tensor(), "elu", call.real("alpha", 1.6732631921768188))
    return call.graph.elementwise("multiply", y, call.real("gamma", 1.0507010221481323))


@ARITHMETIC.of("Celu")
def _celu(call: Call) -> Node:
    graph, alpha = call.graph, call.real("alpha", 1.0)
    if alpha <= 0:
        raise Declined("its alpha is not positive")
    y = graph.activation(graph.elementwise("divide", call.tensor(), alpha), "elu")
    return graph.elementwise("multiply", y, alpha)


@ARITHMETIC.of("HardSigmoid")
def _hardsigmoid(call: Call) -> Node:
    return call.graph.activation(
        call.tensor(), "hardsigmoid", call.real("alpha", 0.2), call.real("beta", 0.5)
    )


@ARITHMETIC.of("Gelu")
def _gelu(call: Call) -> Node:
    is_exact = call.choice("approximate", "none", "tanh") == "none"
    return call.graph.activation(call.tensor(), "gelu" if is_exact else "gelu_tanh")


@ARITHMETIC.of("Swish")
def _swish(call: Call) -> Node:
    x, graph, alpha = call.tensor(), call.graph, call.real("alpha", 1.0)
    if alpha == 1:
        return graph.activation(x, "silu")
    return graph.elementwise(
        "multiply", x, graph.activation(graph.elementwise("multiply", x, alpha), "sigmoid")
    )


@ARITHMETIC.of("Softsign")
def _softsign(call: Call) -> Node:
    x, graph = call.tensor(), call.graph
    return graph.elementwise("divide", x, graph.elementwise("add", graph.elementwise("abs", x), 1.0))


@ARITHMETIC.of("Clip")
def _clip(call: Call) -> Node:
    x, graph = call.tensor(), call.graph
    if not (call.is_constant(1) and call.is_constant(2)):
        x = graph.elementwise("maximum", x, graph.reshape(call.tensor(1), ())) if call.has(1) else x
        return graph.elementwise("minimum", x, graph.reshape(call.tensor(2), ())) if call.has(2) else x
    low = call.constant(1, "minimum").item() if call.has(1) else call.real("min", -math.inf)
    high = call.constant(2, "maximum").item() if call.has(2) else call.real("max", math.inf)
    if low == 0 and high in (6, math.inf):
        return graph.activation(x, "relu6" if high == 6 else "relu")
    if low <= high:
        return graph.activation(x, "clip", low, high)
    return graph.elementwise("minimum", graph.elementwise("maximum", x, low), high)
