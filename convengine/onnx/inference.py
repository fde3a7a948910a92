"""The types and shapes of what other runtimes compute, from ONNX's inference on one node at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from convengine.graph.extents import unknown
from convengine.onnx.calls import Scope
from convengine.onnx.values import Given, Value
from convengine.onnx.weights import numpy_type

_MAX_DATA = 64  # The elements of a constant that may be a shape, a list of axes or the like.
# ONNX's inference gets some of these operators' extents wrong.
_MISJUDGED = "AveragePool", "ConvTranspose", "LpPool", "MaxPool", "Range", "Resize", "STFT", "Upsample"


def given(declared: onnx.TypeProto, trusts_extents: bool = True) -> Given:
    """A value of that type, with a new symbol for each open extent. Their names promise nothing."""
    if not declared.HasField("tensor_type"):
        return Given(type=declared if declared.WhichOneof("value") else None)
    tensor = declared.tensor_type
    extents = (
        dim.dim_value
        if trusts_extents and dim.HasField("dim_value") and dim.dim_value >= 0
        else unknown(dim.dim_param or "?")
        for dim in tensor.shape.dim
    )
    dtype = numpy_type(tensor.elem_type) if tensor.elem_type else None
    return Given(dtype, tuple(extents) if tensor.HasField("shape") else None)


def type_of(value: Value, scope: Scope) -> onnx.TypeProto | None:
    """A value's type, with its fixed extents, if that is known."""
    if isinstance(value, Given) and value.type is not None:
        return value.type  # type: ignore[no-any-return]
    if (dtype := scope.dtype_of(value)) is None:
        return None
    shape = None if value.shape is None else [n if isinstance(n, int) else None for n in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def results_of(
    node: onnx.NodeProto,
    reads: Sequence[str],
    scope: Scope,
    model: onnx.ModelProto,
    declared: Mapping[str, onnx.TypeProto],
) -> list[Given]:
    """What is known of each of a node's outputs.

    The file's declarations may be left over from another size, so they give only types and ranks.
    """
    inferred: dict[str, onnx.TypeProto] = {}
    with contextlib.suppress(Exception):  # ONNX Runtime says what is wrong with the node, if anything is.
        inferred = _infer(node, reads, scope, model)
    results = []
    for name in node.output:
        result = given(inferred.get(name, onnx.TypeProto()), node.op_type not in _MISJUDGED)
        if result.type is None and result.shape is None and name in declared:
            written = given(declared[name], trusts_extents=False)
            result = written if result.dtype is None else Given(result.dtype, written.shape)
        results.append(result)
    if node.op_type == "Reshape" and not node.domain and len(node.input) == 2 and len(results) == 1:
        length: Any = scope.values[node.input[1]].shape if node.input[1] else None
        if results[0].shape is None and length and length[0] in range(_MAX_DATA):
            results[0].shape = tuple(unknown("?") for _ in range(length[0]))
    return results


def _infer(node: Any, reads: Sequence[str], scope: Scope, model: Any) -> dict[str, onnx.TypeProto]:
    values = {name: scope.values[name] for name in reads}
    types: Any = {name: type_of(value, scope) for name, value in values.items()}
    if any(each is None for each in types.values()):
        return {}
    version = next(each.version for each in model.opset_import if each.domain == node.domain)
    data = {
        name: numpy_helper.from_array(value, name)
        for name, value in values.items()
        if isinstance(value, np.ndarray) and value.size <= _MAX_DATA
    }
    schema = onnx.defs.get_schema(node.op_type, version, node.domain)
    return onnx.shape_inference.infer_node_outputs(
        schema,
        node,
        types | {"": onnx.TypeProto()} if "" in node.input else types,
        data,
        None,
        list(model.opset_import),
    )
