"""What a captured graph computes: each operation that graphs take, and code that aliases and writes."""

import copy
import math

import pytest
import sympy
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._sympy import functions

import convengine.torch as cet
from convengine.torch.capture import fakes
from tests.torch_models import (
    Block,
    close,
    left_to_pytorch,
    steps_of,
    visits_of,
)

pytestmark = pytest.mark.usefixtures("quick_torch")

# Each list is one model's results, since Dynamo takes its time over every model.
W, B, MATRIX = torch.randn(4), torch.randn(4), torch.randn(5, 4)
TAKEN = {
    "activations": lambda y: [
        *(
            f(y)
            for f in (F.relu, F.relu6, torch.sigmoid, torch.tanh, F.silu, F.hardswish, F.hardsigmoid, F.mish)
        ),
        F.leaky_relu(y, 0.3),
        F.elu(y, 2.0),
        F.gelu(y),
        F.gelu(y, approximate="tanh"),
        F.hardtanh(y, -0.1, 0.3),
        y.clamp(min=0),
        y.clip(0, 6),
        torch.clamp(y, max=0.2),
        F.glu(y, 1),
        F.relu(y * 2, True),
        (y * 3).sigmoid_(),
    ],
    "arithmetic": lambda y: [
        1 - y,
        torch.add(y, y.sin(), alpha=3),
        2 / (y.abs() + 1),
        -y.cos(),
        y**2,
        y.abs() ** 0.5,
        y.abs().pow(1.5),
        (y.square() + 1).rsqrt(),
        (y.exp() + 1).log(),
        y.erf(),
        torch.maximum(y, y.mean(1, keepdim=True)),
        y * y.mean((2, 3), True).expand_as(y),
        y.exp().reciprocal(),
        F.dropout(y, 0.5, False) * 2,
    ],
    "reductions": lambda y: [
        y.mean(),
        y.sum((2, 3)),
        y.amax(1, True),
        torch.amin(y, dim=-1),
        y.norm(2, 1),
        F.normalize(y),
        y.softmax(1),
        F.log_softmax(y, dim=-1),
        F.group_norm(y, 2),
        F.instance_norm(y),
        F.layer_norm(y.movedim(1, -1), (4,)),
    ],
    "pools": lambda y: [
        F.max_pool2d(y, 3, 2, 1, ceil_mode=True),
        F.max_pool2d(y, (2, 3), dilation=2),
        F.avg_pool2d(y, 3, 2, 1),
        F.avg_pool2d(y, 3, 2, 1, True, False),
        F.avg_pool2d(y, 2, ceil_mode=True),
        F.adaptive_avg_pool2d(y, (None, 3)),
        F.adaptive_max_pool2d(y, 1),
        F.max_pool1d(y.flatten(2), 3),
        F.avg_pool3d(y[:, None], 2),
    ],
    "resampling": lambda y: [
        F.interpolate(y, scale_factor=2),
        F.interpolate(y, scale_factor=3.0, mode="bilinear"),
        F.interpolate(y, (46, 46)),  # From 14, float32 puts the 23rd pixel below 7.
        F.interpolate(y, (5, 19), mode="bilinear", align_corners=True),
        F.interpolate(y[..., ::2], y.shape[2:], mode="bilinear"),
        *(F.pad(y, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate", "circular")),
        F.pad(y, (-1, 2, 0, 0, 1, 1), value=2.0),
        F.pad(y, (0, -y.shape[3] % 4)),
        F.pixel_shuffle(y, 2),
        F.channel_shuffle(y, 2),
    ],
    "views": lambda y: [
        each * 2
        for each in (
            y.permute(0, 2, 3, 1),
            y.transpose(1, -1).contiguous(),
            y.flatten(1),
            y.reshape(y.size(0), 2, -1),
            y[:, 1],
            y[..., None, 1:-1],
            y[-1, :, ::2, -3:],
            *y.chunk(2, 1),
            *y.split([1, 3], dim=1),
            torch.cat([y, y[:, :1]], 1),
            y.unflatten(1, (2, 2)).clone(),
        )
    ],
}


@torch.no_grad()
@pytest.mark.parametrize("family", TAKEN)
@pytest.mark.sampled(2)
def test_graphs_take_an_operation_with_pytorchs_values_and_strides(family):
    model = Block(lambda m, x: TAKEN[family](m.conv(x)))
    frozen = cet.freeze(model, torch.randn(2, 4, 14, 14))
    with torch.compiler.set_stance("fail_on_recompile" if family != "pools" else "default"):
        for shape in ((2, 4, 14, 14), (3, 4, 18, 22)):
            x = torch.randn(shape)
            assert_close(frozen(x), model(x), rtol=1e-4, atol=1e-4, check_stride=True)
            assert not left_to_pytorch(visits_of(frozen))


def test_what_graphs_lack_stays_with_pytorch_between_two_runs():
    def body(m, x):
        y = m.conv(x)
        parts = (
            F.interpolate(y, scale_factor=1.5),
            F.interpolate(y, scale_factor=2, mode="bicubic"),
            y[:, [0, 2]],
            torch.div(y, 0.5, rounding_mode="floor"),
            F.avg_pool2d(y, 2, divisor_override=3),
            y.clamp(1, -1),
            F.max_pool2d(y, 2, return_indices=True)[0],
            y / x.shape[2],
            y.view(torch.int32).float(),
            y.movedim((1, 2), (2, 3)),
            y.sum().transpose(0, -1),
        )
        return m.conv(y.cumsum(1)), parts

    model, x = Block(body), torch.randn(2, 4, 6, 6)
    frozen = cet.freeze(model, x)
    close(frozen(x), model(x))
    assert {"interpolate", "div", "avg_pool2d", "cumsum"} <= left_to_pytorch(visits_of(frozen))
    assert sum(each.startswith("conv") for each in steps_of(visits_of(frozen))) == 2


def used_twice(m, x):
    y = m.conv(x)
    return m.norm(y).relu() + y


def changes_its_input_meanwhile(m, x):
    y = m.conv(x)
    x.mul_(2)
    return y + x


def sums_into_an_alias(m, x):
    scores = total = x.clone()
    total += m.conv(x)
    return scores


def writes_under_a_view(m, x):
    y = m.conv(x)
    part = y[:, :2]
    y.relu_()
    return part * 1, m.conv(y)


def writes_through_views(m, x):
    y = m.conv(x)
    before = y * 2
    y[:, 1].zero_()
    y[:, :2].sigmoid_()
    y.view(-1)[:3] = 7
    y.contiguous().add_(1)
    return before, m.conv(y), y


def writes_through_dropout(m, x):
    y = m.conv(x)
    F.dropout(y, 0.5, m.training).mul_(3)
    return y


def accumulates_in_a_new_tensor(m, x):
    total = torch.zeros(1, 4, 1, 1)
    total += m.conv(x).mean((0, 2, 3), keepdim=True)
    mask = torch.ones(4, 1, 1)
    mask[0] = 0
    return total, m.conv(x) * mask, torch.ones(3)


def keeps_state(m, x):
    m.kept[:] = [m.conv(x + m.state)]
    m.state = m.kept[-1].mean((0, 2, 3), keepdim=True)
    return m.kept[-1]


def writes_its_weights(m, x):
    y = m.conv(x)
    m.conv.weight.mul_(0.5)
    m.state += 1
    return y + m.conv(x) + m.state


def updates_statistics(m, x):
    y = m.conv(x)
    return m.norm(y), F.batch_norm(y, m.norm.running_mean, m.norm.running_var, training=True), m.norm(y + 1)


def reshapes_in_place(m, x):
    y = m.conv(x)
    return y.transpose_(1, 2).relu()


BODIES = [
    used_twice,
    changes_its_input_meanwhile,
    sums_into_an_alias,
    writes_under_a_view,
    writes_through_views,
    writes_through_dropout,
    accumulates_in_a_new_tensor,
    keeps_state,
    writes_its_weights,
    updates_statistics,
    reshapes_in_place,
    lambda m, x: m.conv(x) + torch.randn(4, 1, 1) * F.dropout(m.conv(x), 0.5, True),
    lambda m, x: F.elu(x.mean((2, 3), keepdim=True) + m.norm(m.conv(x)), alpha=2),
    lambda m, x: F.leaky_relu(torch.add(x, m.conv(x), alpha=3), 0.5).view(-1, x.shape[3]),
    lambda m, x: m.conv(x).view(len(x), -1) if x.sum() > -1e9 else x,
    lambda m, x: m.conv(x).view_as(x.flatten(1)) + m.conv(x).view(size=(len(x), -1)),
    lambda m, x: m.norm(m.conv(x)).as_strided((2, 3), (7, 1)),
]
# On a CPU, bfloat16 takes the way of a GPU: fused layers in place of graphs.
WAYS = [
    ("cpu", torch.float32),
    ("cpu", torch.bfloat16),
    pytest.param("cuda:0", torch.float32, marks=pytest.mark.gpu),
]


@torch.no_grad()
@pytest.mark.parametrize(("device", "dtype"), WAYS)
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.sampled(2)
def test_awkward_code_keeps_its_meaning_in_every_call(body, device, dtype):
    model = Block(body).to(device, dtype)
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype is torch.float32 else {"rtol": 0.03, "atol": 0.06}
    with torch.device(device):
        frozen = cet.freeze(model, torch.randn(2, 4, 5, 7, dtype=dtype))
        for seed, shape in enumerate([(2, 4, 5, 7)] * 4 + [(3, 4, 6, 9)]):
            x, results = torch.randn(shape, dtype=dtype), []
            for each in (frozen, model):
                torch.manual_seed(seed)
                y = each(given := x.clone())
                results.append(copy.deepcopy((y, given, each.kept, each.state_dict())))
                if isinstance(y, tuple):
                    y[-1].add_(1)  # What a caller does to a result must not last.
            assert_close(*results, **tolerance, check_stride=True)
    assert visits_of(frozen)


def test_without_graphs_a_layer_is_fused_with_its_norm_sum_and_activation():
    def body(m, x):
        y = F.hardtanh(m.conv(x) * m.norm.weight.view(-1, 1, 1) - 0.25, -0.1, 0.3)
        z = m.norm(m.conv(y))
        z += m.norm(m.up(F.max_pool2d(y, 3, 1, 1)))
        return F.hardsigmoid(m.conv(F.leaky_relu(z, 0.3, True))).view(-1, 6)

    model, x = Block(body), 4 * torch.randn(2, 4, 6, 6)
    model.up = nn.ConvTranspose2d(4, 4, 3, padding=1, groups=2).requires_grad_(False)
    expected = model(x)
    frozen = cet.freeze(model.bfloat16(), x := x.bfloat16())
    close(frozen(x).float(), expected, atol=0.01)
    (visit,) = visits_of(frozen)
    fused = [name.rpartition(" (")[0].split(" + ")[1:] for name in visit.folded.layers]
    assert fused == [
        ["mul", "sub", "hardtanh"],
        ["batch_norm", "add", "leaky_relu"],
        ["batch_norm"],
        ["hardsigmoid"],
    ]
    assert left_to_pytorch([visit]) == {"max_pool2d"}


def test_a_signal_filter_is_a_layer_of_its_own_that_does_not_split_the_graph_after_it():
    model = nn.Sequential(
        nn.Conv1d(1, 4, 3), nn.GroupNorm(2, 4), nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 3, groups=4)
    )
    frozen = cet.freeze(model, x := torch.randn(2, 1, 20))
    with torch.no_grad():
        close(frozen(x), model(x), check_stride=True)
    (visit,) = visits_of(frozen)
    assert (len(visit.folded.layers), len(visit.folded.runs)) == (2, 1)
    assert not any("copy" in step for step in steps_of([visit]))


def test_outputs_alias_what_they_alias_in_pytorch():
    def body(m, x):
        y = m.conv(x)
        return y, y[:, :2], y.clone(), x.flatten(1)

    x = torch.randn(2, 4, 5, 5)
    y, part, copied, flat = cet.freeze(Block(body), x)(x)
    y.zero_()
    assert (part.any(), copied.any(), flat.data_ptr()) == (False, True, x.data_ptr())


@pytest.mark.parametrize("round_up", [lambda n: math.ceil(n / 2), lambda n: math.ceil(n / 2) + n % 3])
@pytest.mark.sampled(2)
def test_padding_that_depends_on_the_input_leaves_extents_simple_only_if_they_are(round_up):
    def body(m, x):
        pads = [max(2 * round_up(extent) + 1 - extent, 0) for extent in x.shape[2:]]
        y = m.down(F.pad(x, (pads[1] // 2, pads[1] - pads[1] // 2, 0, pads[0])))
        return y.cumsum(0) + y.shape[2] + 100 * y.shape[3]

    model = Block(body)
    model.down = nn.Conv2d(4, 4, 3, 2).requires_grad_(False)
    frozen = cet.freeze(model, torch.randn(2, 4, 9, 8))
    for extents in ((10, 7), (11, 12), (5, 2**16 + 3)):
        close(frozen(x := torch.randn(2, 4, *extents)), model(x))
    h = sympy.Symbol("h", integer=True, positive=True)
    padded = h + functions.Max(0, 2 * functions.CeilToInt(functions.IntTrueDiv(h, 2)) + 1 - h)
    assert fakes._as_quotient(functions.FloorDiv(padded - 3, 2) + 1) == functions.FloorDiv(h - 1, 2) + 1
