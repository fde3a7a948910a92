"""What the six passes mean, through the public interface."""

import inspect
import re
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convengine as ce
from convengine.ir.problem import Kind
from tests.support import Case, assert_conv, engine, normal

LINES = [str(p) for p in ce.testing.problems("cuda:0") if min(p.x.strides) > 0 < min(p.y.strides)]


def tensors(device, *shapes):
    return [torch.from_numpy(normal(*shape, seed=seed)).to(device) for seed, shape in enumerate(shapes)]


def assert_close(result, expected):
    assert result.shape == expected.shape
    assert (result - expected).abs().max() <= 5e-5 * expected.abs().max()


@pytest.mark.parametrize("line", LINES[::2])
def test_the_tuned_winner_matches_pytorch(line, device):
    Case(line, device).run_and_check(engine())


def test_the_functions_are_the_default_engines_methods():
    x, w = normal(1, 2, 5, 5), normal(3, 2, 3, 3)
    assert_conv(ce.conv(x, w, padding=1), x, w, padding=1)
    assert ce.default_engine().stats().tunings == 1
    for kind in Kind:
        assert inspect.signature(getattr(ce, kind)) == inspect.signature(getattr(ce.default_engine(), kind))


@pytest.mark.parametrize(
    ("extent", "taps", "stride", "dilation", "ends"),
    [
        (7, 3, 1, 1, (1, 1)),
        (8, 4, 1, 1, (1, 2)),
        (8, 3, 2, 1, (0, 1)),
        (7, 3, 2, 2, (2, 2)),
        (8, 1, 3, 1, (0, 0)),
    ],
)
def test_same_padding_puts_the_odd_element_after(extent, taps, stride, dilation, ends, device):
    x, w = tensors(device, (2, 3, extent), (4, 3, taps))
    y = ce.conv(x, w, stride=stride, dilation=dilation, padding="same")
    assert y.shape[2] == -(-extent // stride)
    assert_conv(y, F.pad(x, ends), w, stride=stride, dilation=dilation)


@pytest.mark.parametrize(
    ("taps", "stride", "ends"), [(3, 2, (0, 1)), (4, 2, (1, 1)), (4, 1, (1, 2)), (1, 3, (0, -2))]
)
def test_same_padding_makes_a_deconv_stride_times_longer(taps, stride, ends, device):
    x, w = tensors(device, (2, 3, 5), (3, 4, taps))
    whole = F.conv_transpose1d(x.double(), w.double(), stride=stride)
    assert_close(ce.deconv(x, w, stride=stride, padding="same"), F.pad(whole, (-ends[0], -ends[1])))


@pytest.mark.parametrize("kind", ["conv", "deconv"])
@pytest.mark.parametrize(
    "names", [("NHWC", "HWIO", "NHWC"), ("CWHN", "OHWI", "HNCW"), ("NCHW", "IOHW", "NHWC")]
)
def test_dimension_numbers_name_the_axes_of_all_passes(kind, names, device):
    ours = "NCHW", "IOHW" if kind == "deconv" else "OIHW", "NCHW"
    geometry = {"stride": (2, 1), "padding": (1, 0), "groups": 2}
    x, w = (t.double().requires_grad_() for t in tensors(device, (2, 4, 7, 6), (4, 2, 3, 2)))
    y = (F.conv_transpose2d if kind == "deconv" else F.conv2d)(x, w, **geometry)
    (dy,) = tensors(device, y.shape)
    dx, dw = torch.autograd.grad(y, (x, w), dy.double())

    def named(tensor, index):
        return torch.einsum(f"{ours[index]}->{names[index]}", tensor.detach()).float().contiguous()

    x, w, dy, geometry = named(x, 0), named(w, 1), named(dy, 2), geometry | {"dimension_numbers": names}
    for result, expected in (
        (getattr(ce, kind)(x, w, **geometry), named(y, 2)),
        (getattr(ce, kind)(x, ce.default_engine().prepack(w), **geometry), named(y, 2)),
        (getattr(ce, f"{kind}_backward_data")(dy, w, x_shape=x.shape, **geometry), named(dx, 0)),
        (getattr(ce, f"{kind}_backward_filter")(x, dy, w_shape=w.shape, **geometry), named(dw, 1)),
    ):
        assert result.is_contiguous()
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("view", "channels_last"),
    [
        (lambda a: a, False),
        (lambda a: a.transpose(0, 3, 1, 2), True),
        (lambda a: a.transpose(0, 3, 1, 2)[:, ::-2, 1:], True),
        (lambda a: a.transpose(0, 3, 1, 2)[:, :1], False),
        (lambda a: np.broadcast_to(a[:, :1], a.shape), False),
        (lambda a: np.broadcast_to(a[:, :, :1, :1].copy(), a.shape), True),
    ],
)
def test_the_results_layout_follows_the_first_operand(view, channels_last):
    x = view(normal(2, 6, 6, 6))
    w = normal(4, x.shape[1], 3, 3)
    y = ce.conv(x, w)
    assert (y.transpose(0, 2, 3, 1) if channels_last else y).flags.c_contiguous
    assert_conv(y, x, w)


def test_empty_problems_need_no_backend(device):
    x, w, bias = tensors(device, (0, 6, 7, 7), (4, 3, 3, 3), (4,))
    y = ce.conv(x, w, bias, groups=2)
    assert y.shape == (0, 4, 5, 5)
    assert ce.conv_backward_data(y, w, x_shape=x.shape, groups=2).shape == x.shape
    dw = ce.conv_backward_filter(x, y, w_shape=w.shape, groups=2, out=torch.ones_like(w))
    assert not dw.any()
    x, w = tensors(device, (2, 0, 5), (4, 0, 3))
    assert torch.equal(ce.conv(x, w, bias, activation="relu"), bias.relu()[:, None].expand(2, 4, 3))
    assert ce.default_engine().stats().tunings == 0


