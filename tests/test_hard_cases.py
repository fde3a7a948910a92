"""Problems on which libraries have crashed, lied or run out of memory. The benchmark has the slow ones."""

import pytest
import torch

import convengine as ce
from convengine.ir.notation import parse_problem
from tests.support import BACKENDS, Case, arguments_of, assert_no_candidate_fails, engine, passes, truth

CASES = {
    "one channel, so both layouts": "conv x=1x1x100x100 w=64x1x3x3 padding=1 channels_last",
    "a strided 1x1 on few channels": "conv x=32x4x32x32 w=8x4x1x1 stride=2 channels_last",
    "only padding is read": "conv x=4x64x1x1 w=1x64x125x1 stride=2 padding=63 channels_last",
    "padding past the filter": "conv x=5x2x11x14 w=3x2x3x3 padding=4",
    "stride past the filter": "conv x=1x105x14x14 w=1x105x1x1 stride=14",
    "groups with a long filter": "conv x=1x16x128 w=16x8x21 groups=2",
    "strided depthwise": "conv x=1x24x6x6 w=24x1x3x3 stride=2 padding=1 groups=24",
    "a depthwise multiplier": "conv x=1x2x9x11 w=32x1x3x3 groups=2",
    "output padding under dilation": "deconv x=1x1x8x8 w=1x3x2x2 padding=3 dilation=2 output_padding=1",
    "one-sided cropping": "deconv x=1x2x3x3 w=2x1x3x3 stride=2 padding=0:1 output_padding=1",
    "long sums of halves": "deconv float16 x=6x7x15x23 w=7x3x15x18 padding=2",
    "the filter is the input": "conv bfloat16 x=1x1x2x2 w=1x1x2x2",
    "batch 1251": "conv float16 x=1251x8x8 w=8x8x3",
    "313 channels in 3-D": "conv bfloat16 x=2x313x12x14x4 w=96x313x3x3x3 stride=3 channels_last",
    "sliced": "conv x=3x3x6x6/432,144,24,2 w=3x3x2x2/48,16,8,2",
    "misaligned": "conv float16 x=2x8x12x12@2 w=16x8x3x3@2 y=2x16x12x12@2 padding=1",
    "taps that meet only padding": "conv bfloat16 x=2x8x1x14 w=16x8x3x4 stride=2 padding=4x2:3 dilation=3x1",
    "a filter past the input": "conv bfloat16 x=1x2x17x1 w=5x2x9x5 stride=3x5 padding=3:1x4 channels_last",
    "a cropped 3-D deconv": "deconv bfloat16 x=1x4x2x2x7 w=4x1x2x4x3 padding=1x0x1 groups=4 channels_last",
    "a 1x1 strided on one axis": "conv x=1x7x17x5 w=12x7x1x1 stride=1x5",
    "causal depthwise": "conv x=2x16x1x20 w=16x1x1x7 padding=0x3:0 groups=16",
    "a stride past the row": "conv bfloat16 x=2x1x3x2 w=16x1x1x2 stride=1x3",
    "a window of one column": "conv bfloat16 x=3x24x4x1/cl w=9x24x1x1/cl y=3x9x4x1/180,1,36,36",
    "3-D windows": "conv bfloat16 x=3x24x7x5x1/1600,1,200,32,32 w=9x24x2x1x1/cl y=3x9x6x5x1/1080,1,180,36,36",
    "windows with gaps on every axis": "conv float16 x=2x16x4x3/500,25,5,1 w=8x16x3x1 y=2x8x2x3/135,15,5,1",
}
FUSED_LAYERS = "conv x=1x8x1x1 w=8x8x1x1", "deconv x=1x8x1x1 w=8x8x1x1", "conv x=2x8x6x6 w=8x1x3x3 groups=8"
SCALARS = "conv_scale=-0.75", "side_input side_input_scale=1.5", "bias activation=elu alpha=0.3"
HUGE = {
    "one sample past 2^31": "conv float16 x=1x514x2048x2048 w=1x514x3x3 padding=1",
    "a batch just past 2^31": "conv bfloat16 x=64x128x513x513 w=128x128x3x3 stride=2",
    "a scaling of 2 GiB": "deconv float16 x=1024x1x1024x1024 w=1x1x1x1",
}
HUGE_FAMILIES = {
    "a dense 3x3 past 2^31": "conv bfloat16 x=17x32x2048x2048 w=32x32x3x3 padding=1",
    "depthwise past 2^31": "conv bfloat16 x=17x32x2048x2048 w=32x1x3x3 padding=1 groups=32",
}
SLOW = "only padding is read, conv_backward_data", "313 channels in 3-D, conv_backward_data"


def in_all_passes(cases):
    return [
        pytest.param(
            each, id=(label := f"{name}, {each.split()[0]}"), marks=[pytest.mark.long] * (label in SLOW)
        )
        for name, line in cases.items()
        for each in passes(line)
    ]


@pytest.mark.parametrize("line", in_all_passes(CASES))
@pytest.mark.sampled(2)
def test_every_candidate_and_the_winner_match_float64(line, device):
    case = Case(line, device)
    assert sum(assert_no_candidate_fails(backend, case.problem) for backend in BACKENDS[device])
    case.run_and_check(engine(tuning_budget=0.2))


