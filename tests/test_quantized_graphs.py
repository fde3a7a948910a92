"""Quantized graphs: their passes, their steps on bytes, and what falls back to floats."""

from unittest import mock

import numpy as np
import pytest

import convengine as ce
from convengine.graph import reference
from convengine.graph.passes import GPU_PASSES, PASSES, optimised
from convengine.ir.encoding import Encoding
from convengine.runtimes.cpu.graph import native_steps
from tests.graphs import compiled_with, graph_of, network_of
from tests.quantized import QuantizedGraph, excited
from tests.support import engine, normal
from tests.test_gpu_graphs import own  # noqa: F401

W = np.arange(-32, 32).reshape(8, 8, 1, 1)
TIE = 2e-5  # The spacing of float32 near the largest integers, in units.


def with_ties_moved(graph, feeds, units):
    """The reference's results, where so many units are added to each value before it is rounded."""
    encode = Encoding.encode
    with mock.patch.object(
        Encoding, "encode", lambda self, values: encode(self, values + units * self.scale)
    ):
        return reference.run(network_of(graph), feeds)


def assert_right(compiled, graph, feeds):
    """A value at a tie may round either way, and then moves those that depend on it."""
    results = compiled.run(feeds)

    def agrees(expected):
        assert all(found.shape == expected[name].shape for name, found in results.items())
        all_gaps = (abs(found - expected[name]) for name, found in results.items())
        return all(gaps.max() < 0.3 and (gaps > 1e-4).mean() < 0.03 for gaps in all_gaps)

    assert any(agrees(with_ties_moved(graph, feeds, units)) for units in (0, TIE, -TIE)), compiled.explain()


def rounded(graph, x, scale=0.05, zero_point=128):
    return graph.dequantize(graph.quantize(x, scale, zero_point), scale, zero_point)


def steps_of(make, card=None, x=(1, 8, 6, 6)):
    graph = graph_of(lambda graph, x: rounded(graph, make(graph, rounded(graph, x)), 0.07), x=x)
    compiled = graph.compile(card or engine(selection="heuristic"), device="cuda" if card else "cpu")
    assert_right(compiled, graph, {"x": normal(*x)})
    names = [step.operation.partition(" y=")[0].partition(" x=")[0] for step in compiled._report()]
    # The first step quantizes and the last decodes, unless a GPU's convolution has done that itself.
    return names[1:] if card and names[-1] == "conv uint8" else names[1:-1]


def conv(graph, x):
    return graph.conv(x, W, w_scale=0.0113)


def test_each_pass_keeps_the_meaning_alone_and_when_it_alone_is_left_out(seed):
    for index in range(6):
        each = QuantizedGraph([seed, index])
        expected = reference.run(network_of(each.graph), feeds := each.feeds())
        for one in {*PASSES, *GPU_PASSES}:
            for passes in ([one], *([p for p in usual if p is not one] for usual in (PASSES, GPU_PASSES))):
                for name, found in reference.run(optimised(network_of(each.graph), passes), feeds).items():
                    assert (abs(found - expected[name]) > 1e-5).mean() < 0.03, one


@pytest.mark.parametrize("build", [*native_steps.builds(ce.backend.DType.FLOAT32), "numpy"])
def test_graphs_run_right_with_all_passes_none_and_some(build, seed, monkeypatch):
    modules = native_steps.builds(ce.backend.DType.FLOAT32)
    monkeypatch.setattr(
        native_steps, "builds", lambda dtype: {build: modules[build]} if build in modules else {}
    )
    for index in range(12):
        each = QuantizedGraph([seed, index, len(build)])
        for passes in (PASSES, (), tuple(p for p in PASSES if each.pick(True, False))):
            assert_right(compiled_with(each.graph, passes), each.graph, each.feeds())


@pytest.mark.long
@pytest.mark.parametrize("index", range(12))
def test_graphs_run_right_on_a_gpu(own, index):  # noqa: F811
    each = QuantizedGraph([9, index])
    assert_right(compiled_with(each.graph, GPU_PASSES, "cuda", own), each.graph, each.feeds())


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda g, x: g.activation(conv(g, x), "relu"), ["conv uint8"]),
        (lambda g, x: g.elementwise("add", rounded(g, conv(g, x), 0.031), x), ["conv uint8"]),
        (lambda g, x: g.pool(conv(g, x), "max", 2), ["conv uint8", "max pool uint8"]),
        (lambda g, x: g.pool(x, "mean", 2), ["average pool uint8"]),
        (lambda g, x: g.reduce(rounded(g, conv(g, x)), "mean", (2, 3)), ["conv uint8", "mean uint8"]),
        (lambda g, x: g.concat([conv(g, x), x]), ["conv uint8", "table of another scale uint8"]),
        (lambda g, x: silu(g, x), ["table of sigmoid, multiply uint8"]),
    ],
    ids=["activation", "residual", "max pool", "average pool", "mean", "concat", "table"],
)
def test_a_block_stays_in_integers(make, expected):
    assert steps_of(make) == expected


