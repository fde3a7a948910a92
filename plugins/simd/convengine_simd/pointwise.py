"""Tilings for pointwise.c."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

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
    all_vectors, terms, rows = ceil_div(conv.outputs, m.lanes), conv.inputs, conv.batch * depth * height
    must_copy = bool(conv.problem.prologue)
    may_copy = must_copy or conv.problem.x.strides[-1] * m.itemsize % _CONFLICTING_BYTES == 0
    limits = (max(m.like.columns, _POSITIONS[1]),) if m.like else _POSITIONS
    shares = ceil_div(m.threads, rows)  # The parts that a row needs, for each thread to have one.
    counts = {count for n in limits for count in (ceil_div(width, n), ceil_div(width, n * shares) * shares)}
    for columns, vectors in itertools.product(
        {ceil_div(width, n) for n in counts}, m.panel_vectors(conv.outputs)
    ):
        all_panels, count = ceil_div(all_vectors, vectors), rows * ceil_div(width, columns)
        for panels, copies in itertools.product(m.part_sizes(all_panels), range(must_copy, 1 + may_copy)):
            if m.like and may_copy and copies != m.like.copies:
                continue
            own_vectors = min(panels * vectors, all_vectors)
            x, weights = columns * terms, terms * own_vectors * m.lanes
            sums = (columns + 1) * (terms + 4) * m.row_cycles(own_vectors, vectors) + 2 * panels * CALL_CYCLES
            reading = x / m.lanes * (2 + 2 * copies)
            waiting = m.spill(weights + x) * m.shared_cache_cycles(weights) / 2
            waiting += m.spill(2 * x) * m.shared_cache_cycles(panels * x)
            yield Estimate(
                m.wall_cycles(conv.groups * ceil_div(all_panels, panels) * count, sums + reading + waiting),
                Tiling(m.threads, vectors, panels, columns=columns, copies=copies),
                (columns.bit_length(), panels == all_panels, copies),
            )