@pytest.mark.parametrize("scalar", SCALARS)
@pytest.mark.parametrize("layer", FUSED_LAYERS)
def test_no_candidate_of_the_vendor_ignores_a_scalar(layer, scalar, device):
    problem = parse_problem(f"{layer} bfloat16 channels_last {scalar}", device)
    assert assert_no_candidate_fails(BACKENDS[device][0], problem)


@pytest.mark.parametrize("w", ["w=24x24x3x3", "w=24x8x3x3 groups=3"])
def test_no_fused_candidate_mistakes_the_layout_when_the_result_has_one_place(w, device):
    problem = parse_problem(f"conv float16 x=2x24x3x3 {w} bias activation=relu", device)
    assert assert_no_candidate_fails(BACKENDS[device][0], problem)


def test_an_empty_grouped_batch_gives_empty_results_and_a_zero_gradient(device):
    lines = passes("conv x=0x6x7x7 w=4x3x3x3 padding=1 groups=2")
    y, dx, dw = (Case(line, device).run(engine()) for line in lines)
    assert (y.shape, dx.shape, dw.shape, dw.any()) == ((0, 4, 7, 7), (0, 6, 7, 7), (4, 3, 3, 3), False)


def resized(line, device, x, w=None):
    words = {"x": x} | ({"w": w} if w else {})
    dropped = {*words, "groups"} if w else words
    kept = [word for word in line.split() if word.partition("=")[0] not in dropped]
    return parse_problem(" ".join(kept + [f"{k}={'x'.join(map(str, v))}" for k, v in words.items()]), device)


def corners_of_the_first_and_last_sample(line, problem, tensors):
    """Each with its float64 value, from a problem that is 9 positions on a side."""
    small = resized(line, problem.device, (1, problem.x.shape[1], 9, 9))
    for end in (lambda count: slice(count), lambda count: slice(-count, None)):
        cut = {
            role: t if role == "w" else t[end(1), :, *map(end, small.tensors[role].shape[2:])]
            for role, t in tensors.items()
        }
        result = cut.pop(problem.kind.result)
        yield (each[..., end(2), end(2)] for each in (result, truth(small, cut)[0]))


def first_and_last_filters(line, problem, tensors):
    """Each with its float64 value, summed over all samples."""
    batch, _, *extents = problem.x.shape
    small = resized(line, problem.device, (min(batch, 16), 1, *extents), (1, 1, *problem.w.shape[2:]))
    for channel in {0, -1} if problem.w.size > 1 else {0}:
        x, dy = (tensors[role][:, channel, None].split(16) for role in "xy")
        parts = (truth(small, {"x": a, "y": b}, problem.device)[0] for a, b in zip(x, dy, strict=True))
        yield tensors["w"][channel, channel], sum(parts)[0, 0]


def huge_tensors(problem, device):
    """The two inputs, the result full of NaNs, and all three by role."""
    torch.manual_seed(0)
    tensors = {
        role: torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=device)
        for role, spec in problem.tensors.items()
    }
    first, second = (tensors[role] for role in problem.kind.inputs)
    first.normal_()
    second.normal_(std=max(problem.terms**-0.5, 2**-8))
    out = tensors[problem.kind.result].fill_(float("nan"))
    return first, second, out, tensors


@pytest.mark.huge
@pytest.mark.parametrize("line", in_all_passes(HUGE))
def test_huge_problems_are_right_at_both_ends_and_within_the_limit(line, device):
    problem, own = parse_problem(line, device), engine()
    first, second, out, tensors = huge_tensors(problem, device)
    plan = own.plan(problem.kind, first, second, out=out, **arguments_of(problem))
    assert plan.backend != "reference"
    assert plan.workspace_bytes <= own.config.workspace_limit
    plan(
        first, second, out=out, workspace=torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=device)
    )
    assert_right_at_both_ends(line, problem, tensors)


@pytest.mark.huge
@pytest.mark.parametrize("line", in_all_passes(HUGE | HUGE_FAMILIES))
def test_a_kernel_that_a_huge_size_borrows_is_right_at_both_ends(line, device):
    problem = parse_problem(line, device)
    if device != "cpu" and problem.kind.result == "w":
        pytest.skip("our CUDA kernels of any size have no backward-filter")
    own = engine(backends=[BACKENDS[device][1]], exclude=["nvrtc:mma*", "nvrtc:direct*"])
    for each in (resized(line, device, (2, problem.x.shape[1], 33, 33)), problem):
        first, second, out, tensors = huge_tensors(each, device)
        arguments = arguments_of(each)
        getattr(own, each.kind)(first, second, out=out, **arguments)
    positions = problem.result.size // problem.result.shape[1]
    borrows = device == "cpu" or positions < 2**30  # From there on, our CUDA kernels of any size decline.
    assert (own.stats().tunings, own.stats().borrowings) == (1, borrows)
    assert_right_at_both_ends(line, problem, tensors)


def assert_right_at_both_ends(line, problem, tensors):
    out = tensors[problem.kind.result]
    assert out.max().isfinite()  # It is not if any element was left out.
    ends = first_and_last_filters if problem.kind.result == "w" else corners_of_the_first_and_last_sample
    bound = ce.testing.tolerance(problem.dtype, "standard", problem.terms) * float(max(out.max(), -out.min()))
    for found, expected in ends(line, problem, tensors):
        assert (found.cpu().double() - expected.cpu()).abs().max() <= bound
