"""`convengine.torch.override`."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import convengine as ce
import convengine.torch as cet
from tests.support import engine
from tests.torch_models import close, mixed_model, step

pytestmark = pytest.mark.usefixtures("quick_torch")


def counts(own=None):
    stats = (own or ce.default_engine()).stats()
    return stats.rankings, stats.handbacks


def both_ways(function, *arguments):
    with cet.override():
        found = function(*arguments)
    return found, function(*arguments)


def test_a_stock_model_trains_on_our_kernels_in_any_thread(device):
    stock, x = mixed_model().to(device), torch.randn(2, 3, 7, 6, device=device)
    expected = step(copy.deepcopy(stock).double(), x.double())
    with cet.override(), ThreadPoolExecutor(1) as pool:
        found = pool.submit(step, stock, x).result()
    close(found, expected, check_dtype=False)
    assert counts() == (8, 0)


def test_it_is_a_function_and_a_context_manager_that_restores_the_setting():
    own, w = engine(selection="heuristic"), torch.ones(1, 1, 2)
    lengths = iter(range(3, 99))

    def convolve():
        assert F.conv1d(torch.ones(1, 1, next(lengths)), w).eq(2).all()
        return counts(own)[0], counts()[0]

    cet.override(engine=own)
    try:
        assert convolve() == (1, 0)
        with cet.override():
            assert convolve() == (1, 1)
        with pytest.raises(KeyError), cet.override(False):
            {}[convolve()]
        assert convolve() == (2, 1)
    finally:
        cet.override(False)
    assert convolve() == (2, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_results_and_gradients_have_pytorchs_values_and_strides(name, axes, dtype, device):
    def passes(x, w, bias):
        y = getattr(F, f"{name}{axes}d")(x, w, bias, stride=2, padding=1, groups=2)
        return y, *torch.autograd.grad(y.sin().sum(), (x, w, bias))

    shapes = (2, 4, *[5] * axes), (4, 2, *[3] * axes), (4,)
    x, w, bias = (torch.randn(shape, dtype=dtype, device=device) for shape in shapes)
    for each in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
        close(*both_ways(passes, *(t.requires_grad_() for t in (each.detach(), w, bias))), check_stride=True)
    assert counts()[0] >= 3
    assert counts()[1] == 0


def test_transforms_and_higher_derivatives_work_as_pytorch_has_them():
    x, w = torch.randn(3, 2, 2, 5).double(), torch.randn(2, 2, 2).double()

    def loss(w, x):
        return F.conv1d(x, w, padding=1).sin().sum()

    close(*both_ways(torch.func.vmap(torch.func.hessian(loss), (None, 0)), w, x))
    with cet.override():
        assert torch.autograd.gradgradcheck(F.conv_transpose1d, (x[0].requires_grad_(), w.requires_grad_()))
        with torch.autocast("cpu"):
            assert F.conv1d(x[0].float(), w.float()).dtype is torch.bfloat16
    assert counts()[0] > 3


def test_what_the_engine_cannot_take_is_counted_and_errors_are_pytorchs():
    x, w = torch.ones(1, 2, 5, dtype=torch.int64), torch.ones(2, 2, 2, dtype=torch.int64)
    close(*both_ways(F.conv1d, x, w))
    with cet.override():
        with pytest.raises(RuntimeError, match="to have 2 channels"):
            F.conv1d(torch.ones(1, 3, 5), w.float())
        with pytest.raises(RuntimeError, match="type"):
            F.conv1d(x.float(), w.double())
    assert counts() == (0, 1)


def test_bad_arguments_are_named_and_switch_nothing():
    with pytest.raises(ce.ArgumentTypeError, match="enabled is"):
        cet.override(engine())
    with pytest.raises(ce.ArgumentTypeError, match="engine is"):
        cet.override(True, "simd")
    F.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 2))
    assert counts() == (0, 0)


def test_dynamo_does_not_trace_it_in_a_compiled_step():
    graphs, stock, x = [], mixed_model(), torch.randn(2, 3, 7, 6)
    expected = step(copy.deepcopy(stock), x)[1]

    @torch.compile(backend=lambda module, inputs: graphs.append(module) or module)
    def whole():
        stock(x).square().mean().backward()

    with cet.override():
        whole()
    close(stock[0].weight.grad, expected)
    assert (len(graphs), counts()) == (1, (8, 0))


@pytest.mark.long
def test_inductors_code_calls_it_too():
    stock, x = mixed_model(), torch.randn(2, 3, 7, 6)
    expected = step(copy.deepcopy(stock), x)
    with cet.override():
        close(step(torch.compile(stock), x), expected)
    assert counts() == (8, 0)
