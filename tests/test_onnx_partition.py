"""Models of which ONNX Runtime computes a part."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import convengine as ce
from convengine.onnx import partition, sessions
from tests.onnx_models import assert_agrees, load, model_of, node, runtimes
from tests.support import normal, run_python

X = {"x": ["n", 4, "h", "w"]}
W = {"w": normal(4, 4, 3, 3)}
FEEDS = [{"x": normal(*shape)} for shape in ((1, 4, 6, 7), (2, 4, 9, 5))]


def conv(x, y, **attributes):
    return node("Conv", f"{x},w", y, pads=[1] * 4, **attributes)


def ints(**lists):
    return {name: np.array(values, np.int64) for name, values in lists.items()}


def around(*middle, outputs="y", **constants):
    """A convolution to `a`, nodes from that to `b`, and another convolution."""
    return model_of([conv("x", "a"), *middle, conv("b", "y")], X, outputs, W | constants)


LRN = node("LRN", "a", "b", size=3)


def test_a_foreign_node_runs_between_two_of_our_stages_and_is_explained():
    model = assert_agrees(around(LRN, outputs="y,a,b"), *FEEDS, stages="coc")
    first, second, third = model.explain().split("\n\n")
    assert "conv float32 x=2x4x9x5" in first
    assert "conv float32 x=2x4x9x5" in third
    assert "ONNX Runtime" in second
    assert "LRN: it is not one of convengine's operators" in second


def test_parallel_branches_share_their_stages():
    nodes = [conv("x", "a"), LRN, conv("b", "c"), conv("x", "d", strides=[1, 1]), node("Floor", "d", "e")]
    nodes += [conv("e", "f"), node("Sum", "c,f,a", "y")]
    assert_agrees(model_of(nodes, X, "y", W), *FEEDS, stages="coc")


@pytest.mark.parametrize(("min_work", "stages"), [(partition.MIN_WORK, "o"), (1, "oco")])
def test_little_work_between_foreign_nodes_is_handed_back(min_work, stages, monkeypatch):
    monkeypatch.setattr(partition, "MIN_WORK", min_work)
    proto = model_of([node("Floor", "x", "r"), conv("r", "a"), LRN], X, "b", W)
    model = assert_agrees(proto, *FEEDS, stages=stages)
    assert ("Conv: it is too little work" in model.explain()) == (stages == "o")


def test_arithmetic_between_foreign_nodes_is_handed_back():
    middle = node("Floor", "a", "p"), node("Sigmoid", "p", "q"), node("LRN", "q", "b", size=3)
    assert "Sigmoid: it has no convolution" in assert_agrees(around(*middle), *FEEDS, stages="coc").explain()


def test_shapes_cross_in_both_directions():
    nodes = [
        conv("x", "a"),
        node("Shape", "a", "ours"),
        node("Gather", "ours,last", "width"),
        node("Tile", "a,twice", "tiled"),
        node("Cast", "width", "real", to=1),
        node("Floor", "tiled", "floor"),
        node("Mul", "floor,real", "b"),
        node("Shape", "tiled", "theirs"),
        node("Resize", "a,,,theirs", "grown", mode="linear"),
        conv("grown", "c"),
        conv("b", "d"),
        node("Add", "c,d", "y"),
    ]
    proto = model_of(nodes, X, "y,theirs,width", W | ints(last=3, twice=[1, 1, 2, 1]))
    assert_agrees(proto, *FEEDS, stages="coc")


def test_an_extent_may_depend_on_values():
    nodes = [node("Compress", "x,keep", "b", axis=3), conv("b", "y")]
    proto = model_of(nodes, X | {"keep": (onnx.TensorProto.BOOL, ["w"])}, "y", W)
    feeds = [{"x": normal(1, 4, 5, 6), "keep": np.arange(6) % step == 0} for step in (1, 2, 4)]
    assert_agrees(proto, *feeds, stages="oc")


def test_the_weights_tell_the_rank_of_what_inference_does_not_know(monkeypatch):
    monkeypatch.setattr(partition, "MIN_WORK", 1)
    gelu = node("Gelu", "x", "g", domain="com.microsoft")
    nodes = [
        gelu,
        node("Neg", "g", "late"),
        conv("g", "a"),
        node("Floor", "a", "b"),
        node("Add", "b,late", "y"),
    ]
    assert_agrees(model_of(nodes, X, "y", W), *FEEDS, stages="oco")


def test_a_sequence_passes_by_one_of_our_stages(monkeypatch):
    monkeypatch.setattr(partition, "MIN_WORK", 1)
    nodes = [node("SequenceConstruct", "x", "list"), node("Floor", "x", "f"), conv("f", "a")]
    nodes += [node("SequenceInsert", "list,a", "both"), node("ConcatFromSequence", "both", "y", axis=1)]
    assert_agrees(model_of(nodes, X, "y", W), *FEEDS, stages="oco")


def branch(op, inputs, name):
    return helper.make_graph(
        [node(op, inputs, name)], name, [], [helper.make_tensor_value_info(name, 1, None)]
    )


BRANCHES = {"then_branch": branch("Relu", "a", "one"), "else_branch": branch("Mul", "a,k", "other")}


def test_a_subgraph_reads_our_results_and_the_constants():
    nodes = [conv("x", "a"), node("If", "flag", "b", **BRANCHES), conv("b", "y")]
    proto = model_of(nodes, X | {"flag": (onnx.TensorProto.BOOL, [])}, "y", W | {"k": normal(4, 1, 1)})
    assert_agrees(proto, *(FEEDS[0] | {"flag": np.array(flag)} for flag in (True, False)), stages="coc")


@pytest.mark.parametrize("flag", [True, False])
def test_a_constant_condition_leaves_only_its_branch(flag):
    assert_agrees(around(node("If", "flag", "b", **BRANCHES), flag=flag, k=normal(4, 1, 1)), *FEEDS)


def test_large_constants_outlive_the_load_in_onnx_runtime():
    table = normal(300, 4, 6, 7)
    nodes = [node("Gather", "table,ids", "b"), conv("b", "y")]
    proto = model_of(nodes, {"ids": (onnx.TensorProto.INT64, ["n"])}, "y", W | {"table": table})
    model, feeds = load(proto), {"ids": np.array([299, 0, 17])}
    litter = [np.full_like(table, np.nan) for _ in range(8)]  # These take any memory that was freed.
    np.testing.assert_array_equal(
        model.run(None, feeds), assert_agrees(proto, feeds, stages="oc").run(None, feeds)
    )
    assert np.isnan(litter).all()


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (node("Resize", "a,,scales", "b", mode="cubic"), "Resize: its mode is 'cubic'"),
        (node("MaxPool", "a", "b,i", kernel_shape=[2, 2]), "MaxPool: one of its further outputs is used"),
        (node("Conv", "a,a", "b"), "Conv: its weight is not constant"),
    ],
    ids=lambda each: getattr(each, "op_type", ""),
)
def test_what_we_cannot_do_exactly_is_left_with_its_reason(middle, reason):
    proto = around(middle, outputs=",".join(["y", *middle.output[1:]]), scales=np.float32([1, 1, 2, 2]))
    assert reason in assert_agrees(proto, {"x": normal(4, 4, 5, 5)}, stages="coc").explain()


def test_an_attribute_that_we_do_not_know_is_not_ignored():
    with pytest.raises(ce.UnsupportedError, match=r"ONNX Runtime refuses.*surprise"):
        load(around(node("Relu", "a", "b", surprise=1)))


def test_an_operator_that_nobody_knows_is_named():
    with pytest.raises(ce.UnsupportedError, match="Mystery"):
        load(around(node("Mystery", "a", "b", domain="own")))


def test_a_failure_in_onnx_runtime_is_one_of_our_errors():
    nodes = [node("Gather", "table,ids", "b"), conv("b", "y")]
    proto = model_of(nodes, {"ids": (onnx.TensorProto.INT64, [1])}, "y", W | {"table": normal(3, 4, 6, 7)})
    with pytest.raises(ce.ArgumentError, match=r"ONNX Runtime failed.*out of data bounds"):
        load(proto).run(None, {"ids": np.array([3])})


def test_without_onnx_runtime_the_error_lists_the_nodes(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    middle = node("Floor", "a", "p", name="first"), node("Floor", "p", "q"), node("Relu", "q", "r")
    with pytest.raises(ce.UnavailableError, match="3 nodes that need ONNX Runtime") as caught:
        load(around(*middle, node("LRN", "r", "b", size=3)))
    assert "Floor 'first' and 1 more: it is not one" in str(caught.value)
    assert "LRN 'b'" in str(caught.value)
    assert runtimes(load(around(node("Floor", "a", "unused"), node("Relu", "a", "b")))) == "c"


def test_a_model_that_is_all_ours_needs_neither_onnx_runtime_nor_pytorch(tmp_path):
    onnx.save(around(node("Relu", "a", "b")), tmp_path / "model.onnx")
    code = """
        import sys, numpy as np, convengine.onnx as ceo
        (y,) = ceo.load(sys.argv[1]).run(None, {"x": np.ones((1, 4, 5, 6), np.float32)})
        print(y.shape, {"onnxruntime", "torch"} & set(sys.modules))
    """
    shown = run_python(code, tmp_path / "model.onnx", env={"CONVENGINE_SELECTION": "heuristic"})
    assert shown.strip() == "(1, 4, 5, 6) set()"


@pytest.mark.parametrize("middle", [LRN, node("Relu", "a", "b")], ids=["staged", "whole"])
def test_results_are_of_the_first_inputs_library(middle):
    model, x = load(around(middle, outputs="y,b")), FEEDS[1]["x"]
    expected = model.run(None, {"x": x})
    strided = np.asfortranarray(x)
    for feed in (torch.from_numpy(x), ce.to_device(x, "cpu"), strided, x.astype(">f4")):
        for found, wanted in zip(model.run(None, {"x": feed}), expected, strict=True):
            assert type(found) is type(feed)
            np.testing.assert_allclose(np.from_dlpack(found), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("long_s", "pauses"), [(0.0, 2), (60.0, 0)])
def test_our_idle_workers_are_ended_only_before_a_long_foreign_stage(long_s, pauses, monkeypatch):
    pause, statuses = sessions._pause_function(), []
    if pause is None:
        pytest.skip("needs GNU's OpenMP")
    monkeypatch.setattr(sessions, "_LONG_STAGE_S", long_s)
    monkeypatch.setattr(sessions, "_pause_function", lambda: lambda kind: statuses.append(pause(kind)))
    assert_agrees(around(LRN), *FEEDS, FEEDS[0], stages="coc")
    assert statuses == [0] * pauses


def test_the_weights_decide_the_graphs_type():
    nodes = [node("Cast", "x", "b", to=onnx.TensorProto.FLOAT), conv("b", "y")]
    proto = model_of(nodes, {"x": (onnx.TensorProto.DOUBLE, X["x"])}, "y", W)
    assert_agrees(proto, {"x": normal(1, 4, 6, 7, dtype=np.float64)}, stages="oc")


def test_threads_run_one_model_at_different_sizes():
    model = load(around(LRN))
    feeds = [{"x": normal(1, 4, 5 + index % 6, 8, seed=index)} for index in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: model.run(None, each), feeds))
    for found, each in zip(results, feeds, strict=True):
        np.testing.assert_allclose(found, model.run(None, each), rtol=1e-4, atol=1e-4)
