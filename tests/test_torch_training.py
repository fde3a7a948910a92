"""Models that train under `torch.compile(model, backend="convengine")`."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import convengine as ce
import convengine.torch as cet
from convengine.torch.training import recorded
from convengine.torch.training.convolutions import Convolution
from tests.support import engine
from tests.torch_models import Block, close, visits_of

pytestmark = pytest.mark.usefixtures("quick_torch")


class Trained(Block):
    """A Block in training mode and in float64, with more norms."""

    def __init__(self, body=lambda m, x: m.norm(m.conv(x)).relu()):
        super().__init__(body)
        self.other, self.groups, self.gate = nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 1)
        for norm in (self.other, self.groups):
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
        self.double().train().requires_grad_()


def image(*shape):
    return torch.randn(shape or (3, 4, 5, 6), dtype=torch.float64, requires_grad=True)


def gradients(model, x, **options):
    y = model(x)
    inputs = [each for each in (x, *model.parameters()) if each.requires_grad]
    return y, torch.autograd.grad(y.sin().sum(), inputs, materialize_grads=True, **options)


def twins(stock, **options):
    twin = copy.deepcopy(stock)
    return torch.compile(twin, backend="convengine", **options), twin


def exactly(found, expected, **options):
    close(found, expected, rtol=1e-9, atol=1e-10, **options)


def check(stock, *inputs, **options):
    """Compares steps with the stock model's, and returns what follows the norm in each fused layer."""
    model, twin = twins(stock, **options)
    for x in inputs or (image(), image()):
        found, expected = gradients(model, x), gradients(stock, x)
        exactly(found, expected)
        assert found[0].stride() == expected[0].stride()
        exactly(twin.state_dict(), stock.state_dict())
    layers = [name for visit in visits_of(model, x) if visit.folded for name in visit.folded.layers]
    return [name.rpartition(" (")[0].split(" + ")[1:] for name in layers]


def bottleneck(m, x):
    y = m.norm(m.conv(x))
    y += m.other(m.gate(x))
    return F.relu(y, inplace=True)


def excited(m, x):
    y = F.silu(m.norm(m.conv(x)), inplace=True)
    return m.conv(y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid()) + x


def frozen_norm(m, x):
    scale = (m.norm.running_var + 0.1).rsqrt().reshape(1, -1, 1, 1)
    return (m.conv(x) * scale + m.norm.running_mean.reshape(-1, 1, 1) + x).relu_()


def unrecorded_write(m, x):
    y = m.norm(m.conv(x))
    with torch.no_grad():
        y.mul_(2)
    return y * x


def overwritten_residual(m, x):
    residual = x * 1
    y = m.norm(m.conv(x))
    residual.mul_(2)
    return (y + residual).relu()


def residual_written_later(m, x):
    residual = x * 1
    y = (m.norm(m.conv(x)) + residual).relu()
    return y + residual[:, :2].mul_(2).sum() + residual


def written_copy(m, x):
    part = (x * 1).transpose(2, 3).type_as(y := m.norm(m.conv(x)))
    return part.contiguous().mul_(2) + part + y.sum()


def written_under_a_view(m, x):
    y = m.norm(m.conv(x))
    view = y.flatten(1)
    F.relu(y, inplace=True)
    return view


def detached_later(m, x):
    residual = m.gate(x)
    return (m.norm(m.conv(x)) + residual).relu() + residual.detach_()


def written_after_its_activation(m, x):
    y = m.norm(m.conv(x)).contiguous(memory_format=torch.channels_last)
    z = m.other(m.gate(y))
    squashed = z.tanh()
    z[:, :2] = 0
    return squashed + z


