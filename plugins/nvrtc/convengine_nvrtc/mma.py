"""Tilings for mma.cu."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from convengine.backend import Axis, Gpu, Note
from convengine_nvrtc.geometry import TABLE_BYTES, Geometry, ceil_div, divisors, round_up
from convengine_nvrtc.launch import LaunchConfiguration, split_count, wall_cycles
from convengine_nvrtc.merged_groups import group_mergings, suits_tensor_cores, tensor_core_notes

_MAX_REGISTERS = 232


class Mma(NamedTuple):
    """The tiling of mma.cu: a thread block's tile and channels, and the warp tile.

    The field names are stored as the candidate's params. `merged` is the groups in a merged group, `bundles`
    the merged groups in a thread block, and `warp_octets` a warp tile's output channels, in eights.
    """

    rows: int
    columns: int
    merged: int
    bundles: int
    warp_rows: int
    warp_octets: int
    warps: int

    @staticmethod
    def notes(geometry: Geometry) -> frozenset[Note]:
        return tensor_core_notes(geometry)

    @classmethod
    def tilings(cls, geometry: Geometry, gpu: Gpu) -> dict[Mma, float]:
        phased_and_dilated = geometry.transposed and any(
            a.stride > 1 and a.dilation > 1 for a in geometry.axes
        )
        if geometry.is_backward_filter or phased_and_dilated or not suits_tensor_cores(geometry, gpu):
            return {}
        down, across = (_axis_map(geometry, axis).positions for axis in geometry.axes[1:])
        models = (
            _TilingModel(
                geometry, cls(rows, columns, merged, merged_groups, warp_rows, warp_octets, warps), gpu
            )
            for merged, merged_groups in group_mergings(geometry)
            for warp_octets in (1, 2, 4, 8)
            if min(_octets(geometry, merged), 4) <= warp_octets < 2 * _octets(geometry, merged)
            for warp_rows, warps in itertools.product((1, 2, 4, 7), (4, 8))
            for rows, columns in itertools.product((2 * warp_rows, 4 * warp_rows), (8, 16, 32, 56))
            if rows < 2 * down and columns < across + 8
        )
        return {model.tiling: model.cycles() for model in models if model.fits}

    def launch_configuration(self, geometry: Geometry, gpu: Gpu) -> LaunchConfiguration:
        model, problem = _TilingModel(geometry, self, gpu), geometry.problem
        outputs = self.merged * geometry.outputs
        side = {"SIDE": geometry.tensor("side_input", outputs)} if problem.epilogue.side_input else {}
        source = geometry.source_file(
            "mma.cu",
            INPUT=geometry.tensor(geometry.source, self.merged * geometry.inputs),
            OUTPUT=geometry.tensor(geometry.target, outputs),
            **{
                f"{name}_WALK": axis_map
                for name, axis_map in zip(("DEPTH", "HEIGHT", "WIDTH"), model.axis_maps, strict=True)
            },
            **{name.upper(): value for name, value in self._asdict().items()},
            CHUNKS=model.chunks,
            WORDS=model.words,
            PITCH=model.pitch,
            RESIDENT=model.resident,
            **side,
        )
        packed_bytes = model.channel_blocks * model.filter_bytes if problem.prepacked else 0
        return LaunchConfiguration(
            source,
            32 * self.warps,
            model.channel_blocks,
            model.tiles,
            model.shared_bytes,
            packed_bytes=packed_bytes,
        )


class _AxisMap(NamedTuple):
    """The template arguments of mma.cu's AxisMap."""

    positions: int
    steps: int
    lead: int
    shift: int


def _axis_map(geometry: Geometry, axis: Axis) -> _AxisMap:
    if not geometry.transposed:
        return _AxisMap(axis.narrow, axis.taps, axis.before, 0)
    if axis.stride == 1:
        return _AxisMap(axis.wide, axis.taps, axis.window - 1 - axis.before, 0)

    def shifted(shift: int) -> _AxisMap:
        lead, trail = (
            (axis.taps - 1 - axis.before + shift) // axis.stride,
            ceil_div(axis.before - shift, axis.stride),
        )
        return _AxisMap(ceil_div(axis.wide + shift, axis.stride), lead + trail + 1, lead, shift)

    return min(shifted(0), shifted(axis.before % axis.stride), key=lambda axis_map: axis_map.steps)


