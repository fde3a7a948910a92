"""The Conv and ConvTranspose nodes of an ONNX model, as layers."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import pydantic

from convengine.cli.workloads import Layer
from convengine.errors import ConfigError, UnavailableError
from convengine.files import explain_invalid

_DTYPES = {1: "float32", 10: "float16", 11: "float64", 16: "bfloat16"}  # By TensorProto.DataType.


def read_onnx(path: str | os.PathLike[str]) -> list[Layer | str]:
    """Only shapes are read: weights in other files are not opened. A batch that is left open counts as 1."""
    try:
        import onnx
        import onnx.inliner
    except ImportError as error:
        raise UnavailableError('reading ONNX needs the onnx extra: pip install ".[onnx]"') from error
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        for graph_input in model.graph.input:
            dims = graph_input.type.tensor_type.shape.dim
            if len(dims) and dims[0].dim_value < 1:
                dims[0].dim_value = 1
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    except Exception as error:  # Protobuf's, the checker's and the system's.
        raise ConfigError(f"{path} cannot be read as an ONNX model: {error}") from error

    layers: list[Layer | str] = []
    for node, tensors in _convolutions(graph, {}):
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        name = node.name or node.output[0]
        try:
            layers.append(_layer(node, name, attributes, tensors))
        except (ValueError, TypeError, IndexError) as error:
            raise ConfigError(f"{path}, node {name}: {error}") from error
    if not layers:
        raise ConfigError(f"{path} has no Conv or ConvTranspose node")
    return layers


_Tensors = dict[str, tuple[int, list[int]]]  # The type and shape of each value, with 0 for an open extent.


def _convolutions(graph: Any, outer: _Tensors) -> Iterator[tuple[Any, _Tensors]]:
    tensors = dict(outer)
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        tensors[value.name] = tensor.elem_type, [dim.dim_value for dim in tensor.shape.dim]
    tensors |= {constant.name: (constant.data_type, list(constant.dims)) for constant in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and node.domain in ("", "ai.onnx"):
            yield node, tensors
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _convolutions(attribute.g, tensors)


def _layer(node: Any, name: str, attributes: dict[str, Any], tensors: _Tensors) -> Layer:
    (dtype, x), (_, w) = (tensors.get(value, (0, [])) for value in node.input[:2])
    if not x or not w or min(x + w) < 1:
        raise ValueError(
            f"its input has shape {x} and its weights {w}, 0 being open; export it with fixed sizes"
        )
    count, deconv = len(x) - 2, node.op_type == "ConvTranspose"
    stride, dilation = (attributes.get(key, [1] * count) for key in ("strides", "dilations"))
    extra = attributes.get("output_padding", [0] * count)
    pads = attributes.get("pads", [0] * 2 * count)
    padding = list(zip(pads[:count], pads[count:], strict=True))

    auto_pad, output_shape = attributes.get("auto_pad", b"NOTSET"), attributes.get("output_shape")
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
    fields |= {"groups": attributes.get("group", 1), "dtype": _DTYPES.get(dtype, f"ONNX type {dtype}")}
    try:
        return Layer.model_validate(fields | {"cpu_batches": x[:1], "gpu_batches": x[:1]})
    except pydantic.ValidationError as error:
        raise ValueError(explain_invalid(error)) from error
