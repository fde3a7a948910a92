"""A pass that writes the wide tensor as a plain conv of the narrow one, with the filter reversed."""

from __future__ import annotations

import math
from dataclasses import replace

from convengine.ir.epilogue import Epilogue
from convengine.ir.problem import Axis, Kind, Problem
from convengine.ir.tensor import MAX_ALIGNMENT
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy, may_defer_epilogue
from convengine.rewrites.view import View

_FEW_CHANNELS = 8


def _flipped(axis: Axis) -> Axis:
    """The axis of the forward conv that stands for `axis`.

    Phase `p` of its output `q` is wide index `q * stride + p - before % stride`.
    """
    taps, skipped = -(-axis.taps // axis.stride), axis.before // axis.stride
    positions = -(-(axis.wide + axis.before % axis.stride) // axis.stride)
    before, after = (taps - 1) * axis.dilation - skipped, positions + skipped - axis.narrow
    return Axis(axis.narrow, positions, taps, 1, axis.dilation, before, after)


def _can_flip(problem: Problem) -> bool:
    return problem.kind.result == problem.kind.wide and all(
        min(_flipped(axis)[-2:]) >= 0 and 1 in (axis.stride, axis.dilation) for axis in problem.axes
    )


def _conv(lowering: Lowering, channels: int) -> tuple[Problem, dict[str, View]]:
    """The forward conv that stands for the problem, and its two inputs.

    It writes `channels` of each group for each phase.
    """
    problem, operands = lowering.problem, lowering.operands
    axes, groups = [_flipped(axis) for axis in problem.axes], problem.groups
    w = operands["w"].cut(1, 0, channels)
    for index, (outer, inner) in reversed(list(enumerate(zip(problem.axes, axes, strict=True), start=2))):
        w = w.spread(index, [(inner.taps, -outer.stride), (outer.stride, 1)], (inner.taps - 1) * outer.stride)
    inputs, count = problem.w.shape[0] // groups, len(w.spec.shape) + 1
    w = w.split(0, groups, inputs).permuted(0, *range(4, count, 2), 2, 1, *range(3, count, 2))
    shape = groups * math.prod(problem.stride) * channels, inputs, *(axis.taps for axis in axes)
    w = lowering.converted(w, problem.w.dense(problem.narrow.likely_layout, shape=shape))
    padding = tuple((axis.before, axis.after) for axis in axes)
    conv = replace(problem, kind=Kind.CONV, stride=(1,) * len(axes), padding=padding)
    return conv, {"x": operands[problem.kind.narrow], "w": w}


class Flip(Rewrite):
    """Runs a stride-1 deconv or backward-data pass as a forward conv with the filter reversed.

    Only the weights are copied, and libraries' forward kernels are their best.
    """

    name = "flip"
    strategy = Strategy.SPECULATIVE

    def candidates(self, problem: Problem) -> list[Candidate]:
        return [Candidate(self.name)] if _can_flip(problem) and max(problem.stride) == 1 else []

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        # A dense backward-data kernel is as good as a forward one, but has no epilogue or uneven padding.
        uneven = any(axis.before != axis.after for axis in problem.axes)
        return problem.groups > 1 or problem.kind is Kind.DECONV or uneven

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        conv, views = _conv(lowering, problem.w.shape[1])
        lowering.compute(views | {"y": lowering.operands[problem.kind.wide]}, conv)
        return lowering


class DepthToSpace(Rewrite):
    """Runs a strided deconv or backward-data pass as a stride-1 conv, followed by depth-to-space.

    The conv gives each phase of the stride as channels of their own, and a copy interleaves them.
    """

    name = "depth_to_space"
    strategy = Strategy.SPECULATIVE

    def candidates(self, problem: Problem) -> list[Candidate]:
        strided = max(problem.stride) > 1 and problem.groups == 1
        # Zeros fill each phase's filter up to the longest, which only a thin layer can afford.
        even = all(axis.taps % axis.stride == 0 for axis in problem.axes)
        pays = even or (
            problem.wide.shape[1] <= _FEW_CHANNELS and all(a.taps >= a.stride for a in problem.axes)
        )
        offered = strided and pays and _can_flip(problem) and may_defer_epilogue(problem)
        return [Candidate(self.name, notes=frozenset() if even else frozenset({Note.INDIRECT}))] * offered

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return fast_copies or problem.wide.shape[1] <= _FEW_CHANNELS

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering, (batch, channels, *_) = Lowering(problem), problem.wide.shape
        lanes, phases = MAX_ALIGNMENT // problem.dtype.itemsize, math.prod(problem.stride)
        unit = lanes // math.gcd(lanes, phases)
        padded = -(-channels // unit) * unit
        conv, views = _conv(lowering, padded)
        positions = [_flipped(axis).narrow for axis in problem.axes]
        sums = lowering.temporary(problem.narrow.dense(shape=(batch, phases * padded, *positions)))
        lowering.compute(views | {"y": sums}, replace(conv, epilogue=Epilogue()))

        def by_phase(wide: View) -> View:
            for index, axis in reversed(list(enumerate(problem.axes))):
                parts = (positions[index], axis.stride), (axis.stride, 1)
                wide = wide.spread(index + 2, parts, -(axis.before % axis.stride))
            return wide

        rank = len(positions)
        pairs = (axis for index in range(rank) for axis in (rank + 2 + index, 1 + index))
        sums = sums.split(1, *problem.stride, padded).permuted(0, rank + 1, *pairs)
        lowering.finish(sums.cut(1, 0, channels), by_phase)
        return lowering
