"""Tilings for mma_filter.cu."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from convengine.backend import Gpu, Note
from convengine_nvrtc.geometry import Geometry, ceil_div, divisors, round_up
from convengine_nvrtc.launch import REDUCE_WARPS, LaunchConfiguration, split_count, wall_cycles
from convengine_nvrtc.merged_groups import group_mergings, suits_tensor_cores, tensor_core_notes

_MAX_WARPS = 18
_MAX_REGISTERS = 232


class MmaFilter(NamedTuple):
    """The tiling of mma_filter.cu: a thread block's tile and channels, and the warp tile.

    The field names are stored as the candidate's params. `merged` is the groups in a merged group, `bundles`
    the merged groups in a thread block, `warp_pairs` a warp tile's narrow channels in sixteens, and `teams`
    the sliced-K factor: how many warps have the same warp tile.
    """

    rows: int
    columns: int
    merged: int
    bundles: int
    warp_pairs: int
    tap_rows: int
    teams: int

    @staticmethod
    def notes(geometry: Geometry) -> frozenset[Note]:
        return tensor_core_notes(geometry)

    @classmethod
    def tilings(cls, geometry: Geometry, gpu: Gpu) -> dict[MmaFilter, float]:
        if not geometry.is_backward_filter or not suits_tensor_cores(geometry, gpu):
            return {}
        models = (
            _TilingModel(geometry, cls(rows, columns, merged, merged_groups, pairs, tap_rows, k_slices), gpu)
            for merged, merged_groups in group_mergings(geometry)
            for pairs in divisors(ceil_div(merged * geometry.outputs, 16), 4)
            for tap_rows in sorted({1, geometry.height.taps})
            for rows, columns, k_slices in itertools.product((4, 8, 16), (8, 16, 32, 56), (1, 2, 4, 8))
            if 2 * k_slices <= rows < 2 * geometry.height.narrow and columns < geometry.width.narrow + 8
        )
        return {model.tiling: model.cycles() for model in models if model.fits}

    def launch_configuration(self, geometry: Geometry, gpu: Gpu) -> LaunchConfiguration:
        model = _TilingModel(geometry, self, gpu)
        source = geometry.source_file(
            "mma_filter.cu",
            INPUT=geometry.tensor(geometry.source, self.merged * geometry.inputs),
            OUTPUT=geometry.tensor(geometry.target, self.merged * geometry.outputs),
            ROWS=self.rows,
            COLUMNS=self.columns,
            MERGED=self.merged,
            BUNDLES=self.bundles,
            WARP_PAIRS=self.warp_pairs,
            OWN_TAP_ROWS=self.tap_rows,
            WARPS=model.warps,
            WORDS=model.words,
            PITCH=model.pitch,
            NARROW_PITCH=model.narrow_pitch,
            WIDE_COLUMNS=model.wide_columns,
            RESIDENT=model.resident,
            TAPS_OUTERMOST=False,
            REDUCE_WARPS=REDUCE_WARPS,
        )
        return LaunchConfiguration(
            source, 32 * model.warps, model.channel_blocks, model.tiles, model.shared_bytes, self.teams
        )


def _pitch(words: int, octet_words: int, stride: int) -> int:
    """A pixel's padded size, which puts positions an odd number of octets apart, on different banks."""
    pads = (pad for pad in (0, 4, 8, 12) if (words + pad) * stride % (2 * octet_words) == octet_words)
    return words + next(pads, 4)


class _TilingModel:
    """The sizes, resource use and estimated cost that follow from a tiling."""

    def __init__(self, geometry: Geometry, tiling: MmaFilter, gpu: Gpu) -> None:
        self._geometry, self.tiling, self._gpu = g, t, _ = geometry, tiling, gpu
        height, width, octet_words = g.height, g.width, 2 * g.itemsize
        self.words = ceil_div(t.merged * g.inputs * g.itemsize, 4)
        while g.itemsize == 2 and self.words * width.stride % 4:  # ldmatrix reads aligned rows.
            self.words += 1
        self.pitch = self.words
        if self.words >= octet_words or t.bundles > 1 or width.dilation > 1:
            self.words = round_up(self.words, octet_words)
            self.pitch = _pitch(t.bundles * self.words, octet_words, width.stride)
        self._octets = ceil_div(width.taps * self.words, octet_words)
        row_taps = ceil_div(self._octets * octet_words, self.words)
        columns = (t.columns - 1) * width.stride + (row_taps - 1) * width.dilation + 1
        self.wide_columns = round_up(columns, 4 // math.gcd(self.pitch, 4))
        self._wide_pixels = g.depth.taps * ((t.rows - 1) * height.stride + height.window) * self.wide_columns
        chunks = ceil_div(t.merged * g.outputs, 16 * t.warp_pairs)
        self._narrow_words = t.bundles * chunks * 2 * t.warp_pairs * octet_words
        self.narrow_pitch = _pitch(self._narrow_words, octet_words, 1)
        self.shared_bytes = 4 * (self._wide_pixels * self.pitch + t.rows * t.columns * self.narrow_pitch)
        self.warps = t.teams * t.bundles * chunks * height.taps // t.tap_rows * g.depth.taps
        self.channel_blocks = g.groups // t.merged // t.bundles
        self.tiles = (
            g.batch * g.depth.narrow * ceil_div(height.narrow, t.rows) * ceil_div(width.narrow, t.columns)
        )
        self._registers = 48 + 4 * t.warp_pairs * (1 + t.tap_rows * self._octets)
        self._by_registers = 2048 // (self._registers * round_up(self.warps, 4))
        self.resident = max(min(self._by_registers, gpu.shared_bytes // (self.shared_bytes + 1024), 4), 1)

    @property
    def fits(self) -> bool:
        """Whether the tiling stays within the GPU's limits and the kernel's own."""
        return (
            self.shared_bytes <= self._gpu.shared_bytes
            and self._registers <= _MAX_REGISTERS
            and self._by_registers > 0
            and self.warps <= _MAX_WARPS
        )

    def cycles(self) -> float:
        """An estimate of the kernel's time, which serves to rank tilings."""
        g, t = self._geometry, self.tiling
        steps = t.rows * t.columns * g.itemsize // 32 * self.warps / t.teams
        step = max(
            1.6 * t.tap_rows * self._octets * t.warp_pairs,
            1.6 * t.warp_pairs + 0.8 * t.tap_rows * self._octets,
        )
        wide, narrow = (
            4 * self._wide_pixels * t.bundles * self.words,
            4 * t.rows * t.columns * self._narrow_words,
        )
        loads = wide / g.along(g.source, t.merged * g.inputs) + narrow / g.along(
            g.target, t.merged * g.outputs
        )
        tile = steps * step + loads / g.itemsize / 9 + (wide + narrow) / 50
        splits = split_count(self.tiles, self.channel_blocks, self.resident * self._gpu.processors)
        rounds = ceil_div(self.tiles, splits)
        alone = rounds * (6000 + 25 * tile / min(self.warps, 8))
        adding = 2.2 * splits * t.teams * g.problem.w.size / self._gpu.processors
        return (
            wall_cycles(self._gpu, splits * self.channel_blocks, self.resident, rounds * tile, alone) + adding
        )
