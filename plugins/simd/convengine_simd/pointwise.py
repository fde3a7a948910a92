"""Tilings for pointwise.c."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, Estimate, Machine, ceil_div
from convengine_simd.descriptor import ConvDescriptor, Tiling

_POSITIONS = 24, 48, 96, 192, 384
_CONFLICTING_BYTES = 2048  # Rows whose pitch is a multiple of this share a few sets of the L1 cache.


def estimates(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    """The pointwise method's tilings with their costs, if the filter has one tap and meets no padding."""
    is_pointwise = all(axis.taps == 1 and not axis.before and axis.overhang <= 0 for axis in conv.axes)
    if not (is_pointwise and conv.is_forward_in_place) or (conv.groups > 1 and conv.outputs < m.lanes):
        return
    depth, height, width = conv.extents
    all_vectors, terms = ceil_div(conv.outputs, m.lanes), conv.inputs
    has_conflicts = conv.problem.x.strides[-1] * m.itemsize % _CONFLICTING_BYTES == 0
    for (rows, columns), vectors in itertools.product(_tiles(conv, m), m.panel_vectors(conv.outputs)):
        all_panels, positions = ceil_div(all_vectors, vectors), rows * columns
        count = conv.batch * depth * ceil_div(height, rows) * ceil_div(width, columns)
        copying = [1] if conv.problem.prologue or rows > 1 else [0, 1] if has_conflicts else [0]
        copying = [m.like.copies] if m.like and m.like.copies in copying else copying
        for panels, copies in itertools.product(m.part_sizes(all_panels), copying):
            own_vectors = min(panels * vectors, all_vectors)
            x, weights = positions * terms, terms * own_vectors * m.lanes
            sums = (positions + 1) * (terms + 4) * m.row_cycles(
                own_vectors, vectors
            ) + 2 * panels * CALL_CYCLES
            reading = x / m.lanes * (2 + 2 * copies)
            waiting = m.spill(weights + x) * m.shared_cache_cycles(weights) / 2
            waiting += m.spill(2 * x) * m.shared_cache_cycles(panels * x)
            yield Estimate(
                m.wall_cycles(conv.groups * ceil_div(all_panels, panels) * count, sums + reading + waiting),
                Tiling(m.threads, vectors, panels, rows=rows, columns=columns, copies=copies),
                (positions.bit_length(), panels == all_panels, copies),
            )


def _tiles(conv: ConvDescriptor, m: Machine) -> set[tuple[int, int]]:
    """The rows and columns that a task might take."""
    depth, height, width = conv.extents
    limits = (max(m.like.rows * m.like.columns, _POSITIONS[1]),) if m.like else _POSITIONS
    shares = ceil_div(m.threads, conv.batch * depth * height)  # Of a row, for each thread to have one.
    counts = {count for n in limits for count in (ceil_div(width, n), ceil_div(width, n * shares) * shares)}
    tiles = {(1, ceil_div(width, count)) for count in counts}
    if conv.has_seamless_rows:
        tiles |= {(costs.even_size(height, limit // width), width) for limit in limits if limit >= width}
    return tiles
