"""Builds a graph's reductions and norms on the kernels of rows.cu and columns.cu."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from typing import NamedTuple

from convengine.executor import Run
from convengine.ir.encoding import Encoding, finite_factor
from convengine.ir.roles import WORKSPACE
from convengine.ir.tensor import MAX_ALIGNMENT, TensorSpec
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.graph_steps import GroupStatistics, Reduce, RowNorm

_THREADS = 256
_ROW_THREADS = 128  # Unless a whole block shares a row.
_HELD = 4  # The most vectors of a row that a thread holds.
_LINE_BYTES = 128
_BLOCK_BYTES = 2**15  # A block with less to read is not worth a span of its own.
_MAX_LONE_BYTES = 2**17  # With less for each block, a second launch would cost more than more spans gain.
_BLOCKS_EACH = 4  # For each multiprocessor.
MOMENTS_BYTES = 16  # Of a Moments in columns.cuh.
_MAPS = {"l1": "abs", "l2": "square", "sum_of_squares": "square"}
_pack_rows = struct.Struct("4q2di2fi").pack
_pack_columns = struct.Struct("7q4I2di2fi").pack


class _Finish(NamedTuple):
    """The struct of folds.cuh."""

    factor: float = 1
    takes_root: bool = False
    origin: float = 0
    result_factor: float = 1
    result_zero_point: int = 0


class Launch(NamedTuple):
    """One kernel of a step, with all that does not depend on addresses."""

    source: Source
    name: str
    threads: int
    blocks: int
    roles: tuple[str, ...]
    constants: bytes
    shared_bytes: int = 0
    cluster: int = 1

    def load(self, gpu: Gpu) -> Run:
        """The kernel, which is compiled now if it has to be."""
        function = gpu.load(self.source, self.name, self.threads, self.shared_bytes)
        return function.launcher(self.blocks, self.cluster).bind(self.roles, self.constants)


class Prepared(NamedTuple):
    """A step's kernels, and the scratch that they need."""

    launches: list[Launch]
    workspace_bytes: int = 0


def prepare(gpu: Gpu, step: Reduce | GroupStatistics | RowNorm) -> Prepared:
    """How the step is launched."""
    if isinstance(step, RowNorm):
        finish = _finish("mean", step.source.shape[1])
        return Prepared([_rows(step.result, step.source, step.kind, "mean", finish, step.epsilon)])
    if isinstance(step, GroupStatistics):
        return _statistics(gpu, step)
    finish = _finish(step.reduction, step.source.shape[1], step.encodings)
    if step.source.shape[2] == 1:
        return Prepared([_rows(step.result, step.source, "reduce", step.reduction, finish)])
    return _reduction(gpu, step, finish)


def _fold(reduction: str, maps: bool = True) -> tuple[str, str]:
    combine = reduction if reduction in ("max", "min") else "sum"
    return f"Map::{_MAPS.get(reduction, 'none') if maps else 'none'}", f"Combine::{combine}"


def _finish(reduction: str, count: int, encodings: Iterable[Encoding | None] = (None, None)) -> _Finish:
    to, of = (each or Encoding() for each in encodings)
    factor = (1 / count if count else math.nan) if reduction == "mean" else 1
    origin = of.zero_point * (count if reduction == "mean" else 1)
    return _Finish(factor, reduction == "l2", origin, finite_factor(of.scale / to.scale), to.zero_point)


