"""Builds a graph's steps on the C kernels in the folder `kernels`."""

from __future__ import annotations

import functools
import struct
from types import ModuleType

import numpy as np

from convengine._support.extensions import optional_extension
from convengine.errors import UnsupportedError
from convengine.executor import Run, native_run
from convengine.ir.encoding import Encoding
from convengine.ir.epilogue import Activation
from convengine.ir.formula import Formula, Function
from convengine.ir.tensor import DType, TensorSpec
from convengine.runtimes.cpu.native_steps import HALVES, tiled
from convengine.runtimes.graph_steps import (
    SOURCE_ROLES,
    GraphStep,
    GroupStatistics,
    Lookup,
    Pointwise,
    Reduce,
    Resample,
    RowNorm,
    chunk_rows,
    span_rows,
)
from convengine.runtimes.steps import loops_over
from convengine.runtimes.training_steps import NormGradient, NormResult, NormStep, NormSums, Windows

# As in the C.
_TILE_ELEMENTS = 1024
_MAX_LOOPS = 8
_RESAMPLED_AXES = 3
_FUNCTIONS = *Function, None, *Activation
_FOLDS = "sum", "mean", "max", "min", "l1", "l2", "sum_of_squares"
_ROW_NORMS = "layer_norm", "softmax", "log_softmax"
_TAP = np.dtype([("offset", np.int64), ("weight", np.float64), ("count", np.int64)])


@functools.cache
def builds(dtype: DType) -> dict[str, ModuleType]:
    """The builds of the kernels for that type that this processor can run, by instruction set, best first."""

    def load(name: str) -> ModuleType | None:
        return optional_extension(f"{__package__}._{name}_{8 * dtype.itemsize}")

    portable = load("portable")
    names = [name for name in ("avx512", "avx2") if getattr(portable, f"HAS_{name.upper()}", False)]
    return {name: module for name in (*names, "portable") if (module := load(name))}


def build(step: GraphStep) -> Run | None:
    """The step's kernel, or None if the C is not built."""
    dtype = step.source.dtype.accumulator if isinstance(step, GroupStatistics) else step.result.dtype
    dtype = DType.FLOAT32 if dtype.is_integer else dtype
    if not (module := next(iter(builds(dtype).values()), None)):
        return None
    match step:
        case Pointwise():
            return native_run(module.RUN_POINTWISE, _pointwise(step, module.LANES))
        case Lookup(result, source, table):
            numbers = *source.shape, source.strides[0], result.strides[0]
            return native_run(module.RUN_LOOKUP, struct.pack("4l", *numbers) + table)
        case Reduce(result, source, reduction):
            numbers = _FOLDS.index(reduction), result.strides[0], *_columns(source), chunk_rows(source)
            return native_run(module.RUN_REDUCE, struct.pack("8l", *numbers))
        case GroupStatistics(source, groups, epsilon):
            return native_run(
                module.RUN_GROUP_STATISTICS,
                struct.pack(
                    "8ld", groups, HALVES.get(source.dtype, 0), *_columns(source), span_rows(source), epsilon
                ),
            )
        case RowNorm(result, source, kind, epsilon):
            numbers = _ROW_NORMS.index(kind), *source.shape, source.strides[0], result.strides[0]
            return native_run(module.RUN_ROW_NORM, struct.pack("i4ld", *numbers, epsilon))
        case Resample():
            return native_run(module.RUN_RESAMPLE, _resample(step))


def build_training(step: NormStep | Windows) -> Run:
    """The kernel of a step of training. NumPy does not stand in, since the host framework's is faster."""
    dtype = (step.source if isinstance(step, Windows) else step.tensor).dtype
    if not (module := next(iter(builds(dtype.accumulator).values()), None)):
        raise UnsupportedError("the C kernels for training are not built")
    if isinstance(step, Windows):
        (images, *extents, channels), window = step.result.shape, step.window
        pairs = *step.source.shape[1:3], *extents, *window.taps, *window.stride, *window.padding
        fields = HALVES.get(dtype, 0), step.spreads, window.is_max, images, channels, *pairs, window.factor
        return native_run(module.RUN_WINDOWS, struct.pack("15ld", *fields))
    functions = {
        NormResult: module.RUN_NORM_RESULT,
        NormSums: module.RUN_NORM_SUMS,
        NormGradient: module.RUN_NORM_GRADIENT,
    }
    function, _, *scalars = step.activation or (None, (), 0, 0)
    kinds = step.groups, (None, *Activation).index(function), HALVES.get(dtype, 0)
    numbers = *kinds, *_columns(step.tensor), span_rows(step.tensor)
    return native_run(functions[type(step)], struct.pack("9l3d", *numbers, step.epsilon, *scalars))


