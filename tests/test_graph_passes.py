"""Each pass alone: what it rewrites, what it must leave, and that the meaning stays."""

import math

import numpy as np
import pytest

from convengine.graph import passes, reference
from convengine.testing.graphs import reference_outputs, require_close
from tests.graphs import graph_of, network_of, random

W, V = random(4, 4, 3, 3), random(4)
BY_CHANNEL = V[:, None, None]


def after(each, make, shape=("n", 4, "h", "w")):
    """The operations that are left, by name, once the result has been checked."""
    graph, feeds = graph_of(make, x=shape), {"x": random(2, 4, 6, 5)}
    network = each(passes.fold_constants(network_of(graph)))
    require_close("y", reference.run(network, feeds)["y"], reference_outputs(graph, feeds)["y"], 2e-6)
    return [name for node in network.nodes if (name := str(node.operation)) not in ("input", "constant")]


def arithmetic(g):
    names = "add", "subtract", "multiply", "divide"
    return (lambda a, b, name=name: g.elementwise(name, a, b) for name in names)


def conv(g, x):
    return g.conv(x, W, V, padding=1)


def relu(g, x):
    return g.activation(x, "relu")


def norm(g, x, mean=V):
    return g.batch_norm(x, mean, abs(V) + 0.5, V[::-1], -V)


def test_constants_are_folded_unless_they_grow_or_depend_on_the_size():
    def grown(g, x):
        return g.reduce(g.elementwise("add", random(300, 1), random(300)), "sum", (0, 1))

    fold = passes.fold_constants
    assert after(fold, lambda g, x: g.elementwise("add", x, g.elementwise("exp", BY_CHANNEL))) == ["add"]
    assert after(fold, lambda g, x: g.elementwise("add", x, grown(g, x))) == ["add", "sum", "reshape", "add"]
    sized = after(fold, lambda g, x: g.elementwise("add", x, g.resize(g.constant(V), x.shape[3:])))
    assert sized[0] == "resize"


def spelt(name, g, x):
    add, _, multiply, divide = arithmetic(g)
    if name == "gelu":
        return multiply(multiply(x, add(g.elementwise("erf", divide(x, math.sqrt(2))), 1)), 0.5)
    if name == "gelu, in another order":
        return multiply(multiply(0.5, x), add(1, g.elementwise("erf", multiply(math.sqrt(0.5), x))))
    if name.startswith("gelu_tanh"):
        cubic = multiply(g.elementwise("power", x, 3), 0.044715 if name == "gelu_tanh" else 0.0447)
        inner = multiply(add(x, cubic), math.sqrt(2 / math.pi))
        return multiply(multiply(x, 0.5), add(g.activation(inner, "tanh"), 1))
    if name == "hardswish, by clip":
        return divide(multiply(x, g.activation(add(x, 3), "clip", 0, 6)), 6)
    gate = {
        "silu": g.activation(x, "sigmoid"),
        "hardswish": g.activation(x, "hardsigmoid", float(np.float32(1 / 6))),
        "mish": g.activation(g.elementwise("softplus", x), "tanh"),
        "another slope": g.activation(x, "hardsigmoid", 0.2),
        "another input": g.activation(relu(g, x), "sigmoid"),
    }
    return multiply(gate[name], x)


@pytest.mark.parametrize(
    "name", ["gelu", "gelu, in another order", "gelu_tanh", "silu", "hardswish", "hardswish, by clip", "mish"]
)
def test_a_spelt_activation_is_recognised(name):
    found = after(passes.recognise_activations, lambda g, x: spelt(name, g, g.elementwise("multiply", x, 2)))
    assert found == ["multiply", name.split(",")[0]]


@pytest.mark.parametrize("name", ["gelu_tanh, nearly", "another slope", "another input"])
def test_what_only_looks_like_an_activation_is_left(name):
    assert after(passes.recognise_activations, lambda g, x: spelt(name, g, x))[-1] == "multiply"


def test_spelt_norms_are_recognised():
    def grouped(g, x):
        return g.reshape(g.group_norm(g.reshape(x, (x.shape[0], 2, -1)), None, V[:2], V[2:]), x.shape)

    def layer(g, x, axes=(1,)):
        add, subtract, multiply, divide = arithmetic(g)
        centred = subtract(x, g.reduce(x, "mean", (1,)))
        variance = g.reduce(multiply(centred, centred), "mean", axes)
        return divide(centred, g.elementwise("sqrt", add(variance, 1e-3)))

    assert after(passes.recognise_norms, grouped) == ["group norm"]
    assert after(passes.recognise_norms, layer) == ["transpose", "layer norm", "transpose"]
    assert "layer norm" not in after(passes.recognise_norms, lambda g, x: layer(g, x, (2,)))


