"""Fits an elementwise operation to the kernels of elementwise.cu."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from convengine.runtimes.base import Elementwise, ElementwiseKernel
from convengine.runtimes.cuda.programs import THREADS, Programs, launch
from convengine.tensor import MAX_ALIGNMENT, TensorSpec

_TILE = 64
_MIN_TILED_EXTENT = 16  # Below this, most of a tile's threads would idle.
_pack_addresses = struct.Struct("4Q").pack


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # One for each operand, and 0 for an absent one.


class Launch(NamedTuple):
    """All of a launch that does not depend on addresses."""

    defines: tuple[str, ...]
    blocks: int
    arguments: bytes


def build(programs: Programs, operation: Elementwise) -> ElementwiseKernel:
    defines, blocks, constants = prepare(operation)
    function = programs.function("elementwise.cu", defines, "elementwise")

    def run(result: int, source: int, bias: int, side_input: int, stream: int) -> None:
        launch(function, blocks, _pack_addresses(result, source, bias, side_input) + constants, stream)

    return run


def prepare(operation: Elementwise) -> Launch:
    operands, epilogue = operation.operands, operation.epilogue
    axes = _merged_axes(operation)
    across = _sources_innermost(axes)
    if across:
        axes.insert(1, axes.pop(across))
    vector = 1 if across else _vector_length(axes, operands)
    cuts = [_TILE, _TILE] if across else [vector]
    shape = [axis.extent for axis in axes]
    steps = [-(-extent // cut) for extent, cut in zip(shape, cuts, strict=False)] + shape[len(cuts) :]
    count = math.prod(steps)
    # With room for the threads and tiles that overhang the end.
    largest = 2 * max(spec.span_bytes // spec.dtype.itemsize for spec in operands if spec)
    types = zip(("RESULT", "SOURCE", "BIAS", "SIDE"), operands, strict=True)
    defines = (
        f"RANK={len(axes)}",
        f"VECTOR={vector}",
        f"TILED={int(bool(across))}",
        f"TILE={_TILE}",
        f"INDEX={'int' if largest < 2**31 else 'long long'}",
        f"MATH={operation.result.dtype.accumulator}",
        f"ACTIVATION={epilogue.activation or 'none'}",
        *(f"{name}={spec.dtype}" for name, spec in types if spec),
    )
    strides = [axis.strides[operand] for operand in range(len(operands)) for axis in axes]
    integers = count, *steps, *shape, *strides
    scalars = epilogue.conv_scale, epilogue.side_input_scale, epilogue.alpha
    arguments = struct.pack(f"3d{len(integers)}q", *scalars, *integers)
    return Launch(defines, count if across else -(-count // THREADS), arguments)


def _merged_axes(operation: Elementwise) -> list[_Axis]:
    """From the result's innermost outward, with neighbours joined where every operand allows it."""
    axes: list[_Axis] = []
    for index in reversed(operation.result.axis_order):
        extent = operation.result.shape[index]
        strides = tuple(spec.strides[index] if spec else 0 for spec in operation.operands)
        if axes and strides == tuple(axes[-1].extent * stride for stride in axes[-1].strides):
            axes[-1] = _Axis(axes[-1].extent * extent, axes[-1].strides)
        elif extent > 1:
            axes.append(_Axis(extent, strides))
    return axes or [_Axis(1, (1, 0, 0, 0))]


def _sources_innermost(axes: list[_Axis]) -> int:
    """The axis to tile with axis 0, or 0 if tiles would not pay."""
    across = next((index for index, axis in enumerate(axes) if axis.strides[1] == 1), 0)
    return across if min(axes[0].extent, axes[across].extent) >= _MIN_TILED_EXTENT else 0


def _vector_length(axes: list[_Axis], operands: tuple[TensorSpec | None, ...]) -> int:
    length = axes[0].extent
    for operand, spec in enumerate(operands):
        if spec and axes[0].strides[operand] == 1:
            others = (axis.strides[operand] for axis in axes[1:])
            lanes = spec.alignment // spec.dtype.itemsize
            # A vector of a wider type than the result's is loaded in several aligned parts.
            length = math.gcd(
                length, *others, *([lanes] if operand == 0 or spec.alignment < MAX_ALIGNMENT else [])
            )
        elif axes[0].strides[operand] != 0:
            return 1
    return length