def _octets(geometry: Geometry, merged: int) -> int:
    """A merged group's outputs at one position, in eights."""
    phases = math.prod(axis.stride for axis in geometry.axes) if geometry.transposed else 1
    return ceil_div(phases * merged * geometry.outputs, 8)


class _TilingModel:
    """The sizes, resource use and estimated cost that follow from a tiling."""

    def __init__(self, geometry: Geometry, tiling: Mma, gpu: Gpu) -> None:
        self._geometry, self.tiling, self._gpu = g, t, _ = geometry, tiling, gpu
        self.axis_maps = depth, height, width = [_axis_map(g, axis) for axis in g.axes]
        down, across = (1, 1) if g.transposed else (g.height.stride, g.width.stride)
        self.words = self.pitch = ceil_div(t.merged * g.inputs * g.itemsize, 4)
        if self.words > 3 or t.bundles > 1 or g.width.dilation > 1:
            self.words = round_up(self.words, 4)
            # Eight positions of four words each must fall on different shared-memory banks.
            self.pitch = t.bundles * self.words
            self.pitch += next((pad for pad in (0, 4, 2) if (self.pitch + pad) * across % 8 == 4), 4)
        self._k_blocks = depth.steps * ceil_div(width.steps * self.words, 8)
        all_chunks = ceil_div(_octets(g, t.merged), t.warp_octets)
        chunk_bytes = self._k_blocks * height.steps * t.warp_octets * 256
        self.chunks = divisors(all_chunks, max(2**16 // (chunk_bytes * t.bundles), 1))[-1]
        self.channel_blocks = g.groups // t.merged // t.bundles * (all_chunks // self.chunks)
        self.filter_bytes = t.bundles * self.chunks * chunk_bytes
        self._fragment_rows = (t.warp_rows - 1) * down + (height.steps - 1) * g.height.dilation + 1
        row_steps = ceil_div(round_up(width.steps * self.words, 8), self.words)
        shared_rows = self._fragment_rows + (t.rows - t.warp_rows) * down
        self._pixels = (
            depth.steps * shared_rows * ((t.columns - 1) * across + (row_steps - 1) * g.width.dilation + 1)
        )
        self.shared_bytes = 4 * round_up(self._pixels * self.pitch, 4) + self.filter_bytes
        self.tiles = (
            g.batch
            * depth.positions
            * ceil_div(height.positions, t.rows)
            * ceil_div(width.positions, t.columns)
        )
        self._warp_tiles = t.bundles * self.chunks * (t.rows // 2 // t.warp_rows) * (t.columns // 8)
        self._registers = (
            48 + 4 * t.warp_rows * t.warp_octets + 4 * min(self._fragment_rows, t.warp_rows * height.steps)
        )
        by_registers = 2048 // (self._registers * t.warps)
        self.resident = max(min(by_registers, gpu.shared_bytes // (self.shared_bytes + 1024), 6), 1)

    @property
    def fits(self) -> bool:
        """Whether the tiling stays within the GPU's limits and the kernel's own."""
        return (
            self.shared_bytes + TABLE_BYTES <= self._gpu.shared_bytes
            and self._registers <= _MAX_REGISTERS
            and (2 * self._warp_tiles > self.tiling.warps or self.tiling.warps == 4)
        )

    def cycles(self) -> float:
        """An estimate of the kernel's time, which serves to rank tilings."""
        g, t = self._geometry, self.tiling
        fragments = self._k_blocks * self.axis_maps[1].steps * t.warp_octets
        reads = 4 * self._k_blocks * self._fragment_rows + 2 * fragments
        stores = 2 * t.warp_rows * ceil_div(2 * t.warp_octets, g.along(g.target, t.merged * g.outputs))
        warp_tile = max(1.6 * fragments * t.warp_rows, 1.15 * reads) + 3.4 * stores + 17
        shared_tile_bytes = 4 * self._pixels * t.bundles * self.words
        loads = shared_tile_bytes / g.itemsize / g.along(g.source, t.merged * g.inputs)
        tile = round_up(self._warp_tiles, t.warps) * warp_tile + loads / 9 + shared_tile_bytes / 75
        setup = self.filter_bytes / (7 if g.problem.prepacked else 3)
        splits = split_count(self.tiles, self.channel_blocks, self.resident * self._gpu.processors)
        rounds = ceil_div(self.tiles, splits)
        alone = rounds * (1250 + 15 * tile / t.warps)
        return wall_cycles(
            self._gpu, splits * self.channel_blocks, self.resident, rounds * tile + setup, alone
        )
