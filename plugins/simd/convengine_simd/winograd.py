"""Tilings for winograd.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convengine.backend import Axis
from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Estimate, Machine, ceil_div
from convengine_simd.descriptor import ConvDescriptor, Pass, Tiling

_POINTS = 4, 6, 8
_TILES = 6, 12, 24, 48, 96, 192
_MAX_TAPS = 512  # winograd.c's FILTER_VECTORS.
_MIN_CUT_TAPS = 7
_PIECE_TAPS = 4, 5
_MIN_TERMS = 8  # With fewer channels, the transforms cost more than the products.
_MAX_PRODUCT_RATIO = 0.85  # The most multiplications that it may do, relative to the direct method.
_TRANSFORM_CYCLES = 4  # For each point of a vector, on both axes.


class _AxisTiling(NamedTuple):
    """The fields of winograd_tiles.h's AxisTiling that bear on the cost."""

    points: int
    size: int
    tiles: int
    source_phases: int
    target_phases: int
    pieces: int = 1


def _axis_tiling(axis: Axis, points: int, to_wide: bool) -> _AxisTiling:
    taps = ceil_div(axis.taps, axis.stride)
    size, subgrids = (1, 1) if points == 1 else (points - taps + 1, axis.dilation)
    if to_wide:
        tiles = subgrids * ceil_div(axis.wide + axis.before % axis.stride, subgrids * axis.stride * size)
        return _AxisTiling(points, size, tiles, taps if points == 1 else 1, axis.stride)
    tiles = subgrids * ceil_div(axis.narrow, subgrids * size)
    return _AxisTiling(points, size, tiles, axis.taps if points == 1 else axis.stride, 1)


def _point_counts(axis: Axis) -> list[int]:
    taps = ceil_div(axis.taps, axis.stride)
    return [points for points in _POINTS if 1 < taps < points] or [1]


def estimates(conv: ConvDescriptor, machine: Machine) -> Iterator[Estimate]:
    """Winograd's tilings with their costs, for the transforms that save enough multiplications."""
    if machine.like and machine.like.pieces > 1:
        yield from piecewise_estimates(conv, machine)
    if not _fits(conv, machine) or (machine.like and machine.like.pieces > 1):
        return
    for points in itertools.product([1], *map(_point_counts, conv.axes[1:])):
        if machine.like and points[1:] != (machine.like.rows, machine.like.columns):
            continue
        tilings = [
            _axis_tiling(axis, n, conv.pass_ is Pass.TO_WIDE)
            for axis, n in zip(conv.axes, points, strict=True)
        ]
        products = math.prod(c.tiles * c.points * c.source_phases * c.target_phases for c in tilings)
        terms = conv.inputs * math.prod(each.source_phases for each in tilings)
        direct = conv.taps * math.prod(axis.narrow for axis in conv.axes)
        is_accurate = min(points[1:]) < 8 or max(each.size for each in tilings) < 7  # Tiles of 7 err most.
        if points[2] > 1 and is_accurate and terms >= _MIN_TERMS and products < _MAX_PRODUCT_RATIO * direct:
            yield from _estimates_for(conv, machine, tilings)


def piecewise_estimates(conv: ConvDescriptor, machine: Machine) -> Iterator[Estimate]:
    """The same for a forward pass whose filter is one long row, which is cut into shorter ones."""
    *others, row = conv.axes
    is_long_row = row.stride == 1 and row.taps == conv.taps >= _MIN_CUT_TAPS and conv.inputs >= _MIN_TERMS
    if not (is_long_row and conv.pass_ is Pass.TO_NARROW and _fits(conv, machine)):
        return
    counts = {machine.like.pieces} if machine.like else {ceil_div(row.taps, taps) for taps in _PIECE_TAPS}
    for pieces in counts:
        piece = _axis_tiling(row._replace(taps=ceil_div(row.taps, pieces)), _POINTS[-1], False)
        tilings = [
            *(_axis_tiling(axis, 1, False) for axis in others),
            piece._replace(source_phases=pieces, pieces=pieces),
        ]
        yield from _estimates_for(conv, machine, tilings)


def _fits(conv: ConvDescriptor, machine: Machine) -> bool:
    fits = all(1 in (axis.stride, axis.dilation) and axis.before >= 0 for axis in conv.axes)
    return fits and conv.taps <= _MAX_TAPS and 2 * conv.outputs > machine.lanes


def _estimates_for(conv: ConvDescriptor, m: Machine, tilings: list[_AxisTiling]) -> Iterator[Estimate]:
    points, size, all_tiles, source_phases, target_phases, pieces = map(math.prod, zip(*tilings, strict=True))
    all_tiles *= conv.batch
    all_vectors, to_filter = ceil_div(conv.outputs, m.lanes), conv.pass_ is Pass.TO_FILTER
    packed = conv.groups * points * source_phases * target_phases * conv.inputs * conv.outputs
    # These costs are for one tile and one vector. Tiles of a strip share columns, but rows are read again.
    row_cycles = tilings[2].size * MOVE_CYCLES + CALL_CYCLES / min(tilings[2].tiles, 12)
    reading = points * _TRANSFORM_CYCLES + tilings[1].points * row_cycles
    writing = points * _TRANSFORM_CYCLES + tilings[1].size * row_cycles
    per_thread = min(ceil_div(all_tiles, m.threads), _TILES[-1])
    limits: tuple[int, ...] = *_TILES, per_thread
    if m.like:
        lent = max(m.like.tiles, _TILES[2])
        limits = lent, min(lent, per_thread), costs.even_size(per_thread, lent)
    sizes = sorted({costs.even_size(all_tiles, limit) for limit in limits})
    choices = sizes, m.panel_vectors(conv.outputs), costs.channel_blocks(conv, m)
    for tiles, vectors, channels in itertools.product(*choices):
        all_panels, count = ceil_div(all_vectors, vectors), ceil_div(all_tiles, tiles)
        terms = source_phases * channels
        sources = points * tiles * terms
        targets = points * tiles * vectors * m.lanes * tilings[2].target_phases
        for panels in m.part_sizes(all_panels):
            own_vectors = min(panels * vectors, all_vectors)
            weights = points * target_phases * terms * own_vectors * m.lanes
            sums = points * target_phases * (tiles + 2) * (terms + 6) * m.row_cycles(own_vectors, vectors)
            transforms = tiles * source_phases * ceil_div(channels, m.lanes) * reading
            transforms += tiles * target_phases * own_vectors * writing
            waiting = m.spill(sources + targets + weights) * m.shared_cache_cycles(weights * (1 + to_filter))
            waiting += m.spill(sources + targets) * m.shared_cache_cycles(
                sources + panels * (sources / 2 + targets)
            )
            block_cycles = sums + transforms + waiting / 2 + points * target_phases * panels * CALL_CYCLES
            tasks = conv.groups * ceil_div(all_panels, panels) * ceil_div(conv.inputs, channels)
            for splits in m.split_counts(conv, tasks, count):
                tiling = Tiling(
                    m.threads, vectors, panels, 1, tilings[1].points, tilings[2].points, tiles, pieces=pieces
                )
                yield Estimate(
                    m.wall_cycles(
                        tasks * splits,
                        block_cycles * ceil_div(count, splits),
                        costs.filter_cycles(conv, m, packed, splits),
                    ),
                    tiling._replace(channels=channels, shares=splits) if to_filter else tiling,
                    (size, tiles),
                )
