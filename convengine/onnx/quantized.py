"""Quantization's operators: ONNX's own, and those that ONNX Runtime's quantizer writes.

Each QLinear operator is its plain one, between a dequantization and a quantization. The graph's passes then
find the integers again, in the same way for both of ONNX's forms.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.graph.integers import Dequantized
from convengine.graph.nodes import Node
from convengine.ir.encoding import checked_scales
from convengine.onnx.arithmetic import ARITHMETIC
from convengine.onnx.calls import Call, Table, axis_in
from convengine.onnx.layers import LAYERS
from convengine.onnx.movement import MOVEMENT
from convengine.onnx.values import BYTES, Declined, Integers, Value
from convengine.onnx.weights import frozen, numpy_type

QUANTIZED = Table()
RUNTIME_DOMAIN, RUNTIME_OPERATORS = "com.microsoft", Table()

_PLAIN = LAYERS | ARITHMETIC | MOVEMENT
_WIDER = np.dtype(np.int16), np.dtype(np.uint16), np.dtype(np.int32)  # A constant may have these too.


def _parameters(
    call: Call, index: int, dtype: Any, shape: Any, axis: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The scales at that input and the zero points after it, in a shape that broadcasts to a tensor's."""
    scales = call.constant(index, "scale")
    points = call.constant(index + 1, "zero point") if call.has(index + 1) else np.zeros(scales.shape, dtype)
    if scales.dtype != np.float32 or call.scope.dtype != np.float32:
        raise Declined(f"its scale is {scales.dtype}, in a model of {call.scope.dtype}")
    if call.integer("block_size", 0) or scales.ndim > 1:
        raise Declined("it has a scale for each block or row")
    if points.dtype != dtype or points.size not in (1, scales.size):
        raise ValueError(
            f"its zero point is {points.dtype} of shape {points.shape}; expected a {dtype} for each scale"
        )
    if dtype in BYTES:
        checked_scales("it", scales)
    if scales.size == 1:
        return scales.reshape(()), points.reshape(())
    axis = axis_in(axis, len(shape))
    if isinstance(shape[axis], int) and shape[axis] != scales.size:
        raise ValueError(f"it has {scales.size} scales for the {shape[axis]} elements of axis {axis}")
    along = -1, *[1] * (len(shape) - axis - 1)
    return scales.reshape(along), points.reshape(along)


def _dequantized(call: Call, index: int, axis: int = 0) -> Value:
    """The real numbers of an input, whose scale and zero point follow it."""
    x, graph = call.value(index), call.graph
    dtype, is_constant = call.scope.dtype_of(x), isinstance(x, np.ndarray)
    if dtype is None or dtype not in BYTES + _WIDER * is_constant:
        raise Declined(f"it works on {dtype or 'an unknown type'}")
    scales, points = _parameters(call, index + 1, dtype, call.shape(index), axis)
    if isinstance(x, np.ndarray):
        return Dequantized.of(x, scales, points)
    node = call.scope.node(call.names[index], may_be_integers=True)
    if scales.size == 1:
        return graph.dequantize(node, scales.item(), points.item(), dtype)
    return graph.elementwise("multiply", graph.elementwise("subtract", node, points), scales)


def _quantized(call: Call, x: Value, index: int, dtype: Any, axis: int = 0) -> Value:
    """The integers of x, by the scale at that input and the zero point after it, which has their type."""
    dtype = call.constant(index + 1, "zero point").dtype if call.has(index + 1) else dtype
    if dtype not in BYTES or call.scope.dtype_of(x) != np.float32 or x.shape is None:
        raise Declined(f"it turns {call.scope.dtype_of(x) or 'an unknown type'} into {dtype}")
    scales, points = _parameters(call, index, dtype, x.shape, axis)
    if isinstance(x, np.ndarray):
        with np.errstate(all="ignore"):
            values = np.fmin(np.fmax(np.rint(x / scales) + points, np.iinfo(dtype).min), np.iinfo(dtype).max)
        return np.asarray(values).astype(dtype)
    graph, node = call.graph, call.tensor() if x is call.value(0) else call.on("", x).tensor()
    if scales.size == 1:
        return Integers(graph.quantize(node, scales.item(), points.item(), dtype), dtype)
    rounded = graph.elementwise("round", graph.elementwise("divide", node, scales))
    return Integers(graph.quantize(graph.elementwise("add", rounded, points), 1, 0, dtype), dtype)


