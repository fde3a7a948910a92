"""Tilings for direct.cu and direct_filter.cu."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from convengine.backend import Axis, Gpu, Note
from convengine_nvrtc.geometry import (
    TABLE_BYTES,
    VECTOR_BYTES,
    Geometry,
    ceil_div,
    divisors,
    sums_exactly_in_floats,
)
from convengine_nvrtc.launch import REDUCE_WARPS, LaunchConfiguration, wall_cycles

_MAX_NARROWER_CHANNELS = 8  # In a group. With more on both sides, only the tensor cores can keep up.
_MAX_DENSE_PRODUCTS = 256  # The same limit for a dense layer, on its fewer channels times its taps.
_MAX_SPAN = 96  # The longest input patch, on each axis.
_MAX_REGISTERS = 200
_KEPT_WEIGHTS = 48  # About how many the compiler leaves in registers.
_MAX_UNROLLED_PRODUCTS = 2000
_MAX_COMPILE_S = 1.35
_STATIC_SHARED_BYTES = 48 * 2**10 - TABLE_BYTES
_CONVERSION_INSTRUCTIONS = {1: 2, 2: 1, 4: 0}  # For an element of so many bytes.


class Direct(NamedTuple):
    """The tiling of the direct kernels: one thread's register tile and channels.

    In a backward-filter pass, a thread accumulates `tap_rows` rows of the filter.
    """

    rows: int
    columns: int
    groups: int
    inputs: int
    outputs: int
    tap_rows: int

    @staticmethod
    def notes(geometry: Geometry) -> frozenset[Note]:
        return frozenset()

    @classmethod
    def tilings(cls, geometry: Geometry, gpu: Gpu) -> dict[Direct, float]:
        channels = min(geometry.inputs, geometry.outputs)
        is_heavy = geometry.groups == 1 and channels > 1 and channels * geometry.taps > _MAX_DENSE_PRODUCTS
        if channels > _MAX_NARROWER_CHANNELS or is_heavy:
            return {}
        if geometry.problem.encodings and not sums_exactly_in_floats(geometry.problem):
            return {}
        taps = geometry.height.taps
        bands = (
            sorted({ceil_div(taps, count) for count in range(1, taps + 1)})
            if geometry.is_backward_filter
            else [taps]
        )
        models = (
            _TilingModel(geometry, cls(rows, columns, *channels, tap_rows))
            for rows in _sizes(geometry, geometry.height, (1, 2, 4, 7, 8))
            for columns in _sizes(geometry, geometry.width, (1, 2, 4, 7, 8, 14, 16))
            for channels in _channel_sets(geometry)
            for tap_rows in bands
        )
        cycles = {model.tiling: model.cycles(gpu) for model in models if model.fits}
        # The estimate is least reliable between sets of channels, so this favours the best of each set.
        seen: Counter[tuple[int, int, int]] = Counter()
        for tiling in sorted(cycles, key=cycles.__getitem__):
            own = tiling.groups, tiling.inputs, tiling.outputs
            cycles[tiling] *= 1.08 ** seen[own]
            seen[own] += 1
        return cycles

    def launch_configuration(self, geometry: Geometry, gpu: Gpu) -> LaunchConfiguration:
        model = _TilingModel(geometry, self)
        defines: dict[str, object] = {
            "INPUT": geometry.tensor(geometry.source, model.reads, model.patch_step),
            "OUTPUT": geometry.tensor(geometry.target, model.writes, model.tile_step),
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "OWN_GROUPS": self.groups,
            "OWN_INPUTS": self.inputs,
            "OWN_OUTPUTS": self.outputs,
            "UNITS": model.units_in_block,
            "LANES": model.lanes,
            "CHANNELS_INNERMOST": geometry.channels_innermost,
        }
        threads, tile_blocks = model.units_in_block * model.lanes, ceil_div(model.tiles, model.lanes)
        if geometry.is_backward_filter:
            defines |= {"OWN_TAP_ROWS": self.tap_rows, "TAPS_OUTERMOST": geometry.channels_innermost}
            source = geometry.source_file("direct_filter.cu", REDUCE_WARPS=REDUCE_WARPS, **defines)
            return LaunchConfiguration(source, threads, model.unit_blocks, tile_blocks, partials_per_split=1)
        if geometry.problem.epilogue.side_input:
            defines["SIDE"] = geometry.tensor("side_input", model.writes, model.tile_step)
        source = geometry.source_file("direct.cu", UNROLLED=model.is_unrolled, **defines)
        return LaunchConfiguration(source, threads, model.unit_blocks * tile_blocks)


def _gap(axis: Axis) -> int:
    return axis.dilation if axis.stride == 1 else 1


def _sizes(geometry: Geometry, axis: Axis, sizes: tuple[int, ...]) -> list[int]:
    step = axis.stride if geometry.transposed else 1
    whole = ceil_div(geometry.extent(axis), _gap(axis))
    return sorted({ceil_div(min(size, whole), step) * step for size in sizes})


def _channel_sets(geometry: Geometry) -> list[tuple[int, int, int]]:
    """The choices of a thread's groups, input channels and output channels."""
    inputs, outputs, vector = geometry.inputs, geometry.outputs, VECTOR_BYTES // geometry.itemsize
    sets = list(itertools.product([1], divisors(inputs, vector)[-2:], divisors(outputs, 8)[-2:]))
    if geometry.channels_innermost:
        counts = [n for n in (2, 4, 8) if geometry.groups % n == 0 and n * max(inputs, outputs) <= vector]
        sets += [(count, inputs, outputs) for count in counts]
    return sets


