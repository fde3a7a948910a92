"""The six functions of convengine.torch, under each of PyTorch's mechanisms."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import convengine as ce
import convengine.torch as cet
from convengine.torch.engines import engine_for
from tests.support import engine

NAMES = [f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)]
CALLS = {
    "conv1d": ((2, 4, 7), (6, 2, 4), {"padding": "same", "dilation": 1, "groups": 2}),
    "conv2d": ((2, 4, 5, 4), (2, 2, 3, 2), {"stride": (2, 1), "padding": 1, "groups": 2}),
    "conv_transpose2d": (
        (2, 2, 3, 3),
        (2, 2, 3, 2),
        {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2},
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("CONVENGINE_SELECTION", "heuristic")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


def selections():
    return ce.default_engine().stats().rankings


def call(name, device, dtype=torch.float64):
    """Our function, PyTorch's, and their arguments."""
    x, w, geometry = CALLS[name]
    channels = w[1] * geometry["groups"] if "transpose" in name else w[0]
    tensors = tuple(
        torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in (x, w, channels)
    )
    ours, theirs = (
        lambda *a, library=library: getattr(library, name)(*a, **geometry) for library in (cet, F)
    )
    return ours, theirs, tensors


@pytest.fixture(scope="module")
def op_infos():
    pytest.importorskip("expecttest")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)  # Or no test could set a switch.
        from torch.testing._internal.common_methods_invocations import op_db

    return {op.name.removeprefix("nn.functional."): op for op in op_db}


@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_own_samples_and_errors(op_infos, name, device):
    info = op_infos[name]
    for sample in info.sample_inputs(device, torch.float32, requires_grad=True):
        tensors = [t for t in (sample.input, *sample.args) if isinstance(t, torch.Tensor)]
        ours, theirs = (getattr(lib, name)(sample.input, *sample.args, **sample.kwargs) for lib in (cet, F))
        gradient = torch.randn_like(theirs)
        found, expected = ((y, *torch.autograd.grad(y, tensors, gradient)) for y in (ours, theirs))
        for mine, other in zip(found, expected, strict=True):
            assert_close(mine, other, rtol=0, atol=1e-4 * float(other.detach().abs().max()))
    assert selections()
    for error in info.error_inputs(device) if info.error_inputs_func else ():
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            getattr(cet, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives_in_both_modes(name, device):
    ours, _, tensors = call(name, device)
    options = {"fast_mode": True, "nondet_tol": 1e-12, "check_batched_grad": True}
    assert gradcheck(ours, tensors, check_forward_ad=True, **options)
    assert gradgradcheck(ours, tensors, check_fwd_over_rev=True, **options)
    assert selections() >= 3


@pytest.mark.parametrize("name", CALLS)
def test_torch_func(name, device):
    ours, theirs, tensors = call(name, device)
    tensors = tuple(t.detach() for t in tensors)

    def transformed(function):
        def loss(*arguments):
            return function(*arguments).sin().sum()

        yield torch.func.hessian(loss, argnums=1)(*tensors)
        yield torch.func.jacfwd(function, argnums=(0, 1, 2))(*tensors)
        y, pull_back = torch.func.vjp(function, *tensors)
        yield pull_back(y)
        for axes in ((0, None, None), (None, 0, None), (None, None, 0), (1, 2, 0)):
            stacks = [
                t if a is None else torch.stack([t, 2 * t, -t], a) for t, a in zip(tensors, axes, strict=True)
            ]
            yield torch.func.vmap(torch.func.grad_and_value(loss, argnums=(0, 1, 2)), axes)(*stacks)

    assert_close(list(transformed(ours)), list(transformed(theirs)))
    assert selections() > 3


@pytest.mark.parametrize(
    "varied",
    ["x", "w", "b", "xwb", *(pytest.param(each, marks=pytest.mark.long) for each in ("xw", "xb", "wb"))],
)
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose2d"])
@pytest.mark.sampled(3)
def test_every_nesting_of_both_modes_to_the_third_order(name, varied, device):
    ours, theirs, tensors = call(name, device)
    x, w, bias = (t.detach() for t in tensors)
    sums, shift = theirs(x, w), theirs(x, w, bias) - theirs(x, w)

    def derivatives(function):
        def loss(t):
            return function(*(t.exp() if role in varied else 1 for role in "xwb")).sin().sum()

        for modes in itertools.product((torch.func.jacfwd, torch.func.jacrev), repeat=3):
            yield functools.reduce(lambda inner, mode: mode(inner), modes, loss)(x.new_tensor(0.3))

    expected = list(derivatives(lambda a, b, c: a * b * sums + c * shift))
    assert expected[0].abs() > 0.01
    assert_close(list(derivatives(lambda a, b, c: ours(a * x, b * w, c * bias))), expected)
    assert (selections() > 0, ce.default_engine().stats().handbacks) == (True, 0)


@pytest.mark.parametrize("name", CALLS)
def test_functionalize_inside_and_outside_other_transforms(name, device):
    ours, theirs, tensors = call(name, device)
    x, w, bias = (t.detach() for t in tensors)
    functionalize, grad, vmap = torch.func.functionalize, torch.func.grad, torch.func.vmap

    def transformed(function):
        def loss(w):
            y = function(x, w.clone().mul_(2), bias)
            y[0, 0].mul_(3)
            return y.sin().sum()

        yield functionalize(loss)(w)
        yield functionalize(grad(loss))(w)
        yield grad(functionalize(loss))(w)
        yield vmap(functionalize(loss))(torch.stack([w, -w]))
        yield functionalize(torch.func.vjp(loss, w)[1])(w.new_ones(()))

    assert_close(list(transformed(ours)), list(transformed(theirs)))
    assert (selections() > 0, ce.default_engine().stats().handbacks) == (True, 0)


def test_a_traced_graph_keeps_its_tangents_and_no_grad_holds_inside_a_transform():
    ours, theirs, tensors = call("conv2d", "cpu")
    x, w, bias = tensors = tuple(t.detach() for t in tensors)

    def transformed(function):
        def loss(w):
            with torch.no_grad():
                constant = function(x, w, bias)
            return (constant * function(x, w, bias)).sin().sum()

        yield torch.func.jvp(make_fx(lambda x, w, bias: function(x, w, bias))(*tensors), tensors, tensors)
        yield torch.func.grad(lambda w: torch.func.grad(loss)(w).square().sum())(w)

    assert_close(list(transformed(ours)), list(transformed(theirs)))


def test_transforms_inside_a_compiled_function():
    torch._dynamo.reset()
    ours, theirs, tensors = call("conv2d", "cpu")
    x, w, bias = (t.detach() for t in tensors)

    def transformed(function):
        def loss(x, w):
            return function(x, w, bias).sin().sum()

        return torch.func.jvp(loss, (x, w), (-x, 2 * w)), torch.func.vmap(
            torch.func.grad(loss, 1), (0, None)
        )(x, w)

    compiled = torch.compile(lambda: transformed(ours), backend="aot_eager", fullgraph=True)
    assert_close(compiled(), transformed(theirs))
    assert (selections() > 0, ce.default_engine().stats().handbacks) == (True, 0)


def test_a_tangent_is_not_lost_without_grad_mode(device):
    ours, theirs, (x, w, bias) = call("conv2d", device)
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn_like(x))
        assert_close(*(forward_ad.unpack_dual(f(dual, w, bias)).tangent for f in (ours, theirs)))


