"""What our kernels offer for a problem: the few tilings that their cost models rank best."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Protocol, Self

from convengine.backend import (
    Candidate,
    DType,
    Gpu,
    Kernel,
    Note,
    Problem,
    Tier,
    UnsupportedError,
    gpu_for,
    source_digest,
)
from convengine_nvrtc import any_size, pipeline
from convengine_nvrtc.direct import Direct
from convengine_nvrtc.geometry import Geometry
from convengine_nvrtc.launch import LaunchConfiguration, build_kernel
from convengine_nvrtc.mma import Mma
from convengine_nvrtc.mma_filter import MmaFilter

_SOURCES = __package__, "convengine.runtimes.cuda"  # Its kernels include files of the second.
_OFFERED = 6  # Each costs a compilation. The best of four tilings averaged within 5% of the best of twenty.
_OFFERED_ON_TENSOR_CORES = 4
_COMPILE_S = 0.3
_MAX_INDEX = 2**30  # Leaves an int room for the patches and tiles that overhang a tensor.


class Tiling(Protocol):
    """The parameters of one kernel. Their names are stored as the candidate's params."""

    @staticmethod
    def notes(geometry: Geometry) -> frozenset[Note]:
        """The numerical notes that all tilings of this kernel have."""

    @classmethod
    def tilings(cls, geometry: Geometry, gpu: Gpu) -> Mapping[Self, float]:
        """All tilings that can run, each with an estimate of its cycles that serves to rank them."""

    def launch_configuration(self, geometry: Geometry, gpu: Gpu) -> LaunchConfiguration:
        """The source and the grid that this tiling needs."""

    def _asdict(self) -> Mapping[str, int]: ...


KERNELS: dict[str, type[Tiling]] = {"mma": Mma, "mma_filter": MmaFilter, "direct": Direct}


class NvrtcBackend:
    """The backend of our CUDA kernels: those that NVRTC compiles for each shape, and those of any size."""

    name = "nvrtc"
    device_type = "cuda"
    api_version = 1
    features = frozenset(
        {
            "hardswish",
            "hardsigmoid",
            "mish",
            "clip",
            "gelu_tanh",
            "prelu",
            "prologue",
            "int8",
            "rounded_sums",
            "table",
        }
    )

    def fingerprint(self, device: str) -> str:
        return f"{gpu_for(device).compiler}, {source_digest(*_SOURCES)}"

    def candidates(self, problem: Problem, tier: Tier) -> list[Candidate]:
        if tier is Tier.FALLBACK:
            return []
        if problem.dtype is DType.FLOAT64:
            raise UnsupportedError("its kernels sum in float32")
        if any(axis.before < 0 for axis in problem.axes):
            raise UnsupportedError("the padding is out of its kernels' range")
        gpu, own = gpu_for(problem.device), [candidate for candidate, _ in _offers(problem)]
        general = pipeline.candidates(problem, gpu) or any_size.candidates(problem, gpu, bool(own))
        if offered := [*own, *general]:
            return offered
        if problem.encodings:
            raise UnsupportedError("its kernel for a dense quantized layer needs prepacked weights")
        if problem.kind.result != "w":
            raise UnsupportedError(
                "it fuses a prologue or a PReLU only into dense layers with constant weights"
            )
        raise UnsupportedError(
            "its backward-filter kernels are for few channels in a group, filters that fit in registers, "
            "and 32-bit offsets"
        )

    def estimated_cost(self, problem: Problem) -> float:
        """Ranks it before cuDNN where it has a kernel for the shape, the problem is tiny, or it fuses on
        Hopper's warpgroups or on integers. Otherwise it comes last.
        """
        if problem.dtype is DType.FLOAT64:
            return math.inf
        is_on_warpgroups = problem.dtype.itemsize == 2 and gpu_for(problem.device).capability == 90
        fuses = pipeline.takes(problem) and (is_on_warpgroups or problem.encodings)
        return 1 if fuses or _offers(problem) or any_size.may_lead(problem) else math.inf

    def adapt(self, problem: Problem, candidate: Candidate) -> Candidate:
        """The same candidate, since another tile would have to be compiled."""
        return candidate

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        gpu = gpu_for(problem.device)
        if candidate.name == pipeline.NAME:
            return pipeline.build(problem, candidate, gpu)
        if candidate.name in any_size.NAMES:
            return any_size.build(problem, candidate, gpu)
        return build_kernel(
            next(launch for each, launch in _offers(problem) if each == candidate), problem, gpu
        )


@functools.lru_cache(256)
def _offers(problem: Problem) -> list[tuple[Candidate, LaunchConfiguration]]:
    """The tilings that are compiled for this very shape."""
    if not _fits_32_bits(problem) or problem.prologue or problem.epilogue.slope:
        return []
    geometry, gpu = Geometry(problem), gpu_for(problem.device)
    offers: list[tuple[Candidate, LaunchConfiguration]] = []
    for name, kernel in KERNELS.items():
        cycles = kernel.tilings(geometry, gpu)
        count = _OFFERED - len(offers) if kernel is Direct else _OFFERED_ON_TENSOR_CORES
        notes = kernel.notes(geometry) | {Note.LEAKS}  # A loaded kernel is never unloaded.
        for tiling in sorted(cycles, key=cycles.__getitem__)[:count]:
            offers.append(
                (
                    Candidate(name, tiling._asdict(), notes, _COMPILE_S),
                    tiling.launch_configuration(geometry, gpu),
                )
            )
    return offers


def _fits_32_bits(problem: Problem) -> bool:
    """Whether an int holds every offset within a sample."""
    for role, spec in problem.tensors.items():
        axes = list(zip(spec.shape, spec.strides, strict=True))[role != "w" :]
        if max(spec.size // 8, sum(n * abs(stride) for n, stride in axes if n > 1)) >= _MAX_INDEX:
            return False
    return all(0 <= axis.before < _MAX_INDEX - axis.reach for axis in problem.axes)
