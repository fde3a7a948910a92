"""Our CUDA kernels: compiled and emulated on every machine, and run where there is a GPU."""

import itertools
import random
import shutil

import numpy as np
import pytest
import torch

from convengine.arrays.foreign import ForeignAdapter
from convengine.backend import Encoding, encoding_macros
from convengine.dispatch.workspace import device_context
from convengine.ir.epilogue import Activation, Epilogue
from convengine.ir.formula import Formula, Function, Term
from convengine.ir.notation import parse_problem
from convengine.ir.tensor import DType, Layout, TensorSpec
from convengine.planning.profiler import Profiler
from convengine.plugin_api.gpu import Source
from convengine.plugin_api.kernel import Candidate
from convengine.reference import ReferenceBackend
from convengine.rewrites import REWRITES
from convengine.rewrites.compose import compose
from convengine.runtimes import Elementwise, gpu_for, runtime_for
from convengine.runtimes.cuda import compiler, elementwise, excite, group_norm, lookup, reductions, resample
from convengine.runtimes.cuda.runtime import PATTERNS
from convengine.runtimes.graph_steps import (
    Excite,
    Gate,
    GateLayer,
    GroupNorm,
    GroupStatistics,
    Lookup,
    Pointwise,
    Reduce,
    Resample,
    RowNorm,
    Taps,
)
from convengine_cudnn import integers
from convengine_nvrtc import any_size, pipeline
from convengine_nvrtc.backend import KERNELS
from convengine_nvrtc.geometry import Geometry
from convengine_nvrtc.launch import build_kernel
from tests import emulator
from tests.cards import CARDS
from tests.support import Case, engine, passes, tightest_precision

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

# Odd sizes, and sizes that allow vectors, of each family.
FAMILIES = [
    "conv x=2x24x9x8 w=24x1x3x3 padding=1 groups=24",
    "conv x=3x70x13x16 w=70x1x5x5 stride=2 padding=2:1 groups=70",
    "conv x=1x6x19x24 w=12x1x31x13 padding=15x6 groups=6",
    "conv x=2x16x83 w=16x1x7 padding=12:0 dilation=2 groups=16",
    "conv x=2x3x17x20 w=40x3x7x7 stride=2 padding=3",
    "conv x=2x32x9x12 w=32x4x3x3 padding=2x1 dilation=2x1 groups=8",
    "conv x=2x8x5x6x7 w=24x8x3x3x3 stride=1x2x1 padding=1",
    "deconv x=2x6x4x5 w=6x2x3x2 stride=3x2 padding=1x0 output_padding=2x1 groups=2",
]
EPILOGUES = "", "bias activation=relu prepacked", "bias=float32 side_input conv_scale=0.5 activation=gelu"


def samples(seed):
    """A problem and one tiling of each kernel that takes it, for every pass of every family."""
    pick = random.Random(seed).choice
    for line in (line for family in FAMILIES for line in passes(family)):
        epilogue = "" if "backward" in line else pick(EPILOGUES)
        yield f"{line} {pick(['bfloat16', 'float16', 'float32'])} {pick(['', 'channels_last'])} {epilogue}"


def on_host(problem):
    specs = {role: TensorSpec(s.shape, s.dtype, "cpu", s.strides) for role, s in problem.tensors.items()}
    return problem.with_tensors(specs)


def random_tilings(problem, gpu):
    """One random tiling of each kernel, from all that can run, since any may rank first for some shape."""
    geometry, pick = Geometry(problem), random.Random(str(problem)).choice
    for kernel in KERNELS.values():
        if tilings := list(kernel.tilings(geometry, gpu)):
            precision = tightest_precision(kernel.notes(geometry))
            yield build_kernel(pick(tilings).launch_configuration(geometry, gpu), problem, gpu), precision