BODIES = {
    "a write in place under a view": (written_under_a_view, [[]]),
    "a residual that is detached later": (detached_later, []),
    "a tensor that is written after its tanh": (written_after_its_activation, [[], []]),
    "named arguments": (lambda m, x: torch.cat(tensors=[m.norm(m.conv(x)), x], dim=1).mean((2, 3)), [[]]),
    "the mean of a number": (lambda m, x: m.norm(m.conv(x)).square().sum().mean(-1), [[]]),
    "padding before a convolution": (
        lambda m, x: m.other(m.conv(F.pad(m.norm(x), (0, 1, 2, 0)))),
        [[], [], ["conv"]],
    ),
    "pooling and upsampling": (
        lambda m, x: m.gate(F.interpolate(F.max_pool2d(m.norm(m.conv(x)), 3, 2, 1), scale_factor=4)),
        [[], [], []],
    ),
    "padding with ones": (lambda m, x: m.other(m.conv(F.pad(m.norm(x), (0, 1), value=1.0))), [[], []]),
    "a residual block": (bottleneck, [[], ["add", "relu"]]),
    "squeeze and excite": (excited, [["silu"], [], ["add"]]),
    "a frozen norm": (frozen_norm, [["add", "add", "relu"]]),
    "group norm": (lambda m, x: m.conv(F.silu(m.groups(x))), [["silu"]]),
    "instance norm": (lambda m, x: F.leaky_relu_(F.instance_norm(m.conv(x)), 0.2), [["leaky_relu"]]),
    "a residual before another activation": (lambda m, x: F.gelu(x + m.norm(m.conv(x))), [["add"]]),
    "a residual that broadcasts": (lambda m, x: m.norm(m.conv(x)) + x[:1], [[]]),
    "two readers": (lambda m, x: (y := m.norm(m.conv(x))).relu() + y, [[]]),
    "a view of the result": (lambda m, x: F.relu6(m.norm(m.conv(x))).view(3, -1), [["relu6"]]),
    "needless copies": (lambda m, x: m.groups((m.norm(m.conv(x)).contiguous() + x) / 1.0), [[], []]),
    "a copy that is written": (written_copy, [[]]),
    "a write that is not recorded": (unrecorded_write, [[]]),
    "a residual that is overwritten": (overwritten_residual, [[]]),
    "a residual that is written later": (residual_written_later, [["add", "relu"]]),
    "statistics that are read": (lambda m, x: m.norm(m.conv(x)) + m.norm.running_var.view(4, 1, 1) * x, [[]]),
}


@pytest.mark.parametrize("name", BODIES)
def test_values_gradients_and_statistics_are_pytorchs(name):
    body, fused = BODIES[name]
    assert check(Trained(body)) == fused


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"momentum": 0.9}],
    ids=str,
)
def test_a_batch_norms_options_and_modes(options, training):
    stock = Trained()
    stock.norm = nn.BatchNorm2d(4, **options).double()
    stock(image() + 3)
    stock.norm.train(training)
    # Without a momentum, the module reads its counter, which ends Dynamo's graph.
    assert check(stock) == ([] if training and stock.norm.momentum is None else [["relu"]])


def test_a_norm_whose_parameters_are_fixed_keeps_only_its_result():
    stock, x, saved = Trained(lambda m, x: m.gate(m.norm(m.conv(x)).relu())), image(), []
    stock.norm.eval().requires_grad_(False)
    assert check(stock) == [["relu"]]
    model, _ = twins(stock)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda each: each):
        model(x)
    assert len({each.data_ptr() for each in saved if each.shape == x.shape}) == 2  # The convolutions' inputs.


@pytest.mark.parametrize("axes", [1, 3])
def test_other_ranks_deconvs_and_new_sizes(axes):
    deconv, norm = (getattr(nn, f"{name}{axes}d") for name in ("ConvTranspose", "BatchNorm"))
    stock = nn.Sequential(
        deconv(3, 5, 2, 2), norm(5), nn.Mish(), getattr(nn, f"AdaptiveAvgPool{axes}d")(1)
    ).double()
    assert check(stock, *(image(n, 3, *[n + 1] * axes) for n in (2, 3, 4)), dynamic=True) == [["mish"]]


def segments_of(model, x, monkeypatch):
    """Each segment that a call runs, with its inputs."""
    seen, apply = [], recorded._apply
    monkeypatch.setattr(
        recorded, "_apply", lambda call, *inputs: seen.append((call, inputs)) or apply(call, *inputs)
    )
    model(x)
    return seen


def test_an_empty_batch_reaches_no_kernel_and_leaves_the_statistics(monkeypatch):
    (model, twin), x = twins(Trained()), image(0, 4, 5, 6)
    ((segment, inputs),) = seen = segments_of(model, image(), monkeypatch)
    before = copy.deepcopy(twin.state_dict())
    (y,) = segment.run(*(x if slot in segment.images else each for slot, each in enumerate(inputs)))
    exactly(torch.autograd.grad(y.sum(), (x, twin.norm.weight)), (x, torch.zeros(4).double()))
    exactly(twin.state_dict(), before)
    assert len(seen) == 1


def test_a_scale_of_zero_has_each_functions_own_gradient_at_its_corner():
    stock = Trained(lambda m, x: m.norm(m.conv(x)).relu() + m.other(m.gate(x)).clamp(min=0))
    for parameter in (*stock.norm.parameters(), *stock.other.parameters()):
        nn.init.zeros_(parameter)
    assert check(stock, image()) == [["relu"], []]