class _TilingModel:
    """The sizes, resource use and estimated cost that follow from a tiling."""

    def __init__(self, geometry: Geometry, tiling: Direct) -> None:
        self._geometry, self.tiling = g, t = geometry, tiling
        self.reads, self.writes = t.groups * t.inputs, t.groups * t.outputs
        self._patch_rows = self._span(g.height, t.rows, t.tap_rows)
        self._patch_columns = self._span(g.width, t.columns, g.width.taps)
        # Origins are multiples of these. A tile with gaps has no vectors across its columns.
        self.tile_step = self.patch_step = 1
        if _gap(g.width) == 1:
            self.tile_step = t.columns
            self.patch_step = t.columns // g.width.stride if g.transposed else t.columns * g.width.stride
        self.tiles = (
            g.batch * g.extent(g.depth) * self._tiles(g.height, t.rows) * self._tiles(g.width, t.columns)
        )
        self._units = g.groups // t.groups * (g.outputs // t.outputs)
        self._sums = t.rows * t.columns * self.writes
        self._products = self._sums * t.inputs * t.tap_rows * g.width.taps
        if g.transposed:
            self._products //= g.height.stride * g.width.stride
        self.is_unrolled = self._products <= _MAX_UNROLLED_PRODUCTS
        self._row_weights = g.width.taps * self.reads * t.outputs
        self._registers = 24 + self._sums + self._patch_columns * self.reads
        if g.is_backward_filter:
            self._units *= g.inputs // t.inputs
            self._registers += t.tap_rows * self._row_weights
            self._unit_bytes = 0
        else:
            self._registers += min(self._row_weights * (t.tap_rows if self.is_unrolled else 1), _KEPT_WEIGHTS)
            self._unit_bytes = (
                g.inputs // t.inputs * g.depth.taps * t.tap_rows * ceil_div(self._row_weights, 4) * 16
            )
        self.units_in_block, self.lanes = self._block()
        self.unit_blocks = ceil_div(self._units, self.units_in_block)
        if g.is_backward_filter:
            self.unit_blocks *= g.depth.taps * ceil_div(g.height.taps, t.tap_rows)

    def _span(self, axis: Axis, size: int, taps: int) -> int:
        reach = (taps - 1) * axis.dilation // _gap(axis)
        return (
            (size - 1 + reach) // axis.stride + 1
            if self._geometry.transposed
            else (size - 1) * axis.stride + reach + 1
        )

    def _tiles(self, axis: Axis, size: int) -> int:
        return ceil_div(self._geometry.extent(axis), size * _gap(axis)) * _gap(axis)

    def _block(self) -> tuple[int, int]:
        """The shape of a thread block: its units (sets of channels), and its threads for each unit."""
        threads = 256 if self._geometry.channels_innermost else 128
        most = max(_STATIC_SHARED_BYTES // max(self._unit_bytes, 1) - 1, 1)
        if self._geometry.channels_innermost:
            # Enough neighbours to fill the cache lines, and few enough to share their weights.
            most = min(most, 48)
            options = range(min(self._units, most, 16), min(self._units, most) + 1)
            units = min(options, key=lambda n: (ceil_div(self._units, n) * n, abs(n - 32)))
            return units, min(threads // units, self.tiles)
        if self._geometry.groups == 1:  # All units read the same inputs.
            units = min(self._units, most, threads // 32)
            return units, threads // units // 32 * 32
        lanes = min(threads, 2 ** (self.tiles - 1).bit_length())
        return min(threads // lanes, self._units, most), lanes

    @property
    def fits(self) -> bool:
        """Whether the tiling stays within the GPU's limits and the kernel's own."""
        return (
            max(self._patch_rows, self._patch_columns) <= _MAX_SPAN
            and self._registers <= _MAX_REGISTERS
            and self._unit_bytes * (self.units_in_block | 1) <= _STATIC_SHARED_BYTES
            and (self.is_unrolled or not self._geometry.is_backward_filter)
            and self._compile_s <= _MAX_COMPILE_S
        )

    @property
    def _compile_s(self) -> float:
        t = self.tiling
        products, rows = (
            (self._products, self._patch_rows) if self.is_unrolled else (self._products / t.tap_rows, 1)
        )
        pairs = rows * self._patch_columns * t.rows * t.columns  # The compiler tests each for a tap.
        gradients = t.tap_rows * self._row_weights * self._geometry.is_backward_filter
        return 0.15 + products / 2200 + pairs / 40_000 + gradients / 150

    def _traffic(self, role: str, channels: int, step: int, rows: int, columns: int) -> tuple[float, float]:
        """One thread's instructions to move a patch or a tile, and one warp's cycles of the L1 cache."""
        g = self._geometry
        along = g.along(role, channels)
        across = 1 if along > 1 else g.across(role, step)
        accesses = rows * channels // along * (ceil_div(columns, across) + (across > 1 and columns > step))
        apart_bytes = (channels if g.channels_innermost else step) * g.itemsize
        conversions = rows * columns * channels * _CONVERSION_INSTRUCTIONS[g.itemsize]
        return 2 * accesses + conversions, accesses * max(min(apart_bytes, 128) / 4, 2)

    def cycles(self, gpu: Gpu) -> float:
        """An estimate of the kernel's time, which serves to rank tilings."""
        g, t = self._geometry, self.tiling
        patch = self._patch_rows, self._patch_columns
        loads, load_cycles = self._traffic(g.source, self.reads, self.patch_step, *patch)
        stores, store_cycles = self._traffic(g.target, self.writes, self.tile_step, t.rows, t.columns)
        warps = ceil_div(self.units_in_block * self.lanes, 32)
        resident = max(2048 // (max(self._registers, 32) * warps), 1)
        blocks = self.unit_blocks * ceil_div(self.tiles, self.lanes)
        unit_weights = t.tap_rows * self._row_weights
        if g.is_backward_filter:  # It loads its tile in each round, and adds up its sums at the end.
            rounds = ceil_div(
                blocks, max(resident * gpu.processors // self.unit_blocks, 1) * self.unit_blocks
            )
            blocks, stores, store_cycles = ceil_div(blocks, rounds), rounds * stores, rounds * store_cycles
            weight_loads, setup = 0.0, 12.0 * unit_weights
        else:
            rounds = g.inputs // t.inputs * g.depth.taps
            weight_loads = unit_weights / 4 * (1 if unit_weights <= _KEPT_WEIGHTS else t.rows)
            setup = 6 * self._unit_bytes / self.lanes
        instructions = rounds * (self._products + loads + weight_loads + 60) + stores + setup
        cache = rounds * (1.5 * load_cycles + 2 * weight_loads) + 3 * store_cycles
        alone = 1500 + 2 * instructions + 100 * rounds * self._patch_rows
        crowding = 1 + self._sums / 256  # Large tiles leave few registers for loads in flight.
        return crowding * wall_cycles(gpu, blocks, resident, warps * max(instructions / 4, cache), alone)