def _columns(source: TensorSpec) -> tuple[int, ...]:
    return *source.shape, *source.strides[:2]


def _pointwise(step: Pointwise, lanes: int) -> bytes:
    rows = [[s * (n > 1) for n, s in zip(spec.shape, spec.strides, strict=True)] for spec in step.sources]
    unused = [0] * (len(SOURCE_ROLES) - len(rows))
    loops = tiled(loops_over(step.result, [step.result.strides, *rows]), lanes, _TILE_ELEMENTS)
    numbers = [number for loop, tile in loops for number in (loop.extent, tile, *loop.steps, *unused)]
    numbers += [0] * (len(numbers) // len(loops) * (_MAX_LOOPS - len(loops)))
    registers, instructions = _instructions(step.formula)
    counts = step.result.size, len(rows), registers, len(loops), len(step.formula.terms)
    encodings = b"".join(map(_encoding, [*step.all_encodings, *[None] * len(unused)]))
    return struct.pack(f"{len(counts) + len(numbers)}l", *counts, *numbers) + encodings + instructions


@functools.lru_cache(256)
def _encoding(encoding: Encoding | None) -> bytes:
    """An Encoding of bytes.h."""
    if encoding is None:
        return bytes(16)
    return struct.pack("fiii", *encoding.unsigned[:2], -encoding.bounds[0], True)


@functools.lru_cache(256)
def _instructions(formula: Formula) -> tuple[int, bytes]:
    """The number of registers, and the instructions. A term takes over the register of one that has died."""
    last_reads = {argument: index for index, term in enumerate(formula.terms) for argument in term.arguments}
    registers, count = list(range(formula.inputs)), formula.inputs
    free: list[int] = []
    numbers: list[bytes] = []
    others: list[bytes] = []
    for index, term in enumerate(formula.terms):
        for argument in set(term.arguments):
            is_computed = argument >= formula.inputs and formula.terms[argument - formula.inputs].arguments
            free += [registers[argument]] * bool(is_computed and last_reads[argument] == index)
        registers.append(free.pop() if free and term.arguments else count)
        count = max(count, registers[-1] + 1)
        arguments = [registers[each] for each in term.arguments] or [0]
        fields = _FUNCTIONS.index(term.function), registers[-1], arguments[0], arguments[-1]
        (others if term.arguments else numbers).append(struct.pack("4l2d", *fields, term.alpha, term.beta))
    return count, b"".join(numbers + others)


def _resample(step: Resample) -> bytes:
    result, source = step.result, step.source
    inward = [axis for axis in reversed(result.axis_order) if result.shape[axis] > 1 or axis in step.taps]
    copied = [(result.shape[a], result.strides[a], source.strides[a]) for a in inward if a not in step.taps]
    lanes = copied.pop(0)[0] if copied and copied[0][1:] == (1, 1) else 1
    axes, tables = [], [np.array([(0, 1.0, 1)], _TAP)]  # The first serves an axis that is not there.
    for axis in filter(step.taps.__contains__, inward):
        indices, weights = step.taps[axis]
        used_first = np.argsort(indices < 0, axis=1, kind="stable")
        table = np.empty(indices.shape, _TAP)
        table["offset"] = np.take_along_axis(indices, used_first, 1) * source.strides[axis]
        table["weight"] = np.take_along_axis(weights, used_first, 1)
        table["count"] = (indices >= 0).sum(axis=1, keepdims=True)
        axes.append((len(table), result.strides[axis], sum(each.size for each in tables), indices.shape[1]))
        tables.append(table)
    rows = [
        (step.is_max, result.size, lanes, len(copied)),
        *copied,
        *[(0, 0, 0)] * (_MAX_LOOPS - len(copied)),
        *axes,
        *[(1, 0, 0, 1)] * (_RESAMPLED_AXES - len(axes)),
    ]
    numbers = [number for row in rows for number in row]
    parts = struct.pack(f"{len(numbers)}ld", *numbers, step.blank), *map(_encoding, step.encodings)
    return b"".join((*parts, *(each.tobytes() for each in tables)))