def silu(graph, x):
    return graph.elementwise("multiply", x, rounded(graph, graph.activation(x, "sigmoid"), 1 / 256, 0))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda g, x: silu(g, rounded(g, conv(g, x), 0.031)), ["conv uint8"]),
        (
            lambda g, x: g.elementwise(
                "add", rounded(g, silu(g, rounded(g, conv(g, x), 0.031)), 0.0277, 9), x
            ),
            ["conv uint8"],
        ),
        (lambda g, x: g.pool(x, "mean", 3, padding=1), ["average pool uint8"]),
        (lambda g, x: g.pool(x, "max", 2), ["table of another scale uint8", "max pool uint8"]),
        (lambda g, x: g.reduce(rounded(g, conv(g, x)), "mean", (2, 3)), ["conv uint8", "mean uint8"]),
        (lambda g, x: g.reduce(x, "max", (2, 3)), ["max uint8"]),
    ],
    ids=["activation", "activation and residual", "average pool", "max pool", "mean", "max"],
)
@pytest.mark.sampled(3)
def test_a_block_stays_in_integers_on_a_gpu(own, make, expected):  # noqa: F811
    assert steps_of(make, own) == expected


@pytest.mark.parametrize(
    ("shape", "hidden", "steps"),
    [
        ((2, 72, 9, 15), 19, 1),
        ((1, 7, 1, 1), 3, 1),
        ((1, 24, 105, 105), 8, 3),
        pytest.param((1, 1020, 5, 7), 250, 1, marks=pytest.mark.long),
        pytest.param((50, 600, 2, 3), 40, 1, marks=pytest.mark.long),
        pytest.param((1, 336, 14, 14), 84, 1, marks=pytest.mark.long),
        pytest.param((3, 8, 181, 181), 1000, 1, marks=pytest.mark.long),
    ],
)
def test_a_gate_is_one_step_on_a_gpu_unless_its_samples_are_large(own, shape, hidden, steps):  # noqa: F811
    blocks = QuantizedGraph(shape)
    blocks.weight_ends = (128,)
    blocks.graph = graph = ce.Graph()
    graph.output("y", blocks.rounded(excited(blocks, blocks.rounded(graph.input("x", shape)), hidden)))
    x = normal(*shape) + blocks.rng.standard_normal((*shape[:2], 1, 1), np.float32)
    assert_right(compiled := graph.compile(own, device="cuda"), graph, {"x": x})
    tasks = compiled._latest.linker.executable.bound
    assert sum(str(each.task.node.operation) == "squeeze-and-excite" for each in tasks) >= steps
    assert not compiled._programs()


def test_growing_concats_with_one_scale_rescale_each_part_once():
    def make(graph, x):
        parts = [x]
        for index in range(4):
            whole = rounded(graph, graph.concat(parts), 0.0613) if index else x
            w = np.ones((8, whole.shape[1], 1, 1), int)
            parts.append(rounded(graph, graph.conv(whole, w, w_scale=0.0113), 0.031 + index / 977))
        return graph.elementwise("add", parts[-1], parts[1])

    assert steps_of(make).count("table of another scale uint8") == 4


@pytest.mark.parametrize("scales", [(0.05, 1e-7), (1e20, 1e-20)], ids=["far apart", "beyond float32"])
@pytest.mark.parametrize(
    "make", [lambda g, x: g.reduce(x, "mean", (2,)), lambda g, x: g.pool(x, "mean", 3)], ids=["mean", "pool"]
)
def test_zeros_stay_zeros_between_any_scales_on_a_gpu(own, make, scales):  # noqa: F811
    graph = ce.Graph()
    y = make(graph, rounded(graph, graph.input("x", (1, 4, 41)), scales[0]))
    graph.output("y", graph.quantize(y, scales[1], 100), "uint8")
    assert (graph.compile(own, device="cuda").run({"x": np.zeros((1, 4, 41), np.float32)})["y"] == 100).all()


