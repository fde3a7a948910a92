"""pipeline.cu runs unchecked on new sizes, so here each of its tilings is checked at its family's edges."""

import random
from dataclasses import replace

import pytest

import convengine as ce
from convengine.ir.notation import parse_problem
from convengine_nvrtc import pipeline
from convengine_nvrtc.pipeline import CORES, WARPGROUPS, WARPS, Layer, Tiling
from tests.cards import CARDS
from tests.emulator import EmulatedGpu
from tests.test_any_size import EDGES, Emulated, machine  # noqa: F401
from tests.test_simd import random_line

# `{n}` is a layer's batch, and `{h}` and `{w}` are its extents. Each has the tiling that the emulator takes.
LAYERS = {
    "conv bfloat16 x={n}x200x{h}x{w} w=72x200x1x1 channels_last bias side_input activation=gelu": (64, 64, 4),
    "conv float16 x={n}x24x{h}x{w} w=136x24x3x3 padding=1 channels_last side_input side_input_scale=2": (
        128,
        96,
        1,
    ),
    "conv bfloat16 x={n}x58x{h}x{w} w=58x58x3x3 stride=2 padding=1 channels_last x_activation=silu": (
        64,
        32,
        8,
    ),
    "conv bfloat16 x={n}x3x{h}x{w} w=21x3x7x7 stride=2 padding=3 bias=float32 activation=prelu": (128, 32, 1),
    "conv x={n}x80x{h}x{w} w=72x40x2x1 padding=1:0 groups=2 channels_last x_scale={n}x80 x_shift=1x80": (
        64,
        32,
        2,
    ),
    "conv bfloat16 x={n}x72x{h}x{w} w=8x72x1x1 channels_last x_scale=1x72 x_shift={n}x72 x_activation=relu": (
        64,
        32,
        1,
    ),
    "deconv bfloat16 x={n}x40x{h}x{w} w=40x20x3x4 stride=2x3 padding=1 output_padding=1 channels_last": (
        64,
        32,
        1,
    ),
    "conv float16 x={n}x16x{w} w=200x16x23 padding=22 dilation=2 channels_last x_shift=1x16 side_input": (
        128,
        128,
        1,
    ),
    "conv bfloat16 x={n}x8x2x{h}x{w} w=8x8x3x3x3 padding=1 channels_last activation=mish": (64, 32, 1),
}


def layer_of(line, n=2, h=9, w=15):
    return parse_problem(line.format(n=n, h=h, w=w) + " prepacked", "cuda")


def check(machine, problem, tiling):  # noqa: F811
    try:
        kernel = Layer(problem, machine.gpu).kernel(tiling)
        machine.verify(kernel, problem, "strict" if tiling.unit == CORES else "tf32")
    except Exception as error:
        raise AssertionError(f"{problem}: {tiling}: {error}") from error


def units_of(gpu):
    return [CORES, *[WARPS] * (gpu.capability >= 80), *[WARPGROUPS] * (gpu.capability == 90)]


@pytest.mark.parametrize("line", LAYERS)
@pytest.mark.sampled(2)
def test_one_pixel_and_the_remainders_of_a_tile(machine, line):  # noqa: F811
    unit = units_of(machine.gpu)[-1]
    tilings = Layer(layer_of(line), machine.gpu).tilings(unit)
    for tiling in [Tiling(*LAYERS[line], unit)] if machine is Emulated else tilings:
        for size in (*EDGES, *((1, 1, n) for n in (64, 65, 127, 129)))[:: 2 if machine is Emulated else 1]:
            check(machine, layer_of(line, *size), tiling)


@pytest.mark.parametrize("line", [list(LAYERS)[index] for index in (0, 1, 4)])
def test_the_products_of_other_cards(machine, line):  # noqa: F811
    for unit in units_of(machine.gpu)[:2]:
        rows, columns, splits = LAYERS[line]
        check(
            machine,
            layer_of(line, h=3),
            Tiling(rows, columns, splits if machine.gpu.capability >= 90 else 1, unit),
        )


def test_a_tile_has_the_factors_of_four_samples_and_declines_more(machine):  # noqa: F811
    line, tiling = (
        "conv bfloat16 x={n}x16x{h}x{w} w=8x16x1x1 channels_last x_scale={n}x16",
        Tiling(64, 32, 1, CORES),
    )
    check(machine, layer_of(line, 30, 1, 21), tiling)
    check(machine, layer_of(line, 4, 1, 1), tiling)
    problem = layer_of(line, 30, 1, 20)
    assert not pipeline.candidates(problem, machine.gpu)
    with pytest.raises(ce.UnsupportedError, match="samples"):
        Layer(problem, machine.gpu).kernel(tiling)


@pytest.mark.long
def test_odd_layers_on_any_tiling(machine, seed):  # noqa: F811
    count, ran = 60 if machine is Emulated else 200, 0
    for number in range(count * seed, count * seed + count):
        problem, pick = parse_problem(random_line(number), "cuda"), random.Random(number).choice
        problem = replace(problem, prepacked=True)
        if pipeline.takes(problem) and problem.dtype != "float64" and 0 < problem.flops < 1e7:
            check(machine, problem, pick(Layer(problem, machine.gpu).tilings(pick(units_of(machine.gpu)))))
            ran += 1
    assert ran


@pytest.mark.parametrize("capability", CARDS)
def test_each_card_is_offered_only_what_it_has(capability):
    gpu = EmulatedGpu(CARDS[capability].processors)
    gpu.capability, gpu.shared_bytes = capability, CARDS[capability].shared_kib * 2**10
    for line in LAYERS:
        layer = Layer(problem := layer_of(line), gpu)
        tilings = [Tiling(**each.params) for each in pipeline.candidates(problem, gpu)]
        assert tilings
        for tiling in tilings:
            assert tiling.unit in units_of(gpu)
            assert tiling.splits == 1 or capability >= 90
            assert layer._shared_bytes(tiling) <= gpu.shared_bytes
