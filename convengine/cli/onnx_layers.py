"""The Conv and ConvTranspose nodes of an ONNX model, as layers."""

from __future__ import annotations

import os
from typing import Any, Literal

import pydantic

from convengine._support.files import explain_invalid, read_bytes
from convengine._support.limits import MAX_ONNX_BYTES
from convengine.cli.models import Shapes, require_onnx, shapes_by_name
from convengine.cli.onnx_shapes import Convolution, convolutions
from convengine.cli.workloads import Layer
from convengine.errors import ConfigError, printable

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


def read_onnx(path: str | os.PathLike[str], shapes: Shapes = ()) -> list[Layer | str]:
    """The layers of an ONNX model, one for each Conv and ConvTranspose node.

    Only shapes are read: weights in other files are not opened. A batch that is left open counts as 1. With
    `shapes`, a layer is left out if ONNX's inference still cannot tell its extents.
    """
    require_onnx()
    import onnx

    from convengine.onnx.source import inlined

    data = read_bytes(path, MAX_ONNX_BYTES)
    try:
        model = onnx.load_model_from_string(data)
        del data
        _fix_inputs(model.graph, shapes)
        found = convolutions(inlined(model))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    except Exception as error:  # Protobuf's, the checker's and the system's.
        raise ConfigError(f"{path} cannot be read as an ONNX model: {error}") from error

    layers: list[Layer | str] = []
    for convolution in found:
        if shapes and not (convolution.x.is_fixed and convolution.w.is_fixed):
            continue
        node = convolution.node
        name = str(node.name or next(iter(node.output), node.op_type))
        try:
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
            layers.append(_layer(convolution, name, _Attributes.model_validate(attributes)))
        except pydantic.ValidationError as error:
            raise ConfigError(f"{path}, node {printable(name)}: {explain_invalid(error)}") from error
        except ValueError as error:
            raise ConfigError(f"{path}, node {printable(name)}: {error}") from error
    if not found:
        raise ConfigError(f"{path} has no Conv or ConvTranspose node")
    return layers


def _fix_inputs(graph: Any, shapes: Shapes) -> None:
    constants = {each.name for each in graph.initializer}
    inputs = {
        each.name: each.type.tensor_type.shape.dim for each in graph.input if each.name not in constants
    }
    declared = {
        name: [d.dim_value if d.dim_value > 0 else d.dim_param or None for d in inputs[name]]
        for name in inputs
    }
    given = shapes_by_name(shapes, declared)
    for name, dims in inputs.items():
        if name in given:
            del dims[:]
            for extent in given[name]:
                dims.add(dim_value=extent)
        elif len(dims) and dims[0].dim_value < 1:
            dims[0].dim_value = 1


def _layer(convolution: Convolution, name: str, attributes: _Attributes) -> Layer:
    node, dtype = convolution.node, convolution.x.dtype
    x, w = list(convolution.x.shape), list(convolution.w.shape)
    if not (convolution.x.is_fixed and convolution.w.is_fixed):
        raise ValueError(
            f"its input has shape {x} and its weights {w}, 0 being open; "
            "give the model's with --shape, or export it with fixed sizes"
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
