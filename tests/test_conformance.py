"""Every candidate of every backend."""

import functools
import glob

import pytest

import convengine as ce
from convengine.arrays.foreign import ForeignAdapter
from convengine.cli.workloads import PASSES, read_workload
from convengine.dispatch.workspace import device_context
from convengine.ir.notation import parse_problem
from convengine.ir.tensor import Layout
from convengine.planning.profiler import Profiler
from convengine.planning.records import flatten
from convengine.plugin_api.kernel import Tier
from convengine.runtimes import runtime_for
from convengine_nvrtc.backend import NvrtcBackend
from convengine_onednn.backend import OneDnnBackend
from tests.fakes import Algorithm, FakeBackend
from tests.support import BACKENDS, ROOT, Case, engine, passes, run_python, tightest_precision
from tests.test_hard_cases import CASES

SUITE = [str(problem) for problem in ce.testing.problems("cuda:0")]


@pytest.mark.parametrize("line", SUITE)
def test_every_vendor_candidate_matches_float64(line, device):
    problem = parse_problem(line, device)
    if device == "cpu" and problem.dtype == "float64":
        assert not any(trial.error is not None for trial in ce.testing.check_problem("onednn", problem))
    else:
        ce.testing.assert_conforms(BACKENDS[device][0], [problem])


@pytest.mark.gpu
@pytest.mark.parametrize("line", SUITE)
def test_every_candidate_of_our_cuda_kernels_matches_float64(line):
    """Each within the tightest bound that lets it run."""
    problem, runtime, backend = parse_problem(line, "cuda"), runtime_for("cuda:0"), NvrtcBackend()
    try:
        candidates = backend.candidates(problem, Tier.FIRST)
    except ce.UnsupportedError:
        assert problem.dtype == "float64" or max(problem.w.shape[0] // problem.groups, problem.w.shape[1]) > 1
        return
    context = device_context(runtime, ForeignAdapter(), None, 0)
    with runtime.activate():
        for candidate in candidates:
            profiler = Profiler(problem, context, tightest_precision(candidate.notes), exhaustive=True)
            profiler.verify(backend.build(problem, candidate))


@pytest.mark.gpu
@pytest.mark.parametrize("line", [line for line in SUITE if "float64" not in line][::25])
def test_our_cuda_kernels_conform_inside_rewrites(line):
    ce.testing.assert_conforms("nvrtc", [parse_problem(line, "cuda")], "tf32")


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(12))
@pytest.mark.parametrize("backend", ["cudnn", "nvrtc"])
def test_the_gpus_backends_conform_on_integers(backend, part):
    ce.testing.assert_conforms(backend, ce.testing.quantized_problems("cuda:0")[part::12])


def test_the_reference_conforms(device):
    ce.testing.assert_conforms("reference", ce.testing.problems(device)[:: 1 if device == "cpu" else 7])


@pytest.mark.parametrize("kind", ["conv", "deconv"])
@pytest.mark.parametrize("layout", ["", "channels_last"])
def test_every_candidate_keeps_the_adjoint_identity(kind, layout, device):
    """<conv(x, w), dy> = <x, dx> = <w, dw>, through the public interface, one pinned candidate at a time."""
    lines = passes(f"{kind} x=2x16x9x8 w=16x16x3x3 stride=2 padding=1 {layout}")
    forward = Case(lines[0], device)
    tensors = forward.tensors | {"y": Case(lines[1], device).tensors["y"]}
    products = []
    for line in lines:
        case = Case(line, device)
        case.operands = [tensors[role] for role in case.problem.kind.inputs]
        names = {trial.name for _, trial in flatten(case.plan(engine()).trials) if trial.error is not None}
        assert len(names) > 1
        for name in names:
            pinned = engine(pin={line: glob.escape(name)})
            assert case.plan(pinned).name == name
            terms = case.run(pinned).double() * tensors[case.problem.kind.result].double()
            products.append((float(terms.sum()), float(terms.square().sum().sqrt())))
    assert all(abs(product - products[0][0]) < 5e-5 * norm for product, norm in products)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.long), "bfloat16"])
