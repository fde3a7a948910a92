"""From a kernel's source and launch shape to a runnable Kernel."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from convengine.backend import Gpu, Kernel, Packing, Problem, Run, Source, chain
from convengine_nvrtc.geometry import ceil_div

ADDERS = 16  # Warps in a block of split_k.cuh.
_PACK_THREADS = 128
_FRAGMENT_BYTES = 8
_ADDRESSES = "x", "w", "y", "bias", "side_input", "packed", "workspace"  # In problem.cuh's Arguments.


class Recipe(NamedTuple):
    """The grid is `blocks` for each share of the work. There are at most `most_shares`."""

    source: Source
    threads: int
    blocks: int
    most_shares: int = 1
    shared_bytes: int = 0
    parts_per_share: int = 0  # Of dw, in a backward-filter pass.
    packed_bytes: int = 0


def shares_of(tiles: int, blocks: int, resident_blocks: int) -> int:
    """The fewest that take the tiles in as few rounds as all that stay resident would."""
    return ceil_div(tiles, ceil_div(tiles, max(resident_blocks // blocks, 1)))


def wall_cycles(gpu: Gpu, blocks: int, resident: int, busy_cycles: float, alone_cycles: float) -> float:
    """A block keeps its processor's busiest unit busy for so long, and takes so long with nothing beside it.

    The kernels' constants for both come from timing some twenty tilings each of 130 problems on an H200.
    """
    each = ceil_div(blocks, gpu.processors)
    return math.hypot(each * busy_cycles, ceil_div(each, resident) * alone_cycles)


def cook(recipe: Recipe, problem: Problem, gpu: Gpu, rivals: Sequence[Recipe] = ()) -> Kernel:
    source, epilogue = recipe.source, problem.epilogue
    function = gpu.load(source, "convolve", recipe.threads, recipe.shared_bytes, [r.source for r in rivals])
    shares = shares_of(recipe.most_shares, recipe.blocks, function.resident_blocks)
    scalars = epilogue.conv_scale, epilogue.side_input_scale, epilogue.alpha
    constants = struct.pack("2i3f4x", problem.x.shape[0], shares, *scalars)
    convolve = function.launcher(recipe.blocks * shares).bind(_ADDRESSES, constants)

    def helper(name: str, threads: int, blocks: int) -> Run:
        return gpu.load(source, name, threads).launcher(blocks).bind(_ADDRESSES, constants)

    if recipe.parts_per_share:
        add_shares = helper("add_shares", 32 * ADDERS, ceil_div(problem.w.size, 32))
        return Kernel(chain(convolve, add_shares), 4 * problem.w.size * shares * recipe.parts_per_share)
    if recipe.packed_bytes:
        pack = helper("pack", _PACK_THREADS, ceil_div(recipe.packed_bytes, _FRAGMENT_BYTES * _PACK_THREADS))
        return Kernel(convolve, packing=Packing.of(repr(source), recipe.packed_bytes, pack))
    return Kernel(convolve)
