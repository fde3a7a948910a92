"""Candidates that a backend expects to lose are not timed, unless they are needed or there is time."""

import pytest

from convengine.backend import Candidate, Note
from convengine.ir.notation import parse_problem
from convengine_onednn.costs import is_outdone
from tests.fakes import Algorithm, FakeBackend
from tests.support import engine, normal

X, W = normal(1, 2, 5, 5), normal(2, 2, 3, 3)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "fake:likely"),
        ({"tuning_budget": 600}, "fake:unlikely"),
        ({"exclude": ["*:likely"]}, "fake:unlikely"),
    ],
    ids=["by default", "with a large budget", "when its backend has no other"],
)
def test_when_an_unlikely_candidate_is_tried(fields, expected, clock):
    unlikely = Algorithm(0.01, notes=frozenset([Note.UNLIKELY]))
    fake = FakeBackend(clock=clock, unlikely=unlikely, likely=Algorithm(0.02))
    other = FakeBackend("other", clock, slow=Algorithm(0.03))
    own = engine([fake, other], backends=["other", "fake"], **fields)
    assert own.plan("conv", X, W).name == expected


@pytest.mark.parametrize(("activation", "is_tried"), [("relu", False), ("gelu", True)])
def test_our_cpu_kernels_are_not_tried_without_an_epilogue_that_they_fuse_for_nothing(
    activation, is_tried, monkeypatch
):
    monkeypatch.setattr("convengine.planning.schedule._PATIENT_SHARE", 0)
    plan = engine(tuning_budget=600).plan("conv", X, W, activation=activation)
    (trial,) = (each for each in plan._program.selection.trials if each.name.startswith("unfuse"))
    assert (Note.UNLIKELY not in trial.reason) == is_tried


OFFERED = [
    Candidate(name, {"layout": layout})
    for name, layout in [
        ("brgconv:avx512_core", "channels_last"),
        ("brgconv:avx2", "channels_last"),
        ("jit:avx512_core", "channels_last"),
        ("jit:avx512_core", "any"),
        ("x64:gemm:jit", "channels_last"),
        ("x64:gemm:jit", "row_major"),
    ]
]


@pytest.mark.parametrize(
    ("line", "outdone"),
    [
        ("x=1x32x9x9 w=32x32x3x3", [1, 2, 4]),
        ("x=1x32x9x9 w=32x32x3x3 channels_last", [1, 3, 4, 5]),
        ("x=1x32x9x9 w=32x32x1x1 channels_last", [1, 3, 5]),
        ("x=1x32x9x9 w=32x1x3x3 groups=32 channels_last", [1, 3, 4, 5]),
        ("x=1x32x9x9 w=32x8x3x3 groups=4 channels_last", [5]),  # Eight channels fill no wider vector.
    ],
)
def test_onednn_doubts_narrow_vectors_and_needless_copies(line, outdone):
    problem = parse_problem(f"conv {line}")
    assert [n for n, each in enumerate(OFFERED) if is_outdone(problem, each, OFFERED)] == outdone
