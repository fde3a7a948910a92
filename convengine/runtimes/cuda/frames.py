"""Builds a FrameSum step on the kernel of frames.cu."""

from __future__ import annotations

import struct

from convengine.executor import Run
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.steps import FrameSum

_THREADS = 256
_pack_axis = struct.Struct("8q").pack


def build(gpu: Gpu, operation: FrameSum) -> Run:
    """The kernel of a FrameSum."""
    result, frames = operation.result, operation.frames
    outer, inner = (list(zip(spec.shape, spec.strides, strict=True)) for spec in (result, frames))
    # To the kernel, each sample and each channel is a frame of one tap.
    axes = [_pack_axis(*outer[axis], 0, 1, *inner[axis], 1, 0) for axis in range(2)]
    spatial = zip(outer[2:], operation.starts, operation.hops, inner[2::2], inner[3::2], strict=True)
    axes += [
        _pack_axis(*whole, start, hop, *positions, *taps) for whole, start, hop, positions, taps in spatial
    ]
    source = Source.of(__package__, "frames.cu", REAL=result.dtype, RANK=len(axes))
    launcher = gpu.load(source, "add_frames", _THREADS).launcher(-(-result.size // _THREADS))
    return launcher.bind(("y", "x"), b"".join(axes))
