"""The strides that cuDNN is shown. No GPU is needed."""

import pytest

from convengine.ir.notation import parse_problem
from convengine_cudnn.layouts import layouts_of, normalized_specs
from tests.strategies import check_all, lines


@pytest.mark.parametrize(
    ("x", "layout", "strides"),
    [
        ("2x8x1x1", "channels_last", (8, 1, 8, 8)),
        ("1x1x5x4 y=1x4x5x4/cl", "", (20, 1, 4, 1)),
        ("1x1x5x4 y=1x4x5x4", "", (20, 20, 4, 1)),
        ("2x8x5x1/180,1,36,999", "channels_last", (180, 1, 36, 36)),
        ("1x8x1x5/999,1,999,36", "channels_last", (180, 1, 180, 36)),
        ("2x8x1x5/80,10,999,1", "", (80, 10, 10, 1)),
        ("2x8x5x1/160,20,4,999", "", (160, 20, 4, 1)),
    ],
)
def test_an_axis_of_length_1_keeps_its_place_in_the_order(x, layout, strides):
    problem = parse_problem(f"conv {layout} x={x} w=4x{x.split('x')[1]}x3x3 padding=1", "cuda")
    assert normalized_specs(problem)["x"].strides == strides


def test_the_elements_stay_where_they_are_and_a_dense_tensor_looks_dense(seed):
    def check(line):
        problem = parse_problem(line, "cuda")
        if all(layouts_of(spec) for role, spec in problem.tensors.items() if role != "bias"):
            for role in ("x", "w", "y"):
                spec, shown = problem.tensors[role], normalized_specs(problem)[role]
                assert shown.canonical() == spec
                if spec.layout:
                    assert shown.strides in [layout.strides(spec.shape) for layout in layouts_of(spec)]

    check_all(lines(), check, seed, examples=100)
