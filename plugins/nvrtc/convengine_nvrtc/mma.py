"""Tilings for mma.cu."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convengine.backend import Axis, Gpu, Note
from convengine_nvrtc.bundles import mergings, suits_tensor_cores, tensor_core_notes
from convengine_nvrtc.geometry import Geometry, ceil_div, divisors, round_up
from convengine_nvrtc.recipe import Recipe

_MAX_REGISTERS = 232


class Mma(NamedTuple):
    """A block's tile and channels, and a warp's task."""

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
    def tilings(cls, geometry: Geometry, gpu: Gpu) -> Iterator[Mma]:
        phased_and_dilated = geometry.transposed and any(
            a.stride > 1 and a.dilation > 1 for a in geometry.axes
        )
        if geometry.sums_filter or phased_and_dilated or not suits_tensor_cores(geometry, gpu):
            return
        down, across = (_walk(geometry, axis).places for axis in geometry.axes[1:])
        phases = math.prod(axis.stride for axis in geometry.axes) if geometry.transposed else 1
        for (merged, bundles), warp_rows, stack, columns, warps in itertools.product(
            mergings(geometry), (1, 2, 4, 7), (1, 2), (8, 16, 32, 56), (4, 8)
        ):
            octets = ceil_div(phases * merged * geometry.outputs, 8)
            rows = 2 * warp_rows * stack
            for warp_octets in {min(2 ** (octets - 1).bit_length(), most) for most in (4, 8)}:
                tiling = cls(rows, columns, merged, bundles, warp_rows, warp_octets, warps)
                if rows < 2 * down and columns < across + 8 and _Work(geometry, tiling, gpu).fits:
                    yield tiling

    def estimate(self, geometry: Geometry, gpu: Gpu) -> float:
        return _Work(geometry, self, gpu).cycles()

    def recipe(self, geometry: Geometry, gpu: Gpu) -> Recipe:
        work, problem = _Work(geometry, self, gpu), geometry.problem
        outputs = self.merged * geometry.outputs
        side = {"SIDE": geometry.tensor("side_input", outputs)} if problem.epilogue.side_input else {}
        source = geometry.source_file(
            "mma.cu",
            INPUT=geometry.tensor(geometry.source, self.merged * geometry.inputs),
            OUTPUT=geometry.tensor(geometry.target, outputs),
            **{
                f"{name}_WALK": walk
                for name, walk in zip(("DEPTH", "HEIGHT", "WIDTH"), work.walks, strict=True)
            },
            **{name.upper(): value for name, value in self._asdict().items()},
            CHUNKS=work.chunks,
            WORDS=work.words,
            PITCH=work.pitch,
            RESIDENT=work.resident,
            PACKED=problem.prepacked,
            **side,
        )
        packed_bytes = work.slabs * work.filter_bytes if problem.prepacked else 0
        return Recipe(
            source, 32 * self.warps, work.slabs, work.tiles, work.shared_bytes, packed_bytes=packed_bytes
        )


class _Walk(NamedTuple):
    """The arguments of mma.cu's Walk."""

    places: int
    steps: int
    lead: int
    shift: int


def _walk(geometry: Geometry, axis: Axis) -> _Walk:
    if not geometry.transposed:
        return _Walk(axis.narrow, axis.taps, axis.before, 0)
    if axis.stride == 1:
        return _Walk(axis.wide, axis.taps, axis.window - 1 - axis.before, 0)

    def shifted(shift: int) -> _Walk:
        lead, trail = (
            (axis.taps - 1 - axis.before + shift) // axis.stride,
            ceil_div(axis.before - shift, axis.stride),
        )
        return _Walk(ceil_div(axis.wide + shift, axis.stride), lead + trail + 1, lead, shift)

    return min(shifted(0), shifted(axis.before % axis.stride), key=lambda walk: walk.steps)


