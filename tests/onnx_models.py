"""Small ONNX models for the tests, and ONNX Runtime's results for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import convengine.onnx as ceo
from convengine.onnx.stages import GraphStage
from tests.support import engine

IR_VERSION = 10


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(","), outputs.split(","), **attributes)


def model_of(nodes, inputs, outputs="y", constants=(), opset=17, **more):
    """`inputs` maps names to shapes of float32, or to an element type and a shape."""
    typed = {name: each if isinstance(each, tuple) else (1, each) for name, each in inputs.items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, *each) for name, each in typed.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.split(",")],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in dict(constants).items()],
    )
    opsets = [helper.make_opsetid("", opset), *map(helper.make_opsetid, ("com.microsoft", "own"), (1, 1))]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, **more)


def load(source, device="cpu"):
    return ceo.load(source, engine(selection="heuristic"), device=device)


def runtimes(model):
    """A letter for each stage: c for convengine, and o for ONNX Runtime."""
    return "".join("c" if isinstance(stage, GraphStage) else "o" for stage in model._stages)


def assert_agrees(proto, *all_feeds, stages="c"):
    """Checks the results against ONNX Runtime's, and who computes them."""
    model, options = load(proto), onnxruntime.SessionOptions()
    assert runtimes(model) == stages, model.explain()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    for feeds in all_feeds:
        for found, expected in zip(model.run(None, feeds), session.run(None, feeds), strict=True):
            scale = max(np.abs(expected).max(initial=0), 1)
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5 * scale, strict=True)
    return model
