"""The steps that train a norm, on each build of the C and on a GPU, against PyTorch's autograd in float64."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from convengine.errors import UnsupportedError
from convengine.ir.formula import Formula, Term
from convengine.ir.tensor import DType, TensorSpec
from convengine.runtimes.cpu.graph import native_steps
from convengine.runtimes.cpu.runtime import cpu_runtime
from convengine.runtimes.graph_steps import GroupStatistics, Pointwise
from convengine.torch.training import kernels
from convengine.torch.training.norm import Gradients, Norm, Parameters, Saved
from convengine.torch.training.norms import kernels_for
from tests.support import ACTIVATIONS, CALL_ACTIVATIONS

SCALARS = {"leaky_relu": (0.3, 0), "elu": (0.7, 0), "hardsigmoid": (1 / 6, 0.5), "clip": (-1, 2)}
# With the gradients that PyTorch's modules have at their corners.
FUNCTIONS = ACTIVATIONS | {
    "hardswish": lambda x, *_: F.hardswish(x),
    "hardsigmoid": lambda x, *_: F.hardtanh(x, -3, 3) / 6 + 0.5,
    "clip": F.hardtanh,
}


def term_of(name):
    return name and Term(name, (0,), *SCALARS.get(name, (0, 0)))


def ours(norm, x, scale, shift, dy, where="cpu"):
    x, scale, shift, dy = (each.to(where) for each in (x, scale, shift, dy))
    own = kernels_for(norm, x.shape, x.dtype, x.dtype, x.device if kernels.on_gpu(x) else None)
    y, statistics, _ = own.forward(own.dense(x), Parameters(scale, shift), None, False)
    dx, _, *sums = own.backward(Saved(x, statistics, None), Gradients(dy), (True,) * 4)
    return [each.cpu() for each in (y, dx, *(each.sum_to_size(scale.shape) for each in sums))]


def pytorchs(norm, x, scale, shift, dy):
    x, scale, shift = inputs = [each.detach().requires_grad_() for each in (x, scale, shift)]
    if not norm.groups:
        y = x * scale[:, None] + shift[:, None]
    elif norm.is_per_sample:
        y = F.group_norm(x, norm.groups, scale, shift, norm.epsilon)
    else:
        y = F.batch_norm(x, None, None, scale, shift, True, eps=norm.epsilon)
    function, _, *scalars = norm.activation or (None, (), 0, 0)
    y = FUNCTIONS[function](y, *scalars)
    return y.detach(), *torch.autograd.grad(y, inputs, dy)


def errors(compute, norm, *tensors):
    exact = pytorchs(norm, *(each.double() for each in tensors))
    return [float((a - b).norm() / b.norm()) for a, b in zip(compute(norm, *tensors), exact, strict=True)]


def operands(shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(each, dtype=dtype, generator=generator) for each in (shape, shape[1], shape[1], shape)
    ]


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
def test_each_activation_and_kind_of_norm_at_any_size(dtype, bound, training_device, seed):
    random = np.random.default_rng(seed)
    for index, name in enumerate([None, *CALL_ACTIVATIONS] * 3):
        groups, size = random.choice([1, 3, 8, 11]), random.choice([1, 2, 5, 16])
        shape = int(random.choice([1, 2, 5])), int(groups * size), int(random.choice([7, 33, 64, 301]))
        kind = [(shape[1], False), (int(groups), True), (0, bool(index % 2))][index % 3]
        norm, tensors = (
            Norm(*kind, 1e-3 * bool(kind[0]), term_of(name)),
            operands(shape, dtype, 100 * seed + index),
        )
        # A sum of a few terms may cancel, so its error is measured against one term's size.
        exact = pytorchs(norm, *(each.double() for each in tensors))
        with cpu_runtime(3).activate():
            found = ours(norm, *tensors, training_device)
        for one, other in zip(found, exact, strict=True):
            assert (one - other).norm() <= bound * max(other.norm(), tensors[3].norm()), (norm, shape)


@pytest.mark.parametrize("name", CALL_ACTIVATIONS)
def test_corners_and_far_values_have_pytorchs_gradients(name, training_device):
    x = torch.tensor([[[-1e12, -200, -3, -1, -0.0, 0, 2, 3, 6, 200, 1e12]]])
    tensors, norm = (x, torch.ones(1), torch.zeros(1), torch.ones_like(x)), Norm(0, False, 0, term_of(name))
    torch.testing.assert_close(
        ours(norm, *tensors, training_device)[1].double(),
        pytorchs(norm, *(t.double() for t in tensors))[1],
        rtol=1e-5,
        atol=1e-6,
    )


@pytest.mark.parametrize("norm", [Norm(20, False, 1e-5), Norm(4, True, 1e-5)])
@pytest.mark.parametrize("data", ["plain", "large mean", "first is an outlier"])
def test_errors_are_within_twice_pytorchs_on_hard_inputs(norm, data, training_device):
    x, *rest = operands((4, 20, 5000))
    if data == "large mean":
        x += 1e4
    elif data == "first is an outlier":
        x = torch.full_like(x, 0.1).index_fill(2, torch.tensor(0), 30.3)
    for own, stock in zip(
        errors(partial(ours, where=training_device), norm, x, *rest),
        errors(pytorchs, norm, x, *rest),
        strict=True,
    ):
        assert own <= min(2 * max(stock, 5e-8), 1e-6)


def test_the_bits_do_not_depend_on_the_number_of_threads():
    norm, tensors, results = Norm(3, True, 1e-5, term_of("silu")), operands((3, 24, 2000)), []
    for threads in (1, 2, 5):
        with cpu_runtime(threads).activate():
            results.append(ours(norm, *tensors))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_a_nan_spoils_its_own_group_alone(training_device):
    x, *rest = operands((2, 6, 40))
    x[1, 4, 17] = torch.nan
    norm = Norm(3, True, 1e-5, term_of("relu"))
    for found, expected in zip(
        ours(norm, x, *rest, training_device)[:3], pytorchs(norm, x, *rest), strict=False
    ):
        assert torch.equal(found.isnan(), expected.isnan())


def test_without_the_c_there_is_a_reason(monkeypatch):
    monkeypatch.setattr(native_steps, "builds", lambda dtype: {})
    with pytest.raises(UnsupportedError, match="not built"):
        ours(Norm(1, True), *operands((1, 2, 3)))


def test_of_the_graphs_steps_only_the_statistics_have_c_for_16_bits():
    halves = TensorSpec((1, 4, 8), DType.FLOAT16)
    assert native_steps.build(GroupStatistics(halves, 2, 1e-5))
    assert not native_steps.build(Pointwise(halves, (halves,), Formula()))
