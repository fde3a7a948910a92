"""ONNX's own node tests, for every operator that we compute or fold."""

import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_tests

import convengine.onnx as ceo
from convengine.onnx import stages
from convengine.onnx.folding import FOLDS
from convengine.onnx.importer import Imported, Kind
from convengine.onnx.quantized import QUANTIZED
from convengine.onnx.source import opened
from convengine.onnx.translation import TRANSLATIONS
from convengine.onnx.values import BYTES
from tests.onnx_models import IR_VERSION, assert_agrees, load
from tests.test_gpu_graphs import own  # noqa: F401

# Those whose every float input may be a tensor. The others' inputs after the first become constants.
TENSORS_ONLY = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "Concat", "PRelu", "Clip"}
ON_INTEGERS = {*QUANTIZED, "MaxPool"}
# What the node tests hold that we leave to ONNX Runtime, beside other types than float32 and float64.
DECLINED = {
    "BatchNormalization": ("training mode",),
    "Cast": ("it casts to",),
    "CastLike": ("it casts to",),
    "DequantizeLinear": ("each block", "its scale is float16"),
    "QuantizeLinear": ("each block", "it turns float32 into"),
    "QLinearMatMul": ("its scale is float16", "batch of matrices"),
    "Dropout": ("training mode", "further outputs"),
    "Gather": ("not those of a slice",),
    "Gemm": ("is empty",),
    "MatMul": ("batch of matrices",),
    "MaxPool": ("further outputs",),
    "Resize": ("'cubic'", "antialiasing", "'tf_crop_and_resize'", "'not_larger'", "'not_smaller'"),
}
# ONNX Runtime and PyTorch disagree with these cases' results, and exported models must agree with those two.
DISPUTED = {
    # It counts the part of a last window that overhangs the input, though there is no padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Before ONNX 1.24, it aligns the corners of an extent that is not rounded.
    "test_resize_downsample_scales_linear_align_corners",
}
MODULES = {
    "Range": "rangeop",
    "BatchNormalization": "batchnorm",
    "InstanceNormalization": "instancenorm",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
}


def cases_of(operator):
    """Importing a module collects its cases."""
    wanted = operator.lower(), MODULES.get(operator)
    for module in pkgutil.iter_modules(node_tests.__path__):
        if module.name in wanted or module.name.replace("_", "") in wanted:
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(f"{node_tests.__name__}.{module.name}")
    return [
        case
        for case in node_tests._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == [operator] and "_expanded" not in case.name
        if all(each.type.HasField("tensor_type") for each in case.model.graph.input)
    ]


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def prepared(case, is_fed, is_dynamic=False):
    """The case's model with constants for the inputs that are not fed, its feeds and its results."""
    ((inputs, outputs),) = case.data_sets
    proto, feeds = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    for index, (declared, array) in enumerate(zip(proto.graph.input, map(as_array, inputs), strict=True)):
        if is_fed(index, array):
            feeds[declared.name] = array
            for dim in declared.type.tensor_type.shape.dim if is_dynamic else ():
                dim.dim_param = "open"
        else:
            proto.graph.initializer.append(numpy_helper.from_array(array, declared.name))
    return proto, feeds, list(map(as_array, outputs))


def without_further_outputs(proto, expected):
    del proto.graph.output[1:]
    return expected[:1]


def reason_of(proto):
    with opened(proto) as source:
        return next((step.reason for step in Imported(source).steps if step.kind is Kind.FOREIGN), None)


def check(case, proto, feeds, expected, load=load):
    for found, wanted in zip(load(proto).run(None, feeds), expected, strict=True):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), case.name
        # The cases' own results were computed in float32.
        np.testing.assert_allclose(found, wanted, case.rtol, max(case.atol, 2e-6), err_msg=case.name)


@pytest.fixture(autouse=True)
def no_onnx_runtime(monkeypatch):
    monkeypatch.setattr(stages, "onnx_runtime", lambda: None)


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("operator", sorted(TRANSLATIONS))
def test_an_operator_passes_its_node_tests_in_our_graph(operator, is_dynamic):
    check_operator(operator, is_dynamic, load)


@pytest.mark.long
@pytest.mark.parametrize("operator", sorted(TRANSLATIONS))
def test_an_operator_passes_its_node_tests_on_a_gpu(operator, own):  # noqa: F811
    check_operator(operator, False, functools.partial(ceo.load, engine=own, device="cuda"))


def check_operator(operator, is_dynamic, load):
    def is_fed(first, index, array):
        return not index or (operator in TENSORS_ONLY and array.dtype == first.dtype)

    passed = 0
    for case in cases_of(operator):
        first = as_array(case.data_sets[0][0][0])
        if first.dtype not in (np.float32, np.float64, *BYTES * (operator in ON_INTEGERS)):
            continue
        proto, feeds, expected = prepared(case, functools.partial(is_fed, first), is_dynamic)
        if operator == "LayerNormalization":  # The statistics are for training.
            expected = without_further_outputs(proto, expected)
        if reason := reason_of(proto):
            assert any(part in reason for part in DECLINED.get(operator, ())), (case.name, reason)
            continue
        if case.name in DISPUTED:
            proto.ir_version = IR_VERSION
            assert_agrees(proto, feeds)
        else:
            check(case, proto, feeds, expected, load)
        passed += 1
    assert passed or operator in ("Cast", "CastLike")  # We take only the casts that change nothing.


@pytest.mark.parametrize("operator", sorted(FOLDS))
def test_an_operator_passes_its_node_tests_on_constants(operator):
    passed = 0
    for case in cases_of(operator):
        proto, feeds, expected = prepared(case, lambda index, array: False)
        arrays = [*map(as_array, case.data_sets[0][0]), *expected]
        if all(array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1 for array in arrays):
            if not (reason := reason_of(proto)):
                check(case, proto, feeds, expected)
                passed += 1
            assert reason in (None, "it has the attribute stash_type"), case.name
    assert passed