@pytest.mark.parametrize("body", [bottleneck, excited, frozen_norm, BODIES["group norm"][0]])
def test_second_and_batched_derivatives_are_pytorchs_and_are_counted(body):
    stock, x, own = Trained(body), image(), engine(selection="heuristic")
    vectors = torch.randn(2, *x.shape).double()

    def derivatives(model):
        y, first = gradients(model, x, create_graph=True)
        inputs = x, *model.parameters()
        second = torch.autograd.grad(
            sum(each.square().sum() for each in first), inputs, retain_graph=True, materialize_grads=True
        )
        return first, second, torch.autograd.grad(y, x, vectors, is_grads_batched=True)

    model, twin = twins(stock, options={"engine": own})
    exactly((derivatives(model), twin.state_dict()), (derivatives(stock), stock.state_dict()))
    assert own.stats().unfused >= 2


def test_a_checkpoint_and_a_compiled_step_go_round_it():
    def step(model, x):
        checkpoint(model, x, use_reentrant=False).square().sum().backward()
        return [each.grad for each in model.norm.parameters()]

    stock, x = Trained(bottleneck), image()
    model, _ = twins(stock)
    whole = torch.compile(lambda model, x: model(x).square().sum().backward(), backend="convengine")
    whole(other := copy.deepcopy(stock), x)
    exactly([step(model, x), [each.grad for each in other.norm.parameters()]], [step(stock, x)] * 2)


def test_an_evaluation_between_steps_sees_the_new_statistics(device):
    stock, x = Trained().to(device), image().to(device)
    model, _ = twins(stock)
    for _ in range(2):
        for each in (model, stock):
            each.train()(x)
        with torch.no_grad():
            exactly(model.eval()(x), stock.eval()(x))


def test_a_norm_that_stays_with_pytorch_is_counted_and_explained():
    model, _ = twins(Trained(lambda m, x: m.conv(F.group_norm(x.flatten(1), 2).view_as(x))))
    assert "1 x group_norm: its input has no positions" in cet.explain(model, image())
    assert ce.default_engine().stats().unfused == 1
    assert "norm + relu (batch_norm), forward and backward" in cet.explain(twins(Trained())[0], image())


@pytest.mark.parametrize("body", [bottleneck, excited])
def test_consecutive_layers_are_one_node_that_frees_its_tensors_as_it_goes(body, monkeypatch):
    (model, _), x, saved, alive = twins(Trained(body)), image(), [], []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: saved.append(weakref.ref(own := each.detach())) or own, lambda each: each
    ):
        y = model(x)
    backward = Convolution.backward
    monkeypatch.setattr(
        Convolution,
        "backward",
        lambda *given: alive.append(sum(each() is not None for each in saved)) or backward(*given),
    )
    y.sum().backward()
    assert alive == sorted(set(alive), reverse=True)
    assert len(alive) == (2 if body is bottleneck else 3)
    assert len(segments_of(model, x, monkeypatch)) == 1
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


def test_a_result_that_is_not_used_leaves_its_weights_without_gradients():
    model, twin = twins(Trained(lambda m, x: (m.norm(m.conv(x)), m.other(m.gate(x)))))
    model(image())[1].sin().sum().backward()
    assert {name.partition(".")[0] for name, each in twin.named_parameters() if each.grad is not None} == {
        "other",
        "gate",
    }


def test_a_shift_may_be_written_before_the_backward_pass_unless_that_is_recorded():
    stock, x = Trained(), image()
    model, twin = twins(stock)
    results = model(x), stock(x)
    for each in (twin, stock):
        each.norm.bias.detach().add_(1)
    exactly(*(torch.autograd.grad(y.sin().sum(), x, retain_graph=True) for y in results))
    with pytest.raises(RuntimeError, match="modified in place"):
        torch.autograd.grad(results[0].sum(), x, create_graph=True)


def test_a_returned_tensor_gets_the_gradient_from_its_later_readers():
    stock, x = Trained(lambda m, x: (y := m.norm(m.conv(x)).relu(), m.other(m.gate(y)))), image()
    exactly(*(torch.autograd.grad(z.sin().sum(), y) for y, z in (twins(stock)[0](x), stock(x))))


def test_one_row_major_sample_gets_a_row_major_gradient():
    """For any other, the backward pass of PyTorch's own instance norm is wrong on a CPU."""
    stock, x = Trained(lambda m, x: m.groups(m.conv(x))), image(1, 4, 5, 6)
    exactly(
        *(torch.autograd.grad(each(F.instance_norm(x)).sin().sum(), x) for each in (twins(stock)[0], stock))
    )


def test_a_recorded_backward_pass_skips_a_result_that_needs_no_gradient():
    def body(m, x):
        fixed = m.other(m.gate(x.detach()))
        fixed *= m.norm(m.conv(x))
        return fixed

    stock, x = Trained(body), image()
    for each in (stock.gate, stock.other):
        each.requires_grad_(False)
    exactly(*(gradients(each, x, create_graph=True) for each in (twins(stock)[0], stock)))
