"""Prologues and PReLU, which only a graph or a problem's line can pose."""

import contextlib
import glob

import pytest
import torch

import convengine as ce
from convengine.arrays.foreign import ForeignAdapter
from convengine.dispatch.workspace import device_context
from convengine.ir.notation import parse_problem
from convengine.planning.keys import family_of, unscaled_line
from convengine.planning.offers import rewrite_offers
from convengine.planning.program import Origin
from convengine.planning.routes import small_relative
from convengine.rewrites import REWRITES
from convengine.runtimes import runtime_for
from tests.fakes import Anything, FakeBackend
from tests.strategies import check_all, graph_lines
from tests.support import CALL_ACTIVATIONS, Case, engine
from tests.test_rewrites import FAMILIES, GEOMETRIES
from tests.test_simd import backend, verify_all  # noqa: F401

LAYER = "conv x=2x20x9x10 w=24x20x3x3 padding=1 channels_last"
FUSED = [str(each) for each in ce.testing.problems() if each.prologue or each.epilogue.slope]


def run_and_check(own, line, settle=True):
    """Selects the line's kernel as a graph does, checks it against PyTorch, and returns its Program."""
    case, runtime = Case(line), runtime_for("cpu")
    with runtime.activate():
        context = device_context(runtime, ForeignAdapter(), None, 0)
        program = own._planner.program(case.problem, context, settle)
        case.check(case.run_kernel(program.built.kernel), own.config.precision)
    return program


@pytest.mark.parametrize("name", ["reference", "simd"])
def test_the_backends_that_fuse_them_match_pytorch(name):
    own = engine(backends=[name], selection="heuristic")
    for line in FUSED:
        assert run_and_check(own, line).built.choice.name.startswith(f"{name}:"), line


@pytest.mark.parametrize(
    ("line", "methods"),
    [
        ("conv x=2x37x14x13 w=32x37x3x3 padding=1", {"direct", "winograd"}),
        ("deconv x=2x37x14x13 w=37x32x3x3 padding=1", {"direct", "winograd"}),
        ("conv x=2x32x9x8 w=32x1x3x3 padding=1 groups=32", {"depthwise"}),
        ("conv x=2x16x30x30 w=16x1x31x31 padding=15 groups=16", {"depthwise"}),
        ("conv x=2x21x4x5 w=9x21x1x1", {"direct"}),
        ("conv x=2x21x1x1 w=9x21x1x1", {"direct"}),
    ],
)
@pytest.mark.parametrize("layout", ["", "channels_last"])
def test_each_method_keeps_padding_zero_and_samples_apart(backend, line, methods, layout, monkeypatch):  # noqa: F811
    monkeypatch.setattr("convengine_simd.backend._MAX_COST_RATIO", 100)
    rows = "x".join(map(str, parse_problem(line).x.shape[:2]))
    problem = parse_problem(f"{line} {layout} x_scale={rows} x_shift x_activation=sigmoid activation=prelu")
    is_plain_product = (
        problem.w.shape[2:] == (1, 1) and problem.x.strides[1] == 1 and problem.dtype.itemsize > 2
    )
    expected = methods | {"pointwise"} if is_plain_product else methods
    assert {candidate.name for candidate in verify_all(backend, problem)} == expected


@pytest.mark.parametrize("activation", CALL_ACTIVATIONS)
def test_each_activation_serves_before_and_after_the_sums(activation):
    line = f"{LAYER} x_shift x_activation={activation} side_input activation={activation}"
    run_and_check(engine(backends=["simd"], selection="heuristic"), line)


def test_the_planar_method_applies_a_prelu(backend):  # noqa: F811
    problem = parse_problem("conv x=2x5x28x31 w=5x1x3x3 padding=1 groups=5 activation=prelu")
    assert "planar" in {candidate.name for candidate in verify_all(backend, problem)}


def test_every_candidate_matches_float64_on_any_geometry(backend, seed):  # noqa: F811
    checked = []

    def check(line):
        problem = parse_problem(line)
        assert parse_problem(str(problem)) == problem
        with contextlib.suppress(ce.UnsupportedError):  # A rewrite would take it.
            checked.extend(verify_all(backend, problem))

    check_all(graph_lines(), check, seed, examples=25)
    assert checked


