"""Bad input gets an error that names the argument, its value and what was expected."""

import numpy as np
import pytest
import torch

import convengine as ce
from convengine.ir.notation import parse_problem
from tests.fakes import Algorithm, FakeBackend
from tests.support import engine, normal

X, W, Y = normal(2, 4, 8, 8), normal(6, 4, 3, 3), normal(2, 6, 6, 6)
NAMES = "NCHW", "OIHW", "NCHW"

BAD_CALLS = [
    ({"x": X.tolist()}, TypeError, "x: its type is list; expected an array"),
    ({"w": None}, TypeError, "w: its type is NoneType"),
    ({"x": X.astype(np.int32)}, TypeError, "x: dtype is int32; expected one of float64"),
    ({"x": X.astype(object)}, TypeError, "x: dtype is object"),
    ({"x": torch.zeros(X.shape, dtype=torch.complex64)}, TypeError, "x: dtype is complex64"),
    ({"x": torch.zeros(X.shape, device="meta")}, ValueError, "x: device is 'meta'"),
    ({"x": torch.zeros(X.shape).to_sparse()}, TypeError, "x: it is not a dense tensor"),
    ({"x": torch.nn.UninitializedParameter()}, TypeError, "x: it is not a dense tensor with data"),
    ({"x": np.ma.masked_less(X, 0)}, TypeError, "x: it is a masked array"),
    ({"x": ce.TensorSpec(X.shape)}, TypeError, "x: its type is TensorSpec"),
    ({"w": W.astype(np.float64)}, TypeError, "w has dtype float64; expected float32"),
    ({"w": torch.zeros(W.shape, requires_grad=True)}, ValueError, r"w requires grad.*convengine\.torch"),
    ({"x": X[0, 0]}, ValueError, r"x of shape \(8, 8\) has 2 axes; expected 3 to 5"),
    ({"w": W[0]}, ValueError, r"w of shape \(4, 3, 3\) has 3 axes; expected 4"),
    ({"x": X[:, :3]}, ValueError, "has 3 channels; expected 4"),
    ({"x": X[:, :, :0]}, ValueError, "empty spatial axis"),
    ({"x": X[:, :, :2]}, ValueError, r"extent \(0, 6\), as the filter spans \(3, 3\)"),
    ({"w": W[:, :1], "groups": 4}, ValueError, "groups is 4; expected a divisor of the 6 output channels"),
    ({"groups": 0}, ValueError, "groups is 0; expected at least 1"),
    ({"groups": True}, TypeError, "groups is True; expected an integer"),
    ({"stride": 1.0}, TypeError, "stride is 1.0; expected an integer, not float"),
    ({"stride": (1, 1.0)}, TypeError, r"stride is \(1, 1.0\)"),
    ({"stride": lambda: 1}, TypeError, "stride is <function"),
    ({"stride": (1, 1, 1)}, ValueError, r"stride is \(1, 1, 1\); expected one value, or 2"),
    ({"dilation": 2**63}, ValueError, f"dilation is {2**63}; expected at least 1 and at most"),
    ({"padding": -1}, ValueError, "padding is -1; expected at least 0"),
    ({"padding": 2**30}, ValueError, "which no memory holds"),
    ({"padding": "full"}, ValueError, "padding is 'full'; expected 'valid', 'same'"),
    ({"padding": [(1, 2, 3), 1]}, ValueError, r"expected an integer or \(before, after\)"),
    ({"bias": normal(5)}, ValueError, r"bias has shape \(5,\); expected \(6,\)"),
    ({"bias": normal(6, dtype=np.float16)}, TypeError, "bias has dtype float16; expected float32"),
    ({"side_input": X}, ValueError, r"side_input has shape \(2, 4, 8, 8\); expected the result's"),
    ({"out": Y[:1]}, ValueError, r"out has shape \(1, 6, 6, 6\)"),
    ({"out": np.broadcast_to(Y, Y.shape)}, ValueError, "out is read-only"),
    ({"out": torch.zeros(1).expand(Y.shape)}, ValueError, "its elements overlap"),
    ({"out": torch.zeros(Y.size).as_strided(Y.shape, (216, 36, 5, 1))}, ValueError, "elements overlap"),
    ({"activation": "rleu"}, ValueError, "activation is 'rleu'.*Did you mean 'relu'"),
    ({"activation": abs}, TypeError, "activation is <built-in"),
    ({"activation": "elu", "beta": 0.1}, ValueError, "beta is 0.1 .* only 'hardsigmoid' and 'clip' take one"),
    ({"activation": "clip", "beta": float("nan")}, ValueError, "beta is nan"),
    ({"activation": "hardsigmoid", "beta": float("inf")}, ValueError, "beta is inf"),
    ({"activation": "prelu"}, ValueError, "only a graph's layers.*use activation='leaky_relu' with alpha"),
    ({"activation": "relu", "alpha": 0.1}, ValueError, "alpha is 0.1 with activation='relu'"),
    ({"conv_scale": "2"}, TypeError, "conv_scale is '2'; expected a number"),
    ({"conv_scale": float("nan")}, ValueError, "conv_scale is nan; expected a finite number"),
    ({"dimension_numbers": "NHWC"}, TypeError, "dimension_numbers is 'NHWC'; expected three strings"),
    ({"dimension_numbers": (*NAMES[:2], "NCHH")}, ValueError, "'NCHH' does not fit"),
    ({"stream": "main"}, TypeError, "stream is 'main'; expected an integer handle"),
    ({"stream": 1 << 40}, ValueError, "expected None for arrays on the CPU"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD_CALLS, ids=[row[2] for row in BAD_CALLS])
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_bad_arguments_are_named_before_any_backend_hears_of_them(changes, kind, message, warm):
    backend = FakeBackend()
    own = engine([backend], backends=["fake"])
    if warm:
        own.conv(X, W)
        own.conv(X, W, stride=(1, 1))
    before = len(backend.asked), backend.runs.total()
    with pytest.raises(kind, match=message) as caught:
        own.conv(**{"x": X, "w": W} | changes)
    assert isinstance(caught.value, ce.ConvEngineError)
    assert (len(backend.asked), backend.runs.total()) == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: ce.conv_backward_data(Y, W, x_shape=(2, 4, 9, 8)),
            r"dy has shape .*; expected \(2, 6, 7, 6\)",
        ),
        (lambda: ce.conv_backward_filter(X, Y, w_shape=(6, 4, 3)), r"w_shape=\(6, 4, 3\) has 3 axes"),
        (lambda: ce.conv_backward_filter(X, Y, w_shape=None), "w_shape is None"),
        (lambda: ce.deconv(Y, W, output_padding=1), r"output_padding is 1; expected less than"),
        (lambda: ce.deconv(Y, W, padding=4), "padding removes all of it"),
        (lambda: ce.conv(engine().prepack(X), W), "only w may be prepacked"),
        (lambda: engine().prepack(normal(3)), r"w of shape \(3,\) has 1 axes"),
        (lambda: engine().plan("cnov", X, W), "Did you mean 'conv'"),
        (lambda: engine().plan("conv", X, W, strides=2), "unexpected keyword argument 'strides'"),
        (lambda: engine().plan("conv", X, W)(X[:1], W), r"x has shape \(1, 4, 8, 8\); expected the planned"),
        (
            lambda: engine().plan("conv", X, W)(X.astype(np.float64), W.astype(np.float64)),
            "x has dtype float64; expected the planned float32",
        ),
        (lambda: engine().plan("conv", X, W, normal(6))(X, W), "bias is missing"),
        (lambda: engine().plan("conv", X, W)(X, W, bias=normal(6)), "bias is given"),
        (lambda: engine().plan("conv", X, engine().prepack(W))(X, W), "expected prepacked weights"),
        (
            lambda: engine().plan("conv", X, W)(X, W, workspace=np.empty(1)),
            "workspace has 8 bytes; expected at",
        ),
        (lambda: ce.Config.load(None), "path is None"),
        (lambda: ce.Config(cache={"path": "a\0"}), "expected no NUL"),
        (lambda: ce.Engine({"backends": []}), "expected a Config"),
        (lambda: ce.TensorSpec((1, 2), strides=(1,)), r"strides is \(1,\)"),
    ],
)
def test_other_misuse_is_named(call, message):
    with pytest.raises(ce.ConvEngineError, match=message) as caught:
        call()
    assert isinstance(caught.value, ValueError | TypeError)


