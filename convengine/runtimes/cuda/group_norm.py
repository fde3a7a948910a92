"""Prepares the kernel of group_norm.cu, for the norms that it suits."""

from __future__ import annotations

import math
import struct

from convengine.ir.tensor import DType
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.cuda.reductions import Launch, lanes_of
from convengine.runtimes.graph_steps import GroupNorm

_THREADS = 256
_MAX_CLUSTER = 8
_MIN_BLOCK_BYTES = 2**12
# The most that a block may read: if the card is idle, and if it is so full that all must share its cache.
_MAX_BLOCK_BYTES = 2**15, 2**16
_TILE_BYTES = 32, 64  # The least of each position, likewise.
_MOMENTS_BYTES = 16
_pack = struct.Struct("4q6i2d2f").pack


def prepare(gpu: Gpu, step: GroupNorm) -> Launch | None:
    """The launch, unless a group is too large for one cluster."""
    x, (samples, rows, channels) = step.source, step.source.shape
    lanes, each = min(lanes_of(x, 2), lanes_of(step.result, 2)), channels // step.groups
    whole, itemsize = math.lcm(each, lanes), x.dtype.itemsize
    is_full = x.size * itemsize >= 2 * gpu.processors * _MAX_BLOCK_BYTES[0]
    widths = (width for width in range(whole, min(channels, _THREADS) + 1, whole) if not channels % width)
    width = next((w for w in widths if w * itemsize >= _TILE_BYTES[is_full] or w == channels), None)
    if width is None or x.dtype is DType.FLOAT64:
        return None
    wanted = rows * width * itemsize // (_MAX_BLOCK_BYTES[0] if is_full else _MIN_BLOCK_BYTES)
    spans = min(1 << max(wanted.bit_length() - 1, 0), _MAX_CLUSTER if gpu.capability >= 90 else 1)
    span_rows, term = -(-rows // spans), step.activation
    if span_rows * width * itemsize > _MAX_BLOCK_BYTES[is_full]:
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
    shared_bytes = _MOMENTS_BYTES * (_THREADS * lanes + spans * width + 1) + 3 * 4 * _THREADS
    blocks = samples * channels // width * spans
    return Launch(
        source, "normalise", _THREADS, blocks, ("y", "x", "w", "bias"), constants, shared_bytes, spans
    )
