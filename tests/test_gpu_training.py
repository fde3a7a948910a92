"""Models that train on a GPU under `torch.compile(model, backend="convengine")`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import in_a_graph
from convengine.torch.training import gpu_norms, side_stream
from convengine.torch.training.convolutions import Convolution
from convengine.torch.training.norms import FusedNorm
from tests.conftest import GPUS
from tests.support import engine
from tests.test_torch_training import BODIES, Trained, bottleneck, check, exactly, excited, gradients, twins
from tests.test_training_networks import outcome
from tests.torch_models import visits_of

pytestmark = pytest.mark.usefixtures("quick_torch")


def image(device, *shape):
    return torch.randn(shape or (3, 4, 6, 8), dtype=torch.float64, device=device, requires_grad=True)


def two_blocks(m, x):
    y = m.norm(m.conv(x)).relu()
    return (m.other(m.gate(y)) + y).relu()


def decoder(m, x):
    y = m.conv(x)
    y = m.gate(F.dropout(F.silu(m.groups(y)), 0.0)) + y
    return m.conv(F.interpolate(y, scale_factor=2.0))


def pooled(m, x):
    y = F.max_pool2d(m.norm(m.conv(x)).tanh(), 3, 2, 1)
    return F.avg_pool2d(F.interpolate(y, (12, 16)) * x[:1, :1, :1, :1], 2)


def written_between_readers(m, x):
    y = m.norm(m.conv(x))
    first = y.sum()
    y[:, :2].mul_(2)
    return m.gate(y) + first


# With what follows the first part of each fused layer, and how many gradients its kernels add.
GPU_BODIES = {
    "two blocks": (two_blocks, [["relu"], ["add", "relu"]], 1),
    "squeeze and excite": (excited, [["silu"], [], ["add"]], 1),
    "a decoder": (decoder, [["silu"], [], ["add"], ["conv"]], 1),
    "pooling": (pooled, [["tanh"], [], [], [], []], 0),
    "a write between two readers": (written_between_readers, [[]], 0),
    "pooling that has no kernel": (
        lambda m, x: F.max_pool2d(m.norm(m.conv(x)), 3, 2, ceil_mode=True),
        [[]],
        0,
    ),
}


def check_body(name, device, monkeypatch):
    (body, fused, added), seen, backward = GPU_BODIES[name], [], gpu_norms.GpuNorm.backward
    monkeypatch.setattr(
        gpu_norms.GpuNorm, "backward", lambda *given: seen.append(given[2]) or backward(*given)
    )
    assert check(Trained(body).to(device, memory_format=torch.channels_last), image(device)) == fused
    assert sum(each is not None for given in seen for each in given[1:]) == added


def test_a_decoders_block(emulated_training, monkeypatch):
    check_body("a decoder", "cpu", monkeypatch)


@pytest.mark.parametrize("name", GPU_BODIES)
def test_what_only_a_gpu_fuses(name, training_gpu, monkeypatch):
    check_body(name, training_gpu, monkeypatch)


@pytest.mark.parametrize("name", BODIES)
def test_what_the_cpu_fuses_too(name, training_gpu):
    body, fused = BODIES[name]
    assert check(Trained(body).to(training_gpu), image(training_gpu))[: len(fused)] == fused


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_a_batch_norms_options_and_modes(options, training, training_gpu):
    stock = Trained()
    stock.norm = nn.BatchNorm2d(4, **options).double()
    stock.to(training_gpu)(image(training_gpu) + 3)
    stock.norm.train(training)
    fused = [] if training and stock.norm.momentum is None else [["relu"]]
    assert check(stock, image(training_gpu), image(training_gpu)) == fused


def test_new_sizes_and_fixed_weights(training_gpu):
    stock = Trained(lambda m, x: two_blocks(m, decoder(m, x))).to(training_gpu)
    stock.gate.weight.requires_grad_(False)
    assert len(check(stock, *(image(training_gpu, n, 4, n + 1, 5) for n in (2, 3)), dynamic=True)) == 6


@pytest.mark.parametrize("body", [two_blocks, excited, decoder, bottleneck])
def test_second_and_batched_derivatives_are_pytorchs_and_are_counted(body, training_gpu):
    stock, x, own = Trained(body).to(training_gpu), image(training_gpu), engine(selection="heuristic")

    def derivatives(model):
        y, first = gradients(model, x, create_graph=True)
        inputs, total = (x, *model.parameters()), sum(each.square().sum() for each in first)
        second = torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)
        return first, second, torch.autograd.grad(y, x, torch.stack([y, y.cos()]), is_grads_batched=True)

    exactly(derivatives(twins(stock, options={"engine": own})[0]), derivatives(stock))
    assert own.stats().unfused >= 2


class Mixed(nn.Module):
    """A stem, a residual block, a gate and a decoder's block. No rounding can flip its activations."""

    def __init__(self, width=32):
        super().__init__()
        sizes = (3, width, 3), (width, width, 3), (width, width, 1), (width, width, 3), (width, 8, 3)
        self.convs = nn.ModuleList(
            nn.Conv2d(*each, padding=each[2] // 2, bias=i > 1) for i, each in enumerate(sizes)
        )
        self.norms = nn.ModuleList([nn.BatchNorm2d(width), nn.BatchNorm2d(width), nn.GroupNorm(4, width)])

    def forward(self, x):
        (stem, dense, gate, inner, head), (first, second, groups) = self.convs, self.norms
        y = F.silu(first(stem(x)))
        y = second(dense(y)) + y
        y = y * gate(y.mean((2, 3), keepdim=True)).sigmoid()
        return head(F.interpolate(inner(F.silu(groups(y))) + y, scale_factor=2))


def autocasting(model, dtype):
    def call(x):
        with torch.autocast(x.device.type, dtype, enabled=dtype is not x.dtype, cache_enabled=False):
            return model(x).float()

    return call


@pytest.mark.parametrize("mean", [0, 30])
@pytest.mark.parametrize("mode", ["float32", "bfloat16", "bfloat16 autocast", "float16 autocast"])
@pytest.mark.parametrize("where", ["cpu", *GPUS])
def test_each_gradient_and_statistic_is_within_twice_pytorchs_error(mode, mean, where, request):
    if where == "emulator":
        where = request.getfixturevalue("emulated_training") or "cpu"
    dtype = getattr(torch, mode.split()[0])
    stored = torch.float32 if "autocast" in mode else dtype
    stock, x = (
        Mixed().to(where, stored),
        (torch.randn(8, 3, 12, 12, device=where) + mean).to(stored),
    )
    (model, twin), wide = (
        twins(stock, options={"engine": engine(selection="heuristic", precision="strict")}),
        copy.deepcopy(stock).double(),
    )
    found, theirs = outcome(autocasting(model, dtype), twin, x), outcome(autocasting(stock, dtype), stock, x)
    for name, exact in outcome(wide, wide, x.double()).items():
        ours, pytorchs = ((each[name] - exact).double().norm() for each in (found, theirs))
        assert found[name].dtype is theirs[name].dtype
        assert ours <= 2 * max(pytorchs, torch.finfo(dtype).eps / 2 * exact.double().norm()), name
    assert [visit.folded.compiled_stretches for visit in visits_of(autocasting(model, dtype), x)] == [0]


@pytest.mark.long
def test_a_gradient_of_another_type_is_cast_before_a_kernel_reads_it(emulated_training):
    layer, x = FusedNorm(False, None, torch.bfloat16), torch.randn(2, 8, 3, 3).bfloat16()
    layer.needed, dy = (True,), torch.randn(2, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    _, memo, saved = layer.forward(x)
    torch.testing.assert_close(layer.backward(memo, saved, (dy, None, None), None)[0], dy.bfloat16())


@pytest.mark.gpu
def test_a_backward_pass_under_autocast_is_as_one_outside():
    stock = Trained(lambda m, x: (y := m.norm(m.conv(x))) * m.gate(y.mean((2, 3), keepdim=True)).sigmoid())
    stock.gate = nn.Conv2d(4, 1, 1)
    model, x = autocasting(twins(stock.to("cuda", torch.float32))[0], torch.bfloat16), image("cuda").float()
    with torch.autocast("cuda", torch.bfloat16):
        inside = torch.autograd.grad(model(x).sin().sum(), x)
    torch.testing.assert_close(inside, torch.autograd.grad(model(x).sin().sum(), x), rtol=0, atol=0)


def test_a_result_that_only_convolutions_read_has_their_type_and_its_gradient(emulated_training, monkeypatch):
    stock, x = Trained(lambda m, x: m.conv(m.groups(x))).float(), image("cpu").float()
    model, seen, forward = autocasting(twins(stock)[0], torch.bfloat16), [], Convolution.forward
    monkeypatch.setattr(Convolution, "forward", lambda *given: seen.append(given[1].dtype) or forward(*given))
    found, expected = (torch.autograd.grad(each(x).sin().sum(), x) for each in (model, stock))
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)
    assert seen == [torch.bfloat16]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_cuda_graph_has_a_side_stream_and_deterministic_mode_the_same_bits(dtype, monkeypatch):
    stock, x, own = Mixed(64).cuda(), torch.randn(32, 3, 64, 64, device="cuda"), engine(deterministic=True)
    runs, run = [], side_stream.SideStream.run
    monkeypatch.setattr(side_stream.SideStream, "run", lambda *given: runs.append(1) or run(*given))
    (first, twin), (second, other) = (twins(stock, options={"engine": own}) for _ in range(2))
    replay = in_a_graph(
        lambda: {k: v.detach() for k, v in outcome(autocasting(first, dtype), twin, x, seeds=False).items()}
    )
    for _ in range(3):  # As often as it ran before the capture.
        outcome(autocasting(second, dtype), other, x)
    for _ in range(5):
        x.normal_()
        torch.testing.assert_close(replay(), outcome(autocasting(second, dtype), other, x), rtol=0, atol=0)
    assert len(runs) == 3  # The two dense 3x3 convolutions are too large for it.


@pytest.mark.gpu
def test_a_cuda_graph_that_wants_no_gradient_of_weights_joins_its_side_stream():
    stock, x = Trained(two_blocks).cuda(), image("cuda")
    model, _ = twins(stock)
    replay = in_a_graph(lambda: torch.autograd.grad(model(y := x.detach().requires_grad_()).sin().sum(), y))
    exactly(replay(), torch.autograd.grad(stock(x).sin().sum(), x))
