"""The layers that `convengine tune` finds in an ONNX model."""

import itertools

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from convengine.cli.onnx_layers import read_onnx
from convengine.cli.workloads import problems_of
from tests.support import normal, stored_engine


def onnx_model(path, op, extent=9, **attributes):
    weights = [numpy_helper.from_array(normal(4, 4, 4, 3), "w"), numpy_helper.from_array(normal(4), "b")]
    nodes = [
        helper.make_node("Relu", ["x"], ["r"]),
        helper.make_node(op, ["r", "w", "b"], ["y"], **attributes),
    ]
    x, y = (helper.make_tensor_value_info(n, 1, s) for n, s in (("x", ["batch", 4, extent, 8]), ("y", None)))
    onnx.save(model := helper.make_model(helper.make_graph(nodes, "test", [x], [y], weights)), path)
    return model


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("Conv", {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}),
        ("Conv", {"auto_pad": "SAME_UPPER"}),
        ("Conv", {"auto_pad": "SAME_LOWER"}),
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [3, 2]}),
        ("ConvTranspose", {"pads": [1, 0, 2, 1], "strides": [2, 3], "output_padding": [1, 2]}),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ],
)
def test_an_onnx_node_becomes_the_layer_that_computes_the_same(op, attributes, run, tmp_path):
    model, x = onnx_model(tmp_path / "model.onnx", op, **attributes), abs(normal(1, 4, 9, 8))
    assert run("tune", tmp_path / "model.onnx", "--json")["tunings"] == 1
    (layer,) = read_onnx(tmp_path / "model.onnx")
    geometry = layer.model_dump(
        include={"stride", "padding", "dilation", *["output_padding"] * (op != "Conv")}
    )
    y = getattr(stored_engine(selection="cached_only"), layer.op)(
        x, normal(4, 4, 4, 3), normal(4), **geometry
    )
    np.testing.assert_allclose(y, ReferenceEvaluator(model).run(None, {"x": x})[0], atol=1e-4)


def test_an_onnx_model_with_open_extents_is_named(run, tmp_path):
    onnx_model(tmp_path / "model.onnx", "Conv", extent="height")
    assert "export it with fixed sizes" in run("tune", tmp_path / "model.onnx", status=2)


def chain(path, nodes, extent, taps, declares=False):
    """The layers of `nodes`, which make t from x, and of a Conv on t. `declares` stores ONNX's own shapes."""
    weights = [numpy_helper.from_array(normal(2, 2, n), name) for name, n in (("w", taps), ("v", 1))]
    x, y = helper.make_tensor_value_info("x", 1, (1, 2, extent)), helper.make_tensor_value_info("y", 1, None)
    nodes = [*nodes, helper.make_node("Relu", ["t"], ["r"]), helper.make_node("Conv", ["r", "v"], ["y"])]
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("custom", 1)]
    model = helper.make_model(helper.make_graph(nodes, "test", [x], [y], weights), opset_imports=opsets)
    if nodes[-3].domain:
        model.graph.value_info.append(helper.make_tensor_value_info("t", 1, (1, 2, 77)))
    onnx.save(onnx.shape_inference.infer_shapes(model) if declares else model, path)
    return list(problems_of(read_onnx(path), "cpu"))


@pytest.mark.parametrize("declares", [False, True])
@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_the_layer_after_a_deconv_with_auto_pad_gets_its_extent(auto_pad, declares, tmp_path):
    for taps, stride, dilation, extra in itertools.product((1, 2, 4), (2, 3), (1, 2), (0, 1)):
        steps = {"strides": [stride], "dilations": [dilation], "output_padding": [extra]}
        node = helper.make_node("ConvTranspose", ["x", "w"], ["t"], auto_pad=auto_pad, **steps)
        deconv, conv = chain(tmp_path / "model.onnx", [node], 5, taps, declares)
        assert deconv.y.shape == conv.x.shape == (1, 2, 5 * stride), (taps, steps)


@pytest.mark.parametrize("declares", [False, True])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_the_layer_after_a_pool_that_rounds_up_gets_its_extent(op, declares, tmp_path):
    for extent, taps, stride, dilation, pad in itertools.product(
        (5, 6), (2, 3), (2, 3), (1, 2), (0, 1, None)
    ):
        steps = {"kernel_shape": [taps], "strides": [stride], "dilations": [dilation], "ceil_mode": 1}
        steps |= {"auto_pad": "SAME_UPPER"} if pad is None else {"pads": [pad, pad]}
        (conv,) = chain(
            tmp_path / "model.onnx", [helper.make_node(op, ["x"], ["t"], **steps)], extent, 1, declares
        )
        pooled = torch.max_pool1d(torch.ones(1, 2, extent), taps, stride, pad or 0, dilation, ceil_mode=True)
        assert conv.x.shape[2] == (-(-extent // stride) if pad is None else pooled.shape[2]), (extent, steps)


def test_past_an_unknown_node_the_files_own_shapes_hold(tmp_path):
    nodes = [
        helper.make_node("ConvTranspose", ["x", "w"], ["u"], auto_pad="SAME_UPPER", strides=[2]),
        helper.make_node("Unknown", ["u"], ["t"], domain="custom"),
    ]
    assert chain(tmp_path / "model.onnx", nodes, 5, 3)[1].x.shape == (1, 2, 77)
