"""Single layers of training, with mixed types, masks and several gradients, against PyTorch in float64."""

import random
from itertools import compress

import pytest
import torch
import torch.nn.functional as F

from convengine.ir.formula import Term
from convengine.ir.tensor import TensorSpec
from convengine.runtimes.cuda import compiler
from convengine.runtimes.cuda.training import norms, windows
from convengine.runtimes.training_steps import NormBackward, NormForward, Window, Windows
from convengine.torch.training import kernels
from convengine.torch.training.norms import FusedNorm, Scaling
from convengine.torch.training.pooling import Pooling, Upsampling
from tests.emulator import EmulatedGpu

HALF, BRAIN, SINGLE, DOUBLE = torch.float16, torch.bfloat16, torch.float32, torch.float64
# Of x, the result and the parameters.
TYPES = [(BRAIN, BRAIN, SINGLE), (HALF,) * 3, (BRAIN, SINGLE, SINGLE), (SINGLE, HALF, SINGLE), (DOUBLE,) * 3]
BOUNDS = {BRAIN: 2**-7, HALF: 2**-10, SINGLE: 2e-6, DOUBLE: 1e-12}
KINDS = "batch_norm", "frozen", "group_norm", "scale"
FORMS = "dense", "row-major", "some channels", "broadcast", "misaligned"


def noise(shape, dtype, device, form):
    """Two gradients' sum is rounded, as autograd's is. Theirs are in 16ths, so that this changes nothing."""
    exact = torch.randn(shape, device=device)
    return ((exact * 16).round() / 16 if form else exact).to(dtype)


def values(shape, dtype, device, form=None):
    n, c, h, w = shape
    if form == "misaligned":
        return noise(n * h * w * c + 1, dtype, device, form)[1:].view(n, h, w, c).movedim(3, 1)
    own = {"some channels": (n, 2 * c + 8, h, w), "broadcast": (n, c, 1, 1)}.get(form, shape)
    layout = torch.contiguous_format if form == "row-major" else torch.channels_last
    whole = noise(own, dtype, device, form).contiguous(memory_format=layout)
    return whole[:, -c:].expand(shape)


def check_norm(device, kind, shape, types, activation, has_residual, forms, learns=True):
    """`forms` are those of two gradients of the result, and of one that x already has."""
    x, residual = values(shape, types[0], device) + 3, values(shape, types[1], device)
    gradients = [form and values(shape, types[i < 2], device, form) for i, form in enumerate(forms)]
    small = (*shape[:2], 1, 1) if kind == "scale" else shape[1]
    scale, shift, mean, variance = (torch.rand(small, device=device).to(types[2]) + 0.5 for _ in range(4))
    shift = shift[:1] if kind == "scale" else shift
    groups = next(each for each in (4, 3, 1) if not shape[1] % each)

    needed = True, has_residual, learns, learns

    def exact():
        a, b, weight, bias, *running = (
            each.to(DOUBLE, copy=True) for each in (x, residual, scale, shift, mean, variance)
        )
        inputs = [each.requires_grad_() for each in compress((a, b, weight, bias), needed)]
        if kind == "scale":
            y = a * weight + bias
        elif kind == "group_norm":
            y = F.group_norm(a, groups, weight, bias)
        else:
            y = F.batch_norm(a, *running, weight, bias, kind == "batch_norm", 0.3)
        y = getattr(F, activation)(y + b * has_residual) if activation else y + b * has_residual
        outputs, given = zip(*compress(zip((y, y, a), gradients, strict=True), forms), strict=True)
        return y, *torch.autograd.grad(outputs, inputs, [each.double() for each in given]), *running

    term, running = activation and Term(activation, (0,), 0, 0), (mean.clone(), variance.clone())
    layer = (Scaling if kind == "scale" else FusedNorm)(kind in ("scale", "group_norm"), term, types[1])
    layer.needed = needed
    rest = {"scale": (), "group_norm": (None, None, groups, 1e-5)}.get(
        kind, (*running, 0 if kind == "frozen" else None, 1e-5, 0.3)
    )
    y, memo, saved = layer.forward(x, residual if has_residual else None, scale, shift, *rest)
    found = y, *compress(layer.backward(memo, saved, gradients, None), needed), *running
    assert found[0].dtype is types[1]
    bound = max(map(BOUNDS.get, types))
    for index, (ours, right) in enumerate(zip(found, exact(), strict=True)):
        # A sum of many terms may cancel, so its error is measured against their size.
        unit = max(right.norm(), x.numel() ** 0.5 * (0 < index < len(found) - 2))
        assert ours.shape == right.shape
        assert (ours - right).norm() <= bound * unit, (index, kind, shape, types, activation, forms)


