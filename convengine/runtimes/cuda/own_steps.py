"""The steps that are kernels of our own, and so need only a Gpu and memory."""

from __future__ import annotations

from convengine.errors import UnsupportedError
from convengine.executor import Run
from convengine.plugin_api.gpu import Gpu
from convengine.runtimes.base import Runtime
from convengine.runtimes.cuda import elementwise, frames, group_norm, reductions, resample, spectra
from convengine.runtimes.graph_steps import (
    GraphStep,
    GroupNorm,
    GroupStatistics,
    Pointwise,
    Reduce,
    Resample,
    RowNorm,
)
from convengine.runtimes.steps import Elementwise, FrameSum, SpectralProduct, Step


def build(runtime: Runtime, gpu: Gpu, step: Step) -> Run:
    """The kernel of one step."""
    match step:
        case Elementwise() | Pointwise():
            return elementwise.build(gpu, step)
        case Reduce() | GroupStatistics() | RowNorm():
            return reductions.build(gpu, step)
        case GroupNorm() if launch := group_norm.prepare(gpu, step):
            return launch.load(gpu)
        case Resample():
            return resample.build(runtime, gpu, step)
        case SpectralProduct():
            return spectra.product(gpu, step)
        case FrameSum():
            return frames.build(gpu, step)
    raise UnsupportedError(f"a GPU has no kernel for a {type(step).__name__} step")


def workspace_bytes(gpu: Gpu, step: GraphStep | GroupNorm) -> int:
    """The scratch that a graph's step needs."""
    return reductions.prepare(gpu, step).workspace_bytes if isinstance(step, Reduce | GroupStatistics) else 0
