"""Any geometry, layout, type and epilogue. `make test-long` runs these with many more seeds."""

import glob

import pytest
from hypothesis import strategies as st

import convengine as ce
from convengine.ir.notation import parse_problem
from convengine.rewrites import REWRITES
from tests.fakes import Anything
from tests.strategies import check_all, degenerate_shapes, lines
from tests.support import BACKENDS, Case, assert_no_candidate_fails, engine


@pytest.mark.parametrize("problems", [lines, degenerate_shapes])
@pytest.mark.parametrize("which", [0, 1], ids=["the vendor's", "ours"])
def test_every_candidate_matches_float64(which, problems, device, seed):
    backend, passed = BACKENDS[device][which], []
    check_all(
        problems(),
        lambda line: passed.append(assert_no_candidate_fails(backend, parse_problem(line, device))),
        seed,
        examples=40 if device == "cpu" else 8,  # A GPU's candidates are compiled for each.
    )
    assert any(passed)


def test_every_rewrite_matches_pytorch(device, seed):
    def check(line):
        case = Case(line, device)
        for rewrite in REWRITES:
            for candidate in rewrite.candidates(case.problem)[:3]:
                try:
                    rewrite.lower(case.problem, candidate)
                except ce.UnsupportedError:
                    continue
                pin = {line: glob.escape(str(candidate))}
                case.run_and_check(
                    engine([Anything()], backends=["anything"], selection="heuristic", pin=pin)
                )

    check_all(lines(may_reverse=False), check, seed, examples=60 if device == "cpu" else 8)


@pytest.mark.filterwarnings("ignore:none of", "ignore:.*slow reference")
def test_a_call_matches_pytorch_under_any_policy(device, seed):
    def check(example):
        line, fields = example
        Case(line, device).run_and_check(engine(tuning_budget=0.05, **fields))

    policies = {
        "precision": st.sampled_from(["standard", "strict", "tf32"]),
        "deterministic": st.booleans(),
        "workspace_limit": st.sampled_from(["1GiB", "64KiB", 0]),
    }
    examples = st.tuples(lines(may_reverse=False), st.fixed_dictionaries(policies))
    check_all(examples, check, seed, examples=60 if device == "cpu" else 8)


def test_a_problem_reads_back_from_its_line(seed):
    def check(line):
        problem = parse_problem(line, "cuda")
        assert parse_problem(str(problem), "cuda") == problem

    check_all(lines(), check, seed, examples=100)
