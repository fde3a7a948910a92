"""Tilings for im2col.c."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from convengine.backend import Activation, Layout
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Estimate, Machine, ceil_div, even_size
from convengine_simd.descriptor import ConvDescriptor, Tiling

_POSITIONS = 48, 96, 192, 384
_CLAMPS = None, Activation.RELU, Activation.RELU6, Activation.CLIP  # As `is_clamp` in tensors.h.
_MIN_OUTPUTS = 6  # With fewer, the registers are not filled, and unfolding costs more than multiplying.
_K_BLOCK = 256


def estimates(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    """The im2col method's tilings with their costs, if the tensors are row-major."""
    if not _suits(conv):
        return
    depth, height, width = conv.extents
    terms, stride = conv.inputs * conv.taps, conv.axes[-1].stride
    widths = [m.like.vectors] if m.like else range(m.max_vectors, m.max_vectors // 2, -1)
    for (rows, columns), vectors in itertools.product(_tiles(conv, m), widths):
        count = conv.groups * conv.batch * depth * ceil_div(height, rows) * ceil_div(width, columns)
        all_vectors = ceil_div(rows * columns, m.lanes)
        moves = ceil_div(columns, m.lanes) * min(stride, m.lanes) + 1
        unfolding = rows * (terms * moves * MOVE_CYCLES + conv.taps * CALL_CYCLES)
        by_channel = (terms + 8 * ceil_div(terms, _K_BLOCK)) * m.row_cycles(all_vectors, vectors)
        by_channel += m.spill(conv.outputs * terms) * m.shared_cache_cycles(terms) / 2
        for channels in m.part_sizes(conv.outputs):
            yield Estimate(
                m.wall_cycles(count * ceil_div(conv.outputs, channels), unfolding + channels * by_channel),
                Tiling(m.threads, vectors, channels=channels, rows=rows, columns=columns),
                (vectors, (rows * columns).bit_length()),
            )


def _suits(conv: ConvDescriptor) -> bool:
    problem, epilogue = conv.problem, conv.problem.epilogue
    return (
        conv.has_contiguous_rows
        and conv.outputs >= _MIN_OUTPUTS
        and conv.is_plain_forward
        and problem.w.layout is Layout.ROW_MAJOR
        and epilogue.activation in _CLAMPS
        and epilogue.conv_scale == 1
    )


def _tiles(conv: ConvDescriptor, m: Machine) -> set[tuple[int, int]]:
    """The rows and columns that a task might take. Several rows must be whole, and follow one another."""
    _, height, width = conv.extents
    limits = (max(m.like.rows * m.like.columns, _POSITIONS[2]),) if m.like else _POSITIONS
    return {
        (even_size(height, limit // width), width)
        if limit >= width and conv.has_seamless_rows
        else (1, even_size(width, limit, m.max_vectors * m.lanes))
        for limit in limits
    }