class _Work:
    """What follows from a tiling."""

    def __init__(self, geometry: Geometry, tiling: Mma, gpu: Gpu) -> None:
        self._geometry, self._tiling, self._gpu = g, t, _ = geometry, tiling, gpu
        self.walks = depth, height, width = [_walk(g, axis) for axis in g.axes]
        down, across = (1, 1) if g.transposed else (g.height.stride, g.width.stride)
        self.words = self.pitch = ceil_div(t.merged * g.inputs * g.itemsize, 4)
        if self.words > 3 or t.bundles > 1 or g.width.dilation > 1:
            self.words = round_up(self.words, 4)
            # Eight places, four words each, must fall on different banks.
            self.pitch = t.bundles * self.words
            self.pitch += next((pad for pad in (0, 4, 2) if (self.pitch + pad) * across % 8 == 4), 4)
        self._slices = depth.steps * ceil_div(width.steps * self.words, 8)
        phases = math.prod(axis.stride for axis in g.axes) if g.transposed else 1
        all_chunks = ceil_div(phases * t.merged * g.outputs, 8 * t.warp_octets)
        job_bytes = self._slices * height.steps * t.warp_octets * 256
        self.chunks = divisors(all_chunks, max(2**16 // (job_bytes * t.bundles), 1))[-1]
        self.slabs = g.groups // t.merged // t.bundles * (all_chunks // self.chunks)
        self.filter_bytes = t.bundles * self.chunks * job_bytes
        self._fragment_rows = (t.warp_rows - 1) * down + (height.steps - 1) * g.height.dilation + 1
        row_steps = ceil_div(round_up(width.steps * self.words, 8), self.words)
        box_rows = self._fragment_rows + (t.rows - t.warp_rows) * down
        self._pixels = (
            depth.steps * box_rows * ((t.columns - 1) * across + (row_steps - 1) * g.width.dilation + 1)
        )
        self.shared_bytes = 4 * round_up(self._pixels * self.pitch, 4) + self.filter_bytes
        self.tiles = (
            g.batch * depth.places * ceil_div(height.places, t.rows) * ceil_div(width.places, t.columns)
        )
        self._tasks = t.bundles * self.chunks * (t.rows // 2 // t.warp_rows) * (t.columns // 8)
        self._registers = (
            48 + 4 * t.warp_rows * t.warp_octets + 4 * min(self._fragment_rows, t.warp_rows * height.steps)
        )
        by_registers = 2048 // (self._registers * t.warps)
        self.resident = max(min(by_registers, gpu.shared_bytes // (self.shared_bytes + 1024), 6), 1)

    @property
    def fits(self) -> bool:
        return (
            self.shared_bytes <= self._gpu.shared_bytes
            and self._registers <= _MAX_REGISTERS
            and (2 * self._tasks > self._tiling.warps or self._tiling.warps == 4)
        )

    def features(self) -> dict[str, float]:
        g, t, steps = self._geometry, self._tiling, self.walks[1].steps
        slots = self.resident * self._gpu.processors
        rounds = ceil_div(self.tiles, max(slots // self.slabs, 1))
        blocks = ceil_div(self.tiles, rounds) * self.slabs / self._gpu.processors
        vector = g.along(g.source, t.merged * g.inputs)
        tasks = round_up(self._tasks, t.warps)
        return {
            "rounds": rounds,
            "blocks": blocks,
            "resident": self.resident,
            "warps": t.warps,
            "tasks": tasks,
            "products": self._slices * steps * t.warp_octets * t.warp_rows,
            "reads": self._slices * (4 * self._fragment_rows + 2 * steps * t.warp_octets),
            "stores": 2 * t.warp_rows * ceil_div(2 * t.warp_octets, g.along(g.target, t.merged * g.outputs)),
            "loads": self._pixels * t.bundles * self.words * 4 / g.itemsize / vector / 32,
            "box": self._pixels * t.bundles * self.words * 4,
            "filter": self.filter_bytes,
            "packed": g.problem.prepacked,
            "line": t.bundles * t.merged * g.inputs * g.itemsize
            if g.channels_innermost
            else t.columns * g.itemsize,
        }

    def cycles(self) -> float:
        f = self.features()
        compute = f["tasks"] * (max(1.6 * f["products"], f["reads"]) + 4 * f["stores"] + 30)
        fill = 6 * f["loads"] + f["box"] / 40
        setup = f["filter"] * (0.03 if f["packed"] else 0.15)
        busy = math.ceil(f["blocks"]) * (f["rounds"] * (compute + fill) + setup)
        alone = (
            math.ceil(f["blocks"] / f["resident"]) * f["rounds"] * (1500 + (compute + fill) * 8 / f["warps"])
        )
        return math.hypot(busy, alone)
