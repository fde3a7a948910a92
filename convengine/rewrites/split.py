"""A problem in pieces that each need less scratch."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from convengine.errors import UnsupportedError
from convengine.ir.epilogue import Epilogue
from convengine.ir.problem import Axis, Problem
from convengine.ir.roles import CHANNEL_ROLES
from convengine.ir.tensor import DType
from convengine.plugin_api.kernel import Candidate
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy
from convengine.rewrites.view import View

_MAX_PIECES = 4096


class Split(Rewrite):
    """Runs a problem in pieces that each need less scratch.

    It cuts the batch and, once each piece has one sample, one spatial axis too. Its candidates get ever
    finer.
    """

    name = "split"
    strategy = Strategy.SPLITTING
    takes_integers = True

    def candidates(self, problem: Problem) -> list[Candidate]:
        batch, extent = problem.x.shape[0], _cut_extent(problem, _cut_axis(problem))
        counts = [(count, 1) for count in _doubling(batch)] + [(batch, count) for count in _doubling(extent)]
        return [
            Candidate(self.name, {"batch": samples, "extent": bands})
            for samples, bands in counts
            if samples * bands <= _MAX_PIECES
        ]

    def competes(self, problem: Problem, candidate: Candidate, fast_copies: bool) -> bool:
        return False

    def piece_count(self, candidate: Candidate) -> int:
        return int(candidate.params["batch"]) * int(candidate.params["extent"])

    def lower(self, problem: Problem, candidate: Candidate) -> Lowering:
        lowering = Lowering(problem)
        pieces = _pieces(lowering, int(candidate.params["batch"]), int(candidate.params["extent"]))
        if problem.kind.result != "w":
            for views, piece in pieces:
                lowering.compute(views, piece)
            return lowering
        # Each piece gives a part of the filter's gradient, and the parts are summed in a wide type.
        dw = lowering.operands["w"]
        part = lowering.temporary(problem.w.dense())
        narrow = problem.dtype in (DType.FLOAT16, DType.BFLOAT16)
        total = lowering.temporary(problem.w.dense(dtype=DType.FLOAT32)) if narrow else dw
        for number, (views, piece) in enumerate(pieces):
            lowering.compute(views | {"w": part}, piece)
            lowering.transform(total, part, Epilogue(), side_input=total if number else None)
        if narrow:
            lowering.transform(dw, total)
        return lowering


def _doubling(most: int) -> list[int]:
    """2, 4, 8 and so on, ending on `most`."""
    return [min(2**power, most) for power in range(1, (most - 1).bit_length() + 1)]


def _ranges(extent: int, count: int) -> list[tuple[int, int]]:
    """At most `count` ranges, all but the last of one length, so that few inner problems differ."""
    length = -(-extent // count)
    return [(start, min(start + length, extent)) for start in range(0, extent, length)]


def _cut_extent(problem: Problem, index: int) -> int:
    """The extent that the pieces divide on one spatial axis.

    The pieces must tile the result, so it is the wide tensor's where that is written, and else the narrow
    one's.
    """
    axis = problem.axes[index]
    return axis.wide if problem.kind.result == problem.kind.wide else axis.narrow


def _cut_axis(problem: Problem) -> int:
    return max(range(len(problem.axes)), key=lambda index: _cut_extent(problem, index))


def _pieces(lowering: Lowering, samples: int, bands: int) -> Iterator[tuple[dict[str, View], Problem]]:
    problem, kind = lowering.problem, lowering.problem.kind
    index = _cut_axis(problem)
    band_of = _band_of_wide if kind.result == kind.wide else _band_of_narrow
    batched = {role: view for role, view in lowering.operands.items() if role not in ("w", *CHANNEL_ROLES)}
    ranges = _ranges(problem.x.shape[0], samples), _ranges(_cut_extent(problem, index), bands)
    for batch, band in itertools.product(*ranges):
        views = {role: view.cut(0, *batch) for role, view in batched.items()}
        if bands == 1:
            yield views, problem
            continue
        wide, narrow, ends = band_of(problem.axes[index], *band)
        cuts = {kind.wide: wide, kind.narrow: narrow}
        views = {role: view.cut(index + 2, *cuts.get(role, band)) for role, view in views.items()}
        yield views, replace(problem, padding=(*problem.padding[:index], ends, *problem.padding[index + 1 :]))


_Band = tuple[tuple[int, int], tuple[int, int], tuple[int, int]]  # Wide range, narrow range, padding.


def _band(axis: Axis, wide: tuple[int, int], narrow: tuple[int, int]) -> _Band:
    first = narrow[0] * axis.stride - axis.before
    end = (narrow[1] - 1) * axis.stride - axis.before + axis.window
    return wide, narrow, (wide[0] - first, end - wide[1])


def _band_of_narrow(axis: Axis, start: int, stop: int) -> _Band:
    first = start * axis.stride - axis.before
    end = (stop - 1) * axis.stride - axis.before + axis.window
    if end <= 0 or first >= axis.wide:
        raise UnsupportedError("a piece would lie wholly in the padding")
    return _band(axis, (max(first, 0), min(end, axis.wide)), (start, stop))


def _band_of_wide(axis: Axis, start: int, stop: int) -> _Band:
    # From the first position of the filter that reaches `start`, or the last one that begins before it.
    first = min(
        -((axis.window - 1 - start - axis.before) // axis.stride), (start + axis.before) // axis.stride
    )
    first = min(max(first, 0), axis.narrow - 1)
    last = min((stop - 1 + axis.before) // axis.stride, axis.narrow - 1)
    return _band(axis, (start, stop), (first, last + 1))
