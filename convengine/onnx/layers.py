"""Convolutions, products with constant weights, norms, pooling and reductions, as nodes of a graph."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.graph import extents
from convengine.graph.extents import unknown
from convengine.graph.integers import integer_weights
from convengine.graph.nodes import Node
from convengine.onnx.calls import Call, Table, axes_in, axis_in
from convengine.onnx.values import Declined, Given
from convengine.onnx.weights import frozen

LAYERS = Table()

_SAME = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
_REDUCTIONS = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceL1": "l1",
    "ReduceL2": "l2",
    "ReduceSumSquare": "sum_of_squares",
}


def _weights(call: Call, index: int, role: str = "weight") -> NDArray[Any]:
    weights = call.constant(index, role)
    if weights.dtype != call.scope.dtype:
        raise Declined(f"it works on {weights.dtype}")
    if not weights.size:
        raise Declined(f"its {role} is empty")
    return weights


def _spatial_axes(x: Node) -> int:
    if len(x.shape) > 5:
        raise Declined("it has more than 3 spatial axes")
    if len(x.shape) < 3:
        raise ValueError(f"its input has shape {x.shape}; expected a batch, channels and a spatial axis")
    return len(x.shape) - 2


def _each(call: Call, name: str, count: int, default: int) -> list[int]:
    values = call.integers(name, []) or [default] * count
    if len(values) != count:
        raise ValueError(f"its attribute {name} has {len(values)} items; expected {count}")
    return values


def _window(call: Call, count: int) -> tuple[str, dict[str, Any]]:
    """The auto_pad of a sliding window, and its stride, dilation and padding as a Graph takes them."""
    auto_pad, pads = call.choice("auto_pad", "NOTSET", "VALID", *_SAME), _each(call, "pads", 2 * count, 0)
    if auto_pad != "NOTSET" and any(pads):
        raise Declined("it has both auto_pad and pads")
    return auto_pad, {
        "stride": _each(call, "strides", count, 1),
        "dilation": _each(call, "dilations", count, 1),
        "padding": _SAME.get(auto_pad) or list(zip(pads[:count], pads[count:], strict=True)),
    }


@LAYERS.of("Conv", "ConvTranspose")
def _conv(call: Call) -> Node:
    w, given = _weights(call, 1), call.value(0)
    if isinstance(given, Given) and given.type is None:  # The weights tell what inference could not.
        given.dtype = w.dtype if given.dtype is None else given.dtype
        given.shape = tuple(unknown("?") for _ in w.shape) if given.shape is None else given.shape
    x, bias = call.tensor(), _weights(call, 2, "bias") if call.has(2) else None
    count, groups = _spatial_axes(x), call.integer("group", 1)
    if w.ndim != count + 2 or tuple(call.integers("kernel_shape", []) or w.shape[2:]) != w.shape[2:]:
        raise ValueError(
            f"its weights have shape {w.shape}, which does not fit its input or its kernel_shape"
        )
    auto_pad, window = _window(call, count)
    w, scales = integer_weights(w, 0) if call.op == "Conv" else integer_weights(w, 1, groups)
    if call.op == "Conv":
        return call.graph.conv(x, w, bias, groups=groups, w_scale=scales, **window)

    extra: list[Any] = _each(call, "output_padding", count, 0)
    wanted = call.integers("output_shape", [])
    if len(wanted) not in (0, count, count + 2):
        raise ValueError(f"its attribute output_shape has {len(wanted)} items; expected {count}")
    if wanted or auto_pad in _SAME:
        window["padding"] = []
        for axis, (n, step, gap) in enumerate(
            zip(x.shape[2:], window["stride"], window["dilation"], strict=True)
        ):
            whole = (n - 1) * step + (w.shape[2 + axis] - 1) * gap + 1 + extra[axis]
            excess = whole - (wanted[axis - count] if wanted else n * step)
            total = extents.call(max, excess, 0)
            extra[axis] += total - excess
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            window["padding"].append((before, total - before))
    return call.graph.deconv(x, w, bias, groups=groups, output_padding=extra, w_scale=scales, **window)


@LAYERS.of("MatMul")
def _matmul(call: Call) -> Node:
    w, x = _weights(call, 1, "second factor"), call.tensor()
    if math.prod(w.shape[:-2]) != 1 or w.ndim > max(len(x.shape), 2):
        raise Declined("its second factor is a batch of matrices")
    if w.ndim == 1:
        return call.graph.reshape(call.graph.linear(x, w[None]), x.shape[:-1])
    w, scales = integer_weights(w, w.ndim - 1)
    return call.graph.linear(x, w.reshape(w.shape[-2:]).T, w_scale=scales)


@LAYERS.of("Gemm")
def _gemm(call: Call) -> Node:
    w, x, graph = _weights(call, 1, "second factor"), call.tensor(), call.graph
    if w.ndim != 2 or (len(x.shape) != 2 and call.opset < 29):
        raise ValueError(f"its factors have the shapes {x.shape} and {w.shape}; expected two matrices")
    if call.integer("transA", 0) and len(x.shape) > 1:
        x = graph.transpose(x, (*range(len(x.shape) - 2), -1, -2))
    alpha, beta, is_transposed = call.real("alpha", 1.0), call.real("beta", 1.0), call.integer("transB", 0)
    w, scales = integer_weights(w if alpha == 1 else frozen(w * alpha), not is_transposed)
    linear = functools.partial(graph.linear, x, w := w if is_transposed else w.T, w_scale=scales)
    if not call.has(2) or not beta:
        return linear()
    if call.is_constant(2) and math.prod(call.shape(2)[:-1]) == 1:
        return linear(np.broadcast_to(_weights(call, 2, "bias").reshape(-1) * beta, len(w)))
    addend = call.tensor(2) if beta == 1 else graph.elementwise("multiply", call.tensor(2), beta)
    return graph.elementwise("add", linear(), addend)


@LAYERS.of("BatchNormalization")
def _batch_norm(call: Call) -> Node:
    call.ignore("momentum")
    if call.integer("training_mode", 0) or any(call.outputs[1:]) or not call.integer("spatial", 1):
        raise Declined("it is in training mode, or has statistics for each pixel")
    x, roles = call.tensor(), ("scale", "shift", "mean", "variance")
    if len(x.shape) < 2:
        raise Declined("its input has no channels")
    scale, shift, mean, variance = (_weights(call, index, role) for index, role in enumerate(roles, 1))
    return call.graph.batch_norm(x, mean, variance, scale, shift, call.real("epsilon", 1e-5))


@LAYERS.of("InstanceNormalization", "GroupNormalization")
def _group_norm(call: Call) -> Node:
    call.ignore("stash_type")
    x, scale, shift = call.tensor(), _weights(call, 1, "scale"), _weights(call, 2, "shift")
    groups = call.integer("num_groups") if call.op == "GroupNormalization" else None
    if groups and call.opset < 21 and scale.size == groups:  # It then had a scale for each group.
        if not isinstance(channels := x.shape[1], int):
            raise Declined("its number of channels is not fixed")
        scale, shift = (np.repeat(each, channels // groups) for each in (scale, shift))
    return call.graph.group_norm(x, groups, scale, shift, call.real("epsilon", 1e-5))


@LAYERS.of("LayerNormalization")
def _layer_norm(call: Call) -> Node:
    call.ignore("stash_type")
    x, epsilon, graph = call.tensor(), call.real("epsilon", 1e-5), call.graph
    last = x.shape[axis_in(call.integer("axis", -1), len(x.shape)) :]
    given = [1, 2] if call.has(2) else [1]
    if all(call.is_constant(index) and call.shape(index) == last for index in given):
        shift = _weights(call, 2, "shift") if call.has(2) else None
        return graph.layer_norm(x, len(last), _weights(call, 1, "scale"), shift, epsilon)
    y = graph.elementwise("multiply", graph.layer_norm(x, len(last), epsilon=epsilon), call.tensor(1))
    return graph.elementwise("add", y, call.tensor(2)) if call.has(2) else y


@LAYERS.of("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Node:
    x, graph, is_log = call.tensor(), call.graph, call.op == "LogSoftmax"
    axis = axis_in(call.integer("axis", -1 if call.opset >= 13 else 1), len(x.shape))
    if call.opset >= 13 or all(extent == 1 for extent in x.shape[axis + 1 :]):
        return graph.softmax(x, axis, log=is_log)
    rows = graph.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:])))
    return graph.reshape(graph.softmax(rows, log=is_log), x.shape)


@LAYERS.of("MaxPool", "AveragePool")
def _pool(call: Call) -> Node:
    call.ignore("storage_order")  # It is for the indices.
    x = call.tensor()
    auto_pad, window = _window(call, _spatial_axes(x))
    if (rounds_up := bool(call.integer("ceil_mode", 0))) and auto_pad == "VALID":
        raise Declined("it has both ceil_mode and auto_pad VALID")
    return call.graph.pool(
        x,
        "max" if call.op == "MaxPool" else "mean",
        call.integers("kernel_shape"),
        ceil_mode=rounds_up and auto_pad == "NOTSET",
        count_include_pad=bool(call.integer("count_include_pad", 0)),
        **window,
    )


@LAYERS.of("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Node:
    x = call.tensor()
    return call.graph.reduce(x, "max" if call.op == "GlobalMaxPool" else "mean", list(range(2, len(x.shape))))


@LAYERS.of(*_REDUCTIONS)
def _reduce(call: Call) -> Node:
    x, reduction, keeps = call.tensor(), _REDUCTIONS[call.op], bool(call.integer("keepdims", 1))
    axes = axes_in(call.listed("axes", 1), len(x.shape))
    if not call.integer("noop_with_empty_axes", 0):
        axes = axes or list(range(len(x.shape)))
    if axes:
        return call.graph.reduce(x, reduction, axes, keepdims=keeps)
    if reduction == "sum_of_squares":
        return call.graph.elementwise("multiply", x, x)
    return call.graph.elementwise("abs", x) if reduction in ("l1", "l2") else x
