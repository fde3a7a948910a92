"""Tilings for winograd.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convengine.backend import Axis
from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Guess, Machine, ceil_div
from convengine_simd.descriptor import Job, Pass, Tiling

_POINTS = 4, 6, 8
_TILES = 6, 12, 24, 48, 96, 192
_MAX_TAPS = 512  # winograd.c's FILTER_VECTORS.
_MIN_TERMS = 8  # With fewer channels, the transforms cost more than the products.
_WORTH = 0.85  # The most that it may multiply, beside a direct sum.
_TRANSFORM_CYCLES = 4  # For each point of a vector, on both axes.


class _Cut(NamedTuple):
    """winograd_tiles.h's Cut, as far as it bears on the cost."""

    points: int
    size: int
    tiles: int
    source_phases: int
    target_phases: int


def _cut(axis: Axis, points: int, to_wide: bool) -> _Cut:
    taps = ceil_div(axis.taps, axis.stride)
    size, lattices = (1, 1) if points == 1 else (points - taps + 1, axis.dilation)
    if to_wide:
        tiles = lattices * ceil_div(axis.wide + axis.before % axis.stride, lattices * axis.stride * size)
        return _Cut(points, size, tiles, taps if points == 1 else 1, axis.stride)
    tiles = lattices * ceil_div(axis.narrow, lattices * size)
    return _Cut(points, size, tiles, axis.taps if points == 1 else axis.stride, 1)


def _point_counts(axis: Axis) -> list[int]:
    taps = ceil_div(axis.taps, axis.stride)
    return [points for points in _POINTS if 1 < taps < points] or [1]


def guesses(job: Job, machine: Machine) -> Iterator[Guess]:
    fits = all(1 in (axis.stride, axis.dilation) and axis.before >= 0 for axis in job.axes)
    if not fits or job.taps > _MAX_TAPS or 2 * job.outputs <= machine.lanes:
        return
    for points in itertools.product([1], *map(_point_counts, job.axes[1:])):
        cuts = [_cut(axis, n, job.pass_ is Pass.TO_WIDE) for axis, n in zip(job.axes, points, strict=True)]
        products = math.prod(c.tiles * c.points * c.source_phases * c.target_phases for c in cuts)
        terms = job.inputs * math.prod(cut.source_phases for cut in cuts)
        direct = job.taps * math.prod(axis.narrow for axis in job.axes)
        is_accurate = min(points[1:]) < 8 or max(cut.size for cut in cuts) < 7  # Seven outputs err the most.
        if points[2] > 1 and is_accurate and terms >= _MIN_TERMS and products < _WORTH * direct:
            yield from _guesses_on(job, machine, cuts)


def _guesses_on(job: Job, m: Machine, cuts: list[_Cut]) -> Iterator[Guess]:
    points, size, all_tiles, source_phases, target_phases = map(math.prod, zip(*cuts, strict=True))
    all_tiles *= job.batch
    all_vectors, to_filter = ceil_div(job.outputs, m.lanes), job.pass_ is Pass.TO_FILTER
    packed = job.groups * points * source_phases * target_phases * job.inputs * job.outputs
    # Of one tile and vector. Rows of a strip overlap, and its columns do not.
    row_cycles = cuts[2].size * MOVE_CYCLES + CALL_CYCLES / min(cuts[2].tiles, 12)
    reading = points * _TRANSFORM_CYCLES + cuts[1].points * row_cycles
    writing = points * _TRANSFORM_CYCLES + cuts[1].size * row_cycles
    fair = min(ceil_div(all_tiles, m.threads), _TILES[-1])
    sizes = sorted({costs.even_size(all_tiles, limit) for limit in (*_TILES, fair)})
    choices = sizes, m.panel_vectors(job.outputs), costs.channel_blocks(job, m)
    for tiles, vectors, channels in itertools.product(*choices):
        all_panels, count = ceil_div(all_vectors, vectors), ceil_div(all_tiles, tiles)
        terms = source_phases * channels
        sources = points * tiles * terms
        targets = points * tiles * vectors * m.lanes * cuts[2].target_phases
        for panels in m.splits(all_panels):
            own_vectors = min(panels * vectors, all_vectors)
            weights = points * target_phases * terms * own_vectors * m.lanes
            sums = points * target_phases * (tiles + 2) * (terms + 6) * m.row_cycles(own_vectors, vectors)
            transforms = tiles * source_phases * ceil_div(channels, m.lanes) * reading
            transforms += tiles * target_phases * own_vectors * writing
            waiting = m.spill(sources + targets + weights) * m.far_cycles(weights * (1 + to_filter))
            waiting += m.spill(sources + targets) * m.far_cycles(sources + panels * (sources / 2 + targets))
            block_cycles = sums + transforms + waiting / 2 + points * target_phases * panels * CALL_CYCLES
            tasks = job.groups * ceil_div(all_panels, panels) * ceil_div(job.inputs, channels)
            for shares in m.shares(job, tasks, count):
                tiling = Tiling(m.threads, vectors, panels, 1, cuts[1].points, cuts[2].points, tiles)
                yield Guess(
                    m.wall_cycles(
                        tasks * shares,
                        block_cycles * ceil_div(count, shares),
                        costs.filter_cycles(job, m, packed, shares),
                    ),
                    tiling._replace(channels=channels, shares=shares) if to_filter else tiling,
                    (size, tiles),
                )