def test_transposes_cancel_across_elementwise_work_and_reshapes_merge():
    def mixer(g, x):
        rows = g.elementwise("add", g.linear(g.transpose(x, (0, 2, 3, 1)), W[:, :, 0, 0]), V)
        return g.transpose(relu(g, rows), (0, 3, 1, 2))

    assert after(passes.merge_views, mixer) == ["conv", "add", "relu"]
    assert after(passes.merge_views, lambda g, x: relu(g, g.reshape(g.reshape(x, (-1,)), x.shape))) == [
        "relu"
    ]


def test_a_concat_starts_with_an_earlier_one():
    def dense(g, x):
        parts = [x]
        for _ in range(3):
            parts.append(g.reduce(g.concat(parts), "max", (1,)))
        return g.concat(parts)

    nodes = passes.nest_concats(network_of(graph_of(dense, x=(2, 4, 6, 5)))).nodes
    assert [len(node.inputs) for node in nodes if str(node.operation) == "concat"] == [2, 2, 2]
    assert after(passes.nest_concats, dense).count("concat") == 3


@pytest.mark.parametrize(
    ("padding", "options", "own", "is_folded"),
    [
        ((0, 0, (0, 1), 2), {}, 1, True),
        ((0, 0, (-1, 2), 0), {}, 0, True),
        ((0, 0, (-1, 2), 0), {}, 1, False),
        ((1, 0, 1, 1), {}, 0, False),
        ((0, 0, 1, 1), {"value": 1}, 0, False),
        ((0, 0, 1, 1), {"border": "edge"}, 0, False),
    ],
)
def test_only_zeros_that_add_up_are_folded_into_a_conv(padding, options, own, is_folded):
    found = after(passes.fold_padding, lambda g, x: g.conv(g.pad(x, padding, **options), W, padding=own))
    assert found == (["conv"] if is_folded else ["pad", "conv"])


def test_scales_and_shifts_are_folded_into_what_only_they_read():
    def shared(g, x):
        return g.elementwise("add", norm(g, y := conv(g, x)), y)

    fold = passes.fold_affines
    assert after(fold, lambda g, x: norm(g, conv(g, x))) == ["conv"]
    assert after(fold, lambda g, x: norm(g, g.deconv(x, W[:, :2], groups=2))) == ["deconv"]
    assert after(fold, lambda g, x: norm(g, g.group_norm(x, 2))) == ["group norm"]
    assert after(fold, lambda g, x: g.elementwise("subtract", random(5), g.layer_norm(x)), (2, 4, 6, 5)) == [
        "layer norm"
    ]
    assert after(fold, shared) == ["conv", "subtract", "multiply", "add", "add"]
    assert after(fold, lambda g, x: g.elementwise("multiply", conv(g, x), np.inf)) == ["conv", "multiply"]
    assert after(fold, lambda g, x: g.elementwise("divide", 2, conv(g, x))) == ["conv", "divide"]


def test_a_residual_and_an_activation_are_fused_in_that_order_only():
    fuse = passes.fuse_epilogues
    assert after(fuse, lambda g, x: relu(g, g.elementwise("add", x, conv(g, x)))) == ["conv"]
    assert after(fuse, lambda g, x: g.prelu(conv(g, x), g.constant(BY_CHANNEL[None]))) == ["conv"]
    assert after(fuse, lambda g, x: relu(g, g.group_norm(x, 2))) == ["group norm, relu"]
    assert after(fuse, lambda g, x: g.elementwise("add", x, relu(g, conv(g, x)))) == ["conv", "add"]
    assert after(fuse, lambda g, x: g.elementwise("add", y := conv(g, x), y)) == ["conv", "add"]
    assert after(fuse, lambda g, x: g.elementwise("add", g.slice(x, 2, 0, 1), conv(g, x)))[-1] == "add"


def test_what_precedes_a_conv_is_fused_into_it():
    fuse = passes.fuse_prologues

    def gated(g, x):
        return conv(g, g.elementwise("multiply", g.reduce(x, "mean", (2, 3)), x))

    assert after(fuse, lambda g, x: conv(g, relu(g, norm(g, x)))) == ["conv"]
    assert after(fuse, gated) == ["mean", "conv"]
    assert len(after(fuse, lambda g, x: conv(g, norm(g, x, V + 1e4)))) == 4
    assert "relu" in after(fuse, lambda g, x: g.elementwise("add", y := relu(g, x), conv(g, y)))


def test_chains_are_joined_within_a_steps_limits():
    def diamond(g, x):
        y = g.elementwise("multiply", x, 3)
        return g.elementwise("subtract", g.activation(y, "tanh"), y)

    def wide(g, x):
        for step in range(1, 7):
            x = g.elementwise("add", x, g.constant(BY_CHANNEL[None] * step))
        return x

    fuse = passes.fuse_chains
    assert after(fuse, diamond) == ["multiply, tanh, subtract"]
    assert after(fuse, wide) == ["add, add, add", "add, add, add"]
    small = after(fuse, lambda g, x: g.elementwise("add", x, relu(g, g.reduce(x, "max", (2, 3)))))
    assert small == ["max", "relu", "add"]
