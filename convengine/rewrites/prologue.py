"""The prologue as a step of its own."""

from dataclasses import replace

from convengine.ir.formula import Formula, Function, Term
from convengine.ir.problem import Problem
from convengine.ir.prologue import Prologue
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite, Transform
from convengine.rewrites.view import View
from convengine.runtimes.graph_steps import SOURCE_ROLES, Pointwise


class SeparatePrologue(Rewrite):
    """Computes the prologue into a dense temporary, and runs the problem on that without one."""

    name = "prologue"
    removes_prologue = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        return [Candidate(self.name)] if problem.prologue else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering, ones = Lowering(problem), (1,) * len(problem.axes)
        sources = [lowering.operands["x"]]
        sources += (
            View(role, replace(spec, shape=spec.shape + ones, strides=spec.strides + ones))
            for role, spec in problem.prologue.tensors.items()
        )
        x = lowering.temporary(problem.x.dense())
        step = Pointwise(x.spec, tuple(source.spec for source in sources), _formula(problem.prologue))
        lowering.add(Transform(step, {"y": x, **dict(zip(SOURCE_ROLES, sources, strict=False))}))
        lowering.compute({"x": x}, replace(problem, prologue=Prologue()))
        return lowering


def _formula(prologue: Prologue) -> Formula:
    """The prologue as a formula of x and then its own tensors."""
    functions = [Function.MULTIPLY] * bool(prologue.scale) + [Function.ADD] * bool(prologue.shift)
    inputs, latest = 1 + len(functions), 0
    terms: list[Term] = []
    for index, function in enumerate(functions):
        terms.append(Term(function, (latest, 1 + index)))
        latest = inputs + index
    if prologue.activation:
        terms.append(Term(prologue.activation, (latest,), prologue.alpha, prologue.beta))
    return Formula(inputs, tuple(terms))