@needs_compiler
@pytest.mark.parametrize("line", list(samples(0)))
@pytest.mark.sampled(4)
def test_any_tiling_matches_float64_in_the_emulator(line):
    problem = parse_problem(line, "cuda")
    kernels = list(random_tilings(problem, emulator.EmulatedGpu()))
    assert kernels
    for kernel, precision in kernels:
        emulator.verify(kernel, problem, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("line", sorted({line for seed in range(4) for line in samples(seed)}))
def test_any_tiling_matches_float64_on_the_gpu(line):
    problem, runtime = parse_problem(line, "cuda"), runtime_for("cuda:0")
    with runtime.activate():
        kernels = list(random_tilings(problem, gpu_for("cuda:0")))
        assert kernels
        for kernel, precision in kernels:
            Profiler(
                problem, device_context(runtime, ForeignAdapter(), None, 0), precision, exhaustive=True
            ).verify(kernel)


@needs_compiler
@pytest.mark.parametrize(
    ("line", "rewrite"),
    [
        ("conv bfloat16 x=2x3x13x15 w=8x3x7x5 stride=2 padding=3x1:2 channels_last", "fold"),
        ("conv_backward_filter x=2x3x13x15 w=8x3x7x5 stride=2 padding=3", "fold"),
        (
            "deconv float16 x=2x8x4x5 w=8x16x4x2 stride=2 padding=1x0 channels_last bias side_input",
            "depth_to_space",
        ),
        ("deconv x=2x18x11 w=18x1x32 stride=8", "overlap_add"),
        ("conv_backward_data float64 x=1x2x8x5x6 w=3x2x3x1x4 stride=2x3x1 padding=0x0x5:1", "overlap_add"),
        ("deconv x=2x6x4x5 w=6x4x3x5 stride=2 padding=1x3 channels_last bias side_input", "overlap_add"),
        ("conv_backward_data x=2x8x9x10 w=8x8x3x3 padding=3x1 dilation=3x2 channels_last", "space_to_batch"),
        ("conv bfloat16 x=2x16x5x6 w=16x2x3x3 groups=8 prepacked", "merge_groups"),
        ("conv bfloat16 x=2x72x9x16 w=18x72x1x1 bias side_input", "layout"),
        ("conv x=2x70x9x15 w=20x70x1x1 channels_last", "layout"),
    ],
)
@pytest.mark.sampled(2)
def test_the_copies_of_rewrites_match_float64_in_the_emulator(line, rewrite):
    problem = parse_problem(line, "cuda")
    rewrite = next(each for each in REWRITES if each.name == rewrite)
    lowering = rewrite.lower(problem, rewrite.candidates(problem)[-1])
    (inner,) = lowering.inner_problems
    kernels = {inner: ReferenceBackend().build(on_host(inner), Candidate("direct"))}
    emulator.verify(compose(lowering, kernels, emulator.EmulatedRuntime()), problem, "standard")


def graph_sources(gpu):
    for dtype in ("bfloat16", "float16", "float32"):
        layer = f"conv {dtype} x=1x256x7x7 w=32x256x3x3 channels_last x_scale=1x256 activation=gelu prepacked"
        problem = parse_problem(layer, "cuda")
        for candidate in pipeline.candidates(problem, gpu)[-1 if dtype == "float32" else 0 :][:1]:
            yield pipeline.Layer(problem, gpu).source(pipeline.Tiling(**candidate.params))
    for dtype in ("bfloat16", "float64"):
        x, rows = TensorSpec((2, 9000, 64), dtype, "cuda"), TensorSpec((9, 64), dtype, "cuda")
        steps = (
            GroupStatistics(x, 8, 1e-5),
            Reduce(x.dense(shape=(2, 1, 64)), x, "max"),
            RowNorm(rows, rows, "layer_norm"),
        )
        yield from (reductions.prepare(gpu, step).launches[0].source for step in steps)
        yield resample.prepare(Resample(rows, rows, {0: Taps(np.zeros((9, 5), int), np.ones((9, 5)))}))[0]
    small = TensorSpec((1, 900, 64), "float16", "cuda")
    yield group_norm.prepare(gpu, GroupNorm(small, small, 8, 1e-5, Term(Activation.SILU))).source
    terms = tuple(Term(function, (0, 1)[: function.arity]) for function in Function)
    yield elementwise.prepare(Pointwise(rows, (rows, rows.dense(shape=(1, 64))), Formula(2, terms)))[0]


def integer_sources(gpu):
    words = "channels_last sums_encoding table_encoding y_encoding side_input side_input_encoding prepacked"
    for dtype in ("uint8", "int8"):
        problem = parse_problem(f"conv {dtype} x=1x16x8x8 w=16x16x3x3 {words}", "cuda")
        yield pipeline.Layer(problem, gpu).source(
            pipeline.Tiling(**pipeline.candidates(problem, gpu)[0].params)
        )
        geometry = Geometry(parse_problem(f"conv {dtype} x=1x16x8x8 w=16x1x3x3 groups=16 {words}", "cuda"))
        for kernel in KERNELS.values():
            yield from (
                each.launch_configuration(geometry, gpu).source
                for each in [*kernel.tilings(geometry, gpu)][:1]
            )
    yield any_size.plain_source(problem.dtype, 2, False, True, **encoding_macros(problem))
    yield integers.source_for(problem)
    rows = TensorSpec((9, 64), "uint8", "cuda")
    layer = GateLayer(
        np.ones((64, 64), np.int8), None, None, Term(Activation.SILU), Encoding(), b"", Encoding()
    )
    sample = rows.dense(shape=(1, 9, 64))
    yield excite.source_for(
        gpu, Excite(sample, sample, Encoding(), Gate(Encoding(), (layer, layer)), Encoding())
    )
    yield lookup.prepare(Lookup(rows, rows, bytes(256))).source


def sources(capability):
    gpu = emulator.EmulatedGpu(CARDS[capability].processors)
    gpu.capability, gpu.shared_bytes = capability, CARDS[capability].shared_kib * 2**10
    # The tensor cores take each type with instructions of its own.
    stem = "x=2x3x17x20 w=16x3x3x3 stride=2 padding=1 channels_last"
    for kind, dtype in itertools.product(
        ("conv", "conv_backward_filter"), ("bfloat16", "float16", "float32")
    ):
        geometry = Geometry(parse_problem(f"{kind} {dtype} {stem}", "cuda"))
        for kernel in KERNELS.values():
            yield from (
                tiling.launch_configuration(geometry, gpu).source
                for tiling in list(kernel.tilings(geometry, gpu))[:1]
            )
    for dtype, transposed in zip(("bfloat16", "float16", "float32"), (False, True, False), strict=True):
        family = DType(dtype), 2, transposed, not transposed
        yield any_size.gemm_source(*family, True, capability >= 80, 32, not transposed, not transposed)
    yield any_size.gemm_source(*family, False, False, 32, False, True)
    yield any_size.plain_source(*family)
    source, bias = TensorSpec((4, 64, 20, 20), "bfloat16", "cuda"), TensorSpec((64,), "float32", "cuda")
    huge = source.dense(shape=(4, 64, 4096, 4096), dtype=DType.FLOAT64)
    for step in (
        Elementwise(source.dense(Layout.CHANNELS_LAST, dtype=DType.FLOAT16), source),
        Elementwise(source, source, Epilogue(bias, source, activation=Activation.GELU)),
        Elementwise(huge, None, Epilogue(bias, activation=Activation.ELU)),
    ):
        yield elementwise.prepare(step)[0]
    yield from graph_sources(gpu)
    yield from integer_sources(gpu)
    yield PATTERNS
    yield Source.of(PATTERNS.package, "spectra.cu", REAL="float32")
    yield Source.of(PATTERNS.package, "frames.cu", REAL="float32", RANK=4)


@pytest.mark.parametrize("capability", [pytest.param(c, marks=[pytest.mark.long] * (c != 90)) for c in CARDS])
def test_every_kernel_compiles(capability):
    compiled = {
        source.file
        for source in sources(capability)
        if compiler.compile_cubin(source, compiler.architecture_of(capability))[1:4] == b"ELF"
    }
    files = {
        name
        for each in ("nvrtc", "cudnn")
        for name in compiler._texts(f"convengine_{each}")
        if name.endswith(".cu")
    }
    assert files - compiled == ({"mma.cu", "mma_filter.cu"} if capability < 80 else set())


def test_a_compiled_kernel_is_kept_and_a_damaged_or_misplaced_one_is_not_used(store):
    assert compiler.cached_cubin(PATTERNS, "sm_90") is None
    cubin = compiler.compile_cubin(PATTERNS, "sm_90")
    assert compiler.cached_cubin(PATTERNS, "sm_90") == cubin
    assert compiler.cached_cubin(PATTERNS, "sm_80") is None
    (file,) = (store.parent / "kernels").iterdir()
    whole = file.read_bytes()
    compiler._path(PATTERNS, "sm_80").write_bytes(whole)
    assert compiler.cached_cubin(PATTERNS, "sm_80") is None
    for damaged in (b"", whole[:-1], whole[:100] + bytes([whole[100] ^ 1]) + whole[101:]):
        file.write_bytes(damaged)
        assert compiler.cached_cubin(PATTERNS, "sm_90") is None


def test_kernels_compile_where_none_can_be_kept(store):
    store.parent.parent.write_text("a file, where the directory would be")
    assert compiler.compile_cubin(PATTERNS, "sm_90")[1:4] == b"ELF"


def test_the_oldest_kept_kernels_make_room(store, monkeypatch):
    old = store.parent / "kernels" / "old.cubin"
    old.parent.mkdir(parents=True)
    old.write_bytes(bytes(2000))
    monkeypatch.setattr(compiler, "_MAX_KEPT_BYTES", 1000)
    compiler.compile_cubin(PATTERNS, "sm_90")
    assert not old.exists()
    assert compiler.cached_cubin(PATTERNS, "sm_90")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line", "pin"),
    [
        (
            "conv bfloat16 x=4x3x32x32 w=32x3x7x7 stride=2 padding=3 bias prepacked channels_last",
            "nvrtc:mma*",
        ),
        ("conv_backward_filter x=4x32x14x14 w=32x1x7x7 padding=3 groups=32", "nvrtc:direct*"),
        ("conv bfloat16 x=4x3x32x32 w=32x3x7x7 stride=2 padding=3 channels_last", "fold* > cudnn:*"),
        ("conv x=2x4x30x33 w=4x1x17x17 padding=8 groups=4 prepacked", "fft"),
    ],
)
def test_a_captured_call_replays_on_new_values(line, pin):
    case, own = Case(line, "cuda:0"), engine(pin={line: pin}, selection="heuristic")
    first, second = case.operands
    second = own.prepack(second) if case.problem.prepacked else second

    def call():
        return getattr(own, case.problem.kind)(first, second, **case.arguments)

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    first.normal_()
    graph.replay()
    case.check(result)


@pytest.mark.gpu
def test_a_kernel_that_starts_early_still_sees_what_the_one_before_wrote():
    """Each call reads the last one's result, and writes over its input."""
    own = engine(backends=["nvrtc"], selection="heuristic")
    x, shift = torch.zeros(16, 64, 64, 64, device="cuda"), torch.zeros(64, 1, 3, 3, device="cuda")
    shift[:, :, 0, 1], y, ones = 1, torch.empty_like(x), torch.ones(64, device="cuda")
    for _ in range(50):
        x, y = own.conv(x, shift, ones, padding=1, groups=64, out=y), x
    assert (x == torch.arange(1, 65, device="cuda").clamp(max=50)[:, None]).all()