def test_only_the_gradients_that_are_needed_are_computed():
    ours, _, (x, w, bias) = call("conv2d", "cpu")
    ours(x.detach(), w, bias).square().sum().backward()
    assert (selections(), x.grad) == (2, None)


def test_autocast_leaves_float64_alone():
    ours, theirs, tensors = call("conv2d", "cpu")
    with torch.autocast("cpu"):
        assert_close(ours(*tensors), theirs(*tensors))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    ours, theirs, tensors = call("conv2d", device, torch.float32)
    with torch.autocast(device.partition(":")[0], dtype):
        results = ours(*tensors), theirs(*tensors)
    assert results[0].dtype is dtype
    assert_close(*((y, *torch.autograd.grad(y.sum(), tensors)) for y in results), rtol=0.03, atol=0.1)
    assert selections()


@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last])
def test_results_have_pytorchs_layout_and_weights_gradients_their_own(x_format, w_format, taps, device):
    x = torch.randn(2, 8, 6, 6, device=device).to(memory_format=x_format)
    w = torch.randn(8, 8, taps, taps, device=device).to(memory_format=w_format).requires_grad_()
    y = cet.conv2d(x, w)
    assert y.stride() == F.conv2d(x, w).stride()
    assert torch.autograd.grad(y.sum(), w)[0].stride() == w.stride()


def test_an_empty_batch_has_zero_gradients(device):
    w = torch.randn(3, 2, 3, 3, device=device, requires_grad=True)
    y = cet.conv2d(torch.empty(0, 2, 5, 5, device=device), w)
    y.sum().backward()
    assert (y.shape, w.grad.count_nonzero()) == ((0, 3, 3, 3), 0)


def test_pytorchs_switches_choose_the_engine_unless_one_is_given(device, monkeypatch):
    x = torch.ones(1, 1, 3, device=device)
    assert engine_for(x) is ce.default_engine()
    assert not engine_for(x, is_filter=True).config.deterministic
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    assert engine_for(x).config.precision == ("standard" if device == "cpu" else "tf32")
    torch.use_deterministic_algorithms(True)
    try:
        assert engine_for(x).config.deterministic
        assert engine_for(x, is_filter=True).config.deterministic
        own = engine()
        assert (cet.conv1d(x, x, engine=own).item(), own.stats().tunings) == (3, 1)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("is_deconv", [False, True])
def test_the_operator_passes_opcheck(is_deconv, channels_last, device):
    x, w, bias = (torch.randn(s, device=device, requires_grad=True) for s in ((2, 4, 6, 5), (4, 4, 3, 2), 4))
    arguments = x, w, bias, is_deconv, [2, 1], [1, 1, 0, 1], [0, 0], [1, 2], 1, 0, channels_last, "y", []
    assert set(torch.library.opcheck(torch.ops.convengine.convolution.default, arguments).values()) == {
        "SUCCESS"
    }


@pytest.mark.gpu
def test_a_training_step_replays_in_a_cuda_graph():
    ours, theirs, tensors = call("conv2d", "cuda:0", torch.float32)

    def step(function):
        return torch.autograd.grad(function(*tensors).square().sum(), tensors)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours)
    with torch.cuda.graph(graph, stream=stream):
        found = step(ours)
    tensors[0].data.normal_()
    graph.replay()
    assert_close(found, step(theirs), rtol=1e-4, atol=1e-3)