def test_out_may_be_the_side_input_and_it_is_added_once(device):
    x, w, side_input = tensors(device, (2, 8, 6, 6), (8, 8, 3, 3), (2, 8, 4, 4))
    expected = F.conv2d(x.double(), w.double()) + 2 * side_input
    plan = engine().plan("conv", x, w, side_input=side_input, side_input_scale=2)
    for call in (lambda **k: ce.conv(x, w, side_input_scale=2, **k),) * 2 + (lambda **k: plan(x, w, **k),):
        out = side_input.clone()
        assert call(side_input=out, out=out) is out
        assert_close(out, expected)


def test_out_may_interleave_with_an_input_and_its_gaps_are_kept(device):
    memory, w = tensors(device, (2, 6, 6, 12), (4, 4, 3, 3))
    before, channels = memory.clone(), memory.permute(0, 3, 1, 2)
    ce.conv(channels[:, :4], w, padding=1, out=channels[:, 4:8])
    assert_conv(channels[:, 4:8], channels[:, :4], w, padding=1)
    assert torch.equal(memory[..., :4], before[..., :4])
    assert torch.equal(memory[..., 8:], before[..., 8:])


def test_weights_may_change_between_calls_but_prepack_is_a_snapshot(device):
    x, w = tensors(device, (1, 16, 8, 8), (16, 16, 3, 3))
    own, original = engine(), w.clone()
    packed = own.prepack(w)
    own.conv(x, w)
    w.mul_(2)
    assert_conv(own.conv(x, w), x, w)
    for _ in range(2):
        assert_conv(own.conv(x, packed), x, original)
    other = own.prepack(w)
    assert_conv(own.conv(x, other), x, w)
    assert_conv(engine(backends=["reference"]).conv(x, packed), x, original)


def packed_for_many_shapes(**fields):
    """How many copies of the weights are made, and each shape's kernel."""
    own = engine(cache={"key": "filter"}, **fields)
    packed, names = own.prepack(normal(32, 32, 3, 3)), []
    for x in (normal(1, 32, extent, 20) for extent in range(20, 30)):
        own.conv(x, packed)
        names.append(own.plan("conv", x, packed).name)
    return len(packed._copies), names


def test_plans_for_many_shapes_share_one_packed_copy():
    assert packed_for_many_shapes(exclude=["simd:winograd*"])[0] <= 2


def test_winograd_packs_one_copy_for_each_size_of_tile():
    count, names = packed_for_many_shapes(backends=["simd"], selection="heuristic", exclude=["simd:direct*"])
    assert all(name.startswith("simd:winograd") for name in names)
    sizes = {tuple(re.findall(r"(?:vectors|rows|columns)=\d+", name)) for name in names}
    assert count == len(sizes) < len(names)


def test_a_plan_from_specs_runs_in_the_callers_workspace_and_never_tunes(device):
    def refuse(nbytes, device, stream):
        raise MemoryError

    x, w, bias = tensors(device, (2, 8, 9, 9), (16, 8, 3, 3), (16,))
    specs = [ce.TensorSpec(t.shape, t.dtype, device) for t in (x, w, bias)]
    own = engine()
    plan = own.plan("conv", *specs, stride=2)
    plan._allocator = refuse
    own.close()
    memory = torch.full((plan.workspace_bytes + 11,), 7, dtype=torch.uint8, device=device)
    assert_conv(plan(x, w, bias=bias, workspace=memory[3:-8]), x, w, bias=bias.double(), stride=2)
    assert (memory[:3] == 7).all()
    assert (memory[-8:] == 7).all()
    assert own.stats().tunings == 1
    with pytest.raises(ce.ConvEngineError, match="closed"):
        own.conv(x, w)


def test_a_plan_copies_arrays_of_other_layouts(device):
    x, w = tensors(device, (2, 8, 9, 9), (16, 8, 3, 3))
    plan = engine().plan("conv", x, w)
    other = x.contiguous(memory_format=torch.channels_last)
    shifted = torch.empty(w.numel() + 1, device=device)[1:].view_as(w).copy_(w)
    y = plan(other, shifted)
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_conv(y, x, w)


def test_a_plan_keeps_its_arguments_when_the_caller_changes_their_lists():
    x, w, padding = normal(1, 2, 6, 6), normal(2, 2, 3, 3), [1, 0]
    plan = engine(selection="heuristic").plan("conv", x, w, padding=padding)
    padding.reverse()
    assert_conv(plan(x, w), x, w, padding=(1, 0))


@pytest.mark.parametrize("pin", ["onednn:*", "unfuse"])
def test_a_warm_call_allocates_only_its_result_and_scratch(pin):
    x, w, bias = normal(4, 32, 64, 64), normal(32, 32, 3, 3), normal(32)
    own = engine(pin={"conv x=4x32x64x64 w=32x32x3x3 bias activation=relu": pin})
    plan = own.plan("conv", x, w, bias, activation="relu")
    own.conv(x, w, bias, activation="relu")
    tracemalloc.start()
    y = own.conv(x, w, bias, activation="relu")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    blocks = 5 * 32 * 1024 if pin == "unfuse" else 0  # The epilogue's own, of one size whatever the problem.
    assert peak <= y.nbytes + plan.workspace_bytes + blocks + 8192
