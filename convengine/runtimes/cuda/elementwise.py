"""Builds an Elementwise or a Pointwise step on the kernels of elementwise.cu."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convengine.executor import Run
from convengine.ir.epilogue import Activation, Epilogue
from convengine.ir.formula import Formula, FormulaWriter, Function
from convengine.ir.tensor import DType, Ints, TensorSpec
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.cuda import grid
from convengine.runtimes.cuda.grid import FIRST_SOURCE, RESULT, SOURCES, THREADS, Lanes
from convengine.runtimes.graph_steps import SOURCE_ROLES, Pointwise
from convengine.runtimes.steps import Elementwise, Limit, Loop, loops_over

_TILE = 64
_MIN_TILED_EXTENT = 16  # Below this, most of a tile's threads would idle.
_REPEATS = 4
_FILLING_THREADS = 2**17  # A thread takes several places only if that leaves so many threads.
_CODES = {function: code for code, function in enumerate((*Function, None, *Activation))}


class _Work(NamedTuple):
    """Either kind of step. It has four sources, with the result's rank, and None for an absent one."""

    result: TensorSpec
    sources: Sequence[TensorSpec | None]
    formula: Formula
    limits: tuple[Limit, ...] = ()
    clips: bool = False


def build(gpu: Gpu, step: Elementwise | Pointwise) -> Run:
    """The step's kernel."""
    source, blocks, constants = prepare(step)
    roles = SOURCE_ROLES if isinstance(step, Pointwise) else ("x", "bias", "side_input", "slope")
    return gpu.load(source, "elementwise", THREADS).launcher(blocks).bind(("y", *roles), constants)


def prepare(step: Elementwise | Pointwise) -> tuple[Source, int, bytes]:
    """All of a launch that does not depend on addresses: the source, the blocks and the arguments."""
    result, sources, formula, limits, clips = _work_of(step)
    rows = [_strides(spec, result) for spec in (result, *sources)] + [limit.steps for limit in limits]
    axes, across, steady = loops_over(result, rows), 0, 0
    if sources[0] and not limits and (other := _sources_innermost(axes)):
        axes.insert(1, axes.pop(other))
        across = len(Lanes.widest([axes[1], axes[0], *axes[2:]], FIRST_SOURCE, sources[0], 1).steps)
        lanes = Lanes.widest(axes, RESULT, result, 1)
        counts = [-(-axis.extent // _TILE) for axis in axes[:2]] + [axis.extent for axis in axes[2:]]
    else:
        lanes = Lanes.widest(axes, RESULT, result, len(axes), clips)
        axes = lanes.axes
        counts = [axis.extent for axis in axes]
        if len(axes) > 1 and not limits:
            steady = sum(
                1 << i for i, spec in enumerate(sources) if spec and not axes[1].steps[FIRST_SOURCE + i]
            )
        if steady:
            counts[1] = -(-counts[1] // min(max(math.prod(counts) // _FILLING_THREADS, 1), _REPEATS))
    readings = {
        f"SOURCE{i}": (
            spec.dtype,
            lanes.reading(FIRST_SOURCE + i, spec) if i or lanes.share_coordinates else "kGather",
        )
        for i, spec in enumerate(sources)
        if spec
    }
    codes, scalars = _encoded(formula, result.dtype.accumulator)
    source = Source.of(
        __package__,
        "elementwise.cu",
        ACROSS=across,
        TILE=_TILE,
        CLIPS=clips,
        REPEATS=_REPEATS if steady else 1,
        STEADY=steady,
        TERMS=len(codes) // 3,
        FORMULA=codes,
        **grid.defines(lanes, axes, (result, *sources)),
        **readings,
    )
    extents = axes[0].extent, axes[len(axes) > 1].extent, *(limit.extent for limit in limits), 0
    arguments = grid.packed(lanes, axes, counts, [limit.start for limit in limits])
    arguments += struct.pack(f"{len(extents)}q", *extents) + scalars
    return source, math.prod(counts) if across else -(-math.prod(counts) // THREADS), arguments


def _work_of(step: Elementwise | Pointwise) -> _Work:
    if isinstance(step, Pointwise):
        return _Work(step.result, (*step.sources, *[None] * SOURCES)[:SOURCES], _on_integers(step))
    return _Work(
        step.result, (*step.operands, None)[1:][:SOURCES], _formula_of(step.epilogue), step.limits, step.clips
    )


def _formula_of(epilogue: Epilogue) -> Formula:
    """The epilogue, of a value, a bias, a side input and a slope."""
    writer = FormulaWriter(SOURCES)
    value = writer.times(0, epilogue.conv_scale)
    if epilogue.side_input:
        value = writer.add(Function.ADD, value, writer.times(2, epilogue.side_input_scale))
    if epilogue.bias:
        value = writer.add(Function.ADD, value, 1)
    writer.activate(value, epilogue, 3)
    return writer.formula


def _on_integers(step: Pointwise) -> Formula:
    """The step's formula, after terms that decode its sources, and before terms that encode its result."""
    own, *others = step.all_encodings
    if not (own or any(others)):
        return step.formula
    writer = FormulaWriter(len(others))
    values = [
        writer.times(writer.with_number(Function.SUBTRACT, index, each.zero_point), each.scale)
        if each
        else index
        for index, each in enumerate(others)
    ]
    for function, arguments, alpha, beta in step.formula.terms:
        values.append(writer.add(function, *(values[i] for i in arguments), alpha=alpha, beta=beta))
    if own:
        # Only a division quantizes floats to just ONNX's integers. The store saturates.
        function, number = (Function.MULTIPLY, 1 / own.scale) if any(others) else (Function.DIVIDE, own.scale)
        rounded = writer.add(Function.ROUND, writer.with_number(function, values[-1], number))
        writer.with_number(Function.ADD, rounded, own.zero_point)
    return writer.formula


@functools.lru_cache(256)
def _structure(inputs: int, terms: tuple[tuple[Function | Activation, Ints], ...]) -> Ints:
    """Three numbers for each term, as formula.cuh takes them. A copy has one term that does nothing."""
    places = [*range(inputs), *range(SOURCES, SOURCES + len(terms))]
    triples = ((_CODES[function], *(places[i] for i in arguments), 0, 0)[:3] for function, arguments in terms)
    return tuple(number for triple in triples for number in triple) or (_CODES[None], 0, 0)


def _encoded(formula: Formula, math_type: DType) -> tuple[Ints, bytes]:
    """What is compiled in of a formula, and its scalars, which are not."""
    with np.errstate(over="ignore"):
        scalars = np.array([term[2:] for term in formula.terms] or [(0, 0)], math_type.numpy)
    return _structure(formula.inputs, tuple([term[:2] for term in formula.terms])), scalars.tobytes()


def _strides(spec: TensorSpec | None, result: TensorSpec) -> Ints:
    if spec is None:
        return (0,) * len(result.shape)
    return tuple([stride * (extent > 1) for extent, stride in zip(spec.shape, spec.strides, strict=True)])


def _sources_innermost(axes: list[Loop]) -> int:
    """The axis to tile with axis 0, or 0 if tiles would not pay."""
    other = next((index for index, axis in enumerate(axes) if axis.steps[FIRST_SOURCE] == 1), 0)
    return other if min(axes[0].extent, axes[other].extent) >= _MIN_TILED_EXTENT else 0
