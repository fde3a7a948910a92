"""Tilings for direct.c and direct_wide.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Guess, Machine, ceil_div
from convengine_simd.descriptor import Job, Pass, Tiling

_PLACES = 6, 12, 24, 48, 96, 192, 384, 768
_NEAREST_BYTES = 24 * 2**10


def guesses(job: Job, machine: Machine) -> Iterator[Guess]:
    if job.groups > 1 and 2 * max(job.inputs, job.outputs) <= machine.lanes:
        return iter(())  # The depthwise method fills its lanes.
    return _to_wide(job, machine) if job.pass_ is Pass.TO_WIDE else _from_wide(job, machine)


def _from_wide(job: Job, m: Machine) -> Iterator[Guess]:
    all_vectors, to_filter = ceil_div(job.outputs, m.lanes), job.pass_ is Pass.TO_FILTER
    choices = costs.boxes(job, m, _PLACES), m.panel_vectors(job.outputs), costs.channel_blocks(job, m)
    for (rows, columns, count), vectors, channels in itertools.product(*choices):
        places, terms, all_panels = rows * columns, job.taps * channels, ceil_div(all_vectors, vectors)
        spans = [
            min((size - 1) * axis.stride + axis.window, size * axis.taps)
            for size, axis in zip((1, rows, columns), job.axes, strict=True)
        ]
        patch, panel = math.prod(spans) * channels, places * vectors * m.lanes
        reading = patch / m.lanes * MOVE_CYCLES + spans[0] * spans[1] * CALL_CYCLES + terms * (not to_filter)
        for panels in m.splits(all_panels):
            own_vectors = min(panels * vectors, all_vectors)
            weights = terms * own_vectors * m.lanes
            sums = (places + 2) * (terms + 8) * m.row_cycles(own_vectors, vectors)
            moving = places * own_vectors * MOVE_CYCLES + panels * (rows + 1) * CALL_CYCLES
            moving += places * own_vectors * 2 * (panel * m.itemsize > _NEAREST_BYTES)
            waiting = m.spill(weights + patch + panel) * m.far_cycles(
                weights * (1 + to_filter) + panels * patch
            )
            box_cycles = reading + sums + moving + waiting / 2
            tasks = job.groups * ceil_div(all_panels, panels) * ceil_div(job.inputs, channels)
            for shares in m.shares(job, tasks, count):
                packing = costs.filter_cycles(job, m, job.problem.w.size, shares)
                tiling = Tiling(m.threads, vectors, panels, rows=rows, columns=columns)
                yield Guess(
                    m.wall_cycles(tasks * shares, box_cycles * ceil_div(count, shares), packing),
                    tiling._replace(channels=channels, shares=shares) if to_filter else tiling,
                    places.bit_length() // 2,
                )


def _to_wide(job: Job, m: Machine) -> Iterator[Guess]:
    width, strides = job.axes[-1], math.prod(axis.stride for axis in job.axes[1:])
    run_vectors = ceil_div(width.taps * job.outputs, m.lanes)
    merging = width.dilation == 1 and run_vectors < 0.85 * width.taps * ceil_div(job.outputs, m.lanes)
    sizes = tuple(places * min(strides, 64) for places in _PLACES)
    for merges in range(1 + merging):
        lanes = job.outputs * (width.taps if merges else 1)
        all_vectors, runs = ceil_div(lanes, m.lanes), job.taps // (width.taps if merges else 1)
        for (rows, columns, count), vectors in itertools.product(
            costs.boxes(job, m, sizes), m.panel_vectors(lanes)
        ):
            all_panels = 1 if merges else ceil_div(all_vectors, vectors)
            spans = [
                min(ceil_div(size + axis.window - 1, axis.stride), axis.narrow)
                for size, axis in zip((1, rows, columns), job.axes, strict=True)
            ]
            patch = math.prod(spans) * job.inputs
            reading = patch / m.lanes * MOVE_CYCLES + spans[0] * spans[1] * CALL_CYCLES
            places = rows * (columns + merges * (width.taps - 1)) / strides / job.axes[0].stride
            kept = rows * columns * (job.outputs if merges else vectors * m.lanes)
            for panels in m.splits(all_panels):
                own_vectors = all_vectors if merges else min(panels * vectors, all_vectors)
                weights = runs * job.inputs * own_vectors * m.lanes
                sums = runs * (places + 2) * (job.inputs + 8) * m.row_cycles(own_vectors, vectors)
                moving = rows * columns * (1 if merges else own_vectors) * (MOVE_CYCLES + 2)
                calls = panels * (rows + 3 * runs) * CALL_CYCLES
                waiting = m.spill(weights + patch + kept) * m.far_cycles(weights + panels * (patch + kept))
                yield Guess(
                    m.wall_cycles(
                        job.groups * ceil_div(all_panels, panels) * count,
                        reading + sums + moving + calls + waiting / 2,
                        costs.filter_cycles(job, m, job.problem.w.size, 1),
                    ),
                    Tiling(m.threads, vectors, panels, rows=rows, columns=columns, merges=merges),
                    (merges, (rows * columns).bit_length() // 2),
                )