def _plain(call: Call, op: str, *inputs: Value | None) -> Any:
    if call.integer("channels_last", 0):
        raise Declined("its channels are last")
    return _PLAIN[op](call.on(op, *inputs))


def _result(call: Call, y: Value, index: int, like: int = 0) -> Value:
    return _quantized(call, y, index, call.scope.dtype_of(call.value(like)))


def _bias(call: Call, index: int, factor: float = 1) -> NDArray[Any] | None:
    """An int32 bias, whose scale is the product of x's and the weights'."""
    if not call.has(index):
        return None
    if (bias := call.constant(index, "bias")).dtype != np.int32:
        raise ValueError(f"its bias is {bias.dtype}; expected int32")
    scales = call.constant(1, "scale").item() * call.constant(4, "scale").astype(np.float64).reshape(-1)
    return frozen((bias * scales * factor).astype(np.float32))


def _require_float32(call: Call, attribute: str) -> None:
    if (code := call.integer(attribute, 0)) and numpy_type(code) != np.float32:
        raise Declined(f"its {attribute} is {numpy_type(code)}")


@QUANTIZED.of("QuantizeLinear")
@RUNTIME_OPERATORS.of("QuantizeLinear")
def _quantize(call: Call) -> Value:
    call.ignore("saturate")  # It is for floats of 8 bits.
    _require_float32(call, "precision")
    dtype = numpy_type(code) if (code := call.integer("output_dtype", 0)) else np.dtype(np.uint8)
    return _quantized(call, call.value(0), 1, dtype, call.integer("axis", 1))


@QUANTIZED.of("DequantizeLinear")
@RUNTIME_OPERATORS.of("DequantizeLinear")
def _dequantize(call: Call) -> Value:
    _require_float32(call, "output_dtype")
    return _dequantized(call, 0, call.integer("axis", 1))


@QUANTIZED.of("QLinearConv")
@RUNTIME_OPERATORS.of("QLinearConv")
def _conv(call: Call) -> Value:
    return _result(
        call, _plain(call, "Conv", _dequantized(call, 0, 1), _dequantized(call, 3), _bias(call, 8)), 6
    )


@QUANTIZED.of("QLinearMatMul")
def _matmul(call: Call) -> Value:
    y = _plain(call, "MatMul", _dequantized(call, 0, -2), _dequantized(call, 3, -1))
    return _quantized(call, y, 6, call.scope.dtype_of(call.value(0)), -2)


@RUNTIME_OPERATORS.of("QGemm")
def _gemm(call: Call) -> Value:
    factors = _dequantized(call, 0), _dequantized(call, 3, 0 if call.integer("transB", 0) else 1)
    y = _plain(call, "Gemm", *factors, _bias(call, 6, call.real("alpha", 1.0)))
    return _result(call, y, 7) if call.has(7) else y


@RUNTIME_OPERATORS.of("QLinearAdd", "QLinearMul")
def _binary(call: Call) -> Value:
    return _result(
        call, _plain(call, call.op.removeprefix("QLinear"), _dequantized(call, 0), _dequantized(call, 3)), 6
    )


@RUNTIME_OPERATORS.of("QLinearLeakyRelu", "QLinearSigmoid", "QLinearAveragePool", "QLinearGlobalAveragePool")
def _unary(call: Call) -> Value:
    return _result(call, _plain(call, call.op.removeprefix("QLinear"), _dequantized(call, 0)), 3)


@RUNTIME_OPERATORS.of("QLinearSoftmax")
def _softmax(call: Call) -> Value:
    inner = call.on("Softmax", _dequantized(call, 0))
    inner.opset = call.integer("opset")
    return _result(call, _PLAIN["Softmax"](inner), 3)  # type: ignore[arg-type]


@RUNTIME_OPERATORS.of("QLinearConcat")
def _concat(call: Call) -> Value:
    parts = (_dequantized(call, index) for index in range(2, len(call.names), 3))
    y: Node = _plain(call, "Concat", *parts)
    return _result(call, y, 0, like=2)
