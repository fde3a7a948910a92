"""A 1-D problem as a 2-D one of height 1."""

from dataclasses import replace

from convengine.ir.problem import Problem
from convengine.ir.tensor import TensorSpec
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite
from convengine.rewrites.view import View


class As2d(Rewrite):
    """Runs a 1-D problem as a 2-D one of height 1.

    It costs nothing, and libraries keep their best kernels for two axes.
    """

    name = "as_2d"
    only_relabels = takes_integers = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        return [Candidate(self.name)] if len(problem.axes) == 1 else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        views = {
            role: View(role, _lifted(spec)) for role, spec in problem.tensors.items() if len(spec.shape) == 3
        }
        lifted = replace(
            problem,
            stride=(1, *problem.stride),
            padding=((0, 0), *problem.padding),
            dilation=(1, *problem.dilation),
        )
        lowering.compute(views, lifted)
        return lowering


def _lifted(spec: TensorSpec) -> TensorSpec:
    shape, strides = spec.shape, spec.strides
    return replace(spec, shape=(*shape[:2], 1, shape[2]), strides=(*strides[:2], 0, strides[2]))
