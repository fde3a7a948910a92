"""From a kernel's source and launch shape to a runnable Kernel."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from convengine.backend import Gpu, Kernel, Operands, Packing, Problem, Source
from convengine_nvrtc.geometry import ceil_div

ADDERS = 16  # Warps in a block of shares.cuh.
_PACK_THREADS = 128
_FRAGMENT_BYTES = 8
_pack_addresses = struct.Struct("7Q").pack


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
    convolve = function.launcher(recipe.blocks * shares)

    if recipe.parts_per_share:
        add_shares = gpu.load(source, "add_shares", 32 * ADDERS).launcher(ceil_div(problem.w.size, 32))

        def run_and_add(operands: Operands, workspace: int, stream: int) -> None:
            arguments = _pack_addresses(*operands, workspace) + constants
            convolve(arguments, stream)
            add_shares(arguments, stream)

        return Kernel(run_and_add, workspace_bytes=4 * problem.w.size * shares * recipe.parts_per_share)

    def run(operands: Operands, workspace: int, stream: int) -> None:
        convolve(_pack_addresses(*operands, workspace) + constants, stream)

    if not recipe.packed_bytes:
        return Kernel(run)
    blocks = ceil_div(recipe.packed_bytes, _FRAGMENT_BYTES * _PACK_THREADS)
    make_fragments = gpu.load(source, "pack", _PACK_THREADS).launcher(blocks)

    def pack(w: int, packed: int, stream: int) -> None:
        make_fragments(_pack_addresses(*Operands(0, w, 0, packed=packed), 0) + constants, stream)

    return Kernel(run, packing=Packing(repr(source), recipe.packed_bytes, pack))
