"""Tilings for pipeline.cu, our kernel for a network's dense layers, which have constant weights.

A source depends only on the tile, the type, the alignments and what is fused, so a new size compiles nothing.
"""

from __future__ import annotations

import functools
import math
import struct
from dataclasses import replace
from typing import Any, NamedTuple

from convengine.backend import (
    Activation,
    Candidate,
    DType,
    Gpu,
    Kernel,
    Note,
    Packing,
    Problem,
    Source,
    UnsupportedError,
    chain,
    encoding_macros,
)
from convengine_nvrtc import any_size
from convengine_nvrtc.any_pass import ROLES, Pass, divisor
from convengine_nvrtc.geometry import TABLE_BYTES, VECTOR_BYTES, ceil_div, round_up

NAME = "pipeline"
TILES = (64, 32), (64, 64), (64, 128), (128, 32), (128, 64), (128, 96), (128, 128)
CORES, WARPS, WARPGROUPS = range(3)  # What multiplies, as in products.cuh.

_SPLITS = 2, 4, 8
_MAX_SPLIT_TILE = 64, 64
_OFFERED = 3  # The best of these averaged within 1% of the best of all.
_COMPILE_S = 0.4
_MIN_CHANNELS = 8  # In a group, on its wider side.
_ROUND_BYTES = 128
_MIN_COPY_BYTES = 4  # Of an asynchronous copy.
_SAMPLES = 4  # As in stages.cuh.
_STAGES = 2, 8  # The fewest and the most.
_PACK_THREADS = 128
_MAX_PIECES = 2**30
_ROLES = "packed", "x_scale", "x_shift", "slope", "x", "w", "y", *ROLES
_pack_own = struct.Struct("3I6i2fi").pack


class Tiling(NamedTuple):
    """A candidate's params: the tile, the blocks that share its sums, and what multiplies."""

    rows: int
    columns: int
    splits: int
    unit: int


def takes(problem: Problem) -> bool:
    """Whether the kernel can run a problem, and may be the fastest for it."""
    channels = max(problem.x.shape[1], problem.y.shape[1]) // problem.groups
    is_wide = channels >= _MIN_CHANNELS or bool(problem.encodings and not any_size.takes(problem))
    return problem.prepacked and problem.kind.result == "y" and is_wide


def candidates(problem: Problem, gpu: Gpu) -> list[Candidate]:
    """The tilings that the model ranks best and, if those round to TF32, the best that does not."""
    if not takes(problem):
        return []
    layer, is_float32 = Layer(problem, gpu), problem.dtype is DType.FLOAT32
    unit = WARPGROUPS if gpu.capability == 90 else WARPS if gpu.capability >= 80 else CORES
    chosen = sorted(layer.tilings(unit), key=layer.estimate_s)[:_OFFERED]
    if is_float32 and unit != CORES:
        chosen += sorted(layer.tilings(CORES), key=layer.estimate_s)[:1]
    return [
        Candidate(
            NAME, each._asdict(), frozenset([Note.TF32] * (is_float32 and each.unit != CORES)), _COMPILE_S
        )
        for each in chosen
    ]


def build(problem: Problem, candidate: Candidate, gpu: Gpu) -> Kernel:
    """Loads the candidate's kernel, and binds it to the problem."""
    params: Any = candidate.params
    return Layer(problem, gpu).kernel(Tiling(**params))


