"""Tilings for spectral.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from convengine.backend import Axis
from convengine_simd import costs
from convengine_simd.costs import MOVE_CYCLES, Estimate, Machine, ceil_div
from convengine_simd.descriptor import ConvDescriptor, Pass, Tiling

_LENGTHS = 12, 16, 20, 24, 32, 36, 40, 48, 60, 64, 72, 80, 96, 100, 128, 144, 160, 192, 256
_MIN_TAPS = 64
_LINE_CYCLES = 3.5  # For each element and doubling of a transform's length.


def _transform_lengths(axis: Axis, to_wide: bool) -> Iterator[tuple[int, int]]:
    """The transform lengths to try on one axis, each with the number of tiles that it needs."""
    source, target = (axis.narrow, axis.wide) if to_wide else (axis.wide, axis.narrow)
    if axis.taps == 1:
        yield 1, target
        return
    lead = axis.taps - 1 - axis.before if to_wide else axis.before
    whole = max(lead + source, target + axis.taps - 1 - max(lead, 0), target)
    lengths = [length for length in _LENGTHS if length >= axis.taps]
    yield from ((n, ceil_div(target, n - axis.taps + 1)) for n in lengths if n < whole)
    yield from [(n, 1) for n in lengths if n >= whole][:2]


def _line_cycles(length: int) -> float:
    return length * (_LINE_CYCLES * math.log2(length) + MOVE_CYCLES)


def estimates(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    """The FFT method's tilings with their costs, if the layer is depthwise with a large filter."""
    depth, *plane = conv.axes
    is_dense = all(axis.stride == axis.dilation == 1 for axis in conv.axes) and depth.taps == 1
    if not is_dense or max(conv.inputs, conv.outputs) > 1 or conv.taps < _MIN_TAPS:
        return
    vectors, to_filter = ceil_div(conv.groups, m.lanes), conv.pass_ is Pass.TO_FILTER
    for (rows, down), (columns, across) in itertools.product(
        *(_transform_lengths(a, conv.pass_ is Pass.TO_WIDE) for a in plane)
    ):
        if m.like and (rows, columns) != (m.like.rows, m.like.columns):
            continue
        tiles, halves = conv.batch * conv.extents[0] * down * across, columns // 2 + 1
        size = 2 * halves * rows * m.lanes
        one_way = ceil_div(min(rows, plane[0].wide), 2) * (_line_cycles(columns) + 2 * columns * MOVE_CYCLES)
        one_way += halves * _line_cycles(rows)
        tile_cycles = 2 * one_way + m.spill(3 * size) * m.shared_cache_cycles(size)
        for splits in m.split_counts(conv, vectors, tiles):
            packing = costs.filter_cycles(conv, m, vectors * size, splits)
            yield Estimate(
                m.wall_cycles(vectors * splits, tile_cycles * ceil_div(tiles, splits), 2 * packing),
                Tiling(m.threads, rows=rows, columns=columns, shares=splits if to_filter else 1),
                (rows, columns),
            )
