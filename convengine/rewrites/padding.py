"""Padding as real zeros."""

from dataclasses import replace

from convengine.ir.problem import Problem
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite


class ExplicitPadding(Rewrite):
    """Replaces padding with real zeros, by giving the wide tensor exactly the extent that the filter reaches.

    Where that tensor is read, it is copied into zeros. Where it is written, it is cut out afterwards.
    """

    name = "pad"

    def candidates(self, problem: Problem) -> list[Candidate]:
        if problem.kind.result == problem.kind.wide and problem.epilogue:
            return []  # Elements that the filter never reaches would miss it. Unfuse takes it off.
        return [Candidate(self.name)] if any(map(any, problem.padding)) else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return fast_copies and any(axis.evenest_after != axis.before for axis in problem.axes)

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        role = problem.kind.wide
        shape = (*problem.wide.shape[:2], *(axis.reach for axis in problem.axes))
        wide, padded = lowering.operands[role], lowering.temporary(problem.wide.dense(shape=shape))
        in_wide, in_padded = wide, padded
        for index, axis in enumerate(problem.axes, start=2):
            shared = max(min(axis.wide, axis.reach - axis.before), 0)
            in_wide = in_wide.cut(index, 0, shared)
            in_padded = in_padded.cut(index, axis.before, axis.before + shared)

        unpadded = replace(problem, padding=((0, 0),) * len(problem.axes))
        written = problem.kind.result == role
        if written:
            lowering.compute({role: padded}, unpadded)
        whole, part, source = (wide, in_wide, in_padded) if written else (padded, in_padded, in_wide)
        if part.spec.shape != whole.spec.shape:
            lowering.transform(whole, None)
        if part.spec.size:
            lowering.transform(part, source)
        if not written:
            lowering.compute({role: padded}, unpadded)
        return lowering
