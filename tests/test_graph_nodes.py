"""Each kind of node, on each build of the kernels, and the reference itself beside PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convengine as ce
from convengine.ir.tensor import DType
from convengine.runtimes.cpu.graph import native_steps
from convengine.testing.graphs import check_node, node_cases, reference_outputs
from tests.graphs import graph_of, random, untimed

BUILDS = [*native_steps.builds(DType.FLOAT32), "numpy"]


@pytest.fixture(params=BUILDS)
def build(request, monkeypatch):
    builds = native_steps.builds
    monkeypatch.setattr(native_steps, "builds", lambda dtype: {"": builds(dtype).get(request.param)})
    return request.param


def run(shape, make, x):
    return graph_of(make, x=shape).compile(untimed()).run({"x": x})["y"]


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT64])
def test_every_node_agrees_with_the_reference(build, dtype):
    engine = untimed()
    for case in node_cases():
        check_node(case, engine, dtype)


def test_the_conformance_kit_fails_a_wrong_node(monkeypatch):
    ce.testing.assert_nodes_conform(untimed())
    monkeypatch.setattr(native_steps, "_FOLDS", ("mean", "sum", *native_steps._FOLDS[2:]))
    with pytest.raises(AssertionError, match="reduce"):
        ce.testing.assert_nodes_conform(untimed())


W, T = random(6, 6, 3, 3), torch.from_numpy
V = random(12)
BESIDE_PYTORCH = {
    "deconv": (
        lambda g, x: g.deconv(x, random(12, 2, 3, 3), stride=2, padding=1, output_padding=1, groups=3),
        lambda x: F.conv_transpose2d(x, T(random(12, 2, 3, 3)).double(), None, 2, 1, 1, 3),
    ),
    "conv": (
        lambda g, x: g.conv(x, W, groups=2, stride=2),
        lambda x: F.conv2d(x, T(W).double(), None, 2, groups=2),
    ),
    "group norm": (
        lambda g, x: g.group_norm(x, 3, V, -V),
        lambda x: F.group_norm(x, 3, T(V).double(), -T(V).double()),
    ),
    "instance norm": (lambda g, x: g.group_norm(x, None), F.instance_norm),
    "layer norm": (lambda g, x: g.layer_norm(x, 2), lambda x: F.layer_norm(x, (7, 10))),
    "softmax": (lambda g, x: g.softmax(x, 1, log=True), lambda x: x.log_softmax(1)),
    "l2": (lambda g, x: g.reduce(x, "l2", (2, 3)), lambda x: x.norm(dim=(2, 3), keepdim=True)),
    "max pool": (
        lambda g, x: g.pool(x, "max", 3, stride=2, padding=1, dilation=2, ceil_mode=True),
        lambda x: F.max_pool2d(x, 3, 2, 1, 2, ceil_mode=True),
    ),
    "average pool": (
        lambda g, x: g.pool(x, "mean", 3, stride=2, padding=1, ceil_mode=True, count_include_pad=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "adaptive pool": (
        lambda g, x: g.adaptive_pool(x, "mean", (3, 13)),
        lambda x: F.adaptive_avg_pool2d(x, (3, 13)),
    ),
    "bilinear": (
        lambda g, x: g.resize(x, (2, 12, 15, 4)),
        lambda x: F.interpolate(x, (15, 4), mode="bilinear"),
    ),
    "nearest": (
        lambda g, x: g.resize(x, scales=(1, 1, 2, 1.5), interpolation="floor", coordinates="asymmetric"),
        lambda x: F.interpolate(x, scale_factor=(2, 1.5)),
    ),
    "reflect": (
        lambda g, x: g.pad(x, (0, 0, (3, 1), 2), "reflect"),
        lambda x: F.pad(x, (2, 2, 3, 1), "reflect"),
    ),
    "pixel shuffle": (lambda g, x: g.pixel_shuffle(x, 2), lambda x: F.pixel_shuffle(x, 2)),
    "channel shuffle": (lambda g, x: g.channel_shuffle(x, 3), lambda x: F.channel_shuffle(x, 3)),
    "prelu": (lambda g, x: g.prelu(x, V[:, None, None]), lambda x: F.prelu(x, T(V).double())),
}


@pytest.mark.parametrize("name", BESIDE_PYTORCH)
def test_the_reference_agrees_with_pytorch(name):
    ours, theirs = BESIDE_PYTORCH[name]
    x = random(2, 12, 7, 10)
    y = reference_outputs(graph_of(ours, x=x.shape), {"x": x})["y"]
    np.testing.assert_allclose(y, theirs(T(x).double()).numpy(), rtol=1e-10, atol=1e-12)


ONE = np.ones((32, 32, 1, 1), np.float32) / 32
NORMS = {
    "group": lambda g, x: g.group_norm(x, 4),
    "instance": lambda g, x: g.group_norm(x, None),
    "layer": lambda g, x: g.layer_norm(x, 1),
    "layer, of a whole sample": lambda g, x: g.layer_norm(x, 3),
    "batch": lambda g, x: g.batch_norm(x, np.full(32, 1e4), np.full(32, 0.9)),
    "batch, before a conv": lambda g, x: g.conv(g.batch_norm(x, np.full(32, 1e4), np.full(32, 0.9)), ONE),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_stay_accurate_on_a_large_mean(build, name):
    x = random(2, 32, 40, 48) + np.float32(1e4)
    expected = reference_outputs(graph_of(NORMS[name], x=x.shape), {"x": x})["y"]
    assert np.abs(run(x.shape, NORMS[name], x) - expected).max() < 5e-6


NON_FINITE = [
    lambda g, x: g.pool(x, "max", 2),
    lambda g, x: g.reduce(x, "max", (2, 3)),
    lambda g, x: g.reduce(x, "min", (1,)),
    lambda g, x: g.softmax(x, 1),
    lambda g, x: g.group_norm(x, 2),
    lambda g, x: g.resize(x, scales=(1, 1, 2, 2)),
    lambda g, x: g.elementwise("maximum", x, 0.5),
    lambda g, x: g.elementwise("exp", x),
    lambda g, x: g.elementwise("erf", x),
    lambda g, x: g.elementwise("softplus", x),
]


@pytest.mark.parametrize("make", NON_FINITE)
def test_nans_and_infinities_reach_just_the_elements_that_they_should(build, make):
    x = random(3, 20, 6, 6)
    x[0, 3, 2, 2], x[1, 17, 4, 1], x[2, 0, 0, 0] = np.nan, np.inf, -np.inf
    expected = reference_outputs(graph_of(make, x=x.shape), {"x": x})["y"]
    np.testing.assert_allclose(run(x.shape, make, x), expected, rtol=1e-5, atol=1e-5)
