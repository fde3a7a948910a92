"""Each rewrite, pinned, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch

import convengine as ce
from convengine.backend import Operands
from convengine.ir.epilogue import Epilogue
from convengine.ir.notation import parse_problem
from convengine.ir.tensor import Layout, TensorSpec
from convengine.rewrites import REWRITES
from convengine.runtimes import Elementwise, runtime_for
from tests.fakes import Algorithm, Anything, FakeBackend, plain
from tests.support import ACTIVATIONS, CALL_ACTIVATIONS, Case, engine

GEOMETRIES = [
    "conv x=3x4x13x7 w=6x2x3x2 stride=2x1 padding=2:1x0:1 dilation=1x2 groups=2",
    "conv bfloat16 x=2x8x23 w=8x8x2 stride=5 padding=1 channels_last",
    "deconv x=3x4x5x7 w=4x3x2x3 stride=3x2 padding=1:0x2 output_padding=2x1 channels_last",
    "deconv float16 x=2x2x9 w=2x3x2 dilation=3 output_padding=2",
]
# For the rewrites that are offered only where they could pay.
FAMILIES = [
    "conv x=2x3x13x15 w=8x3x7x5 stride=2 padding=3x1:2",
    "conv bfloat16 x=2x3x9x8 w=8x3x4x4 stride=4 channels_last",
    "conv x=1x12x4x5x6 w=4x12x2x3x3 stride=1x2x1 padding=1 channels_last",
    "conv float16 x=2x16x9x10 w=24x2x3x3 padding=3x1 dilation=3x2 groups=8 channels_last",
    "deconv x=2x10x4x5 w=10x9x4x2 stride=2 padding=1x0 channels_last",
    "conv bfloat16 x=2x4x30x33 w=4x1x17x16 padding=8x9:3 groups=4 channels_last",
    "deconv x=2x5x3x7 w=5x3x2x12 stride=2x4 padding=0x4:8 channels_last",
    "conv x=2x4x3x6x5 w=6x2x3x2x3 padding=0x1x1 stride=1x2x1 groups=2",
    "deconv x=3x4x500 w=4x3x200 padding=20:90 groups=2",
    "deconv x=2x18x11 w=18x1x32 stride=8",
    "conv x=2x5x9x8 w=6x5x3x5 stride=2 padding=1x3:0",
]
VARIANTS = [
    ("", ""),
    ("_backward_data", "prepacked"),
    ("_backward_filter", ""),
    ("", "bias side_input side_input_scale=0.5 activation=silu prepacked"),
]
LINES = [
    line.replace(" ", f"{suffix} ", 1) + f" {extra}"
    for line in GEOMETRIES + FAMILIES
    for suffix, extra in VARIANTS
]


@pytest.mark.parametrize("line", LINES)
def test_every_rewrite_candidate_matches_pytorch(line, device):
    case, checked = Case(line, device), set()
    for rewrite in REWRITES:
        is_family = LINES.index(line) >= len(GEOMETRIES) * len(VARIANTS)
        for candidate in rewrite.candidates(case.problem)[
            : 1 if is_family and rewrite.name == "split" else None
        ]:
            try:
                rewrite.lower(case.problem, candidate)
            except ce.UnsupportedError:
                continue
            pinned = engine(
                [Anything()], backends=["anything"], selection="heuristic", pin={line: str(candidate)}
            )
            assert case.plan(pinned).name.partition(" > ")[0] == str(candidate)
            case.run_and_check(pinned)
            checked.add(rewrite.name)
    assert checked >= {"split", "layout"}


def test_each_rewrite_has_cases_in_every_pass_that_it_serves():
    problems = [parse_problem(line) for line in (*LINES, f"{GEOMETRIES[0]} x_scale", f"{GEOMETRIES[0]} int8")]
    problems.append(parse_problem(f"{FAMILIES[0]} int8", "cuda"))
    kinds = {r.name: {problem.kind.result for problem in problems if r.candidates(problem)} for r in REWRITES}
    partial = {name: {"y"} for name in ("unfuse", "prologue", "dequantize", "pad_channels")} | {
        name: {"x", "y"} for name in ("flip", "depth_to_space", "overlap_add")
    }
    assert kinds == dict.fromkeys(kinds, {"x", "w", "y"}) | partial  # noqa: RUF024


def test_rewrites_bring_any_problem_to_a_backend_that_takes_very_little():
    def takes(problem):
        dense = all(spec.has_layout(Layout.ROW_MAJOR) for spec in problem.tensors.values())
        unpadded = not any(map(any, problem.padding))
        return dense and unpadded and plain(problem) and problem.dtype == "float32" and len(problem.axes) == 2

    fussy = engine([FakeBackend(only=Algorithm(takes=takes))], backends=["fake"])
    case = Case("conv bfloat16 x=2x4x9 w=4x4x3 padding=2:0 bias activation=relu channels_last prepacked")
    assert case.plan(fussy).rewrites == ("as_2d", "widen", "unfuse", "pad", "layout(to=row_major)")
    case.run_and_check(fussy)


def test_float16_sums_may_overflow_before_their_scale(device):
    x = torch.full((1, 64, 4, 4), 50, dtype=torch.float16, device=device)
    assert (engine().conv(x, x, conv_scale=2**-10) == 2500).all()


SHAPES = [(2, 3, 5, 7), (2, 72, 9, 17), (1, 64, 16, 16), (2, 130, 3, 5, 7)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("bfloat16",) * 2, ("float32", "float16"), ("float64",) * 2]
)
def test_the_runtimes_elementwise_step_between_all_layouts(shape, dtypes, device):
    runtime, generator = runtime_for(device), torch.Generator().manual_seed(0)

    def tensor(layout, dtype, shape=shape):
        spec = TensorSpec(shape, dtype, device, layout.strides(shape))
        array = torch.empty_strided(shape, spec.strides, dtype=getattr(torch, dtype), device=device)
        return spec, array.copy_(3 * torch.randn(shape, generator=generator))

    activations = itertools.cycle(CALL_ACTIVATIONS[SHAPES.index(shape) :: 4])
    for source_layout in Layout:
        for result_layout in Layout:
            specs, arrays = zip(
                tensor(result_layout, dtypes[1]),
                tensor(source_layout, dtypes[0]),
                tensor(Layout.ROW_MAJOR, "float32", shape[1:2]),
                tensor(source_layout, dtypes[1]),
                strict=True,
            )
            result, source, bias, side_input = arrays
            epilogue = Epilogue(specs[2], specs[3], 0.5, -2.0, next(activations), 0.3, 0.6)
            sums = 0.5 * source.double() - 2 * side_input.double() + bias.reshape(-1, *[1] * (len(shape) - 2))
            for step, expected in (
                (Elementwise(specs[0], specs[1]), source),
                (Elementwise(specs[0], None), 0 * source),
                (Elementwise(specs[0], specs[1], epilogue), ACTIVATIONS[epilogue.activation](sums, 0.3, 0.6)),
            ):
                with runtime.activate():
                    y, x, *rest = (array.data_ptr() for array in arrays)
                    runtime.build(step)(Operands(x, 0, y, *rest), 0, 0)
                bound = 4 * torch.finfo(result.dtype).eps
                np.testing.assert_allclose(result.double().cpu(), expected.double().cpu(), bound, 8 * bound)
