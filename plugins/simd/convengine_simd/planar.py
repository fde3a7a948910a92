"""Tilings for planar.c."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Guess, Machine, ceil_div
from convengine_simd.descriptor import Job, Pass, Tiling

_PLACES = 1024, 4096
_MAX_COLUMNS = 256
_MAX_CHANNELS = 32


def guesses(job: Job, m: Machine) -> Iterator[Guess]:
    depth, down, across = job.axes
    strides = depth.stride * down.stride * across.stride
    has_pass = job.pass_ is Pass.TO_NARROW or (job.pass_ is Pass.TO_WIDE and strides == 1)
    is_planar = all(spec.strides[-1] == 1 for spec in (job.problem.x, job.problem.y))
    if not (has_pass and is_planar and job.inputs == job.outputs == depth.taps == 1 and down.taps > 1):
        return
    planes, height, width = job.extents
    columns = costs.even_size(width, _MAX_COLUMNS, m.lanes)
    sizes = {costs.even_size(job.groups, min(size, _MAX_CHANNELS)) for size in m.splits(job.groups)}
    for places, channels in itertools.product(_PLACES, sorted(sizes)):
        rows = costs.even_size(height, places // columns)
        reading = (rows + down.window - 1) * strides * ceil_div(columns, m.lanes) * MOVE_CYCLES
        sums = rows * ceil_div(columns, m.lanes) * (job.taps + MOVE_CYCLES)
        boxes = job.batch * planes * ceil_div(height, rows) * ceil_div(width, columns)
        yield Guess(
            m.wall_cycles(
                boxes * ceil_div(job.groups, channels),
                (channels + 1) * (reading + sums + 2 * job.taps + 5 * CALL_CYCLES),
            ),
            Tiling(m.threads, channels=channels, rows=rows, columns=columns, is_near=costs.is_near(job, m)),
            rows,
        )
