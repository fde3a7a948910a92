"""Prepares the kernel of group_norm.cu, for the norms that it suits."""

from __future__ import annotations

import math
import struct

from convengine.ir.tensor import DType
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.cuda.reductions import MOMENTS_BYTES, Launch, lanes_of
from convengine.runtimes.graph_steps import GroupNorm

_THREADS = 256
_MAX_CLUSTER = 8
_BLOCK_BYTES = 2**12, 2**15  # The least that is worth a block, and the most that one may read.
_TILE_BYTES = 32  # The least of each position.
_pack = struct.Struct("4q6i2d2f").pack


def prepare(gpu: Gpu, step: GroupNorm) -> Launch | None:
    """The launch, unless the tensor is too large for it."""
    x, (samples, rows, channels) = step.source, step.source.shape
    lanes, each = min(lanes_of(x, 2), lanes_of(step.result, 2)), channels // step.groups
    whole, itemsize = math.lcm(each, lanes), x.dtype.itemsize
    widths = (width for width in range(whole, min(channels, _THREADS) + 1, whole) if not channels % width)
    width = next((w for w in widths if w * itemsize >= _TILE_BYTES or w == channels), None)
    if width is None or x.dtype is DType.FLOAT64:
        return None
    # All blocks must run at once: a second wave would wait for the first one's many steps.
    room = 2 * gpu.processors // (samples * channels // width)
    wanted = min(
        rows * width * itemsize // _BLOCK_BYTES[0], room, _MAX_CLUSTER if gpu.capability >= 90 else 1
    )
    spans = 1 << max(wanted.bit_length() - 1, 0)
    span_rows, term = -(-rows // spans), step.activation
    if not room or span_rows * width * itemsize > _BLOCK_BYTES[1]:
        return None
    source = Source.of(
        __package__,
        "group_norm.cu",
        ELEMENT=x.dtype,
        MATH=DType.FLOAT32,
        THREADS=_THREADS,
        LANES=lanes,
        CLUSTERS=spans > 1,
        ACTIVATION=term.function if term else "none",
    )
    cuts = rows, span_rows, spans, channels // width, width // lanes, each
    scalars = step.epsilon, 1 / (rows * each), *(term[2:] if term else (0, 0))
    constants = _pack(*step.result.strides[:2], *x.strides[:2], *cuts, *scalars)
    shared_bytes = MOMENTS_BYTES * (_THREADS * (lanes + 1) + spans * width + 1) + 3 * 4 * _THREADS
    blocks = samples * channels // width * spans
    return Launch(
        source, "normalise", _THREADS, blocks, ("y", "x", "w", "bias"), constants, shared_bytes, spans
    )
