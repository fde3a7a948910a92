"""Tilings for direct.c and direct_wide.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Estimate, Machine, ceil_div
from convengine_simd.descriptor import ConvDescriptor, Pass, Tiling

_TILE_POSITIONS = 6, 12, 24, 48, 96, 192, 384, 768
_L1_BYTES = 24 * 2**10
_UNPREFETCHED = 4  # Times slower than a stream that is prefetched.


def estimates(conv: ConvDescriptor, machine: Machine) -> Iterator[Estimate]:
    """The direct method's tilings with their costs."""
    if conv.groups > 1 and 2 * max(conv.inputs, conv.outputs) <= machine.lanes:
        return iter(())  # Most lanes would be idle, and the depthwise method fills them.
    return _to_wide(conv, machine) if conv.pass_ is Pass.TO_WIDE else _from_wide(conv, machine)


def _from_wide(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    all_vectors, to_filter = ceil_div(conv.outputs, m.lanes), conv.pass_ is Pass.TO_FILTER
    choices = (
        costs.output_tiles(conv, m, _TILE_POSITIONS),
        m.panel_vectors(conv.outputs),
        costs.channel_blocks(conv, m),
    )
    for (rows, columns, count), vectors, channels in itertools.product(*choices):
        positions, terms, all_panels = rows * columns, conv.taps * channels, ceil_div(all_vectors, vectors)
        spans = [
            min((size - 1) * axis.stride + axis.window, size * axis.taps)
            for size, axis in zip((1, rows, columns), conv.axes, strict=True)
        ]
        patch, panel = math.prod(spans) * channels, positions * vectors * m.lanes
        reading = patch / m.lanes * MOVE_CYCLES + spans[0] * spans[1] * CALL_CYCLES + terms * (not to_filter)
        for panels in m.part_sizes(all_panels):
            own_vectors = min(panels * vectors, all_vectors)
            weights = terms * own_vectors * m.lanes
            sums = (positions + 2) * (terms + 8) * m.row_cycles(own_vectors, vectors)
            moving = positions * own_vectors * MOVE_CYCLES + panels * (rows + 1) * CALL_CYCLES
            moving += positions * own_vectors * 2 * (panel * m.itemsize > _L1_BYTES)
            waiting = m.spill(weights + patch + panel) * m.shared_cache_cycles(
                weights * (1 + to_filter) + panels * patch
            )
            # Weights are prefetched, but a patch that spills by itself is waited for, once for each panel.
            stalling = m.spill(patch) * m.shared_cache_cycles(panels * patch) * _UNPREFETCHED
            tile_cycles = reading + sums + moving + waiting / 2 + stalling
            tasks = conv.groups * ceil_div(all_panels, panels) * ceil_div(conv.inputs, channels)
            for splits in m.split_counts(conv, tasks, count):
                packing = costs.filter_cycles(conv, m, conv.problem.w.size, splits)
                tiling = Tiling(m.threads, vectors, panels, rows=rows, columns=columns)
                yield Estimate(
                    m.wall_cycles(tasks * splits, tile_cycles * ceil_div(count, splits), packing),
                    tiling._replace(channels=channels, shares=splits) if to_filter else tiling,
                    positions.bit_length() // 2,
                )


def _to_wide(conv: ConvDescriptor, m: Machine) -> Iterator[Estimate]:
    width, strides = conv.axes[-1], math.prod(axis.stride for axis in conv.axes[1:])
    run_vectors = ceil_div(width.taps * conv.outputs, m.lanes)
    merging = width.dilation == 1 and run_vectors < 0.85 * width.taps * ceil_div(conv.outputs, m.lanes)
    sizes = tuple(positions * min(strides, 64) for positions in _TILE_POSITIONS)
    for merges in [m.like.merges] if m.like else range(1 + merging):
        lanes = conv.outputs * (width.taps if merges else 1)
        all_vectors, runs = ceil_div(lanes, m.lanes), conv.taps // (width.taps if merges else 1)
        for (rows, columns, count), vectors in itertools.product(
            costs.output_tiles(conv, m, sizes), m.panel_vectors(lanes)
        ):
            all_panels = 1 if merges else ceil_div(all_vectors, vectors)
            spans = [
                min(ceil_div(size + axis.window - 1, axis.stride), axis.narrow)
                for size, axis in zip((1, rows, columns), conv.axes, strict=True)
            ]
            patch = math.prod(spans) * conv.inputs
            reading = patch / m.lanes * MOVE_CYCLES + spans[0] * spans[1] * CALL_CYCLES
            positions = rows * (columns + merges * (width.taps - 1)) / strides / conv.axes[0].stride
            kept = rows * columns * (conv.outputs if merges else vectors * m.lanes)
            for panels in m.part_sizes(all_panels):
                own_vectors = all_vectors if merges else min(panels * vectors, all_vectors)
                weights = runs * conv.inputs * own_vectors * m.lanes
                sums = runs * (positions + 2) * (conv.inputs + 8) * m.row_cycles(own_vectors, vectors)
                moving = rows * columns * (1 if merges else own_vectors) * (MOVE_CYCLES + 2)
                calls = panels * (rows + 3 * runs) * CALL_CYCLES
                waiting = m.spill(weights + patch + kept) * m.shared_cache_cycles(
                    weights + panels * (patch + kept)
                )
                yield Estimate(
                    m.wall_cycles(
                        conv.groups * ceil_div(all_panels, panels) * count,
                        reading + sums + moving + calls + waiting / 2,
                        costs.filter_cycles(conv, m, conv.problem.w.size, 1),
                    ),
                    Tiling(m.threads, vectors, panels, rows=rows, columns=columns, merges=merges),
                    (merges, (rows * columns).bit_length() // 2),
                )
