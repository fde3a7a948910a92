"""The product's two float64 truths, the reference backend and the tuner's oracle, against PyTorch."""

import numpy as np
import pytest
import torch

import convengine as ce
from convengine import reference
from convengine.ir.notation import parse_problem
from convengine.planning.oracle import Oracle
from tests.support import Case, engine, passes, truth

PROBLEMS = [
    problem for problem in ce.testing.problems() if min(problem.x.strides) > 0 < min(problem.y.strides)
]
LARGER = [
    f"{kind}{suffix} {rest}"
    for suffix in ("", "_backward_data", "_backward_filter")
    for kind, rest in (
        ("conv", "x=9x40x47x33 w=96x20x5x4 stride=2x3 padding=2:0x1 groups=2 channels_last"),
        ("deconv", "x=3x48x300 w=48x40x33 stride=7 dilation=2 padding=5 output_padding=6"),
    )
]


@pytest.mark.parametrize(
    "line", [*(str(p) for p in PROBLEMS if not (p.prologue or p.epilogue.slope)), *LARGER]
)
def test_the_reference_matches_pytorch(line):
    case, only_reference = Case(line), engine(backends=["reference"])
    case.check(case.run(only_reference), "strict")
    assert case.plan(only_reference).backend == "reference"


@pytest.mark.parametrize("line", LARGER)
def test_the_reference_is_right_across_its_blocks(line, monkeypatch):
    monkeypatch.setattr(reference, "_BLOCK_ELEMENTS", 2000)
    Case(f"{line} float64").run_and_check(engine(backends=["reference"]))


@pytest.mark.parametrize("problem", [*PROBLEMS[::3], *map(parse_problem, LARGER)], ids=str)
@pytest.mark.parametrize("exhaustive", [False, True])
def test_the_oracle_matches_pytorch(problem, exhaustive):
    exhaustive &= problem.flops < 1e7
    oracle = Oracle(problem, exhaustive)
    tensors = {}
    for role, pattern in oracle.patterns.items():
        spec = problem.tensors[role]
        memory = np.resize(pattern.astype(np.float64), spec.span_bytes // spec.dtype.itemsize)
        tensors[role] = torch.from_numpy(memory).as_strided(spec.shape, spec.strides)
    expected, magnitude = truth(problem, tensors)
    laid_out = torch.empty_strided(problem.result.shape, problem.result.strides, dtype=torch.float64)
    memory = laid_out.copy_(expected).as_strided((laid_out.untyped_storage().size() // 8,), (1,))
    np.testing.assert_allclose(
        oracle.expected, memory.numpy()[oracle.offsets], rtol=0, atol=1e-13 * magnitude
    )
    assert oracle.magnitude <= 2 * magnitude
    assert {0, problem.result.span_bytes // problem.dtype.itemsize - 1} <= set(oracle.offsets.tolist())
    if exhaustive:
        assert len(set(oracle.offsets.tolist())) == problem.result.size


@pytest.mark.parametrize("line", passes("conv x=5x2x12x13x14 w=3x2x5x5x5"))
def test_the_oracle_samples_both_corners_where_chance_would_miss_them(line):
    problem = parse_problem(line)
    assert {0, problem.result.size - 1} <= set(Oracle(problem).offsets.tolist())


def test_tolerance_is_the_documented_table():
    tolerance = ce.testing.tolerance
    assert [tolerance("float32", p) for p in ("strict", "standard", "tf32")] == [2e-5, 5e-5, 2e-3]
    assert [tolerance(t) for t in (np.float64, torch.float16, "bfloat16")] == [1e-12, 2e-3, 1.6e-2]
    assert [tolerance(t, terms=4 * 16_384) for t in ("float64", "float32", "float16")] == [2e-12, 1e-4, 2e-3]
