"""Our CUDA kernels of any size run unchecked on new sizes, so here each is checked at its family's edges."""

import dataclasses
import random

import pytest

import convengine as ce
from convengine.arrays.foreign import ForeignAdapter
from convengine.dispatch.workspace import device_context
from convengine.ir.notation import parse_problem
from convengine.planning.profiler import Profiler
from convengine.runtimes import gpu_for, runtime_for
from convengine_nvrtc import any_size
from tests import emulator
from tests.support import CALL_ACTIVATIONS, tightest_precision
from tests.test_nvrtc import needs_compiler
from tests.test_simd import random_line

# `{}` is a layer's batch, and then its extents. Each reads its tensors in another way.
LAYERS = [
    "conv x={}x5x{}x{} w=35x5x3x3 stride=2 padding=1 bias",
    "conv bfloat16 x={}x40x{}x{} w=36x40x2x2 padding=1:0 channels_last bias=float32 side_input",
    "conv float16 x={}x24x{}x{} w=18x12x1x2 padding=0x1 groups=2",
    "deconv bfloat16 x={}x8x{}x{} w=8x7x3x4 stride=2x3 padding=1 output_padding=1 channels_last",
    "conv x={}x7x{}x{} w=7x1x3x3 padding=2 dilation=2 groups=7 channels_last side_input conv_scale=0.5",
    "conv_backward_data float16 x={}x6x{}x{} w=9x2x3x3 stride=2 padding=2 dilation=2x1 groups=3",
]
EDGES = [(1, 1, 1), (3, 1, 1), (1, 1, 70), (1, 70, 1), (2, 9, 15)]


class Emulated:
    gpu = emulator.EmulatedGpu()
    verify = staticmethod(emulator.verify)
    # Around the ends of a tile. Only a GPU has the time for every remainder.
    sizes = (*EDGES, *((1, 1, n) for n in (31, 32, 33)))


class Real:
    sizes = (*EDGES, *((1 + n % 2, 1 + n % 3, n) for n in range(2, 20)), *((1, 1, n) for n in range(1, 259)))

    def __init__(self):
        self.gpu, self._runtime = gpu_for("cuda:0"), runtime_for("cuda:0")

    def verify(self, kernel, problem, precision):
        context = device_context(self._runtime, ForeignAdapter(), None, 0)
        Profiler(problem, context, precision, exhaustive=True).verify(kernel)


@pytest.fixture(
    params=[pytest.param("emulator", marks=needs_compiler), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def machine(request):
    if request.param == "emulator":
        yield Emulated
    else:
        with runtime_for("cuda:0").activate():
            yield Real()


def with_tile(candidate, tile):
    params = {**candidate.params, "tile": tile} if candidate.params else {}
    return dataclasses.replace(candidate, params=params)


def check(machine, problem, candidate):
    try:
        kernel = any_size.build(problem, candidate, machine.gpu)
        machine.verify(kernel, problem, tightest_precision(candidate.notes))
    except Exception as error:
        raise AssertionError(f"{problem}: {candidate}: {error}") from error


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.sampled(3)
def test_one_pixel_and_the_remainders_of_a_tile(machine, layer):
    offered = list(any_size.candidates(parse_problem(layer.format(1, 9, 9), "cuda"), machine.gpu))
    assert offered
    tiles = [32] if machine is Emulated else any_size.TILES
    for candidate in {str(each): each for each in (with_tile(c, t) for c in offered for t in tiles)}.values():
        for size in machine.sizes:
            check(machine, parse_problem(layer.format(*size), "cuda"), candidate)


@pytest.mark.long
def test_odd_layers_on_any_tile(machine, seed):
    count, ran = 16 if machine is Emulated else 80, set()
    for number in range(count * seed, count * seed + count):
        problem, pick = parse_problem(random_line(number), "cuda"), random.Random(number).choice
        offered = list(any_size.candidates(problem, machine.gpu))
        if (
            offered
            and problem.dtype != "float64"
            and 0 < problem.flops < (3e6 if machine is Emulated else 1e8)
        ):
            candidate = with_tile(pick(offered), pick(list(any_size.TILES)))
            check(machine, problem, candidate)
            ran.add(candidate.name)
    assert ran


@pytest.mark.parametrize("activation", CALL_ACTIVATIONS)
def test_each_activation_has_its_own_code(machine, activation):
    problem = parse_problem(f"conv x=1x3x4x5 w=3x1x3x3 groups=3 conv_scale=9 activation={activation}", "cuda")
    check(machine, problem, *any_size.candidates(problem, machine.gpu))


@pytest.mark.parametrize(
    "line",
    [
        "conv x=1x2x40000x40000 w=2x1x1x1 groups=2",
        "conv x=1x8x1073741824 w=8x8x1 stride=1024 channels_last",
        "conv x=1073741824x8x1 w=8x8x1",
    ],
)
def test_what_32_bits_cannot_count_is_declined(line):
    problem = parse_problem(line, "cuda")
    with pytest.raises(ce.UnsupportedError, match="32 bits"):
        any_size.build(problem, next(any_size.candidates(problem, Emulated.gpu)), Emulated.gpu)
