"""The features that a backend must declare, and the rewrites that serve a backend which does not."""

import pytest

from convengine.ir.notation import parse_problem
from convengine.planning.keys import unscaled_line
from tests.fakes import FakeBackend
from tests.support import BACKENDS, Case, assert_no_candidate_fails, engine

LAYER = "conv x=2x8x6x7 w=8x8x3x3 padding=1 channels_last"


@pytest.mark.parametrize("activation", ["hardswish", "hardsigmoid", "mish", "clip", "gelu_tanh"])
def test_a_backend_sees_a_newer_activation_only_if_it_declares_it(activation):
    case, old, new = Case(f"{LAYER} bias activation={activation}"), FakeBackend(), FakeBackend()
    old.estimated_cost = lambda problem: old.asked.append(problem) or 1
    new.features = {activation}
    for backend, rewrites in ((old, ("unfuse",)), (new, ())):
        own = engine([backend], backends=["fake"], selection="heuristic")
        assert case.plan(own).rewrites == rewrites
        case.run_and_check(own)
    case.run_and_check(engine([old], selection="heuristic"))
    assert not any(problem.epilogue.activation for problem in old.asked)


def test_beta_is_in_the_line_and_not_in_the_key():
    problem = parse_problem(f"{LAYER} activation=clip alpha=-inf beta=0")
    assert str(problem).endswith("activation=clip alpha=-inf beta=0.0")
    assert parse_problem(str(problem)) == problem
    only_beta = parse_problem(f"{LAYER} activation=clip beta=3")
    assert (
        unscaled_line(problem) == unscaled_line(only_beta) == str(parse_problem(f"{LAYER} activation=clip"))
    )


def test_each_beta_gets_its_own_kernel_from_one_tuning(device):
    own = engine()
    for beta in (1, 0.25):
        Case(f"{LAYER} activation=clip beta={beta}", device).run_and_check(own)
    assert own.stats().tunings == 1


@pytest.mark.parametrize("bounds", ["alpha=0.5 beta=-0.5", "alpha=-inf beta=inf", "alpha=-3e38 beta=0.1"])
def test_a_clip_may_have_crossed_or_open_bounds(bounds, device):
    case = Case(f"{LAYER} bias activation=clip {bounds}", device)
    for backend in BACKENDS[device]:
        assert assert_no_candidate_fails(backend, case.problem)
        case.run_and_check(engine(backends=[backend], selection="heuristic"))