def lanes_of(spec: TensorSpec, dense_axis: int) -> int:
    """The elements of the widest aligned vector that the dense axis is made of."""
    steps = (step for axis, step in enumerate(spec.strides) if axis != dense_axis and spec.shape[axis] > 1)
    return math.gcd(min(spec.alignment, MAX_ALIGNMENT) // spec.dtype.itemsize, spec.shape[dense_axis], *steps)


def _rows(
    result: TensorSpec, x: TensorSpec, kind: str, reduction: str, finish: _Finish, epsilon: float = 0
) -> Launch:
    rows, columns = x.shape[:2]
    lanes = lanes_of(x, 1) if kind == "reduce" else min(lanes_of(x, 1), lanes_of(result, 1))
    vectors = max(columns // lanes, 1)
    team = 1 << (-(-vectors // _HELD) - 1).bit_length()
    team = team if team <= 32 else _THREADS
    threads = max(team, _ROW_THREADS)
    source = Source.of(
        __package__,
        "rows.cu",
        ELEMENT=x.dtype,
        RESULT=result.dtype,
        MATH=x.dtype.accumulator,
        KIND=kind,
        FOLD=_fold(reduction),
        THREADS=threads,
        TEAM=team,
        LANES=lanes,
        HELD=min(-(-vectors // team), _HELD),
        FITS=vectors <= team * _HELD,
    )
    constants = _pack_rows(rows, columns, result.strides[0], x.strides[0], epsilon, *finish)
    return Launch(
        source, "normalise", threads, -(-rows * team // threads), ("y", "x", "w", "bias"), constants
    )


class _Columns:
    """How the blocks of columns.cu divide a source. With `is_lone`, each takes all rows."""

    def __init__(self, gpu: Gpu, x: TensorSpec, is_lone: bool = False, needs_second: bool = False) -> None:
        self._x, self._lanes, (outers, rows, columns) = x, lanes_of(x, 2), x.shape
        vectors, vector_bytes = columns // self._lanes, self._lanes * x.dtype.itemsize

        def cut(most_bytes: int) -> tuple[int, int]:
            tiles = -(-vectors // max(most_bytes // vector_bytes, 1))
            return tiles, -(-vectors // tiles)

        # Whole lines while the blocks fill the card, and otherwise one sector of each row.
        self._tiles, self._across = cut(2 * _LINE_BYTES)
        narrow = cut(_LINE_BYTES // 4)
        is_short = rows * narrow[1] * vector_bytes <= _MAX_LONE_BYTES and not needs_second
        self.spans = 1
        if is_lone or is_short:
            for most_bytes in (_LINE_BYTES, _LINE_BYTES // 2, _LINE_BYTES // 4):
                if outers * self._tiles < 2 * gpu.processors:
                    self._tiles, self._across = cut(most_bytes)
        else:
            wanted = max(_BLOCKS_EACH * gpu.processors // (outers * self._tiles), -(-rows // 2**30))
            self.spans = min(wanted, -(-rows * self._across * vector_bytes // _BLOCK_BYTES))
        self._span_rows = max(-(-rows // self.spans), 1)
        self.spans = max(-(-rows // self._span_rows), 1)

    def launch(
        self,
        roles: tuple[str, str],
        defines: dict[str, object],
        result_stride: int,
        finish: _Finish = _Finish(),  # noqa: B008 - a tuple
        norm: tuple[int, float] = (0, 0),
    ) -> Launch:
        """The launch of `fold`, from the second of `roles` to the first."""
        x = self._x
        types = {"ELEMENT": x.dtype, "MATH": x.dtype.accumulator}
        source = Source.of(__package__, "columns.cu", THREADS=_THREADS, LANES=self._lanes, **types, **defines)
        cuts = self._span_rows, self.spans, self._tiles, self._across
        constants = _pack_columns(*x.shape, *x.strides[:2], result_stride, *cuts, *norm, *finish)
        blocks = x.shape[0] * self.spans * self._tiles
        return Launch(source, "fold", _THREADS, blocks, (*roles, "w", "bias", WORKSPACE), constants)


def _reduction(gpu: Gpu, step: Reduce, finish: _Finish) -> Prepared:
    x, result, reduction = step.source, step.result, step.reduction
    first = _Columns(gpu, x)

    def defines(target: TensorSpec, maps: bool) -> dict[str, object]:
        return {
            "MOMENTS": False,
            "WIDE": x.dtype.itemsize > 2,
            "RESULT": target.dtype,
            "FOLD": _fold(reduction, maps),
        }

    if first.spans == 1:
        return Prepared([first.launch(("y", "x"), defines(result, True), result.strides[0], finish)])
    partials = TensorSpec((x.shape[0], first.spans, x.shape[2]), x.dtype.accumulator, x.device)
    second = _Columns(gpu, partials, is_lone=True)
    launches = [
        first.launch((WORKSPACE, "x"), defines(partials, True), x.shape[2]),
        second.launch(("y", WORKSPACE), defines(result, False), result.strides[0], finish),
    ]
    return Prepared(launches, partials.span_bytes)


def _statistics(gpu: Gpu, step: GroupStatistics) -> Prepared:
    x, (samples, rows, channels) = step.source, step.source.shape
    columns, each = _Columns(gpu, x, needs_second=True), channels // step.groups
    defines = {"MOMENTS": True, "RESULT": x.dtype.accumulator}
    fold = columns.launch(("y", "x"), defines, 0, _finish("mean", rows * each), (each, step.epsilon))
    conclude = fold._replace(name="conclude", blocks=samples * step.groups)
    return Prepared([fold, conclude], samples * columns.spans * channels * MOMENTS_BYTES)
