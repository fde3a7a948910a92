"""On a GPU, a new size compiles nothing, and a size that recurs is tuned without a stall."""

import contextlib
import json
import threading
import time

import pytest
import torch

import convengine as ce
from convengine.arrays.foreign import ForeignAdapter
from convengine.backend import Tier
from convengine.dispatch.workspace import device_context
from convengine.ir.notation import parse_problem
from convengine.planning.profiler import Profiler, WrongResult
from convengine.runtimes import runtime_for
from convengine.runtimes.cuda import compiler
from convengine.runtimes.cuda.runtime import CudaRuntime
from convengine_cudnn.backend import CudnnBackend
from tests.support import Case, engine, passes, run_python, start_python, tightest_precision

pytestmark = pytest.mark.gpu
WAITED_S = CudaRuntime.waited_s  # Before the fixture that silences it.

# `{}` is a layer's batch, and then its extents.
LAYERS = [
    *passes("conv bfloat16 x={}x64x{}x{} w=48x64x3x3 padding=1 channels_last"),
    *passes("conv x={}x24x{}x{} w=40x24x3x3 stride=2 padding=1"),
    *passes("conv x={}x64x{}x{} w=32x64x1x1 channels_last"),
    *passes("conv float16 x={}x32x{}x{} w=32x1x5x5 padding=2 groups=32 channels_last"),
    *passes("conv float16 x={}x3x{}x{} w=32x3x7x7 stride=2 padding=3"),
    "conv float16 x={}x32x{}x{} w=32x32x3x3 padding=1 channels_last bias side_input activation=relu",
    "conv x={}x32x{}x{} w=32x8x3x3 padding=1 groups=4 bias",
    "deconv bfloat16 x={}x32x{}x{} w=32x16x4x4 stride=2 padding=1 channels_last",
]
SIZES = [
    (1, 1, 1),
    (3, 1, 2),
    (1, 1, 70),
    (1, 70, 1),
    (1, 3, 3),
    (2, 7, 9),
    (1, 5, 13),
    (5, 16, 17),
    (1, 31, 33),
]


@pytest.fixture
def compilations(monkeypatch):
    """The thread of each."""
    threads, compile_cubin = [], compiler.compile_cubin

    def noting(source, architecture):
        threads.append(threading.current_thread())
        return compile_cubin(source, architecture)

    monkeypatch.setattr(compiler, "compile_cubin", noting)
    return threads


@pytest.mark.parametrize("layer", LAYERS)
def test_each_cudnn_engine_is_right_at_any_size_that_it_takes(layer):
    backend, runtime, checked = CudnnBackend(), runtime_for("cuda:0"), 0
    context = device_context(runtime, ForeignAdapter(), None, 0)
    lender, *problems = (parse_problem(layer.format(*size), "cuda") for size in [(2, 28, 28), *SIZES])
    wrong = []
    with runtime.activate():
        lent = [each for each in backend.candidates(lender, Tier.FIRST) if not each.build_s]
        for problem in lender, *problems:
            if problem.x.layout != lender.x.layout or problem.y.layout != lender.y.layout:
                continue  # It is of another family.
            profilers = {}
            for candidate in list(lent):
                precision = tightest_precision(candidate.notes).replace("strict", "standard")
                if precision not in profilers:
                    profilers[precision] = Profiler(problem, context, precision, exhaustive=True)
                try:
                    profilers[precision].verify(backend.build(problem, backend.adapt(problem, candidate)))
                    checked += problem is not lender
                except (ce.UnsupportedError, WrongResult) as error:
                    if problem is lender:
                        lent.remove(candidate)
                    elif isinstance(error, WrongResult):
                        wrong.append(f"{problem}: {candidate}: {error}")
    assert not wrong, "\n".join(wrong)
    assert checked


