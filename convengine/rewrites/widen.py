"""A problem on a wider type."""

from convengine.ir.problem import Problem
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite


class Widen(Rewrite):
    """Computes a 16-bit problem in float32, and gives a float64 one its bias in float64."""

    name = "widen"

    def candidates(self, problem: Problem) -> list[Candidate]:
        wide = problem.dtype.accumulator
        return [Candidate(self.name)] if any(spec.dtype != wide for spec in problem.tensors.values()) else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return False

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        wide = problem.dtype.accumulator
        lowering = Lowering(problem)
        narrow = {role: spec for role, spec in problem.tensors.items() if spec.dtype != wide}
        lowering.compute_on_copies({role: spec.dense(dtype=wide) for role, spec in narrow.items()})
        return lowering
