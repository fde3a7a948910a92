"""The foldings that need no copy, and so serve a pass that writes the wide tensor.

Each gives the inner problem on the same memory, or None where it does not apply.
"""

from __future__ import annotations

from dataclasses import replace

from convengine.ir.problem import Problem
from convengine.ir.tensor import Layout, TensorSpec


def _stride_as_channels(problem: Problem) -> Problem | None:
    """Views each run of `stride` positions on the last axis as the channels of one position.

    An inverse STFT is such a problem, with its hop for the stride.
    """
    width = problem.axes[-1]
    hop, tensors = width.stride, {role: problem.tensors[role] for role in (problem.kind.wide, "w")}
    fits = (
        hop > 1 and width.dilation == 1 and not any(n % hop for n in (width.wide, width.taps, width.before))
    )
    if not fits or problem.groups > 1 or problem.epilogue or not _all_have(tensors, Layout.CHANNELS_LAST):
        return None
    for role, spec in tensors.items():
        shape = spec.shape[0], spec.shape[1] * hop, *spec.shape[2:-1], spec.shape[-1] // hop
        tensors[role] = replace(spec, shape=shape, strides=Layout.CHANNELS_LAST.strides(shape))
    ends = width.before // hop, width.narrow - 1 + (width.taps - width.before - width.wide) // hop
    if ends[1] < 0:
        return None
    folded = replace(problem, stride=(*problem.stride[:-1], 1), padding=(*problem.padding[:-1], ends))
    return folded.with_tensors(tensors)


def _depth_as_channels(problem: Problem) -> Problem | None:
    """Views the depth axis as channels, where the filter spans all of it and so has one position there.

    Such a layer makes one frame of video from several. Kernels would try every tap on each of those.
    """
    depth = problem.axes[0]
    fits = len(problem.axes) == 3 and depth.narrow == 1 and depth.wide == depth.taps == depth.window > 1
    if not fits or depth.before or problem.epilogue or not _all_have(problem.tensors, Layout.ROW_MAJOR):
        return None
    tensors = {}
    for role, spec in problem.tensors.items():
        shape = spec.shape[0], spec.shape[1] * spec.shape[2], *spec.shape[3:]
        tensors[role] = replace(spec, shape=shape, strides=Layout.ROW_MAJOR.strides(shape))
    steps = {name: getattr(problem, name)[1:] for name in ("stride", "padding", "dilation")}
    return replace(problem, **steps).with_tensors(tensors)


def _all_have(tensors: dict[str, TensorSpec], layout: Layout) -> bool:
    return all(spec.has_layout(layout) for spec in tensors.values())


VIEWS = {"stride": _stride_as_channels, "depth": _depth_as_channels}
