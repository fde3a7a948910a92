"""Tilings for stencil.c."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, Estimate, Machine, ceil_div
from convengine_simd.descriptor import ConvDescriptor, Tiling

_VECTORS = 4, 16, 64
_BLOCK_COLUMNS = 7
_MAX_COLUMNS = 16 * _BLOCK_COLUMNS


def estimates(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    """The stencil method's tilings with their costs, if it has a microkernel for the filter."""
    depth, height, width = conv.axes
    is_square = (height.taps, height.stride, height.dilation, width.dilation) == (
        width.taps,
        width.stride,
        1,
        1,
    )
    is_flat = (depth.taps, depth.stride, depth.before) == (1, 1, 0) and depth.wide == depth.narrow
    is_depthwise = conv.inputs == conv.outputs == 1 < conv.groups and not conv.problem.prologue
    if not (is_square and is_flat and is_depthwise and width.taps in (3, 5, 7) and width.stride <= 2):
        return
    if not conv.is_forward_in_place:
        return
    all_vectors, columns = (
        ceil_div(conv.groups, m.lanes),
        costs.even_size(width.narrow, _MAX_COLUMNS, _BLOCK_COLUMNS),
    )
    is_near = costs.fits_cache(conv, m)
    # Memory is read fastest in long runs, which only a task with many channels has.
    is_large = m.spill((conv.problem.x.size + conv.problem.y.size) / m.threads)
    widths = {costs.even_size(all_vectors, limit) for limit in (_VECTORS[1:] if is_large else _VECTORS)}
    heights = {min(rows + rows % 2, height.narrow) for rows in m.part_sizes(height.narrow)}
    for vectors, rows in itertools.product(widths, heights):
        count = conv.batch * depth.narrow * ceil_div(height.narrow, rows) * ceil_div(width.narrow, columns)
        blocks = ceil_div(rows, 2) * ceil_div(columns, _BLOCK_COLUMNS)
        block_cycles = vectors * 2 * _BLOCK_COLUMNS * (conv.taps + 2 + 2 * width.stride**2) + CALL_CYCLES
        yield Estimate(
            m.wall_cycles(count * ceil_div(all_vectors, vectors), blocks * block_cycles),
            Tiling(m.threads, vectors, rows=rows, columns=columns, is_near=is_near),
            vectors,
        )
