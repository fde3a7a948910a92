"""Spreads a result's elements over threads, as grid.cuh takes them."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from convengine.ir.tensor import MAX_ALIGNMENT, Ints, TensorSpec
from convengine.runtimes.steps import Loop

THREADS = 256
SOURCES = 4
RESULT, FIRST_SOURCE, FIRST_COORDINATE = 0, 1, 1 + SOURCES  # Rows of a loop's steps.


def _coarser(loop: Loop, factor: int) -> Loop:
    return Loop(loop.extent // factor, tuple([step * factor for step in loop.steps]))


class Lanes(NamedTuple):
    """The elements that one thread handles, its lanes, and the loops that are left to spread over threads."""

    steps: list[Ints]  # From the first lane to each.
    outer: list[Loop]

    @classmethod
    def widest(
        cls, axes: Sequence[Loop], row: int, spec: TensorSpec, most_axes: int, share_coordinates: bool = False
    ) -> Lanes:
        """The most lanes, out of the first `most_axes`, that are a vector of the operand of `row`."""
        lanes, index = cls([(0,) * len(axes[0].steps)], list(axes)), 0
        while len(lanes.steps) * spec.dtype.itemsize < MAX_ALIGNMENT and index < most_axes:
            axis = lanes.outer[index]
            if axis.extent == 1:
                index += 1
                continue
            further = [tuple(map(sum, zip(steps, axis.steps, strict=True))) for steps in lanes.steps]
            outer = [*lanes.outer[:index], _coarser(axis, 2), *lanes.outer[index + 1 :]]
            wider = cls(lanes.steps + further, outer)
            if axis.extent % 2 or not wider.are_vector(row, spec):
                break
            if share_coordinates and not wider.share_coordinates:
                break
            lanes = wider
        return lanes

    @property
    def axes(self) -> list[Loop]:
        """The loops that have several threads, or else one."""
        return [axis for axis in self.outer if axis.extent > 1] or self.outer[:1]

    @property
    def share_coordinates(self) -> bool:
        """Whether a thread's lanes all have the same coordinates."""
        return not any(any(steps[FIRST_COORDINATE:]) for steps in self.steps)

    def row(self, row: int) -> list[int]:
        """Each lane's offset from the first, in the operand or coordinate with the index `row`."""
        return [steps[row] for steps in self.steps]

    def are_vector(self, row: int, spec: TensorSpec, other_steps: Sequence[int] = ()) -> bool:
        """Whether the operand of `row` holds every thread's lanes as aligned neighbours."""
        # A vector that is longer than any alignment is moved in several parts.
        unit = min(len(self.steps), MAX_ALIGNMENT // spec.dtype.itemsize)
        starts = (
            spec.alignment // spec.dtype.itemsize,
            *(axis.steps[row] for axis in self.outer),
            *other_steps,
        )
        return self.row(row) == list(range(len(self.steps))) and not math.gcd(*starts) % unit

    def reading(self, row: int, spec: TensorSpec, other_steps: Sequence[int] = ()) -> str:
        """The operand's Reading."""
        if self.are_vector(row, spec, other_steps):
            return "kVector"
        return "kGather" if any(self.row(row)) else "kBroadcast"


def defines(lanes: Lanes, axes: Sequence[Loop], specs: Sequence[TensorSpec | None]) -> dict[str, object]:
    """The macros of grid.cuh, for the result and the sources."""
    result = specs[RESULT]
    assert result
    # With room for the threads and tiles that overhang the end.
    largest = 2 * max(result.size, *(s.span_bytes // s.dtype.itemsize for s in specs if s))
    return {
        "THREADS": THREADS,
        "RANK": len(axes),
        "LANES": len(lanes.steps),
        "COORDINATES": len(axes[0].steps) - FIRST_COORDINATE,
        "INDEX": "int" if largest < 2**31 else "long long",
        "MATH": result.dtype.accumulator,
        "RESULT": (result.dtype, "kVector"),
    }


def packed(lanes: Lanes, axes: Sequence[Loop], counts: Sequence[int], starts: Sequence[int]) -> bytes:
    """A Grid after its addresses. `starts` are the first element's coordinates."""
    shifts = [31 + (count - 1).bit_length() for count in counts]
    starts = [*[0] * FIRST_COORDINATE, *starts]
    integers = (
        math.prod(counts),
        *counts,
        *(-(-(2**shift) // count) for shift, count in zip(shifts, counts, strict=True)),
        *shifts,
        *(axis.steps[row] for row in range(len(starts)) for axis in axes),
        *(start + step for row, start in enumerate(starts) for step in lanes.row(row)),
    )
    return struct.pack(f"{len(integers)}q", *integers)
