"""The shapes of an ONNX model's values, as they are when it runs.

ONNX's own inference gets two kinds of node wrong, and so do the shapes that it has left in a file.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from typing import Any, NamedTuple

_POOLS = "MaxPool", "AveragePool", "LpPool"


class Value(NamedTuple):
    """A tensor's TensorProto.DataType and its shape, with 0 for an open extent."""

    dtype: int = 0
    shape: tuple[int, ...] = ()

    @property
    def is_fixed(self) -> bool:
        """Whether the shape is known, with no open extent."""
        return min(self.shape, default=0) > 0


class Convolution(NamedTuple):
    """A Conv or ConvTranspose node as the file has it, with its input and its weights."""

    node: Any
    x: Value
    w: Value


def subgraphs(node: Any) -> Iterator[Any]:
    """The graphs that a node holds as attributes, such as the branches of an If."""
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def convolutions(model: Any) -> list[Convolution]:
    """The convolutions of the model's graph and subgraphs, in order, with their inferred shapes.

    It changes `model`, which is then good for nothing else.
    """
    import onnx

    def infer() -> list[Convolution]:
        return list(_convolutions(onnx.shape_inference.infer_shapes(model, data_prop=True).graph, ChainMap()))

    as_written = infer()
    graphs = list(_graphs(model.graph))
    if not sum(_restate(node) for graph in graphs for node in graph.node if _is_standard(node)):
        return as_written
    for graph in graphs:
        del graph.value_info[:]
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
    # Past a node that inference does not know, only the file can tell.
    return [
        written._replace(x=right.x) if right.x.is_fixed else written
        for written, right in zip(as_written, infer(), strict=True)
    ]


def _is_standard(node: Any) -> bool:
    return node.domain in ("", "ai.onnx")


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _graphs(inner)


def _convolutions(graph: Any, outer: ChainMap[str, Value]) -> Iterator[Convolution]:
    values = outer.new_child()
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        values[value.name] = Value(tensor.elem_type, tuple(dim.dim_value for dim in tensor.shape.dim))
    values |= {each.name: Value(each.data_type, tuple(each.dims)) for each in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose") and _is_standard(node):
            yield Convolution(node, *(values.get(name, Value()) for name in (*node.input, "", "")[:2]))
        for inner in subgraphs(node):
            yield from _convolutions(inner, values)


def _restate(node: Any) -> bool:
    """Rewrites the attributes of a node whose shape inference would get wrong, and says whether it did.

    The new attributes give the same extents in a way that inference gets right.
    """
    from onnx import helper

    given = {each.name: each for each in node.attribute}
    is_same = "auto_pad" in given and given["auto_pad"].s.startswith(b"SAME")

    def ints(name: str, default: list[int]) -> list[int]:
        return list(given[name].ints) if name in given else default

    plain: dict[str, Any]
    if node.op_type == "ConvTranspose" and is_same and "output_shape" not in given:
        # Each extent is multiplied by its stride. Inference adds the output padding to that.
        strides = ints("strides", [1] * len(ints("output_padding", [])))
        plain = {
            "strides": strides,
            "kernel_shape": strides,
            "group": given["group"].i if "group" in given else 1,
        }
    elif node.op_type in _POOLS and "ceil_mode" in given and given["ceil_mode"].i:
        # No window starts in the padding at the end. Before opset 22, inference counts one that does.
        taps = ints("kernel_shape", [])
        strides, dilations = (ints(name, [1] * len(taps)) for name in ("strides", "dilations"))
        pads = ints("pads", [0] * 2 * len(taps))
        windows = [(count - 1) * gap + 1 for count, gap in zip(taps, dilations, strict=True)]
        afters = zip(pads[len(taps) :], strides, windows, strict=True)
        pads[len(taps) :] = [min(after + stride, window) - 1 for after, stride, window in afters]
        plain = (
            {"strides": strides, "kernel_shape": [1] * len(taps)}
            if is_same
            else {"strides": strides, "kernel_shape": windows, "pads": pads}
        )
    else:
        return False
    if not plain["strides"]:
        return False
    del node.attribute[:]
    node.attribute.extend(helper.make_attribute(name, value) for name, value in plain.items())
    return True