def test_a_quantized_tensor_is_padded_with_any_float_on_a_gpu(own):  # noqa: F811
    graph = graph_of(lambda g, x: g.pad(rounded(g, x, 0.02), [0, 0, 1], value=-1e37), x=(1, 4, 3))
    y = graph.compile(own, device="cuda").run({"x": normal(1, 4, 3)})["y"]
    assert (y[..., [0, -1]] == np.float32(-1e37)).all()


def test_a_gpus_last_convolution_writes_the_floats_itself(own):  # noqa: F811
    graph = graph_of(lambda graph, x: rounded(graph, conv(graph, rounded(graph, x)), 0.031), x=(1, 8, 6, 6))
    assert_right(compiled := graph.compile(own, device="cuda"), graph, {"x": normal(1, 8, 6, 6)})
    assert len(compiled._latest.linker.executable.bound) == 2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda g, x: conv(g, x), "its input is not quantized"),
        (lambda g, x: g.conv(rounded(g, x), W / 99), "its weights are not quantized"),
        (lambda g, x: g.conv(rounded(g, x), W * 5, w_scale=0.002), "do not fit in int8"),
        (
            lambda g, x: g.conv(rounded(g, x), np.ones((1, 8, 91, 91), int), w_scale=0.01, padding=45),
            "could overflow",
        ),
        (lambda g, x: g.group_norm(rounded(g, x), 2), "has no kernel for integers"),
    ],
)
def test_a_layer_in_floats_is_counted_and_explained(make, reason):
    graph = graph_of(make, x=(1, 8, 2, 2))
    assert_right(
        compiled := graph.compile(counted := engine(selection="heuristic")), graph, {"x": normal(1, 8, 2, 2)}
    )
    assert reason in compiled.explain().splitlines()[-1]
    assert counted.stats().dequantized == 1


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5, 70])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantizing_is_exact_in_any_layout(channels, dtype):
    """Half of the values lie at ties, where a reciprocal would round some the other way."""
    scale, x = np.float32(0.3), np.random.default_rng(0).integers(-600, 600, (2, channels, 7, 23))
    x = (x * scale / 2).astype(np.float32)
    x.flat[:3] = np.nan, np.inf, -1e30
    expected = np.fmin(np.fmax(np.rint(x / scale) + 5, np.iinfo(dtype).min), np.iinfo(dtype).max).astype(
        dtype
    )
    graph = ce.Graph()
    integers = graph.pool(graph.quantize(graph.input("x", x.shape), scale, 5, dtype), "max", 1)
    graph.output("y", integers, dtype)
    graph.output("z", graph.dequantize(graph.input("q", x.shape, dtype), scale, 5, dtype))
    last = np.moveaxis(np.moveaxis(expected, 1, -1).copy(), -1, 1)
    outputs = graph.compile().run({"x": x, "q": last})
    np.testing.assert_array_equal(outputs["y"], expected, strict=True)
    np.testing.assert_array_equal(outputs["z"], (expected.astype(np.float32) - 5) * scale, strict=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda g, x: g.quantize(x, 0), "has the scale 0.0"),
        (lambda g, x: g.dequantize(x, 1, 200, "int8"), "expected -128 to 127"),
        (lambda g, x: g.conv(x, W / 2, w_scale=1), "expected small integers"),
        (lambda g, x: g.conv(x, W, w_scale=[1, 2]), "expected one, or 8"),
        (lambda g, x: g.conv(x, W, w_scale=-1), "has the scale -1.0"),
        (lambda g, x: ce.Graph("float64").quantize(x, 1), "expected float32 beside integers"),
        (lambda g, x: ce.Graph("int8"), "expected a floating-point type"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises((ce.ArgumentError, ce.ArgumentTypeError), match=message):
        graph_of(make, x=(1, 8, 2, 2))


def test_a_mean_that_keeps_its_encoding_rounds_its_ties_to_even():
    graph, x = ce.Graph(), np.random.default_rng(0).integers(0, 256, (1, 20, 64), np.uint8)
    means = graph.pool(graph.dequantize(graph.input("x", x.shape, "uint8"), 0.3, 7), "mean", 2)
    graph.output("y", graph.quantize(means, 0.3, 7), "uint8")
    assert np.array_equal(
        graph.compile().run({"x": x})["y"], np.rint(x.reshape(1, 20, 32, 2).mean(3) - 7) + 7
    )
