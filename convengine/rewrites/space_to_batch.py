"""A dilated problem as a dense one on more, smaller samples."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from convengine.ir.epilogue import Epilogue
from convengine.ir.problem import Axis, Problem
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy, may_defer_epilogue
from convengine.rewrites.view import View


def _dense(axis: Axis) -> Axis:
    """The undilated axis that stands for `axis`.

    Whole dilations of padding stay padding, and the rest becomes zeros in the copy.
    """
    if axis.dilation == 1:
        return axis
    before, rest = divmod(axis.before, axis.dilation)
    wide, narrow = -(-(axis.wide + rest) // axis.dilation), -(-axis.narrow // axis.dilation)
    return Axis(wide, narrow, axis.taps, 1, 1, before, narrow + axis.taps - 1 - before - wide)


class SpaceToBatch(Rewrite):
    """Runs a dilated problem as an undilated one on a larger batch of smaller samples.

    Positions that are a dilation apart meet only each other, and so make a sample of their own.
    """

    name = "space_to_batch"
    strategy = Strategy.SPECULATIVE

    def candidates(self, problem: Problem) -> list[Candidate]:
        dilated = [axis for axis in problem.axes if axis.dilation > 1]
        fits = all(axis.stride == 1 and _dense(axis).after >= 0 for axis in dilated)
        offered = bool(dilated) and fits and may_defer_epilogue(problem)
        return [Candidate(self.name, notes=frozenset({Note.INDIRECT}))] * offered

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return True

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering, kind = Lowering(problem), problem.kind
        axes, rank = [_dense(axis) for axis in problem.axes], len(problem.axes)
        extents = {kind.wide: [axis.wide for axis in axes], kind.narrow: [axis.narrow for axis in axes]}

        def by_phase(role: str, view: View) -> View:
            """As [sample, channel, phases, positions]."""
            for index, axis in reversed(list(enumerate(problem.axes))):
                start = -(axis.before % axis.dilation) if role == kind.wide else 0
                view = view.spread(
                    index + 2, [(axis.dilation, 1), (extents[role][index], axis.dilation)], start
                )
            return view.permuted(0, 1, *range(2, 2 + 2 * rank, 2), *range(3, 2 + 2 * rank, 2))

        views, positions = {}, range(rank + 2, 2 * rank + 2)
        for role, shape in extents.items():
            outer = lowering.operands[role]
            batch, channels, *_ = outer.spec.shape
            spec = outer.spec.dense(shape=(batch * math.prod(problem.dilation), channels, *shape))
            if role == kind.result:
                views[role] = lowering.temporary(spec)
            else:
                source = by_phase(role, outer).permuted(0, *range(2, rank + 2), 1, *positions)
                views[role] = lowering.converted(source, spec)
        padding = tuple((axis.before, axis.after) for axis in axes)
        lowering.compute(views, replace(problem, padding=padding, dilation=(1,) * rank, epilogue=Epilogue()))
        if kind.result != "w":
            sums = views[kind.result].split(0, problem.x.shape[0], *problem.dilation)
            sums = sums.permuted(0, rank + 1, *range(1, rank + 1), *positions)
            lowering.finish(sums, functools.partial(by_phase, kind.result))
        return lowering
