"""Builds a runnable Kernel from a launch configuration."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from convengine.backend import Gpu, Kernel, Packing, Problem, Run, Source, chain, packed_encodings
from convengine_nvrtc.geometry import ceil_div

REDUCE_WARPS = 16  # The warps in a thread block of split_k.cuh's reduction.
_PACK_THREADS = 128
_FRAGMENT_BYTES = 8
_ADDRESSES = "x", "w", "y", "bias", "side_input", "packed", "w_scale", "workspace"  # In problem.cuh.


class LaunchConfiguration(NamedTuple):
    """A kernel's source, with its block size, grid and memory.

    The grid has `blocks` thread blocks for each split of the tiles, and at most `max_splits` splits.
    """

    source: Source
    threads: int
    blocks: int
    max_splits: int = 1
    shared_bytes: int = 0
    partials_per_split: int = 0  # The partial sums of dw, in a backward-filter pass.
    packed_bytes: int = 0


def split_count(tiles: int, blocks: int, resident_blocks: int) -> int:
    """The fewest splits that finish the tiles in as few rounds as a fully occupied GPU would."""
    return ceil_div(tiles, ceil_div(tiles, max(resident_blocks // blocks, 1)))


def wall_cycles(gpu: Gpu, blocks: int, resident: int, busy_cycles: float, alone_cycles: float) -> float:
    """The estimated cycles of a grid, from one thread block's throughput and latency.

    A block occupies the busiest unit of its multiprocessor for `busy_cycles`, and takes `alone_cycles` when
    nothing runs beside it. The kernels' constants for both are fitted to the times of about twenty tilings
    each of 130 problems on an H200.
    """
    each = ceil_div(blocks, gpu.processors)
    return math.hypot(each * busy_cycles, ceil_div(each, resident) * alone_cycles)


def build_kernel(launch: LaunchConfiguration, problem: Problem, gpu: Gpu) -> Kernel:
    """Compiles and loads a launch configuration, with its reduction or packing kernel if it has one."""
    source, epilogue = launch.source, problem.epilogue
    function = gpu.load(source, "convolve", launch.threads, launch.shared_bytes)
    splits = split_count(launch.max_splits, launch.blocks, function.resident_blocks)
    constants = struct.pack("2i2f", problem.x.shape[0], splits, epilogue.alpha, epilogue.beta)
    constants += packed_encodings(problem)
    convolve = function.launcher(launch.blocks * splits).bind(_ADDRESSES, constants)

    def helper(name: str, threads: int, blocks: int) -> Run:
        return gpu.load(source, name, threads).launcher(blocks).bind(_ADDRESSES, constants)

    if launch.partials_per_split:
        reduce_partials = helper("reduce_partials", 32 * REDUCE_WARPS, ceil_div(problem.w.size, 32))
        return Kernel(
            chain(convolve, reduce_partials), 4 * problem.w.size * splits * launch.partials_per_split
        )
    if launch.packed_bytes:
        pack = helper("pack", _PACK_THREADS, ceil_div(launch.packed_bytes, _FRAGMENT_BYTES * _PACK_THREADS))
        return Kernel(convolve, packing=Packing.of(repr(source), launch.packed_bytes, pack))
    return Kernel(convolve)
