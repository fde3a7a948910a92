"""Graphs on a GPU: each node and random graphs, in the emulator and on a card if there is one."""

import numpy as np
import pytest

import convengine as ce
from convengine.graph.passes import GPU_PASSES
from convengine.ir.tensor import DType
from convengine.runtimes.cuda import group_norm
from convengine.testing.graphs import check_node, node_cases, reference_outputs, require_close
from tests import emulator
from tests.graphs import RandomGraph, compiled_with, graph_of, random
from tests.support import engine
from tests.test_graph_nodes import NON_FINITE, NORMS
from tests.test_nvrtc import needs_compiler

EMULATOR, CARD = pytest.param("emulator", marks=needs_compiler), pytest.param("card", marks=pytest.mark.gpu)
PARTS = 8  # Of the node cases, so that workers share them.


@pytest.fixture(params=[EMULATOR, CARD])
def own(request, monkeypatch):
    """An engine for the device "cuda"."""
    if request.param == "card":
        return engine(selection="heuristic")
    emulator.install(monkeypatch)
    return engine(selection="heuristic", backends=["nvrtc", "reference"])


def compare(own, make, x, bound):
    graph = graph_of(make, str(x.dtype), x=x.shape)
    y = graph.compile(own, device="cuda").run({"x": x})["y"]
    require_close(str(x.shape), y, reference_outputs(graph, {"x": x})["y"], bound)


def last(x, dtype="float32"):
    return np.moveaxis(np.moveaxis(x, 1, -1).astype(DType(dtype).numpy, order="C"), -1, 1)


@pytest.mark.parametrize("part", range(4))
@pytest.mark.sampled(2)
def test_a_sample_of_the_nodes_agrees_with_the_reference(own, part):
    for case in node_cases()[2 * part :: 25]:
        check_node(case, own, list(DType)[1 + part % 3], "cuda")


@pytest.mark.long
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("dtype", DType)
def test_every_node_agrees_with_the_reference(own, dtype, part):
    for case in node_cases()[part::PARTS]:
        check_node(case, own, dtype, "cuda")


@pytest.mark.parametrize("index", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 14))])
def test_random_graphs_run_right_with_all_passes_and_some(own, seed, index):
    dtype, bound = [("float32", 2e-4), ("float16", 3e-2), ("float64", 1e-9)][index % 3]
    each = RandomGraph([seed, index], dtype)
    for passes in (GPU_PASSES, tuple(p for p in GPU_PASSES if each.pick(True, False)))[: 1 + (index > 1)]:
        feeds = each.feeds()
        outputs = compiled_with(each.graph, passes, "cuda", own).run(feeds)
        for name, expected in reference_outputs(each.graph, feeds).items():
            require_close(name, outputs[name], expected, bound)


@pytest.fixture(params=["in one kernel", "in three"])
def way(request, monkeypatch):
    """How a group norm runs."""
    if request.param == "in three":
        monkeypatch.setattr(group_norm, "prepare", lambda gpu, step: None)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 40, 1, 1), 4), ((3, 80, 13, 11), 8), ((1, 32, 50, 41), 32), ((2, 6, 70, 70), 1)],
)
def test_a_group_norm_with_its_activation(own, way, shape, groups):
    def make(g, x):
        return g.activation(g.group_norm(x, groups, random(shape[1]), -random(shape[1])), "leaky_relu", 0.3)

    compare(own, make, last(random(*shape) + 3, "float16"), 1e-3)


@pytest.mark.parametrize("name", NORMS)
def test_norms_stay_accurate_on_a_large_mean(own, way, name):
    compare(own, NORMS[name], last(random(2, 32, 20, 48) + np.float32(1e4)), 2.5e-6)


def test_a_stray_first_element_costs_a_norm_no_digits(own, way):
    x = last(random(1, 8, 90, 90))
    x[:, :, 0, 0] = 100
    compare(own, NORMS["instance"], x, 2e-6)


@pytest.mark.parametrize("make", NON_FINITE)
def test_nans_and_infinities_reach_just_the_elements_that_they_should(own, make):
    x = random(3, 20, 6, 6)
    x[0, 3, 2, 2], x[1, 17, 4, 1], x[2, 0, 0, 0] = np.nan, np.inf, -np.inf
    compare(own, make, last(x), 1e-5)


LONG = {
    "sums in several spans": ((2, 24, 100, 110), lambda g, x: g.reduce(x, "l2", (2, 3))),
    "maxima in several spans": ((1, 5, 200, 190), lambda g, x: g.reduce(x, "max", (2, 3))),
    "moments in several spans": ((1, 264, 30, 31), lambda g, x: g.group_norm(x, 3)),
    "a row for a block": ((3, 2000, 1), lambda g, x: g.softmax(x, 1)),
    "a row that is read again": ((2, 9, 1001), lambda g, x: g.layer_norm(x, 2)),
    "several places for a thread": (
        (1, 16, 363, 365),
        lambda g, x: g.elementwise("add", x, random(16, 1, 1)),
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_tensors_that_are_too_large_for_one_pass_of_a_block(own, name):
    shape, make = LONG[name]
    compare(own, make, last(random(*shape), "float16"), 1e-3)


@pytest.mark.parametrize("name", ["sigmoid", "silu", "gelu", "gelu_tanh", "mish"])
def test_the_quick_activations_of_16_bit_types_round_as_the_exact_ones_do(own, name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    graph = graph_of(lambda g, x: g.activation(x, name), "float16", x=x.shape)
    y = graph.compile(own, device="cuda").run({"x": x})["y"].astype(np.float64)
    np.testing.assert_allclose(y, reference_outputs(graph, {"x": x})["y"], 1.01 * 2**-11, 1e-6)


def test_a_norm_is_folded_before_its_weights_are_rounded(own):
    """In bfloat16, 257 is 256."""

    def make(g, x):
        return g.batch_norm(
            g.conv(x, np.ones((8, 8, 1)), np.full(8, 257.0)), np.full(8, 256.0), np.ones(8), epsilon=0
        )

    compare(own, make, last(np.zeros((1, 8, 4)), "bfloat16"), 0)


def test_dense_blocks_keep_their_accuracy_in_16_bits(own):
    """With a large mean, the nearest scales and shifts would be off by ten times as much."""
    ones = np.ones(64)

    def make(g, x):
        y = g.activation(g.batch_norm(x, 20.3 * ones, 0.9 * ones, shift=0.7 * ones), "relu")
        return g.reduce(g.conv(y, np.full((8, 64, 1), 0.0123)), "mean", (2,))

    compare(own, make, last(random(1, 64, 200) + 20, "bfloat16"), 2e-3)


def test_our_own_arrays_stay_on_the_device_and_explain_names_the_kernels(own):
    graph = graph_of(
        lambda g, x: g.pool(g.conv(x, random(8, 8, 1, 1)), "max", 2), "float16", x=("n", 8, 4, 4)
    )
    compiled, x = graph.compile(own, device="cuda"), last(random(2, 8, 4, 4), "float16")
    y = compiled.run({"x": ce.to_device(x, "cuda")})["y"]
    assert y.device == "cuda:0"
    require_close("y", y.numpy(), reference_outputs(graph, {"x": x})["y"], 2e-3)
    assert all(word in compiled.explain() for word in ("nvrtc:", "max pool", "3 steps"))
    with pytest.raises(ce.ArgumentError, match="input 'x' is on cpu; expected cuda:0"):
        compiled.run({"x": ce.to_device(x, "cpu")})
    with pytest.raises(ce.ArgumentTypeError, match="input 'x' has dtype float32; expected float16"):
        compiled.run({"x": x.astype(np.float32)})
