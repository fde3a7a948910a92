"""An adapted kernel runs unchecked, so here each is checked at the edges of its family of shapes."""

import random

import pytest

import convengine as ce
from convengine.arrays.foreign import ForeignAdapter
from convengine.backend import Tier
from convengine.dispatch.workspace import device_context
from convengine.ir.notation import parse_problem
from convengine.planning.profiler import Profiler
from convengine.runtimes.cpu.runtime import cpu_runtime
from tests.support import passes, tightest_precision
from tests.test_simd import backend, random_line  # noqa: F401

# A layer for each method. `{}` is its batch, and then its extents.
LAYERS = {
    "direct": "conv x={}x5x{}x{} w=19x5x3x3 stride=2 padding=1",
    "direct, pointwise": "conv x={}x20x{}x{} w=70x20x1x1 channels_last",
    "pointwise": "conv x={}x300x{}x{} w=40x300x1x1 stride=2 channels_last",
    "im2col": "conv x={}x30x{}x{} w=101x30x3x3 stride=2 padding=1",
    "im2col, pointwise": "conv x={}x300x{}x{} w=13x300x1x1",
    "stencil": "conv x={}x21x{}x{} w=21x1x5x5 stride=2 padding=2 groups=21 channels_last",
    "winograd, in pieces": "conv x={}x16x{}x{} w=24x16x1x11 padding=0x5 channels_last",
    "winograd": "conv x={}x32x{}x{} w=32x32x3x3 padding=1 channels_last",
    "depthwise": "conv x={}x37x{}x{} w=37x1x3x3 padding=1 groups=37 channels_last",
    "planar": "conv x={}x3x{}x{} w=3x1x5x5 padding=2 groups=3",
    "fft": "conv x={}x16x{}x{} w=16x1x31x31 padding=15 groups=16",
}


def check_adapted(backend, lender, problems, threads=2):  # noqa: F811
    """Checks every element of each of the lender's candidates on each problem, and returns those that ran."""
    runtime, ran = cpu_runtime(threads), set()
    context = device_context(runtime, ForeignAdapter(), None, 0)
    with runtime.activate():
        lent = [
            (each, backend.build(lender, each).packing) for each in backend.candidates(lender, Tier.FIRST)
        ]
        for problem in problems:
            profilers, seen = {}, set()
            for candidate, packing in lent:
                try:
                    adapted = backend.adapt(problem, candidate)
                except ce.UnsupportedError:
                    continue
                kernel, precision = backend.build(problem, adapted), tightest_precision(adapted.notes)
                assert (adapted.name, adapted.notes) == (candidate.name, candidate.notes)
                assert (kernel.packing and kernel.packing.nbytes) == (packing and packing.nbytes)
                if str(adapted) in seen:
                    continue
                seen.add(str(adapted))
                if precision not in profilers:
                    profilers[precision] = Profiler(problem, context, precision, exhaustive=True)
                try:
                    profilers[precision].verify(kernel)
                except Exception as error:
                    raise AssertionError(f"{problem}: {adapted}, from {lender}: {error}") from error
                ran.add(adapted.name)
    return ran


@pytest.mark.parametrize("method", LAYERS)
@pytest.mark.sampled(3)
def test_one_pixel_and_every_remainder_of_a_tile(backend, method):  # noqa: F811
    is_fft = method == "fft"  # Its reference is slow.
    sizes = [(1, 1, 1), (3, 1, 1), (1, 1, 70), (1, 70, 1)]
    sizes += [(1 + n % 2, 19 - n, n) for n in range(1, 19, 1 + 5 * is_fft)] + [(1, 26, 33), (1, 23, 24)]
    ran = set()
    for line in passes(LAYERS[method]):
        line += " prepacked" * line.startswith("conv ")
        problems = [parse_problem(line.format(*size)) for size in sizes]
        ran |= check_adapted(backend, parse_problem(line.format(1, 24, 24)), problems)
    assert method.partition(",")[0] in ran


def resized(line, pick):
    """The line with another batch and other extents, or None if no problem has those."""
    words = line.split()
    batch, channels, *extents = map(int, words[1].removeprefix("x=").split("x"))
    shape = (
        pick([1, batch, 4]),
        channels,
        *(max(pick([1, e // 2, e - 1, e + 1, 2 * e + 1]), 1) for e in extents),
    )
    try:
        return parse_problem(" ".join([words[0], f"x={'x'.join(map(str, shape))}", *words[2:]]))
    except ce.ArgumentError:
        return None


def test_odd_layers_on_other_extents(backend, seed):  # noqa: F811
    ran = set()
    for number in range(1000 + 40 * seed, 1040 + 40 * seed):
        line, pick = random_line(number), random.Random(number).choice
        problems = filter(None, [resized(line, pick) for _ in range(3)])
        small = [problem for problem in problems if 0 < problem.flops < 5e7]
        ran |= check_adapted(backend, parse_problem(line), small, threads=(2, 1, 3, 16)[number % 4])
    assert {"direct", "depthwise"} <= ran
