"""A strided pass that writes the wide tensor, as one matrix product and a sum of its overlapping frames."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

from convengine.ir.epilogue import Epilogue
from convengine.ir.problem import Problem
from convengine.ir.tensor import Layout
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy, Transform
from convengine.rewrites.view import View
from convengine.runtimes import FrameSum

_MAX_OVERLAP = 16  # The frames are so many times the result's size.
# It pays where long sums give a result that is too small and thin to fill a GPU with tiles.
_MANY_CHANNELS = 256
_FEW_CHANNELS = 8
_FEW_SUMS = 2**20


def _frames(lowering: Lowering) -> View:
    """Adds the product, and gives it as [batch, channel, (narrow position, tap) for each axis]."""
    problem, w = lowering.problem, lowering.operands["w"]
    (batch, inputs, *positions), rank = problem.narrow.shape, len(problem.axes)
    order = [*range(2, rank + 2), 1] if w.spec.likely_layout is Layout.CHANNELS_LAST else range(1, rank + 2)
    w, ones = w.permuted(0, *order), (1,) * rank
    outputs = math.prod(w.spec.shape[1:])
    frames = lowering.temporary(problem.narrow.dense(shape=(batch, outputs, *positions)))
    matrix = lowering.converted(w, problem.w.dense(shape=(inputs, outputs, *ones)))
    pointwise = replace(problem, stride=ones, padding=((0, 0),) * rank, epilogue=Epilogue())
    lowering.compute({problem.kind.wide: frames, "w": matrix}, pointwise)
    channel, *taps = (1 + order.index(axis) for axis in range(1, rank + 2))
    pairs = itertools.chain.from_iterable(enumerate(taps, start=rank + 2))
    return frames.split(1, *w.spec.shape[1:]).permuted(0, channel, *pairs)


class OverlapAdd(Rewrite):
    """Runs a strided deconv or backward-data pass as a matrix product, followed by col2im.

    Each narrow position gives a frame of the filter's size, as in an inverse STFT, and overlapping frames are
    added.

    The frames' sums are shorter than the result's, and there are more of them to do at once. They are partial
    sums, which 16 bits would round.
    """

    name = "overlap_add"
    strategy = Strategy.SPECULATIVE

    def candidates(self, problem: Problem) -> list[Candidate]:
        fits = problem.kind.result == problem.kind.wide and problem.dtype is problem.dtype.accumulator
        plain = problem.groups == 1 and max(problem.dilation) == 1 < max(problem.stride)
        overlap = math.prod(-(-axis.taps // axis.stride) for axis in problem.axes)
        return [Candidate(self.name)] * (fits and plain and 1 < overlap <= _MAX_OVERLAP)

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        inputs, outputs = problem.w.shape[:2]
        thin = inputs >= _MANY_CHANNELS and outputs <= _FEW_CHANNELS
        return fast_copies and thin and problem.wide.size <= _FEW_SUMS

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        frames, result = _frames(lowering), lowering.operands[problem.kind.wide]
        sums = lowering.temporary(result.spec.dense()) if problem.epilogue else result
        starts = tuple(-axis.before for axis in problem.axes)
        frame_sum = FrameSum(sums.spec, frames.spec, starts, problem.stride)
        lowering.add(Transform(frame_sum, {"y": sums, "x": frames}))
        if problem.epilogue:
            lowering.finish(sums, lambda wide: wide)
        return lowering
