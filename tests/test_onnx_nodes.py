"""ONNX's own tests of its Conv and ConvTranspose nodes."""

import importlib

import numpy as np
import pytest

from tests.support import engine

onnx = pytest.importorskip("onnx")
node_tests = importlib.import_module("onnx.backend.test.case.node")
for module in ("conv", "convtranspose"):  # Importing one collects its cases.
    importlib.import_module(f"{node_tests.__name__}.{module}")
CASES = [
    case
    for case in node_tests._NodeTestCases
    if case.model.graph.node[0].op_type in ("Conv", "ConvTranspose")
]


def arguments_of(node, x, w, y):
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    axes = x.ndim - 2
    stride, dilation = (np.array(given.get(name, [1] * axes)) for name in ("strides", "dilations"))
    before, after = np.reshape(given.get("pads", [0] * 2 * axes), (2, axes))
    window, is_deconv = (np.array(w.shape[2:]) - 1) * dilation + 1, node.op_type == "ConvTranspose"
    narrow, wide = (np.array(array.shape[2:]) for array in ((x, y) if is_deconv else (y, x)))
    total = (narrow - 1) * stride + window - wide
    if given.get("auto_pad", b"").startswith(b"SAME") or "output_shape" in given:
        before = np.maximum(total // 2 if given.get("auto_pad") == b"SAME_UPPER" else total - total // 2, 0)
        after = total - before
    elif is_deconv:
        after = total - before
    arguments = {"stride": stride.tolist(), "dilation": dilation.tolist(), "groups": given.get("group", 1)}
    arguments["padding"] = np.stack([before, np.maximum(after, 0)], 1).tolist()
    return arguments | ({"output_padding": np.maximum(-after, 0).tolist()} if is_deconv else {})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    (node,), (((x, w, *bias), (y,)),) = case.model.graph.node, case.data_sets
    own = engine(selection="heuristic")
    found = (own.conv if node.op_type == "Conv" else own.deconv)(x, w, *bias, **arguments_of(node, x, w, y))
    np.testing.assert_allclose(found, y, rtol=case.rtol, atol=case.atol)


def test_the_cases_were_found():
    assert len(CASES) >= 15