@pytest.mark.parametrize("name", ["x", "w", "bias", "side_input", "workspace"])
def test_any_other_overlap_with_out_is_refused_before_a_write(name):
    memory = np.ones(1 << 18, np.float32)
    arrays = {"x": X, "w": W, "bias": normal(6), "side_input": Y}
    plan = engine().plan("conv", **arrays)
    arrays[name] = (
        memory[1:] if name == "workspace" else memory[1 : 1 + arrays[name].size].reshape(arrays[name].shape)
    )
    with pytest.raises(ce.ArgumentError, match=f"(out overlaps {name})|({name} overlaps out)"):
        plan(out=memory[: Y.size].reshape(Y.shape), **arrays)
    assert (memory == 1).all()


def test_out_is_not_the_side_input_if_only_their_addresses_agree():
    out = Y.copy()
    with pytest.raises(ce.ArgumentError, match="out overlaps side_input"):
        engine([FakeBackend()], backends=["fake"]).conv(X, W, side_input=out.swapaxes(2, 3), out=out)


def test_an_overlap_is_found_below_the_first_element_of_a_reversed_array():
    memory = normal(X.size)
    x, out = memory[::-1].reshape(X.shape), memory[: Y.size].reshape(Y.shape)
    with pytest.raises(ce.ArgumentError, match="out overlaps x"):
        engine([FakeBackend()], backends=["fake"]).conv(x, W, out=out)


