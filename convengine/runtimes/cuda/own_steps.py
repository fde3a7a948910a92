"""The steps that are kernels of our own, and so need only a Gpu and memory."""

from __future__ import annotations

from convengine.errors import UnsupportedError
from convengine.executor import Run, chain
from convengine.plugin_api.gpu import Gpu
from convengine.runtimes.base import Runtime
from convengine.runtimes.cuda import (
    elementwise,
    excite,
    frames,
    group_norm,
    lookup,
    reductions,
    resample,
    spectra,
)
from convengine.runtimes.cuda.training import norms, windows
from convengine.runtimes.graph_steps import (
    Excite,
    GroupNorm,
    GroupStatistics,
    Lookup,
    Pointwise,
    Reduce,
    Resample,
    RowNorm,
)
from convengine.runtimes.steps import Elementwise, FrameSum, SpectralProduct, Step
from convengine.runtimes.training_steps import NormBackward, NormForward, Windows


def build(runtime: Runtime, gpu: Gpu, step: Step) -> Run:
    """The kernel of one step."""
    if prepared := _prepared(gpu, step):
        return chain(*(each.load(gpu) for each in prepared.launches))
    match step:
        case Elementwise() | Pointwise():
            return elementwise.build(gpu, step)
        case GroupNorm() if launch := group_norm.prepare(gpu, step):
            return launch.load(gpu)
        case Excite():
            return excite.build(runtime, gpu, step)
        case Lookup():
            return lookup.prepare(step).load(gpu)
        case Resample():
            return resample.build(runtime, gpu, step)
        case SpectralProduct():
            return spectra.product(gpu, step)
        case FrameSum():
            return frames.build(gpu, step)
    raise UnsupportedError(f"a GPU has no kernel for a {type(step).__name__} step")


def workspace_bytes(gpu: Gpu, step: Step) -> int:
    """The scratch that a step needs."""
    prepared = _prepared(gpu, step)
    return prepared.workspace_bytes if prepared else 0


def _prepared(gpu: Gpu, step: Step) -> reductions.Prepared | None:
    match step:
        case Reduce() | GroupStatistics() | RowNorm():
            return reductions.prepare(gpu, step)
        case NormForward():
            return norms.forward(gpu, step)
        case NormBackward():
            return norms.backward(gpu, step)
        case Windows():
            return windows.prepare(step)
    return None
