"""The epilogue as a step of its own."""

from dataclasses import replace

from convengine.ir.epilogue import Epilogue
from convengine.ir.problem import Problem
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite, may_defer_epilogue


class Unfuse(Rewrite):
    """Runs a problem without its epilogue, and applies that in a separate step.

    A fused kernel can be many times slower than the plain one followed by one elementwise pass.
    """

    name = "unfuse"
    removes_epilogue = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        return [Candidate(self.name)] if problem.epilogue and may_defer_epilogue(problem) else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        y, side_input = lowering.operands["y"], lowering.operands.get("side_input")
        # y may be the side input, which must then survive until the epilogue has read it.
        sums = lowering.temporary(problem.y.dense()) if side_input else y
        lowering.compute({"y": sums}, replace(problem, epilogue=Epilogue()))
        lowering.transform(y, sums, problem.epilogue, side_input)
        return lowering
