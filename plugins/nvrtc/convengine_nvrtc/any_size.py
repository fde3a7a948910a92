"""Our kernels that take a pass of any size: gemm.cu and plain.cu, with the arguments of any_size.cuh.

A source depends only on the type, the layouts and the tile, so a new size or layer compiles nothing.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator

from convengine.backend import (
    Candidate,
    DType,
    Gpu,
    Kernel,
    Note,
    Problem,
    Source,
    encoding_macros,
)
from convengine_nvrtc.any_pass import ROLES, Pass, has_channels_innermost
from convengine_nvrtc.geometry import ceil_div, sums_exactly_in_floats

NAMES = "gemm", "plain"
# The rows and columns of each tile of gemm.cu, the largest first, with its depth in words. A small tile is
# for a problem that leaves the GPU idle, where fewer rounds shorten the wait.
TILES = {128: 16, 64: 32, 32: 64}
_THREADS = 128
_PLAIN_POSITIONS = 4
_MAX_PLAIN_CHANNELS = 4  # In a group, on both sides.
_STATIC_BYTES = 28  # Of shared memory, for each row of a tile and its column.
_COMPILE_S = 0.5
_SMALL_WORK, _SHORT_SUM_BYTES, _FEW_OUTPUTS = 2**31, 2**12, 2**20  # Each is some 10 microseconds on an H200.


def takes(problem: Problem) -> bool:
    """Whether one of the kernels can run a problem. Only plain.cu has integers."""
    if problem.kind.result == "w" or problem.prologue or problem.epilogue.slope:
        return False
    channels = max(problem.x.shape[1], problem.y.shape[1]) // problem.groups
    return not problem.encodings or (channels <= _MAX_PLAIN_CHANNELS and sums_exactly_in_floats(problem))


def candidates(problem: Problem, gpu: Gpu, has_rivals: bool = False) -> Iterator[Candidate]:
    """The one kernel that suits the problem and, if that rounds to TF32, its twin that does not.

    One that is expected to lose is UNLIKELY, unless the backend `has_rivals` to it that would oust it from a
    tuning. It must be checked there to be lent.
    """
    if not takes(problem):
        return
    pass_, notes = Pass(problem), frozenset([Note.UNLIKELY] * (not has_rivals and not may_lead(problem)))
    if max(pass_.inputs, pass_.outputs) <= _MAX_PLAIN_CHANNELS:
        yield Candidate("plain", {}, notes, _COMPILE_S)
        return
    fitting = (
        tile
        for tile in TILES
        if tile < 2 * pass_.outputs and _shared_bytes(tile) + tile * _STATIC_BYTES <= gpu.shared_bytes
    )
    tile = next((tile for tile in fitting if pass_.blocks(tile, tile) >= gpu.processors), min(TILES))
    has_tensor_cores, is_float32 = gpu.capability >= 80, problem.dtype is DType.FLOAT32
    if has_tensor_cores:
        rounding = [Note.TF32] * is_float32
        yield Candidate("gemm", {"tile": tile, "tensor_cores": 1}, notes.union(rounding), _COMPILE_S)
    if is_float32 or not has_tensor_cores:
        yield Candidate("gemm", {"tile": tile}, notes, _COMPILE_S)


def may_lead(problem: Problem) -> bool:
    """Whether a pass is so small that a cheap launch counts for more than a library's better kernel."""
    itemsize = problem.dtype.itemsize
    return (
        takes(problem)
        and problem.flops * itemsize <= _SMALL_WORK
        and problem.terms * itemsize <= _SHORT_SUM_BYTES
        and problem.result.size <= _FEW_OUTPUTS
    )


def build(problem: Problem, candidate: Candidate, gpu: Gpu) -> Kernel:
    """Loads the candidate's kernel, and binds it to the problem."""
    pass_ = Pass(problem)
    common = problem.dtype, pass_.rank, pass_.transposed, pass_.channels_innermost
    rivals: Iterable[Source] = ()
    if candidate.name == "plain":
        cuts = pass_.outputs * problem.groups, ceil_div(pass_.positions, _PLAIN_POSITIONS)
        count = math.prod(cuts) * pass_.phases
        source, blocks, shared_bytes = (
            plain_source(*common, **encoding_macros(problem)),
            ceil_div(count, _THREADS),
            0,
        )
    else:
        tile = int(candidate.params["tile"])
        cuts = ceil_div(pass_.outputs, tile), ceil_div(pass_.positions, tile)
        count = blocks = pass_.blocks(tile, tile)
        family = *common, has_channels_innermost(problem.result), "tensor_cores" in candidate.params
        vectors = pass_.has_source_vectors(), pass_.has_weight_vectors()
        source, shared_bytes = gemm_source(*family, tile, *vectors), _shared_bytes(tile)
        # A network's later layers will want other tiles, and will have whole vectors of channels.
        usual = pass_.channels_innermost, not pass_.transposed
        rivals = (gemm_source(*family, other, *usual) for other in reversed(TILES))
    arguments = pass_.arguments(cuts, count)
    launcher = gpu.load(source, "convolve", _THREADS, shared_bytes, rivals).launcher(blocks)
    roles = problem.kind.inputs[0], "w", problem.kind.result, *ROLES
    return Kernel(launcher.bind(roles, arguments), resident_bytes=len(arguments))


@functools.cache
def plain_source(
    dtype: DType, axes: int, transposed: bool, channels_innermost: bool, **macros: object
) -> Source:
    """The source of plain.cu for one family of passes."""
    defines = _defines(dtype, axes, transposed, channels_innermost) | macros
    return Source.of(__package__, "plain.cu", THREADS=_THREADS, POSITIONS=_PLAIN_POSITIONS, **defines)


@functools.cache
def gemm_source(
    dtype: DType,
    axes: int,
    transposed: bool,
    channels_innermost: bool,
    target_channels: bool,
    tensor_cores: bool,
    tile: int,
    source_vectors: bool,
    weight_vectors: bool,
) -> Source:
    """The source of gemm.cu for one family of passes."""
    return Source.of(
        __package__,
        "gemm.cu",
        ROWS=tile,
        COLUMNS=tile,
        DEPTH=TILES[tile],
        TENSOR_CORES=tensor_cores,
        SOURCE_VECTORS=source_vectors,
        WEIGHT_VECTORS=weight_vectors,
        TARGET_CHANNELS=target_channels,
        **_defines(dtype, axes, transposed, channels_innermost),
    )


def _defines(dtype: DType, axes: int, transposed: bool, channels_innermost: bool) -> dict[str, object]:
    return {
        "ELEMENT": dtype,
        "AXES": axes,
        "TRANSPOSED": transposed,
        "CHANNELS_INNERMOST": channels_innermost,
    }


def _shared_bytes(tile: int) -> int:
    """Room for two stages of both tiles, which the sums take over at the end."""
    return 4 * max(4 * tile * (TILES[tile] + 4), tile * (tile + 4))