def test_a_residual_blocks_last_norm(emulated_training):
    torch.manual_seed(0)
    check_norm("cpu", "batch_norm", (3, 272, 5, 9), TYPES[0], "relu", True, ("some channels", "dense", None))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(str(each)[6:] for each in types))
def test_norms_of_any_size_with_any_gradients(kind, types, training_device, seed):
    choose = random.Random(f"{seed} {kind} {types}").choice
    if not kernels.on_gpu(torch.empty(0, device=training_device)):
        types = types[0], types[0], types[2]  # A CPU's result has the type of x.
    torch.manual_seed(seed)
    for _ in range(3):
        shape = choose([2, 3, 5]), choose([1, 6, 12, 24, 67, 144, 272]), choose([1, 7, 12]), choose([5, 16])
        activation = choose([None, "relu", "relu", "silu"])
        has_residual = activation != "silu" and choose([True, False])
        forms = choose(FORMS), choose([None, *FORMS]), choose([None, "dense", "row-major"])
        check_norm(
            training_device, kind, shape, types, activation, has_residual, forms, choose([True, True, False])
        )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shape", [(16, 64, 56, 56), (64, 960, 7, 7), (2, 32, 200, 256), (700, 40, 3, 3)], ids=str
)
def test_norms_that_fill_the_card(kind, shape):
    check_norm("cuda", kind, shape, TYPES[0], "relu", True, ("dense", "dense", None))
    check_norm("cuda", kind, shape, TYPES[0], "silu", False, ("dense", "broadcast", "dense"))


def check_layer(layer, stock, x):
    y, memo, saved = layer.forward(x)
    dy = torch.arange(y.numel(), device=x.device).remainder(7).reshape(y.shape).to(y.dtype)
    exact = stock(wide := x.cpu().double().requires_grad_())
    expected = [each.to(x) for each in (exact, *torch.autograd.grad(exact, wide, dy.to(exact)))]
    torch.testing.assert_close([y, *layer.backward(memo, saved, [dy], None)], expected, equal_nan=True)


def check_pooling(device, window, shape, dtype):
    x = torch.randint(4, shape, device=device).to(dtype)  # With many ties.
    x.view(-1)[3::41] = torch.nan
    x[0, 0] = -torch.inf
    stock = F.max_pool2d if window.is_max else F.avg_pool2d
    check_layer(Pooling(window), lambda x: stock(x, *window[:3]), x)


def test_a_stems_pooling(emulated_training):
    check_pooling("cpu", Window((3, 3), (2, 2), (1, 1), True), (2, 16, 9, 8), BRAIN)


@pytest.mark.parametrize("dtype", [BRAIN, SINGLE, DOUBLE], ids=str)
def test_pooling_of_any_size(dtype, training_device, seed):
    choose = random.Random(f"{seed} {dtype}").choice
    torch.manual_seed(seed)
    for is_max in (True, False) * 2:
        taps, stride = ((choose([1, 2, 3, 5]), choose([2, 3, 4])) for _ in range(2))
        padding = tuple(choose(range(each // 2 + 1)) for each in taps)
        window = Window(taps, stride, padding, is_max, 1 if is_max else 1 / (taps[0] * taps[1]))
        check_pooling(
            training_device, window, (choose([1, 3]), choose([3, 8, 72]), 9, choose([5, 40])), dtype
        )


@pytest.mark.parametrize("factors", [(2, 2), (1, 4)], ids=str)
def test_upsampling(factors, training_device):
    x = torch.randn(2, 12, 5, 7, device=training_device)
    check_layer(Upsampling(factors, x.dtype), lambda x: F.interpolate(x, scale_factor=factors), x)


@pytest.mark.parametrize(
    "capability", [75, *(pytest.param(each, marks=pytest.mark.long) for each in (80, 90, 120))]
)
def test_the_kernels_compile(capability):
    tensor, images = TensorSpec((2, 50, 24), "bfloat16"), TensorSpec((2, 8, 8, 24), "float16")
    norm = tensor, 4, 1e-5, Term("gelu", (0,), 0, 0), tensor.dtype, tensor.dtype.accumulator, False
    steps = (
        norms.forward(EmulatedGpu(), NormForward(*norm, True, 0.1, (0, 0))),
        norms.backward(EmulatedGpu(), NormBackward(*norm, True, True, True, False, 24, 24, 50)),
        windows.prepare(Windows(images, images, Window((3, 3), (1, 1), (1, 1), True), False)),
    )
    for source in {launch.source for step in steps for launch in step.launches}:
        assert compiler.compile_cubin(source, compiler.architecture_of(capability))[1:4] == b"ELF"
