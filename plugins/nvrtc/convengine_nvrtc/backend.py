"""What our kernels offer for a problem: the few tilings that their cost models rank best."""

from __future__ import annotations

import functools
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
    """The backend of our CUDA kernels, which NVRTC compiles for each shape."""

    name = "nvrtc"
    device_type = "cuda"
    api_version = 1

    def fingerprint(self, device: str) -> str:
        return f"{gpu_for(device).compiler}, {source_digest(*_SOURCES)}"

    def candidates(self, problem: Problem, tier: Tier) -> list[Candidate]:
        if tier is Tier.FALLBACK:
            return []
        _require_support(problem)
        if offers := _offers(problem):
            return [candidate for candidate, _ in offers]
        raise UnsupportedError(
            "its kernels are for few channels in a group, and filters that fit in registers"
        )

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        offers = _offers(problem)
        launch = next(launch for offered, launch in offers if offered == candidate)
        return build_kernel(launch, problem, gpu_for(problem.device), rivals=[launch for _, launch in offers])


@functools.lru_cache(64)
def _offers(problem: Problem) -> list[tuple[Candidate, LaunchConfiguration]]:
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


def _require_support(problem: Problem) -> None:
    if problem.dtype is DType.FLOAT64:
        raise UnsupportedError("its kernels sum in float32")
    if any(axis.before < 0 or axis.before + axis.reach >= _MAX_INDEX for axis in problem.axes):
        raise UnsupportedError("the padding is out of its kernels' range")
    for role, spec in problem.tensors.items():
        axes = list(zip(spec.shape, spec.strides, strict=True))[role != "w" :]
        if (
            max(spec.size // 8, sum(extent * abs(stride) for extent, stride in axes if extent > 1))
            >= _MAX_INDEX
        ):
            raise UnsupportedError(f"{role} is too large for 32-bit offsets")
