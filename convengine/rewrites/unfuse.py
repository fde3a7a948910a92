"""The epilogue as a step of its own."""

from dataclasses import replace

from convengine.ir.epilogue import Activation, Epilogue
from convengine.ir.problem import Kind, Problem
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.lowering import Lowering, Rewrite, may_defer_epilogue

_CHEAP_ACTIVATIONS = None, Activation.RELU, Activation.RELU6, Activation.CLIP


class Unfuse(Rewrite):
    """Runs a problem without its epilogue, and applies that in a separate step.

    A fused kernel can be many times slower than the plain one followed by one elementwise pass.
    """

    name = "unfuse"
    removes_epilogue = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        if not (problem.epilogue and may_defer_epilogue(problem)):
            return []
        # Our CPU backends fuse these for nothing, so a second pass over the result can only cost.
        is_free = problem.kind is Kind.CONV and problem.epilogue.activation in _CHEAP_ACTIVATIONS
        return [
            Candidate(self.name, notes=frozenset([Note.UNLIKELY] * (is_free and problem.device == "cpu")))
        ]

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
