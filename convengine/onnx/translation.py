"""Gives the values of one ONNX node's outputs, by folding it or by adding nodes to a graph."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx

from convengine.graph import reference
from convengine.graph.extents import is_known
from convengine.graph.nodes import Network, Node
from convengine.ir.tensor import DType
from convengine.onnx import geometry
from convengine.onnx.arithmetic import ARITHMETIC
from convengine.onnx.calls import Call, Scope, Translation
from convengine.onnx.folding import FOLDS, is_small
from convengine.onnx.layers import LAYERS
from convengine.onnx.movement import MOVEMENT
from convengine.onnx.quantized import QUANTIZED, RUNTIME_DOMAIN, RUNTIME_OPERATORS
from convengine.onnx.values import Declined, Integers, Value, follows_from_shapes
from convengine.onnx.weights import frozen

TRANSLATIONS = LAYERS | ARITHMETIC | MOVEMENT | QUANTIZED
STANDARD_DOMAINS = "", "ai.onnx"
OPSETS = range(7, 30)  # Those whose versions of our operators the translations follow.
# These only pick elements, and so mean the same for integers.
_PICKING = {
    *geometry.RESHAPES,
    "Identity",
    "Transpose",
    "Concat",
    "Split",
    "Slice",
    "Gather",
    "Pad",
    "MaxPool",
    "GlobalMaxPool",
    "DepthToSpace",
    "SpaceToDepth",
    "Resize",
}


def translate(node: onnx.NodeProto, scope: Scope, needed: set[str]) -> list[Value]:
    """The node's first outputs, among which are all that are `needed`. It may raise Declined."""
    operator = node.op_type
    scope.graph._scope = node.name or next(iter(node.output), "")
    if node.domain == RUNTIME_DOMAIN and operator in RUNTIME_OPERATORS:
        return _apply(RUNTIME_OPERATORS[operator], Call(node, scope), needed)
    if node.domain not in STANDARD_DOMAINS or (operator not in FOLDS and operator not in TRANSLATIONS):
        raise Declined("it is not one of convengine's operators")
    if scope.opset not in OPSETS and not _is_unchanged(operator, scope.opset):
        raise Declined(f"convengine does not know its version in opset {scope.opset}")
    if operator in FOLDS:
        try:
            with np.errstate(all="ignore"):
                return _apply(FOLDS[operator], Call(node, scope), needed)
        except Declined:
            if operator not in TRANSLATIONS:
                raise
    call = Call(node, scope)
    dtype = scope.integer_type(call.value(0)) if operator in _PICKING and call.has(0) else None
    call.takes_integers = dtype is not None
    if call.takes_integers and operator == "Resize":
        call.choice("mode", "nearest")
    values = _apply(TRANSLATIONS[operator], call, needed)
    if dtype is not None:
        values = [Integers(value, dtype) for value in values]  # type: ignore[arg-type]
    if all(isinstance(scope.values[name], np.ndarray) for name in node.input if name):
        return [_computed(value, scope) for value in values]
    return values


def is_folded(values: Sequence[Value]) -> bool:
    """Whether a node with those results needs no work on tensors."""
    return all(map(follows_from_shapes, values))


@functools.cache
def _is_unchanged(operator: str, opset: int) -> bool:
    """Whether the installed ONNX knows another opset, and has the operator there as in one of ours."""
    known = min(max(opset, OPSETS[0]), OPSETS[-1])
    try:
        one, other = (onnx.defs.get_schema(operator, each).since_version for each in (opset, known))
    except (onnx.defs.SchemaError, TypeError):
        return False
    return one == other and opset <= onnx.defs.onnx_opset_version()


def _apply(translation: Translation, call: Call, needed: set[str]) -> list[Value]:
    result = translation(call)
    values = list(result) if isinstance(result, Sequence) else [result]
    if call.unread:
        raise Declined(f"it has the attribute {min(call.unread)}")
    if needed.intersection(call.outputs[len(values) :]):
        raise Declined("one of its further outputs is used")
    return [frozen(value) if isinstance(value, np.ndarray) else value for value in values]


def _computed(value: Value, scope: Scope) -> Value:
    """A node of constants as a constant, so that it may serve as weights."""
    if not isinstance(value, Node | Integers) or not is_known(value.shape) or not is_small(value.shape):
        return value
    network = Network({"": value.node if isinstance(value, Integers) else value}, DType.of(scope.dtype))
    return frozen(reference.run(network, {})[""].astype(scope.dtype_of(value)))
