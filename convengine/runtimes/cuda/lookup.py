"""Builds a Lookup step on the kernel of lookup.cu."""

from __future__ import annotations

import math

from convengine.plugin_api.gpu import Source
from convengine.runtimes.cuda import grid
from convengine.runtimes.cuda.grid import FIRST_SOURCE, RESULT, SOURCES, THREADS, Lanes
from convengine.runtimes.cuda.reductions import Launch
from convengine.runtimes.graph_steps import Lookup
from convengine.runtimes.steps import loops_over


def prepare(step: Lookup) -> Launch:
    """The step's launch. A thread takes as many bytes as both tensors hold in a vector."""
    result, x = step.result, step.source
    loops = loops_over(result, [result.strides, x.strides, *[(0, 0)] * (SOURCES - 1)])
    widest = (Lanes.widest(loops, row, spec, 1) for row, spec in ((RESULT, result), (FIRST_SOURCE, x)))
    lanes = min(widest, key=lambda each: len(each.steps))
    defines = grid.defines(lanes, lanes.axes, (result, x))
    source = Source.of(__package__, "lookup.cu", SOURCE0=(x.dtype, "kVector"), **defines)
    counts = [axis.extent for axis in lanes.axes]
    constants = grid.packed(lanes, lanes.axes, counts, ()) + step.table
    return Launch(
        source, "look_up", THREADS, -(-math.prod(counts) // THREADS), ("y", *["x"] * SOURCES), constants
    )