@pytest.mark.parametrize(
    "layer", read_workload(ROOT / "configs/workloads/layers.json"), ids=lambda layer: layer.name
)
@pytest.mark.parametrize("backend", ["onednn", "simd"])
def test_no_real_layer_ends_on_a_reference_kernel(layer, dtype, backend, monkeypatch):
    # Only who takes the layer is asked here, so it need not be run. Falling back would also warn.
    monkeypatch.setattr(
        "convengine.planning.contest.Contest._open_profiler",
        lambda self: setattr(self, "_lacks_buffers", True),
    )
    ranked = engine(selection="heuristic", backends=[backend, "reference"])
    for which, layout in zip(PASSES * 2, [*Layout] * 3, strict=True):
        problem = layer.problem(which, layer.cpu_batches[-1], "cpu", layout, dtype)
        geometry = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups")}
        shape = {f"{role}_shape": problem.result.shape for role in "xw" if role == problem.kind.result}
        plan = ranked.plan(
            problem.kind, *(problem.tensors[role] for role in problem.kind.inputs), **geometry, **shape
        )
        assert plan.backend == backend
        assert "ref" not in plan.algorithm


def test_an_inverse_stft_is_not_offered_the_kernels_that_take_minutes_to_generate():
    problem = parse_problem("deconv x=1x1026x1x224 w=1026x1x1x1024 stride=1x256", "cpu")
    names = [candidate.name for candidate in OneDnnBackend().candidates(problem, Tier.FIRST)]
    assert names
    assert not any("brgconv_strided" in name for name in names)


def test_a_long_row_is_not_offered_the_filter_gradient_that_unrolls_it():
    code = """
        from convengine.backend import Tier
        from convengine.ir.notation import parse_problem
        from convengine_onednn.backend import OneDnnBackend
        for width in (1000, 1000_000):
            problem = parse_problem(f"conv_backward_filter x=1x3x3x{width} w=3x3x3x3 padding=1")
            print("jit:avx2" in [each.name for each in OneDnnBackend().candidates(problem, Tier.FIRST)])
    """
    assert run_python(code, env={"ONEDNN_MAX_CPU_ISA": "AVX2"}).split() == ["True", "False"]


@pytest.mark.filterwarnings("ignore::convengine.ConvEngineWarning")
def test_onednn_takes_the_longest_rows_only_as_a_fallback():
    case = Case("conv x=1x1x1x1100000 w=2x1x1x5")
    with pytest.raises(ce.UnsupportedError, match="so it is a fallback"):
        OneDnnBackend().candidates(case.problem, Tier.FIRST)
    assert any("ref" not in each.name for each in OneDnnBackend().candidates(case.problem, Tier.FALLBACK))
    case.run_and_check(engine(backends=["onednn"], tuning_budget=0.2))


@pytest.mark.parametrize("line", passes(f"conv x={2**40}x1x1x1 w=3x1x1x1"))
def test_onednn_is_not_shown_a_batch_that_would_wrap(line):
    with pytest.raises(ce.UnsupportedError, match=r"x has 2\^31 elements or more"):
        OneDnnBackend().candidates(parse_problem(line), Tier.FIRST)


@pytest.mark.long
def test_kernels_that_crash_onednn_on_avx2_are_denied():
    code = """
        import sys, convengine as ce
        from convengine.ir.notation import parse_problem
        ce.testing.assert_conforms("onednn", map(parse_problem, sys.argv[1:]))
        print("conforms")
    """
    scaled = "conv x=3x16x9x13 w=16x1x3x1 groups=16 side_input side_input_scale=3 channels_last"
    traps = CASES["a strided 1x1 on few channels"], CASES["only padding is read"]
    lines = *(line for trap in traps for line in passes(trap)), scaled
    assert run_python(code, *lines, env={"ONEDNN_MAX_CPU_ISA": "AVX2"}) == "conforms\n"


def test_the_kit_fails_a_wrong_backend_and_one_that_declines_everything():
    check = functools.partial(ce.testing.assert_conforms, problems=ce.testing.problems()[:2])
    check(FakeBackend())
    with pytest.raises(AssertionError, match="fake:idle: it set 0 elements"):
        check(FakeBackend(sound=Algorithm(), idle=Algorithm(fault=lambda *_: None)))
    with pytest.raises(AssertionError, match="declined every problem"):
        check(FakeBackend(never=Algorithm(takes=lambda problem: False)))


def test_the_kit_looks_at_every_element():
    def one_is_off(problem, arrays, workspace):
        ce.reference.compute(problem, arrays)
        arrays["y"][1, 17, 20, 9] += 1

    problem = parse_problem("conv x=2x40x30x30 w=40x40x1x1")
    with pytest.raises(AssertionError, match="fake:only: its error is"):
        ce.testing.assert_conforms(FakeBackend(only=Algorithm(fault=one_is_off)), [problem])