@pytest.mark.parametrize(
    "layer",
    [
        *LAYERS[:6],
        *LAYERS[9:12],
        *LAYERS[-3:],
        *passes("conv bfloat16 x={0}x32x{1}{2} w=48x32x3 stride=2"),
    ],
)
def test_a_new_size_neither_compiles_nor_checks(layer, compilations, monkeypatch):
    own = engine(selection="borrow", precision="tf32")
    with own.tuning():
        Case(layer.format(2, 28, 28), "cuda:0").run_and_check(own)
    compilations.clear()
    monkeypatch.setattr(Profiler, "verify", lambda *_: pytest.fail("a kernel was checked"))
    sizes = [(1, 27, 30), (3, 33, 19), (2, 28, 29), (1, 9, 64)]
    for size in sizes:
        Case(layer.format(*size), "cuda:0").run_and_check(own)
    assert threading.current_thread() not in compilations
    assert own.stats().borrowings == len(sizes)


@pytest.mark.parametrize("fields", [{"selection": "heuristic"}, {"deterministic": True}], ids=str)
def test_without_tuning_a_layers_later_sizes_compile_nothing_of_their_own(fields):
    own, layer = engine(**fields), "conv x=2x32x{0}x{0} w=32x1x3x3 padding=1 groups=32"
    cases = [Case(layer.format(extent), "cuda:0") for extent in (20, 21, 22)]
    for case in cases:
        case.run_and_check(own)
    backends = [case.plan(own).backend for case in cases]
    assert backends == ["cudnn" if "deterministic" in fields else "nvrtc", "cudnn", "cudnn"]


def test_a_size_that_recurs_is_compiled_by_workers_and_can_be_captured_all_the_while(compilations):
    own, layer = engine(), "conv bfloat16 x=2x48x{}x37 w=48x1x5x5 padding=2 groups=48 channels_last prepacked"
    Case(layer.format(30), "cuda:0").run(own)
    compilations.clear()
    case, stream = Case(layer.format(31), "cuda:0"), torch.cuda.Stream()
    x, w = case.operands[0], own.prepack(case.operands[1])
    torch.cuda.synchronize()
    deadline = time.monotonic() + 100
    with torch.cuda.stream(stream):
        while own.stats().tunings < 2:
            assert time.monotonic() < deadline
            for _ in range(20):
                own.conv(x, w, **case.arguments)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            own.conv(x, w, **case.arguments)
            time.sleep(0.02)  # The workers go on meanwhile.
            graph.capture_end()
            case.out.zero_()
            graph.replay()
            case.check(case.out)
    assert compilations
    assert threading.current_thread() not in compilations
    assert own.stats().failures == 0


def test_a_choice_that_is_timed_beside_a_busy_process_is_marked_as_noisy(monkeypatch):
    monkeypatch.setattr(CudaRuntime, "waited_s", WAITED_S)
    code = """
        import torch
        a = torch.randn(8192, 8192, device="cuda")
        a @ a
        print(flush=True)
        while True:
            a @ a
    """
    case, own = Case("conv x=2x64x14x14 w=64x64x1x1", "cuda:0"), engine(backends=["cudnn"], tuning_budget=0.3)
    with start_python(code) as other, contextlib.ExitStack() as cleanup:
        cleanup.callback(other.kill)
        other.stdout.readline()
        case.run_and_check(own)
    assert case.plan(own)._program.selection.noisy


@pytest.mark.long
@pytest.mark.parametrize("backend", ["nvrtc", "cudnn"])
def test_memory_levels_off_over_ten_thousand_sizes(backend):
    code = """
        import json, sys, numpy as np, torch, convengine as ce
        from convengine.runtimes import gpu_for
        engine, samples = ce.Engine(ce.Config(backends=[sys.argv[1]])), []
        w = engine.prepack(torch.ones(32, 32, 3, 3, device="cuda"))
        for count, number in enumerate(np.random.default_rng(0).permutation(10_000)):
            x = torch.ones(1, 32, 33 + number // 100, 33 + number % 100, device="cuda")
            assert (engine.conv(x, w) - 288).abs().max() < 0.1
            if count in (5999, 9999):
                host = int(open("/proc/self/statm").read().split()[1])
                samples.append([host, torch.cuda.memory_reserved(), len(gpu_for("cuda:0")._modules)])
        print(json.dumps(samples))
    """
    earlier, later = json.loads(run_python(code, backend))
    assert later[0] < 1.05 * earlier[0]
    assert later[1] <= 1.05 * earlier[1]
    assert later[2] == earlier[2]
