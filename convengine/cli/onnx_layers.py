"""The Conv and ConvTranspose nodes of an ONNX model, as layers."""

from __future__ import annotations

import functools
import os
from typing import Any, Literal

import pydantic

from convengine._support.files import explain_invalid, read_bytes
from convengine._support.limits import MAX_NESTING, MAX_ONNX_BYTES, MAX_ONNX_NODES
from convengine.cli.onnx_shapes import Convolution, convolutions, subgraphs
from convengine.cli.workloads import Layer
from convengine.errors import ConfigError, UnavailableError, printable

_DTYPES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}  # By TensorProto.DataType.


class _Attributes(pydantic.BaseModel, strict=True):
    """The attributes of a Conv or ConvTranspose node, with their types checked."""

    auto_pad: Literal[b"", b"NOTSET", b"VALID", b"SAME_UPPER", b"SAME_LOWER"] = b""
    group: int = 1
    strides: list[pydantic.PositiveInt] = []
    dilations: list[int] = []
    pads: list[int] = []
    output_padding: list[int] = []
    output_shape: list[int] = []


def read_onnx(path: str | os.PathLike[str]) -> list[Layer | str]:
    """The layers of an ONNX model, one for each Conv and ConvTranspose node.

    Only shapes are read: weights in other files are not opened. A batch that is left open counts as 1.
    """
    try:
        import onnx
        import onnx.inliner
    except ImportError as error:
        raise UnavailableError('reading ONNX needs the onnx extra: pip install ".[onnx]"') from error
    data = read_bytes(path, MAX_ONNX_BYTES)
    try:
        model = onnx.load_model_from_string(data)
        del data
        if _count_nodes(model) > MAX_ONNX_NODES:
            raise ValueError(f"it has more than the limit of {MAX_ONNX_NODES:,} nodes")
        for graph_input in model.graph.input:
            dims = graph_input.type.tensor_type.shape.dim
            if len(dims) and dims[0].dim_value < 1:
                dims[0].dim_value = 1
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        found = convolutions(model)
    except Exception as error:  # Protobuf's, the checker's and the system's.
        raise ConfigError(f"{path} cannot be read as an ONNX model: {error}") from error

    layers: list[Layer | str] = []
    for convolution in found:
        node = convolution.node
        name = str(node.name or next(iter(node.output), node.op_type))
        try:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            layers.append(_layer(convolution, name, _Attributes.model_validate(attributes)))
        except pydantic.ValidationError as error:
            raise ConfigError(f"{path}, node {printable(name)}: {explain_invalid(error)}") from error
        except ValueError as error:
            raise ConfigError(f"{path}, node {printable(name)}: {error}") from error
    if not layers:
        raise ConfigError(f"{path} has no Conv or ConvTranspose node")
    return layers


def _count_nodes(model: Any) -> int:
    """The number of nodes that the model would have with its functions inlined.

    A few functions that each call the next twice can make billions.
    """
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @functools.cache
    def in_function(key: tuple[str, str, str], depth: int) -> int:
        return in_graph(functions[key], depth) if key in functions else 0

    def in_graph(graph: Any, depth: int) -> int:
        if depth > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        return sum(
            1
            + in_function((node.domain, node.op_type, node.overload), depth + 1)
            + sum(in_graph(inner, depth + 1) for inner in subgraphs(node))
            for node in graph.node
        )

    return in_graph(model.graph, 0)


def _layer(convolution: Convolution, name: str, attributes: _Attributes) -> Layer:
    node, dtype = convolution.node, convolution.x.dtype
    x, w = list(convolution.x.shape), list(convolution.w.shape)
    if not (convolution.x.is_fixed and convolution.w.is_fixed):
        raise ValueError(
            f"its input has shape {x} and its weights {w}, 0 being open; export it with fixed sizes"
        )
    count, deconv = len(x) - 2, node.op_type == "ConvTranspose"
    stride, dilation = attributes.strides or [1] * count, attributes.dilations or [1] * count
    extra, pads = attributes.output_padding or [0] * count, attributes.pads or [0] * 2 * count
    auto_pad, output_shape = attributes.auto_pad, attributes.output_shape
    lengths = {len(w) - 2, len(stride), len(dilation), len(extra), len(pads) / 2}
    if lengths != {count} or len(output_shape) not in (0, count, count + 2):
        raise ValueError(
            f"its input has {count} spatial axes; expected as many in its weights and attributes"
        )
    padding = list(zip(pads[:count], pads[count:], strict=True))

    if auto_pad.startswith(b"SAME") or output_shape:
        for axis, (extent, step) in enumerate(zip(x[2:], stride, strict=True)):
            window = (w[2 + axis] - 1) * dilation[axis] + 1
            if deconv:
                wanted = output_shape[axis - count] if output_shape else extent * step
                total = (extent - 1) * step + window + extra[axis] - wanted
                extra[axis] += max(-total, 0)
            else:
                total = window - 1 - (extent - 1) % step
            total = max(total, 0)
            before = total // 2 if auto_pad == b"SAME_UPPER" else total - total // 2
            padding[axis] = before, total - before
    fields: dict[str, Any] = {
        "name": name,
        "op": "deconv" if deconv else "conv",
        "x": x[1:],
        "w": w,
        "bias": any(node.input[2:]),
    }
    fields |= {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
    fields |= {"groups": attributes.group, "dtype": _DTYPES.get(dtype, f"ONNX type {dtype}")}
    return Layer.model_validate(fields | {"cpu_batches": x[:1], "gpu_batches": x[:1]})
