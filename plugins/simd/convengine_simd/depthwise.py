"""Tilings for depthwise.c."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from convengine_simd import costs
from convengine_simd.costs import CALL_CYCLES, MOVE_CYCLES, Guess, Machine, ceil_div
from convengine_simd.descriptor import Job, Pass, Tiling

_VECTORS = 1, 2, 4, 8, 16
_COLUMNS = 28, 112, 448


def guesses(job: Job, m: Machine) -> Iterator[Guess]:
    widest = max(job.inputs, job.outputs)
    if widest > m.lanes or (job.groups == 1 and widest > 1):
        return
    all_vectors, (depth, height, width) = ceil_div(job.groups, m.lanes // widest), job.extents
    to_wide, to_filter = job.pass_ is Pass.TO_WIDE, job.pass_ is Pass.TO_FILTER
    products = job.inputs * job.taps / (math.prod(axis.stride for axis in job.axes) if to_wide else 1)
    is_near = costs.is_near(job, m)
    choices = (
        sorted({costs.even_size(all_vectors, limit) for limit in _VECTORS}),
        m.splits(height),
        sorted({costs.even_size(width, limit, m.lanes) for limit in _COLUMNS}),
    )
    # A source that can be read where it lies may still gain from a copy, if its strides crowd the cache.
    source = job.problem.narrow if to_wide else job.problem.wide
    may_stay = source.strides[1] == 1 and source.dtype.itemsize == m.itemsize
    for vectors, rows, columns, copies in itertools.product(*choices, range(1 + may_stay)):
        if copies and vectors not in (choices[0][0], choices[0][-1]):
            continue
        count = job.batch * depth * ceil_div(height, rows) * ceil_div(width, columns)
        spans = [
            ceil_div(size + axis.window - 1, axis.stride)
            if to_wide
            else (size - 1) * axis.stride + axis.window
            for size, axis in zip((rows, columns), job.axes[1:], strict=True)
        ]
        rows_read = job.axes[0].taps * min(spans[0], job.axes[1].wide)
        ring = job.axes[0].taps * job.axes[1].window * spans[1] * vectors * m.lanes
        reading = rows_read * (spans[1] * vectors * MOVE_CYCLES + 2 * CALL_CYCLES)
        sums = rows * (columns * vectors * (products + MOVE_CYCLES) + (2 + vectors) * CALL_CYCLES)
        box_cycles = (reading + sums) * (1 + m.spill(2 * ring))
        tasks = ceil_div(all_vectors, vectors)
        for shares in m.shares(job, tasks, count):
            packing = costs.filter_cycles(job, m, job.problem.w.size, shares)
            yield Guess(
                m.wall_cycles(tasks * shares, box_cycles * ceil_div(count, shares), packing),
                Tiling(
                    m.threads,
                    vectors,
                    rows=rows,
                    columns=columns,
                    shares=shares if to_filter else 1,
                    copies=copies,
                    is_near=is_near,
                ),
                (vectors, copies),
            )
