"""Tilings for planar.c."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Estimate, Machine, ceil_div
from convengine_simd.descriptor import ConvDescriptor, Pass, Tiling

_TILE_POSITIONS = 1024, 4096
_MAX_COLUMNS = 256
_MAX_CHANNELS = 32


def estimates(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    """The planar method's tilings with their costs, if the layer is depthwise and row-major."""
    depth, down, across = conv.axes
    strides = depth.stride * down.stride * across.stride
    has_pass = conv.pass_ is Pass.TO_NARROW or (conv.pass_ is Pass.TO_WIDE and strides == 1)
    is_planar = all(spec.strides[-1] == 1 for spec in (conv.problem.x, conv.problem.y))
    if not (has_pass and is_planar and conv.inputs == conv.outputs == depth.taps == 1 and down.taps > 1):
        return
    planes, height, width = conv.extents
    columns = costs.even_size(width, _MAX_COLUMNS, m.lanes)
    sizes = {costs.even_size(conv.groups, min(size, _MAX_CHANNELS)) for size in m.part_sizes(conv.groups)}
    for positions, channels in itertools.product(_TILE_POSITIONS, sorted(sizes)):
        rows = costs.even_size(height, positions // columns)
        reading = (rows + down.window - 1) * strides * ceil_div(columns, m.lanes) * MOVE_CYCLES
        sums = rows * ceil_div(columns, m.lanes) * (conv.taps + MOVE_CYCLES)
        tiles = conv.batch * planes * ceil_div(height, rows) * ceil_div(width, columns)
        yield Estimate(
            m.wall_cycles(
                tiles * ceil_div(conv.groups, channels),
                (channels + 1) * (reading + sums + 2 * conv.taps + 5 * CALL_CYCLES),
            ),
            Tiling(
                m.threads, channels=channels, rows=rows, columns=columns, is_near=costs.fits_cache(conv, m)
            ),
            rows,
        )
