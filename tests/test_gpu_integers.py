"""A GPU's kernels for quantized problems against exact sums, in the emulator and on a card."""

import ctypes
import random
from dataclasses import replace

import numpy as np
import pytest

from convengine.backend import Candidate, DType, Kernel, Layout
from convengine.ir.notation import parse_problem
from convengine.reference import ReferenceBackend
from convengine.rewrites.compose import compose
from convengine.rewrites.pad_channels import PadChannels
from convengine_cudnn import integers
from convengine_nvrtc import any_size, pipeline
from tests import emulator
from tests.quantized import QuantizedCase, quantized_lines
from tests.strategies import check_all
from tests.support import engine
from tests.test_any_size import Emulated, machine  # noqa: F401
from tests.test_nvrtc import needs_compiler, on_host, random_tilings
from tests.test_pipeline import units_of

PLAIN = "uint8 x_encoding=0.02:131 y_encoding=0.3:7 bias channels_last"
SIGNED = "int8 x_encoding=0.5:-3 y_encoding=0.01:-20 side_input side_input_encoding=0.03:-9 activation=silu"
RESIDUAL = (
    "uint8 y_encoding=0.1:3 sums_encoding=0.13:120 bias side_input side_input_encoding=0.08:9 channels_last"
)
TABLE = f"{RESIDUAL} x_encoding=0.1:255 table_encoding=0.07:99 activation=relu6"
LAST_TABLE = "uint8 x_encoding=0.1:9 sums_encoding=0.13:120 table_encoding=0.07:99 y_encoding=int8:0.061:5"
FLOATS = "uint8 x_encoding=0.1:9 bias side_input conv_scale=-1.5 side_input_scale=0.25 channels_last"

# Each has the tile and the splits that the emulator takes.
DENSE = {
    f"conv x=2x400x5x7 w=72x400x1x1 {RESIDUAL}": (64, 64, 4),
    f"conv x=2x24x5x9 w=136x24x3x3 padding=1 {TABLE}": (128, 96, 1),
    f"conv x=1x58x9x8 w=58x58x3x3 stride=2 padding=1 {FLOATS} activation=prelu": (64, 32, 2),
    f"conv x=2x3x9x15 w=21x3x7x7 stride=2 padding=3 {SIGNED}": (128, 32, 1),
    f"deconv x=1x40x4x5 w=40x20x3x4 stride=2x3 padding=1 output_padding=1 groups=2 {PLAIN}": (64, 32, 1),
    f"conv x=1x32x5x7 w=40x32x1x1 {LAST_TABLE} channels_last": (64, 64, 1),
}
NARROW = [
    f"conv x=1x16x4x5 w=16x1x3x3 padding=1 groups=16 {LAST_TABLE} channels_last",
    f"conv x=2x32x9x8 w=32x1x3x3 padding=1 groups=32 {TABLE} prepacked",
    f"conv x=1x70x13x16 w=70x1x5x5 stride=2 padding=2:1 groups=70 {SIGNED}",
    f"conv x=2x3x17x20 w=40x3x7x7 stride=2 padding=3 {PLAIN} prepacked",
    f"conv x=1x32x9x12 w=32x4x3x3 padding=2x1 dilation=2x1 groups=8 {RESIDUAL} x_encoding=0.1:77",
    f"deconv x=2x6x4x5 w=6x2x3x2 stride=3x2 padding=1x0 output_padding=2x1 groups=2 {FLOATS}",
]


def kernels_of(problem, gpu):
    """A random tiling of each of our kernels that takes the problem."""
    pick = random.Random(str(problem)).choice
    if not problem.epilogue.slope:
        yield from (kernel for kernel, _ in random_tilings(problem, gpu))
    yield from (any_size.build(problem, each, gpu) for each in any_size.candidates(problem, gpu))
    if pipeline.takes(problem):
        layer = pipeline.Layer(problem, gpu)
        yield layer.kernel(pick(layer.tilings(pick(units_of(gpu)))))


@pytest.mark.parametrize("line", DENSE)
def test_the_pipeline_matches_exact_sums(machine, line):  # noqa: F811
    problem = parse_problem(f"{line} prepacked", "cuda")
    layer, units = pipeline.Layer(problem, machine.gpu), units_of(machine.gpu)
    tilings = [*layer.tilings(units[-1]), *(layer.tilings(unit)[0] for unit in units[:-1])]
    if machine is Emulated:
        tilings = [pipeline.Tiling(*DENSE[line], units[(2 - list(DENSE).index(line)) % 3])]
    for tiling in tilings:
        machine.verify(layer.kernel(tiling), problem, "standard")


