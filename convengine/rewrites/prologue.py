"""The prologue as a step of its own."""

from dataclasses import replace

from convengine.ir.formula import Formula, FormulaWriter, Function
from convengine.ir.problem import Problem
from convengine.ir.prologue import Prologue
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite


class SeparatePrologue(Rewrite):
    """Computes the prologue into a dense temporary, and runs the problem on that without one."""

    name = "prologue"
    removes_prologue = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        return [Candidate(self.name)] if problem.prologue else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        sources = [lowering.operands[role] for role in ("x", *problem.prologue.tensors)]
        x = lowering.temporary(problem.x.dense())
        lowering.pointwise(x, sources, _formula(problem.prologue))
        lowering.compute({"x": x}, replace(problem, prologue=Prologue()))
        return lowering


def _formula(prologue: Prologue) -> Formula:
    """The prologue as a formula of x and then its own tensors."""
    functions = [Function.MULTIPLY] * bool(prologue.scale) + [Function.ADD] * bool(prologue.shift)
    writer, value = FormulaWriter(1 + len(functions)), 0
    for source, function in enumerate(functions, 1):
        value = writer.add(function, value, source)
    if prologue.activation:
        writer.add(prologue.activation, value, alpha=prologue.alpha, beta=prologue.beta)
    return writer.formula
