"""Builds a sum of frames from elementwise steps."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from convengine.executor import Run, chain
from convengine.ir.epilogue import Epilogue
from convengine.ir.tensor import Ints, TensorSpec
from convengine.runtimes.steps import Elementwise, FrameSum, Limit


def build(step: FrameSum, build_step: Callable[[Elementwise], Run]) -> Run:
    """The kernel of a FrameSum. It clears the result, and adds one hop of every frame at a time."""
    by_axis = (range(0, taps, hop) for taps, hop in zip(step.frames.shape[3::2], step.hops, strict=True))
    sums = (_add_hop(step, first_taps, build_step) for first_taps in itertools.product(*by_axis))
    return chain(build_step(Elementwise(step.result, None)), *sums)


def _add_hop(step: FrameSum, first_taps: Ints, build_step: Callable[[Elementwise], Run]) -> Run:
    """Adds at most a hop of taps on each axis, so that no two frames fall on one position."""
    result, frames = step.result, step.frames
    shape, strides, limits = list(frames.shape), list(result.strides[:2]), []
    result_offset = frames_offset = 0
    for axis, (start, hop, first) in enumerate(zip(step.starts, step.hops, first_taps, strict=True), start=2):
        frame_axis, tap_axis = 2 * axis - 2, 2 * axis - 1
        shape[tap_axis] = min(hop, shape[tap_axis] - first)
        strides += hop * result.strides[axis], result.strides[axis]
        steps = tuple({frame_axis: hop, tap_axis: 1}.get(each, 0) for each in range(len(shape)))
        limits.append(Limit(start + first, steps, result.shape[axis]))
        result_offset += (start + first) * result.strides[axis]
        frames_offset += first * frames.strides[tap_axis]
    size = result.dtype.itemsize
    sums, terms = (TensorSpec(shape, result.dtype, "cpu", each, size) for each in (strides, frames.strides))
    run = build_step(Elementwise(sums, terms, Epilogue(side_input=sums), tuple(limits), clips=True))
    target = "y", result_offset * size
    return chain(run).on({"x": ("x", frames_offset * size), "y": target, "side_input": target})
