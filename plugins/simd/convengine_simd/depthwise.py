"""Tilings for depthwise.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Estimate, Machine, ceil_div
from convengine_simd.descriptor import ConvDescriptor, Pass, Tiling

_VECTORS = 1, 2, 4, 8, 16
_COLUMNS = 28, 112, 448


def estimates(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    """The depthwise method's tilings with their costs, if a group's channels fit in one vector."""
    widest = max(conv.inputs, conv.outputs)
    if widest > m.lanes or (conv.groups == 1 and widest > 1):
        return
    all_vectors, (depth, height, width) = ceil_div(conv.groups, m.lanes // widest), conv.extents
    to_wide, to_filter = conv.pass_ is Pass.TO_WIDE, conv.pass_ is Pass.TO_FILTER
    products = conv.inputs * conv.taps / (math.prod(axis.stride for axis in conv.axes) if to_wide else 1)
    fits_cache = costs.fits_cache(conv, m)
    choices = (
        sorted({costs.even_size(all_vectors, limit) for limit in _VECTORS}),
        m.part_sizes(height),
        sorted({costs.even_size(width, limit, m.lanes) for limit in _COLUMNS}),
    )
    if m.like:
        columns = costs.even_size(width, max(m.like.columns, _COLUMNS[1]), m.lanes)
        choices = [m.like.vectors], choices[1], [columns]
    # A source that can be read in place may still gain from a copy, if its strides cause cache conflicts.
    source = conv.problem.narrow if to_wide else conv.problem.wide
    is_readable_in_place = (
        source.strides[1] == 1 and source.dtype.itemsize == m.itemsize and not conv.problem.prologue
    )
    for vectors, rows, columns, copies in itertools.product(*choices, range(1 + is_readable_in_place)):
        if m.like and copies != m.like.copies * is_readable_in_place:
            continue
        if copies and vectors not in (choices[0][0], choices[0][-1]):
            continue
        count = conv.batch * depth * ceil_div(height, rows) * ceil_div(width, columns)
        spans = [
            ceil_div(size + axis.window - 1, axis.stride)
            if to_wide
            else (size - 1) * axis.stride + axis.window
            for size, axis in zip((rows, columns), conv.axes[1:], strict=True)
        ]
        rows_read = conv.axes[0].taps * min(spans[0], conv.axes[1].wide)
        ring = conv.axes[0].taps * conv.axes[1].window * spans[1] * vectors * m.lanes
        reading = rows_read * (spans[1] * vectors * MOVE_CYCLES + 2 * CALL_CYCLES)
        sums = rows * (columns * vectors * (products + MOVE_CYCLES) + (2 + vectors) * CALL_CYCLES)
        tile_cycles = (reading + sums) * (1 + m.spill(2 * ring))
        tasks = ceil_div(all_vectors, vectors)
        for splits in m.split_counts(conv, tasks, count):
            packing = costs.filter_cycles(conv, m, conv.problem.w.size, splits)
            yield Estimate(
                m.wall_cycles(tasks * splits, tile_cycles * ceil_div(count, splits), packing),
                Tiling(
                    m.threads,
                    vectors,
                    rows=rows,
                    columns=columns,
                    shares=splits if to_filter else 1,
                    copies=copies,
                    is_near=fits_cache,
                ),
                (vectors, copies),
            )
