"""Neighbouring positions of the wide tensor as more channels, for layers that have few."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from convengine.ir.problem import Axis, Problem
from convengine.ir.tensor import MAX_ALIGNMENT, Layout
from convengine.plugin_api.kernel import Candidate, Note
from convengine.rewrites.fold_views import VIEWS
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy
from convengine.rewrites.view import View

_FEW_CHANNELS = 8
_LARGE_PATCH = 128  # Taps. Our own kernels take smaller ones as they are.
_MAX_FOLDED_CHANNELS = 128  # When the windows overlap, so that the copy grows with them.


class _Folding(NamedTuple):
    """An axis of the inner problem, each position of which holds `phases` of the outer one's."""

    inner: Axis
    phases: int = 1
    step: int = 1  # On the outer axis, from one position to the next,
    gap: int = 1  # from one phase to the next,
    start: int = 0  # and where the first is.


def _folding(axis: Axis, how: object, even: bool = False) -> _Folding:
    if how == "window":
        phases, taps = axis.taps + (even and axis.taps % 2), 1
    elif how == "stride" and axis.stride > 1 and axis.dilation == 1:
        phases, taps = min(axis.stride, axis.taps), -(-axis.taps // axis.stride)
    else:
        return _Folding(axis)
    inner = Axis(axis.narrow + taps - 1, axis.narrow, taps, stride=1, dilation=1, before=0, after=0)
    return _Folding(inner, phases, axis.stride, axis.dilation, -axis.before)


def _foldings(problem: Problem, candidate: Candidate) -> tuple[list[_Folding], int]:
    """The folding of each axis, and the number of channels in each phase.

    Zeros pad those channels, so that each position holds a whole number of vectors.
    """
    *others, width = problem.axes
    channels, lanes = problem.wide.shape[1], MAX_ALIGNMENT // problem.dtype.itemsize
    foldings = [_folding(axis, candidate.params["others"]) for axis in others]
    foldings.append(_folding(width, candidate.params["width"], even=channels < _FEW_CHANNELS))
    phases = math.prod(folding.phases for folding in foldings)
    unit = lanes // math.gcd(lanes, phases)
    return foldings, -(-channels // unit) * unit


class Fold(Rewrite):
    """Folds neighbouring positions into the channel axis, for layers with too few channels to fill vectors.

    An axis folded by its `stride` is space-to-depth. One folded by its `window` is im2col on that axis, and
    has one tap left.

    A patch embedding so becomes a matrix product or, with only its width folded, often a mere view. A pass
    that writes the wide tensor is folded only where every operand is a view.
    """

    name = "fold"
    strategy = Strategy.SPECULATIVE

    def candidates(self, problem: Problem) -> list[Candidate]:
        channels, width = problem.wide.shape[1], problem.axes[-1]
        if problem.kind.result == problem.kind.wide:
            return [Candidate(self.name, {"view": name}) for name, view in VIEWS.items() if view(problem)]
        if problem.groups > 1:
            return []
        ways = []
        if channels <= _FEW_CHANNELS and _folding(width, "stride").phases > 1:
            ways.append(("stride", "stride"))
            tiles = width.taps == width.stride and not width.before and len(problem.axes) > 1
            if tiles and problem.wide.has_layout(Layout.CHANNELS_LAST):
                ways.append(("stride", "kept"))
        thin = channels <= _FEW_CHANNELS or len(problem.axes) == 3
        if thin and width.taps > width.stride and channels * width.taps <= _MAX_FOLDED_CHANNELS:
            ways.append(("window", "stride" if channels <= _FEW_CHANNELS else "kept"))
        notes = frozenset({Note.INDIRECT})
        return [Candidate(self.name, {"width": width, "others": others}, notes) for width, others in ways]

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return fast_copies or candidate.params.get("width") != "window"

    def pays(self, problem: Problem, candidate: Candidate) -> bool:
        # A patch embedding as a matrix product is five to ten times as fast.
        is_patch = all(axis.taps == axis.stride and not axis.before for axis in problem.axes)
        is_large = math.prod(problem.w.shape[2:]) > _LARGE_PATCH
        return is_patch and is_large and candidate.params.get("others") == "stride"

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        if "view" in candidate.params:
            inner = VIEWS[str(candidate.params["view"])](problem)
            assert inner
            lowering.compute({role: View(role, spec) for role, spec in inner.tensors.items()}, inner)
            return lowering
        foldings, channels = _foldings(problem, candidate)
        axes = [folding.inner for folding in foldings]
        wide, w = (lowering.operands[role].cut(1, 0, channels) for role in (problem.kind.wide, "w"))
        for index, (axis, phases, step, gap, start) in reversed(list(enumerate(foldings, start=2))):
            wide = wide.spread(index, [(axis.wide, step), (phases, gap)], start)
            w = w.split(index, axis.taps, phases)
        wide, w = _phases_as_channels(wide), _phases_as_channels(w)
        channels *= math.prod(folding.phases for folding in foldings)
        layout = problem.wide.likely_layout if problem.wide.shape[1] > 1 else problem.narrow.likely_layout
        wide_spec = problem.wide.dense(layout, shape=(wide.spec.shape[0], channels, *(a.wide for a in axes)))
        w_spec = problem.w.dense(layout, shape=(w.spec.shape[0], channels, *(a.taps for a in axes)))
        inner = replace(
            problem,
            stride=tuple(axis.stride for axis in axes),
            padding=tuple((axis.before, axis.after) for axis in axes),
            dilation=tuple(axis.dilation for axis in axes),
        )
        views = {problem.kind.wide: lowering.converted(wide, wide_spec)}
        lowering.compute_with_weights(views, w, w_spec, inner)
        return lowering


def _phases_as_channels(view: View) -> View:
    """From [first, channel, (position, phase) for each axis] to [first, phases, channel, positions]."""
    count = len(view.spec.shape)
    return view.permuted(0, *range(3, count, 2), 1, *range(2, count, 2))
