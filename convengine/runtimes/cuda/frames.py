"""Fits a sum of frames to the kernel of frames.cu."""

from __future__ import annotations

import struct
from collections.abc import Callable

from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.base import FrameSum

_THREADS = 256
_pack_addresses = struct.Struct("2Q").pack
_pack_axis = struct.Struct("8q").pack


def build(gpu: Gpu, operation: FrameSum) -> Callable[[int, int, int], None]:
    result, frames = operation.result, operation.frames
    outer, inner = (list(zip(spec.shape, spec.strides, strict=True)) for spec in (result, frames))
    # To the kernel, each sample and each channel is a frame of one tap.
    axes = [_pack_axis(*outer[axis], 0, 1, *inner[axis], 1, 0) for axis in range(2)]
    spatial = zip(outer[2:], operation.starts, operation.hops, inner[2::2], inner[3::2], strict=True)
    axes += [
        _pack_axis(*whole, start, hop, *positions, *taps) for whole, start, hop, positions, taps in spatial
    ]
    source = Source.of(__package__, "frames.cu", REAL=result.dtype, RANK=len(axes))
    launch = gpu.load(source, "add_frames", _THREADS).launcher(-(-result.size // _THREADS))
    constants = b"".join(axes)

    def run(result: int, frames: int, stream: int) -> None:
        launch(_pack_addresses(result, frames) + constants, stream)

    return run