def test_an_overlap_that_is_too_hard_to_rule_out_is_refused(monkeypatch):
    def give_up(*arguments):
        raise np.exceptions.TooHardError

    monkeypatch.setattr(np, "shares_memory", give_up)
    x = X.copy()
    with pytest.raises(ce.ArgumentError, match="out overlaps x"):
        engine([FakeBackend()], backends=["fake"]).conv(x, W[:4], padding=1, out=x)


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (lambda memory: memory, "workspace overlaps x"),
        (lambda memory: memory[:2], "workspace has 8 bytes"),
        (lambda memory: memory[1000::2], "read-only or has gaps"),
        (lambda memory: np.broadcast_to(memory[1000:], 3000), "read-only or has gaps"),
    ],
)
def test_a_workspace_that_will_not_do_is_refused_by_a_warm_plan_too(cut, message):
    memory = normal(4000)
    x = memory[16 : 16 + X.size].reshape(X.shape)
    plan = engine([FakeBackend(only=Algorithm(workspace=1000))], backends=["fake"]).plan("conv", x, W)
    plan(x, W)
    with pytest.raises(ce.ArgumentError, match=message):
        plan(x, W, workspace=cut(memory))


def test_an_unsupported_problem_gives_each_backends_reason():
    with pytest.raises(ce.UnsupportedError, match="onednn: oneDNN has no float64"):
        engine(backends=["onednn"]).conv(X.astype(np.float64), W.astype(np.float64))


def test_integers_of_any_kind_and_lists_are_taken():
    assert ce.conv(
        X, W, stride=np.int64(2), padding=[np.array([1, 0]), 2], dilation=np.ones(2, int)
    ).shape == (2, 6, 4, 5)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_a_problems_line_reads_back_as_itself(device):
    for problem in ce.testing.problems(device):
        assert parse_problem(str(problem), device) == problem


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "the pass '' is unknown"),
        ("conv x=2x4x5 w=4x4x3 x_scale=3x4", "x_scale is '3x4'; expected 1x4 or 2x4"),
        ("conv x=2x4x5 w=4x4x3 x_activation=prelu", "x_activation is 'prelu'"),
        ("conv x=2x4x5 w=4x4x3 x_activation=relu x_alpha=2", "x_alpha is 2.0 with x_activation='relu'"),
        ("conv_backward_data x=2x4x5 w=4x4x3 x_shift", "cannot take the prologue"),
        ("conv_backward_data x=2x4x5 w=4x4x3 activation=prelu", "cannot take the epilogue"),
        ("conv x=1x1x4", "has no w"),
        ("conv x=1x1x4 w=1x1xa", "w is '1x1xa'"),
        ("conv x=1x1x4 w=1x1x1 strde=2", "Did you mean 'stride'"),
        ("conv x=1x1x4 w=1x1x1 stride=1 stride=2", "given twice"),
        ("conv x=1x1x4/cf w=1x1x1", "expected a form such as"),
        ("conv_backward_data x=1x1x4 w=1x1x1 bias", "cannot take the epilogue"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(ce.ArgumentError, match=message):
        parse_problem(line)