@pytest.mark.parametrize("line", NARROW)
@pytest.mark.sampled(2)
def test_the_kernels_for_few_channels_match_exact_sums(machine, line):  # noqa: F811
    problem = parse_problem(line, "cuda")
    kernels = list(kernels_of(problem, machine.gpu))
    assert len(kernels) >= 2
    for kernel in kernels:
        machine.verify(kernel, problem, "standard")


@pytest.mark.long
def test_odd_layers_on_any_kernel(machine, seed):  # noqa: F811
    def check(line):
        problem = replace(parse_problem(line, "cuda"), prepacked=True)
        for kernel in kernels_of(problem, machine.gpu) if 0 < problem.flops < 3e6 else ():
            machine.verify(kernel, problem, "standard")
            checked.append(line)

    checked = []
    check_all(quantized_lines(), check, seed, examples=25)
    assert checked


def test_float_sums_are_offered_only_while_they_are_exact():
    gpu = emulator.EmulatedGpu()
    for taps, is_exact in ((514, True), (515, False)):
        problem = parse_problem(f"conv uint8 x=1x4x600 w=4x1x{taps} groups=4 prepacked", "cuda")
        assert (bool(list(any_size.candidates(problem, gpu))), pipeline.takes(problem)) == (
            is_exact,
            not is_exact,
        )


def int32_sums(problem):
    """What cuDNN is asked for, from the reference."""
    host = on_host(problem)
    wide = host.with_tensors({"y": host.y.dense(Layout.CHANNELS_LAST, dtype=DType.FLOAT64)})

    def run(operands, workspace, stream):
        sums = np.empty(wide.y.size)
        ReferenceBackend().build(wide, Candidate("direct")).run(operands._replace(y=sums.ctypes.data), 0, 0)
        ctypes.memmove(operands.y, sums.astype(np.int32).tobytes(), 4 * sums.size)

    return Kernel(run)


@needs_compiler
@pytest.mark.parametrize(
    "words",
    [TABLE, f"{SIGNED} channels_last", f"{LAST_TABLE} channels_last", FLOATS],
    ids=["table", "int8", "last table", "floats"],
)
@pytest.mark.sampled(2)
def test_the_steps_round_cudnn_match_exact_sums_on_padded_channels(words):
    problem = parse_problem(f"conv x=2x19x6x9 w=21x19x3x2 stride=2x1 padding=1:0x0:2 {words}", "cuda")
    (candidate,) = PadChannels().candidates(problem)
    lowering = PadChannels().lower(problem, candidate)
    (inner,) = lowering.inner_problems
    assert inner.w.shape[:2] == (32, 32)
    kernel = integers.requantized(inner, int32_sums(integers.sums_problem(inner)), emulator.EmulatedGpu())
    emulator.verify(compose(lowering, {inner: kernel}, emulator.EmulatedRuntime()), problem, "standard")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shapes", "pin"),
    [
        ("x=2x64x9x11 w=48x64x3x3 padding=1", "cudnn:*"),
        ("x=2x19x9x11 w=21x19x3x3 padding=1 stride=2", "pad_channels > cudnn:*"),
        ("x=2x64x9x11 w=48x64x3x3 padding=1 prepacked", "nvrtc:pipeline*"),
        ("x=2x64x9x11 w=64x8x3x3 padding=1 groups=8", "nvrtc:mma*"),
        ("x=2x64x9x11 w=64x1x3x3 padding=1 groups=64", "nvrtc:direct*"),
    ],
)
def test_a_call_stays_in_integers(shapes, pin):
    case = QuantizedCase(f"conv {shapes} {PLAIN}", "cuda:0")
    case.run_and_check(engine(selection="heuristic", pin={str(case.problem): pin}))
    assert "dequantize" not in case.plan(engine(selection="heuristic")).name


@pytest.mark.gpu
@pytest.mark.parametrize("pin", ["cudnn:*", "nvrtc:pipeline*"])
@pytest.mark.parametrize(("x", "zero_point"), [(255, 0), (0, 255)])
def test_the_largest_sums_are_exact(pin, x, zero_point):
    line = f"conv uint8 x=1x65792x1x2 w=16x65792x1x1 channels_last x_encoding=1:{zero_point} prepacked"
    case = QuantizedCase(line, "cuda:0")
    for role, value in (("x", x), ("w", -128), ("w_scale", 1)):
        case.tensors[role].fill_(value)
    assert case.run(engine(selection="heuristic", pin={line: pin})).cpu().equal(case.truth().float())
