"""Prepares the kernels of windows.cu."""

from __future__ import annotations

import struct

from convengine.ir.roles import ROLES
from convengine.plugin_api.gpu import Source
from convengine.runtimes.cuda.reductions import Launch, Prepared, lanes_of
from convengine.runtimes.training_steps import Windows

_THREADS = 128
_pack = struct.Struct("6id").pack


def prepare(step: Windows) -> Prepared:
    """How the step is launched."""
    dtype, (images, rows, columns, channels) = step.source.dtype, step.result.shape
    lanes = lanes_of(step.result, 3)
    source = Source.of(
        __package__,
        "windows.cu",
        ELEMENT=dtype,
        MATH=dtype.accumulator,
        THREADS=_THREADS,
        LANES=lanes,
        TAPS=step.window.taps,
        STRIDES=step.window.stride,
        PADDING=step.window.padding,
        MAXIMUM=step.window.is_max,
    )
    row_blocks = -(-columns * channels // lanes // _THREADS)
    constants = _pack(
        *step.source.shape[1:3], rows, columns, channels // lanes, row_blocks, step.window.factor
    )
    name = "spread" if step.spreads else "gather"
    return Prepared([Launch(source, name, _THREADS, images * rows * row_blocks, ROLES[:3], constants)])