def test_every_rewrite_carries_a_prelu():
    checked = set()
    for line in (f"{each} bias activation=prelu" for each in GEOMETRIES + FAMILIES):
        for rewrite in (each for each in REWRITES if each.name not in checked):
            for offer in rewrite_offers(rewrite, parse_problem(line))[:1]:
                pin = {line: glob.escape(str(offer.candidate))}
                own = engine([Anything()], backends=["anything"], selection="heuristic", pin=pin)
                assert run_and_check(own, line).built.choice.name.startswith(rewrite.name)
                checked.add(rewrite.name)
    assert checked >= {each.name for each in REWRITES if not each.removes_prologue} - {
        "dequantize",
        "pad_channels",
    }


def test_a_backend_that_declares_no_prelu_serves_it_unfused():
    fake = FakeBackend()
    own = engine([fake], backends=["fake"], selection="heuristic")
    assert run_and_check(own, f"{LAYER} activation=prelu").built.choice.name == "unfuse > fake:only"
    assert not any(problem.features for problem in fake.asked)


def test_a_backend_that_declares_no_prologue_serves_it_after_a_step(seed):
    fake = FakeBackend()
    own = engine([fake], backends=["fake"], selection="heuristic")
    for line in FUSED:
        program = run_and_check(own, line)
        assert program.built.choice.name.startswith("prologue > ") == bool(program.problem.prologue), line
    check_all(graph_lines(may_reverse=False), lambda line: run_and_check(own, line), seed, examples=30)
    assert not any(problem.features for problem in fake.asked)


def test_the_fused_and_the_separate_prologue_compete_and_can_be_pinned():
    line = f"{LAYER} x_scale=2x20 x_shift x_activation=relu prepacked"
    trials = run_and_check(engine(tuning_budget=30, exclude=["*winograd*"]), line).selection.trials
    assert {trial.name.split(":")[0].split()[0] for trial in trials if trial.time_s} == {"simd", "prologue"}
    pinned = engine(selection="heuristic", pin={line: "prologue > onednn:*"})
    assert run_and_check(pinned, line).built.choice.name.startswith("prologue > onednn:")


def test_a_prologue_is_part_of_the_family_and_its_alpha_is_not():
    words = "", "x_scale", "x_shift", "x_activation=relu", "activation=relu", "x_activation=leaky_relu"
    problems = [parse_problem(f"{LAYER} {word}") for word in words]
    assert len({family_of(problem) for problem in problems}) == len(words)
    assert unscaled_line(parse_problem(f"{LAYER} x_activation=leaky_relu x_alpha=0.2")) == str(problems[-1])


def test_a_new_alpha_or_size_borrows_the_fused_kernel():
    line = "conv x={0}x96x{1}x12 w=24x96x3x3 padding=1 channels_last x_scale={0}x96 activation=prelu"
    line += " x_activation=leaky_relu x_alpha={2}"
    own = engine(backends=["simd"], exclude=["prologue", "unfuse"], tuning_budget=0.05)
    run_and_check(own, line.format(1, 12, 0.1))
    run_and_check(own, line.format(1, 12, 0.5))
    borrowed = run_and_check(own, line.format(3, 9, 0.1), settle=False)
    assert (borrowed.origin, own.stats().tunings) == (Origin.BORROWED, 1)
    assert borrowed.built.choice.name.startswith("simd:")
    small = small_relative(borrowed.problem)
    assert (small.prologue.scale.shape, small.epilogue.slope.shape) == (small.x.shape[:2], (24,))


def test_an_empty_sum_still_gets_its_prelu():
    case = Case("conv x=2x0x4x4 w=3x0x1x1 x_shift bias activation=prelu")
    runtime = runtime_for("cpu")
    program = engine()._planner.program(case.problem, device_context(runtime, ForeignAdapter(), None, 0))
    expected = torch.prelu(case.tensors["bias"].view(1, 3, 1, 1), case.tensors["slope"])
    torch.testing.assert_close(case.run_kernel(program.built.kernel), expected.expand(2, 3, 4, 4))
