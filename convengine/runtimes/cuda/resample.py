"""Builds a Resample step on the kernel of resample.cu."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.errors import UnsupportedError
from convengine.executor import Run
from convengine.ir.encoding import Encoding, finite_factor
from convengine.ir.tensor import DType
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.base import Runtime
from convengine.runtimes.cuda import grid
from convengine.runtimes.cuda.grid import FIRST_SOURCE, RESULT, SOURCES, THREADS, Lanes
from convengine.runtimes.graph_steps import Resample, Taps
from convengine.runtimes.steps import loops_over

_AXES = 3
_MAX_UNROLLED = 3  # The taps of one axis.
_NO_AXIS = Taps(np.zeros((1, 1), np.int32), np.ones((1, 1)))


def build(runtime: Runtime, gpu: Gpu, step: Resample) -> Run:
    """The step's kernel, whose tables are uploaded now."""
    source, blocks, head, tail = prepare(step)
    tables = [_table(taps, step.result.dtype.accumulator) for _, taps in _axes(step)]
    data = np.concatenate(tables)
    owner, address = runtime.allocate(data.nbytes, 0)
    runtime.upload(address, data, 0)
    starts = np.cumsum([address, *(each.nbytes for each in tables[:-1])])
    launcher = gpu.load(source, "resample", THREADS).launcher(blocks)
    return launcher.bind(("y", *["x"] * SOURCES), head + struct.pack("3Q", *starts) + tail, owner)


def prepare(step: Resample) -> tuple[Source, int, bytes, bytes]:
    """The source, the blocks, and the arguments before and after the tables' addresses."""
    result, x, resampled = step.result, step.source, _axes(step)
    if any(x.shape[axis] >= 2**31 for axis in step.taps):
        raise UnsupportedError("an axis that is resampled on a GPU has fewer than 2**31 elements")
    every = range(len(result.shape))
    copied = [0 if axis in step.taps else x.strides[axis] for axis in every]
    coordinates = ([int(axis == own) for axis in every] for own, _ in resampled)
    loops = loops_over(result, [result.strides, copied, *[[0] * len(every)] * (SOURCES - 1), *coordinates])
    lanes = Lanes.widest(loops, RESULT, result, len(loops), share_coordinates=True)
    strides = [x.strides[axis] if axis is not None and x.shape[axis] > 1 else 0 for axis, _ in resampled]
    widths = [taps.indices.shape[1] for _, taps in resampled]
    source = Source.of(
        __package__,
        "resample.cu",
        IS_MAX=step.is_max,
        TAPS=tuple([width * (width <= _MAX_UNROLLED) for width in widths]),
        SOURCE0=(x.dtype, lanes.reading(FIRST_SOURCE, x, strides)),
        **grid.defines(lanes, lanes.axes, (result, x)),
    )
    counts = [axis.extent for axis in lanes.axes]
    head = grid.packed(lanes, lanes.axes, counts, [0] * _AXES)
    to, of = (each or Encoding() for each in step.encodings)
    blank = step.blank / of.scale if result.dtype.is_integer else step.blank
    numbers = blank, finite_factor(of.scale / to.scale), to.zero_point, of.zero_point
    return source, -(-math.prod(counts) // THREADS), head, struct.pack("6qdfiq", *widths, *strides, *numbers)


def _axes(step: Resample) -> list[tuple[int | None, Taps]]:
    return [*[(None, _NO_AXIS)] * (_AXES - len(step.taps)), *step.taps.items()]


def _table(taps: Taps, math_type: DType) -> NDArray[Any]:
    table = np.zeros(
        taps.indices.size, np.dtype([("index", np.int32), ("weight", math_type.numpy)], align=True)
    )
    table["index"], table["weight"] = taps.indices.reshape(-1), taps.weights.reshape(-1)
    return table.view(np.uint8)