class Layer:
    """A problem as the kernel sees it, on one GPU."""

    def __init__(self, problem: Problem, gpu: Gpu) -> None:
        self._problem, self._gpu = problem, gpu
        itemsize = problem.dtype.itemsize
        self._pass = Pass(problem, VECTOR_BYTES // itemsize)
        self._rounds = ceil_div(self._pass.terms * itemsize, _ROUND_BYTES)
        self._factors = problem.prologue.tensors.values()

    def tilings(self, unit: int) -> list[Tiling]:
        """All that can run, and that waste less than half of their columns."""
        has_clusters, outputs = self._gpu.capability >= 90, self._pass.outputs
        tilings = (
            Tiling(rows, columns, splits, unit)
            for rows, columns in TILES
            if columns < max(2 * outputs, 33)
            for splits in (1, *_SPLITS * (has_clusters and (rows, columns) <= _MAX_SPLIT_TILE))
            if splits <= self._rounds
        )
        return [each for each in tilings if self._has_factors_for(each) and self._stages(each) >= _STAGES[0]]

    def estimate_s(self, tiling: Tiling) -> float:
        """An estimate of the time that depends on the tiling, fitted to those of 419 layers on an H100."""
        rows, columns, splits, _ = tiling
        rounds, has_prologue = ceil_div(self._rounds, splits), bool(self._problem.prologue)
        each = ceil_div(self._pass.blocks(rows, columns) * splits, self._gpu.processors)
        resident = min(_resident(tiling), self._gpu.shared_bytes // self._shared_bytes(tiling))
        # A block's nanoseconds in the busiest unit of its multiprocessor, and when nothing runs beside it.
        busy = rounds * (rows * (0.012 * columns + 1.4 + 2.6 * has_prologue) + 0.35 * columns)
        busy += rows * (0.06 * columns + 2) + 320 * (splits > 1)
        alone = (
            1020 + 1090 * (splits > 1) + rounds * (110 + 1.6 * columns + 550 * has_prologue) + 1.5 * columns
        )
        return math.hypot(each * busy, ceil_div(each, resident) * alone) / 1e9

    def source(self, tiling: Tiling) -> Source:
        """The kernel's source."""
        problem, pass_ = self._problem, self._pass
        prologue, epilogue = problem.prologue, problem.epilogue
        runs = (spec.alignment // spec.dtype.itemsize for spec in self._factors)
        overlaps = any(axis.taps > axis.stride for axis in problem.axes)
        source_run = math.gcd(pass_.source_run(), *runs)
        return _source(
            ELEMENT=problem.dtype,
            AXES=pass_.rank,
            FLAT=pass_.is_flat,
            CACHED=overlaps and pass_.inputs * problem.dtype.itemsize <= _ROUND_BYTES,
            TRANSPOSED=pass_.transposed,
            CHANNELS_INNERMOST=True,
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            SPLITS=tiling.splits > 1,
            UNIT=tiling.unit,
            STAGES=self._stages(tiling),
            RESIDENT=_resident(tiling),
            SOURCE_RUN=source_run if source_run * problem.dtype.itemsize >= _MIN_COPY_BYTES else 1,
            RESULT_RUN=pass_.result_run(8),
            SCALES=bool(prologue.scale),
            SHIFTS=bool(prologue.shift),
            X_ACTIVATION=prologue.activation or "none",
            SLOPES=bool(epilogue.slope),
            ACTIVATION=Activation.LEAKY_RELU if epilogue.slope else epilogue.activation or "none",
            **encoding_macros(problem),
        )

    def kernel(self, tiling: Tiling) -> Kernel:
        """The kernel with that tiling, which is compiled now if it has to be."""
        problem, pass_, gpu, prologue = self._problem, self._pass, self._gpu, self._problem.prologue
        columns = round_up(pass_.outputs, 32)
        pieces = problem.groups * pass_.phases * self._rounds * columns * _ROUND_BYTES // VECTOR_BYTES
        if pieces >= _MAX_PIECES or not self._has_factors_for(tiling):
            raise UnsupportedError("its weights are too many, or its samples too small for its tile")
        blocks = pass_.blocks(tiling.rows, tiling.columns) * tiling.splits
        arguments = pass_.arguments((ceil_div(pass_.outputs, tiling.columns), 1), blocks) + _pack_own(
            *divisor(pass_.phases),
            pass_.inputs,
            self._rounds,
            columns,
            tiling.splits.bit_length() - 1,
            *(
                spec.shape[1] if spec and spec.shape[0] > 1 else 0
                for spec in (prologue.scale, prologue.shift)
            ),
            prologue.alpha,
            prologue.beta,
            pieces,
        )
        source = self.source(tiling)
        convolve = gpu.load(source, "convolve", 2 * tiling.rows, self._shared_bytes(tiling))
        totals = problem.groups * pass_.phases * columns * bool(problem.encodings)
        pack = chain(
            *(
                gpu.load(source, name, _PACK_THREADS)
                .launcher(ceil_div(count, _PACK_THREADS))
                .bind(_ROLES, arguments)
                for name, count in (("pack", pieces), ("total", totals))
                if count
            )
        )
        phases = pass_.transposed and (
            problem.stride,
            problem.dilation,
            [each[0] for each in problem.padding],
        )
        key = repr((NAME, problem.w, problem.groups, phases, tiling.unit == CORES))
        packing = Packing.of(key, pieces * VECTOR_BYTES + 4 * totals, pack)
        return Kernel(
            convolve.launcher(blocks, tiling.splits).bind(_ROLES, arguments),
            packing=replace(packing, is_all_it_reads=True),
            resident_bytes=2 * len(arguments),
        )

    def _has_factors_for(self, tiling: Tiling) -> bool:
        """Whether a stage holds the prologue's factors of all the samples that a tile meets."""
        samples = self._problem.x.shape[0]
        is_few = samples <= _SAMPLES or not self._problem.prologue.is_per_sample
        return is_few or (_SAMPLES - 1) * (self._pass.positions // samples) + 1 >= tiling.rows

    def _stage_bytes(self, tiling: Tiling) -> int:
        return _ROUND_BYTES * (tiling.rows + tiling.columns + 2 * _SAMPLES * bool(self._factors))

    def _header_bytes(self, tiling: Tiling) -> int:
        encodings = self._problem.encodings
        count = 1 + bool(self._problem.epilogue.slope) + 2 * bool(encodings)
        vectors = 4 * count * tiling.columns + 32 + TABLE_BYTES * bool(encodings and encodings.table)
        return round_up(vectors + 4 * tiling.rows * tiling.columns * (tiling.splits > 1), 1024)

    def _stages(self, tiling: Tiling) -> int:
        """As many as leave room for a second block, or else as fit."""
        header, stage, room = self._header_bytes(tiling), self._stage_bytes(tiling), self._gpu.shared_bytes
        shared = (room // 2 - 1024 - header) // stage
        return min(shared if shared > _STAGES[0] else (room - header) // stage, _STAGES[1])

    def _shared_bytes(self, tiling: Tiling) -> int:
        stages = min(self._stages(tiling), ceil_div(self._rounds, tiling.splits))
        return self._header_bytes(tiling) + stages * self._stage_bytes(tiling)


def _resident(tiling: Tiling) -> int:
    """How many blocks are to fit in a multiprocessor's registers."""
    return max(2**16 // (2 * tiling.rows * (tiling.columns // 2 + 64)), 1)


@functools.cache
def _source(**defines: object) -> Source:
    return Source.of(__package__, "pipeline.cu", **defines)
