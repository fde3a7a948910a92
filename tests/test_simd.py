"""Our CPU kernels, in every instruction set that this processor has."""

import itertools
import json
import random
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import convengine as ce
from convengine.arrays.foreign import ForeignAdapter
from convengine.backend import Layout, Note, Operands, Tier
from convengine.cli.workloads import read_workload
from convengine.dispatch.workspace import device_context
from convengine.ir.epilogue import default_parameters
from convengine.ir.notation import parse_problem
from convengine.planning.profiler import Profiler
from convengine.runtimes.cpu.runtime import cpu_runtime
from convengine_simd import builds
from convengine_simd.backend import SimdBackend
from convengine_simd.descriptor import ConvDescriptor, Method, Tiling
from tests.support import (
    ACTIVATIONS,
    ROOT,
    Case,
    assert_conv,
    engine,
    normal,
    passes,
    run_python,
    tightest_precision,
)


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.long] * (name == "portable"))
        for name in builds.INSTRUCTION_SETS
    ]
)
def backend(request):
    if request.param not in builds.usable_instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return SimdBackend(request.param)


def simd_engine(backend, **fields):
    return engine([backend], backends=["simd"], **fields)


def verify_all(backend, problem, threads=2):
    """Checks every element of each candidate, in the tightest precision that allows it, and returns them."""
    runtime = cpu_runtime(threads)
    context, profilers = device_context(runtime, ForeignAdapter(), None, 0), {}
    with runtime.activate():
        candidates = backend.candidates(problem, Tier.FIRST)
        for candidate in candidates:
            precision = tightest_precision(candidate.notes)
            if precision not in profilers:
                profilers[precision] = Profiler(problem, context, precision, exhaustive=True)
            try:
                profilers[precision].verify(backend.build(problem, candidate))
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
    stride, dilation = zip(
        *(pick([(1, 1)] * 4 + [(2, 1), (2, 1), (3, 1), (1, 2), (1, 3), (2, 3)]) for _ in axes), strict=True
    )
    slack = [[0, 30, 150, 700], [0, 3, 6, 13, 21], [0, 2, 5]][len(axes) - 1]
    extents = [(t - 1) * d + 1 + pick(slack) for t, d in zip(taps, dilation, strict=True)]
    if kind == "deconv":
        extents = [max(extent // s, 3) for extent, s in zip(extents, stride, strict=True)]
    fields = {
        "x": [pick([1, 2, 3]), groups * inputs, *extents],
        "w": ([groups * inputs, outputs] if kind == "deconv" else [groups * outputs, inputs]) + taps,
        "stride": stride,
        "dilation": dilation,
        "padding": [
            f"{pick(range(t + 1))}:{pick(range(t))}" if kind == "conv" else pick(range(t // 2 + 1))
            for t in taps
        ],
    }
    words = [kind, *(f"{name}={'x'.join(map(str, values))}" for name, values in fields.items())]
    words += (
        f"groups={groups}",
        pick(["", "channels_last"]),
        pick(["", "", "", "float64", "float16", "bfloat16"]),
    )
    forward, *backward = passes(" ".join(words))
    extras = pick(["", "prepacked", "bias activation=relu prepacked", "bias side_input activation=silu"])
    return pick([f"{forward} {extras}", *backward])


def forward_line(seed):
    """A line for one of the methods that have only a forward pass."""
    pick = random.Random(seed).choice
    batch, height, width = pick([1, 2]), pick([1, 2, 7, 10, 23]), pick([1, 5, 7, 8, 15, 31, 130])
    channels, outputs, groups = pick([1, 3, 16, 35, 300, 512]), pick([1, 9, 16, 40, 48, 70]), pick([1, 1, 2])
    pitch = channels * groups + pick([0, 0, 5])
    x = f"x={batch}x{channels * groups}x{height}x{width}/{height * width * pitch},1,{width * pitch},{pitch}"
    prologue = pick(["", "", "x_activation=relu", f"x_scale={batch}x{channels * groups} x_shift"])
    if seed % 3 == 0:
        layer = f"{x} w={outputs * groups}x{channels}x1x1 stride={pick([1, 1, 2])} groups={groups} {prologue}"
    elif seed % 3 == 1:
        taps, count = pick([3, 5, 7]), channels * groups
        padding = "x".join(f"{(before := pick(range(taps + 2)))}:{max(taps - 1 - before, 0)}" for _ in "hw")
        layer = f"{x} w={count}x1x{taps}x{taps} stride={pick([1, 2])} padding={padding} groups={count}"
    else:
        taps, gap = pick([7, 8, 11, 13, 31]), pick([1, 1, 3])
        layer = f"x={batch}x{pick([8, 21, 32])}x{width}"
        layer += f" w={outputs + 8}x{layer.split('x')[2]}x{taps} dilation={gap} padding={taps * gap // 2}"
        layer += pick(["", " x_activation=leaky_relu"])
    epilogue = pick(
        ["", "bias activation=relu6", "bias side_input", "bias conv_scale=2", "side_input activation=silu"]
    )
    return f"conv {layer} {epilogue} channels_last {pick(['', 'prepacked'])} {pick(['', '', 'float64'])}"


def test_the_forward_methods_are_right_on_odd_problems(backend, seed):
    seen = set()
    for number in range(120 * seed, 120 * seed + 120):
        candidates = verify_all(backend, parse_problem(forward_line(number)), (2, 1, 3, 16)[number % 4])
        seen |= {"pieces" if "pieces" in each.params else each.name for each in candidates}
    assert {"pointwise", "stencil", "pieces"} <= seen


def row_major_line(seed):
    """A line that the im2col method takes. Its filter may have several K-blocks, and x may have gaps."""
    pick = random.Random(seed).choice
    axes, groups, batch = pick([1, 2, 2, 3]), pick([1, 1, 2]), pick([1, 2])
    channels, outputs = pick([1, 3, 35, 300] if axes < 3 else [2, 30]), pick([6, 7, 20, 101, 200])
    taps = pick([[1] * axes, [pick([1, 2, 3, 3, 4]) for _ in range(axes)]])
    stride, dilation = pick([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)])
    slack = [[3, 47, 450], [3, 8, 17], [3, 4]][axes - 1]
    shape = [batch, groups * channels, *((t - 1) * dilation + 1 + pick(slack) for t in taps)]
    strides = Layout.ROW_MAJOR.strides((*shape[:-1], shape[-1] + pick([0, 0, 3])))
    words = (
        f"x={'x'.join(map(str, shape))}/{','.join(map(str, strides))}",
        f"w={'x'.join(map(str, [groups * outputs, channels, *taps]))}",
        f"padding={'x'.join(f'{pick(range(t + 1))}:{pick(range(t))}' for t in taps)}",
        f"stride={stride} dilation={dilation} groups={groups}",
        pick(["", "bias", "bias activation=relu6", "side_input side_input_scale=-2", "bias side_input"]),
        pick(["", "", "x_activation=relu", f"x_scale={batch}x{groups * channels} x_shift"]),
        pick(["", "prepacked"]),
        pick(["", "", "float64"]),
    )
    return f"conv {' '.join(words)}"


@pytest.mark.sampled(2)
def test_row_major_layers_need_no_packing(backend, seed):
    for number in range(30 * seed, 30 * seed + 30):
        problem = parse_problem(row_major_line(number))
        candidates = verify_all(backend, problem, (2, 1, 3, 16)[number % 4])
        unfolding = [backend.build(problem, each) for each in candidates if each.name == "im2col"]
        assert {kernel.packing for kernel in unfolding} == {None}, problem


def test_every_candidate_conforms(backend):
    for problem in ce.testing.problems():
        if not (problem.dtype == "float64" and problem.epilogue.bias):  # Such a bias is widened first.
            assert verify_all(backend, problem)


@pytest.mark.long
def test_every_method_is_right_on_odd_problems_with_any_number_of_threads(backend):
    seen = set()
    for seed in range(250):
        problem = parse_problem(random_line(seed), "cpu")
        candidates = verify_all(backend, problem, threads=(2, 1, 2, 3, 2, 64)[seed % 6])
        assert any(Note.INDIRECT not in candidate.notes for candidate in candidates)
        seen |= {(candidate.name, ConvDescriptor(problem).pass_) for candidate in candidates}
    general = {method.name.lower() for method in Method} - {"pointwise", "stencil", "im2col"}
    assert {name for name, _ in seen} >= general
    assert (
        sum(name in general for name, _ in seen) >= 3 * len(general) - 4
    )  # The next tests have every pass of the rarest.


@pytest.mark.parametrize(
    ("line", "method"),
    [
        ("conv x=1x512x13x13 w=64x512x3x3 padding=1", "winograd"),
        ("conv x=1x96x22x22 w=32x96x5x5 padding=2 channels_last", "winograd"),
        ("conv x=2x96x28x28 w=32x96x3x3 stride=2 padding=1", "winograd"),
        ("conv x=1x32x23x23 w=32x32x3x3 padding=4 dilation=4", "winograd"),
        ("conv x=1x16x5x12x12 w=16x16x3x3x3 padding=1", "winograd"),
        ("deconv x=1x64x9x9 w=64x32x4x4 stride=2 padding=1", "winograd"),
        ("conv x=2x19x41x37 w=19x1x27x31 padding=13x15 groups=19", "fft"),
        ("conv float64 x=1x5x300x23 w=5x1x19x16 padding=20:3x0 groups=5 channels_last", "fft"),
    ],
)
@pytest.mark.sampled(3)
def test_fast_algorithms_keep_the_bound_in_all_passes(backend, line, method):
    for each in passes(line):
        assert method in {candidate.name for candidate in verify_all(backend, parse_problem(each, "cpu"))}


@pytest.mark.parametrize(
    "line",
    [
        "conv x=2x5x70x31 w=5x1x3x3 padding=1 groups=5 bias activation=relu6 prepacked",
        "conv bfloat16 x=1x3x40x300 w=3x1x9x2 padding=11:0x0:3 groups=3 bias side_input activation=gelu",
        "conv float64 x=1x3x41x62 w=3x1x5x5 stride=2 padding=2 groups=3 conv_scale=3",
        "conv x=1x2x3x33x95 w=2x1x1x3x4 stride=2x1x3 dilation=1x2x2 padding=1x2x5 groups=2",
        "conv_backward_data x=2x5x28x31 w=5x1x7x4 dilation=1x3 padding=3x1 groups=5",
        "deconv x=1x4x26x28 w=4x1x3x5 padding=0x2 groups=4 bias",
    ],
)
def test_row_major_depthwise_layers_need_no_transposition(backend, line):
    assert "planar" in {candidate.name for candidate in verify_all(backend, parse_problem(line, "cpu"))}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations_hold_over_the_whole_range(backend, activation, dtype):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 500), np.linspace(0, 20, 500)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype).reshape(1, 1, -1)
    y = simd_engine(backend).conv(x, np.ones((1, 1, 1), dtype), activation=activation)
    expected = ACTIVATIONS[activation](torch.from_numpy(x).double(), *default_parameters(activation))
    epsilon = np.finfo(dtype).eps
    cancels = activation in ("gelu", "gelu_tanh", "hardsigmoid")  # Where it reaches 0.
    np.testing.assert_allclose(y, expected, rtol=8 * epsilon, atol=4 * epsilon if cancels else 1e-35)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_is_read_exactly_and_rounded_to_the_nearest_even(backend, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    for factor in (1, 1.5, 0.375):
        y = simd_engine(backend).conv(x, np.full((1, 1, 1), factor, dtype))
        with np.errstate(all="ignore"):
            expected = (x.astype(np.float32) * np.float32(factor)).astype(dtype)
            np.testing.assert_array_equal(y.astype(np.float32), expected.astype(np.float32))


def test_real_layers_at_batch_one_divide_among_64_threads():
    build = builds.load(builds.usable_instruction_sets()[0])
    for layer in read_workload(ROOT / "configs" / "workloads" / "layers.json"):
        problem = layer.problem("forward", 1, "cpu", Layout.CHANNELS_LAST, "float32")
        with cpu_runtime(64).activate():
            candidates = SimdBackend().candidates(problem, Tier.FIRST)
        descriptors = (
            ConvDescriptor(problem).encode(Method[c.name.upper()], Tiling(**c.params)) for c in candidates
        )
        tasks = [build.needs(descriptor)[3] for descriptor in descriptors]
        # Somewhat fewer tasks than threads can beat two rounds of smaller ones.
        assert (tasks[0] > 32, max(tasks) >= 56) == (True, True), (layer.name, tasks)


@pytest.mark.parametrize("line", passes("conv x=4x32x30x30 w=32x32x3x3 padding=1"))
def test_the_bits_do_not_depend_on_how_many_threads_openmp_gives(line):
    case, backend, results = Case(line), SimdBackend(), []
    with cpu_runtime(8).activate():
        kernel = backend.build(case.problem, backend.candidates(case.problem, Tier.FIRST)[0])
    tensors = case.tensors | {case.problem.kind.result: case.out}
    workspace = torch.empty(kernel.workspace_bytes, dtype=torch.uint8)
    for threads in (8, 1, 3, 11):
        with cpu_runtime(threads).activate():
            case.out.fill_(float("nan"))
            kernel.run(Operands(*(tensors[role].data_ptr() for role in "xwy")), workspace.data_ptr(), 0)
        results.append(case.out.clone())
    case.check(results[0])
    assert all(torch.equal(results[0], result) for result in results)


def test_one_prepacked_filter_serves_every_geometry():
    own, w = simd_engine(SimdBackend(), selection="heuristic"), normal(32, 32, 3, 3)
    packed = own.prepack(w)
    for extents, stride, dilation in itertools.product([(20, 20), (9, 40), (7, 7)], (1, 2), (1, 2)):
        x = normal(2, 32, *extents)
        assert_conv(
            own.conv(x, packed, stride=stride, dilation=dilation), x, w, stride=stride, dilation=dilation
        )
        back = own.deconv(x, packed, stride=stride, dilation=dilation)
        np.testing.assert_allclose(back, own.deconv(x, w, stride=stride, dilation=dilation), atol=1e-3)


def test_other_threads_run_while_a_kernel_does():
    x, w, out = np.ones((32, 64, 64, 64), "f"), np.ones((64, 64, 3, 3), "f"), np.zeros((32, 64, 62, 62), "f")
    plan = simd_engine(SimdBackend(), selection="heuristic").plan("conv", x, w)

    def sees_it_half_done():
        out.fill(0)
        worker, written = threading.Thread(target=plan, args=(x, w), kwargs={"out": out}), set()
        worker.start()
        while worker.is_alive():
            written.add(np.count_nonzero(out[:, 0, 0, 0]))
        return written - {0, 32}

    assert any(sees_it_half_done() for _ in range(20))  # A busy machine may not run this thread in time.


def test_without_its_compiled_kernels_the_engine_works_and_doctor_says_what_is_missing():
    code = """
        import sys, numpy as np, convengine as ce, convengine.cli
        sys.modules["convengine_simd._portable_32"] = None
        print(ce.conv(np.ones((1, 2, 3), "f"), np.ones((1, 2, 3), "f")).item())
        convengine.cli.main(["doctor", "--json"])
    """
    result, report = run_python(code).split("\n", 1)
    (row,) = (row for row in json.loads(report)["backends"] if row["name"] == "simd")
    assert (result, row["usable"], "C compiler" in row["detail"]) == ("6.0", False, True)
