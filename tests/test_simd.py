"""Our CPU kernels, in every instruction set that this processor has."""

import random

import pytest

import convengine as ce
from convengine.arrays.foreign import ForeignAdapter
from convengine.kernel import Tier
from convengine.notation import parse_problem
from convengine.planning.bench import Bench
from convengine.runtimes.cpu import cpu_runtime
from convengine.scratch import site_for
from convengine_simd import builds
from convengine_simd.backend import SimdBackend
from tests.support import passes, tightest_precision


@pytest.fixture(params=builds.INSTRUCTION_SETS)
def backend(request):
    if request.param not in builds.usable_instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return SimdBackend(request.param)


def verify_all(backend, problem, threads=2):
    """Each candidate on every element, within the tightest bound that lets it run. Returns them."""
    runtime = cpu_runtime(threads)
    site, benches = site_for(runtime, ForeignAdapter(), None, 0), {}
    with runtime.activate():
        candidates = backend.candidates(problem, Tier.FIRST)
        for candidate in candidates:
            precision = tightest_precision(candidate.notes)
            if precision not in benches:
                benches[precision] = Bench(problem, site, precision, exhaustive=True)
            try:
                benches[precision].verify(backend.build(problem, candidate))
            except Exception as error:
                raise AssertionError(f"{problem}: {candidate}: {error}") from error
    return candidates


def random_line(seed):
    pick = random.Random(seed).choice
    axes, kind = range(pick([1, 2, 2, 2, 3])), pick(["conv", "conv", "deconv"])
    groups, inputs, outputs = pick(
        [
            (1, pick([1, 3, 9, 16, 35, 70]), pick([1, 3, 9, 17, 48, 70])),
            (1, pick([16, 21]), pick([16, 37])),
            (pick([2, 3]), pick([5, 17]), pick([9, 20])),
            (pick([1, 5, 16, 41]), 1, 1),
            (pick([3, 11]), pick([1, 2, 3, 4, 8]), pick([1, 2, 3, 4, 8])),
        ]
    )
    taps = [pick([1, 2, 3, 3, 3, 4, 5, 7, 9][: 12 - 2 * len(axes)]) for _ in axes]
    if inputs == outputs == 1 and len(axes) < 3 and pick([0, 1]):
        taps = [pick([[64, 75, 130], [8, 13, 21]][len(axes) - 1]) for _ in axes]
    stride, dilation = zip(*(pick([(1, 1)] * 4 + [(2, 1), (2, 1), (3, 1), (1, 2), (1, 3), (2, 3)]) for _ in axes), strict=True)
    slack = [[0, 30, 150, 700], [0, 3, 6, 13, 21], [0, 2, 5]][len(axes) - 1]
    extents = [(t - 1) * d + 1 + pick(slack) for t, d in zip(taps, dilation, strict=True)]
    if kind == "deconv":
        extents = [max(extent // s, 3) for extent, s in zip(extents, stride, strict=True)]
    fields = {
        "x": [pick([1, 2, 3]), groups * inputs, *extents],
        "w": ([groups * inputs, outputs] if kind == "deconv" else [groups * outputs, inputs]) + taps,
        "stride": stride,
        "dilation": dilation,
        "padding": [f"{pick(range(t + 1))}:{pick(range(t))}" if kind == "conv" else pick(range(t // 2 + 1)) for t in taps],
    }
    words = [kind, *(f"{name}={'x'.join(map(str, values))}" for name, values in fields.items())]
    words += f"groups={groups}", pick(["", "channels_last"]), pick(["", "", "", "float64", "float16", "bfloat16"])
    forward, *backward = passes(" ".join(words))
    extras = pick(["", "prepacked", "bias activation=relu prepacked", "bias side_input activation=silu"])
    return pick([f"{forward} {extras}", *backward])


def test_every_candidate_conforms(backend):
    for problem in ce.testing.problems():
        if problem.dtype != "float64" or not problem.epilogue.bias:
            assert verify_all(backend, problem)
