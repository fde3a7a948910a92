"""Builds an elementwise step on the kernels of elementwise.cu."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from convengine.errors import UnsupportedError
from convengine.executor import Run
from convengine.ir.tensor import MAX_ALIGNMENT, Ints, TensorSpec
from convengine.plugin_api.gpu import Gpu, Source
from convengine.runtimes.steps import Elementwise, Loop

_THREADS = 256
_TILE = 64
_MIN_TILED_EXTENT = 16  # Below this, most of a tile's threads would idle.
_OPERANDS = "RESULT", "SOURCE", "BIAS", "SIDE"
_RESULT, _SOURCE, _FIRST_LIMIT = 0, 1, len(_OPERANDS)


def _coarser(loop: Loop, factor: int) -> Loop:
    return Loop(loop.extent // factor, tuple(step * factor for step in loop.steps))


class _Lanes(NamedTuple):
    """The elements that one thread handles, its lanes, and the loops that are left to spread over threads."""

    steps: list[Ints]  # From the first lane to each.
    outer: list[Loop]

    def row(self, row: int) -> list[int]:
        """Each lane's offset from the first, in the operand or limit with the index `row`."""
        return [steps[row] for steps in self.steps]

    @property
    def share_limits(self) -> bool:
        """Whether a thread's lanes are always all inside each limit, or all outside it."""
        return not any(any(steps[_FIRST_LIMIT:]) for steps in self.steps)

    def are_vector(self, row: int, spec: TensorSpec) -> bool:
        """Whether the operand of `row` holds every thread's lanes as aligned neighbours."""
        # A vector that is longer than any alignment is moved in several parts.
        unit = min(len(self.steps), MAX_ALIGNMENT // spec.dtype.itemsize)
        starts = spec.alignment // spec.dtype.itemsize, *(axis.steps[row] for axis in self.outer)
        return self.row(row) == list(range(len(self.steps))) and not any(start % unit for start in starts)


def build(gpu: Gpu, operation: Elementwise) -> Run:
    """The kernel of an Elementwise."""
    source, blocks, constants = prepare(operation)
    launcher = gpu.load(source, "elementwise", _THREADS).launcher(blocks)
    return launcher.bind(("y", "x", "bias", "side_input"), constants)


def prepare(operation: Elementwise) -> tuple[Source, int, bytes]:
    """All of a launch that does not depend on addresses: the source, the blocks and the arguments."""
    operands, limits, epilogue = operation.operands, operation.limits, operation.epilogue
    if epilogue.slope:
        raise UnsupportedError("only a CPU's steps apply a PReLU")
    axes = operation.loops
    across = 0
    if operation.source and not limits and (other := _sources_innermost(axes)):
        axes.insert(1, axes.pop(other))
        across = len(_widest_lanes([axes[1], axes[0], *axes[2:]], _SOURCE, operation.source, 1).steps)
        lanes = _widest_lanes(axes, _RESULT, operation.result, 1)
        counts = [-(-axis.extent // _TILE) for axis in axes[:2]] + [axis.extent for axis in axes[2:]]
    else:
        lanes = _widest_lanes(axes, _RESULT, operation.result, len(axes), operation.clips)
        axes = [axis for axis in lanes.outer if axis.extent > 1] or lanes.outer[:1]
        counts = [axis.extent for axis in axes]
    count = math.prod(counts)
    # With room for the threads and tiles that overhang the end.
    largest = 2 * max(operation.result.size, *(s.span_bytes // s.dtype.itemsize for s in operands if s))
    source = Source.of(
        __package__,
        "elementwise.cu",
        THREADS=_THREADS,
        RANK=len(axes),
        LANES=len(lanes.steps),
        ACROSS=across,
        TILE=_TILE,
        LIMITS=len(limits),
        CLIPS=operation.clips,
        INDEX="int" if largest < 2**31 else "long long",
        MATH=operation.result.dtype.accumulator,
        ACTIVATION=epilogue.activation or "none",
        **{_OPERANDS[row]: (s.dtype, _reading(lanes, row, s)) for row, s in enumerate(operands) if s},
    )
    shifts = [31 + (extent - 1).bit_length() for extent in counts]
    starts = [0] * _FIRST_LIMIT + [limit.start for limit in limits]
    integers = (
        count,
        *([axis.extent for axis in axes[:2]] if across else (0, 0)),
        *counts,
        *(-(-(2**shift) // extent) for shift, extent in zip(shifts, counts, strict=True)),
        *shifts,
        *(axis.steps[row] for row in range(len(starts)) for axis in axes),
        *(start + step for row, start in enumerate(starts) for step in lanes.row(row)),
        *[0] * _FIRST_LIMIT,
        *(limit.extent for limit in limits),
    )
    arguments = struct.pack(f"4d{len(integers)}q", *epilogue.all_scalars, *integers)
    return source, count if across else -(-count // _THREADS), arguments


def _sources_innermost(axes: list[Loop]) -> int:
    """The axis to tile with axis 0, or 0 if tiles would not pay."""
    other = next((index for index, axis in enumerate(axes) if axis.steps[_SOURCE] == 1), 0)
    return other if min(axes[0].extent, axes[other].extent) >= _MIN_TILED_EXTENT else 0


def _widest_lanes(
    axes: Sequence[Loop], row: int, spec: TensorSpec, most_axes: int, share_limits: bool = False
) -> _Lanes:
    """The most lanes, out of the first `most_axes`, that are a vector of the operand of `row`."""
    lanes, index = _Lanes([(0,) * len(axes[0].steps)], list(axes)), 0
    while len(lanes.steps) * spec.dtype.itemsize < MAX_ALIGNMENT and index < most_axes:
        axis = lanes.outer[index]
        if axis.extent == 1:
            index += 1
            continue
        further = [tuple(map(sum, zip(steps, axis.steps, strict=True))) for steps in lanes.steps]
        wider = _Lanes(
            lanes.steps + further, [*lanes.outer[:index], _coarser(axis, 2), *lanes.outer[index + 1 :]]
        )
        if axis.extent % 2 or not wider.are_vector(row, spec) or (share_limits and not wider.share_limits):
            break
        lanes = wider
    return lanes


def _reading(lanes: _Lanes, row: int, spec: TensorSpec) -> str:
    if row == _SOURCE and not lanes.share_limits:
        return "kGather"
    return "kVector" if lanes.are_vector(row, spec) else "kGather" if any(lanes.row(row)) else "kBroadcast"
