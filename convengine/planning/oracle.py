"""Seeded inputs for a problem, and float64 values for a sample of its result.

Each input's memory repeats a short random pattern. So a device fills it without a transfer, and the
host knows any element without reading it back. Nothing here calls BLAS, whose threads would go on
spinning while candidates are timed.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from convengine.ir.epilogue import Activation
from convengine.ir.problem import Axis, Problem
from convengine.ir.tensor import DType

Indices: TypeAlias = NDArray[np.int64]
Values: TypeAlias = NDArray[np.float64]

# Primes, so that neither an axis nor another operand shares the period.
PERIODS = {
    "x": 16381,
    "w": 16411,
    "y": 16417,
    "bias": 4099,
    "side_input": 16421,
    "x_scale": 4111,
    "x_shift": 4127,
    "slope": 4129,
    "w_scale": 4133,
}
_MAX_PRODUCTS = 1 << 23  # In all the sampled sums together.
_MAX_CHANNELS = 32
_MAX_POSITIONS = 128
_PLANE_ELEMENTS = 1 << 18


@functools.cache
def _pattern(role: str, dtype: DType, scale: float) -> NDArray[Any]:
    period = PERIODS[role]
    return (np.random.default_rng(period).standard_normal(period) * scale).astype(dtype.numpy)


class Oracle:
    """Test inputs for a problem, with float64 reference values for a sample of its result.

    `expected` holds the result's elements at `offsets`; errors are relative to `magnitude`.

    The sample has the corners, borders and first and last channels, and random positions between them.
    `exhaustive` takes every element, and `is_hostile` puts a few NaNs into the activations.
    """

    @np.errstate(all="ignore")  # The caller may have asked NumPy to raise, and rounding underflows.
    def __init__(self, problem: Problem, exhaustive: bool = False, is_hostile: bool = False) -> None:
        self._problem = problem
        self._exhaustive = exhaustive
        self._random = np.random.default_rng(0)
        self._longest_sum = 0
        indices, shape = self._expect(is_hostile)
        offsets = sum(index * stride for index, stride in zip(indices, problem.result.strides, strict=True))
        self.offsets: Indices = np.broadcast_to(offsets, shape).reshape(-1)

    def _expect(self, with_nans: bool) -> tuple[list[Indices], tuple[int, ...]]:
        """Makes the inputs and the expected values, and returns the sample's indices and shape."""
        problem = self._problem
        kind, epilogue = problem.kind, problem.epilogue
        # Sums near 1, where no activation saturates and float16 neither overflows nor loses bits.
        scale = 2.0 ** -min(round(math.log2(problem.terms) / 2), 8)
        self.patterns = {
            role: _pattern(role, spec.dtype, scale if role == kind.inputs[1] else 1.0)
            for role, spec in problem.tensors.items()
            if role != kind.result
        }
        if with_nans:
            self._plant_nans(kind.wide if kind.result == "w" else kind.inputs[0])
        self._tables = {role: pattern.astype(np.float64) for role, pattern in self.patterns.items()}

        indices, values = self._filter_sums() if kind.result == "w" else self._data_sums()
        epilogue.accumulate(
            values,
            self._read("bias", indices[1:2]) if epilogue.bias else None,
            self._read("side_input", indices) if epilogue.side_input else None,
        )
        # A few samples can all be small by chance, which must not make a sound kernel look wrong.
        typical = 2 * math.sqrt(self._longest_sum) * scale * abs(epilogue.conv_scale)
        largest = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        self.magnitude = max(largest, typical) * steepness(epilogue.activation, epilogue.alpha)
        epilogue.activate(values, self._read("slope", indices[1:2]) if epilogue.slope else None)
        stored = values.astype(problem.dtype.numpy).astype(np.float64)
        # An extreme scale takes values out of the type's range, and an activation may raise small ones.
        self.expected = np.where(np.isinf(stored), stored, values).reshape(-1)
        smallest = 2.0**-14 if problem.dtype is DType.FLOAT16 else 2.0**-100
        self.magnitude = max(
            self.magnitude, smallest, float(np.abs(values[np.isfinite(values)]).max(initial=0))
        )
        return indices, values.shape

    @np.errstate(all="ignore")
    def error(self, actual: NDArray[Any]) -> float:
        """The largest difference between `actual` and `expected`, relative to `magnitude`.

        It is infinite where only one side is finite.
        """
        actual = actual.astype(np.float64)
        differs = (actual != self.expected) & ~(np.isnan(actual) & np.isnan(self.expected))
        gaps = np.abs(actual[differs] - self.expected[differs])
        return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0) / self.magnitude)

    def _plant_nans(self, role: str) -> None:
        """Puts enough NaNs into one input's pattern to reach about a third of the sums."""
        pattern = self.patterns[role] = self.patterns[role].copy()
        used = min(pattern.size, self._problem.tensors[role].span_bytes // pattern.itemsize)
        pattern[self._random.integers(used, size=used // (3 * self._problem.terms) + 1)] = np.nan

    def _read(self, role: str, indices: Sequence[Indices]) -> Values:
        """An input's elements, for index arrays that broadcast together."""
        spec, period = self._problem.tensors[role], PERIODS[role]
        parts = [
            index * (stride % period) % period for index, stride in zip(indices, spec.strides, strict=True)
        ]
        first = -spec.bounds[0] // spec.dtype.itemsize % period
        return self._tables[role].take(sum(sorted(parts, key=np.size), first), mode="wrap")

    def _some(self, extent: int, count: int) -> Indices:
        """A sample of about `count` indices of an axis: the first, the last, and random others."""
        if self._exhaustive or extent <= count:
            return np.arange(extent)
        others = self._random.integers(extent, size=max(count - 2, 0)).tolist()
        return np.array(sorted({0, *others, extent - 1}))

    def _positions(self, shape: Sequence[int], count: int) -> Indices:
        """A sample of the positions in `shape`, as [axis, position].

        It has two opposite corners, then positions that lie on a border in half of their axes.
        """
        if self._exhaustive or math.prod(shape) <= count:
            return np.indices(shape).reshape(len(shape), -1)
        last = np.array(shape)[:, None] - 1
        positions = self._random.integers(last + 1, size=(len(shape), count))
        sides = self._random.integers(4, size=positions.shape)
        sides[:, :2] = 0, 1
        return np.where(sides == 0, 0, np.where(sides == 1, last, positions))

    def _data_sums(self) -> tuple[list[Indices], Values]:
        """The sampled indices and sums of a forward or backward-data pass, as [channel, position]."""
        problem = self._problem
        shape, transposed = problem.result.shape, problem.kind.result == problem.kind.wide
        channels = self._some(shape[1], _MAX_CHANNELS)
        count = min(max(_MAX_PRODUCTS // (problem.terms * len(channels)), 8), _MAX_POSITIONS)
        positions = self._positions((shape[0], *shape[2:]), count)

        # Index arrays are [result channel, position, summed channel, *taps].
        def along(axis: int, values: Indices) -> Indices:
            return values.reshape([-1 if i == axis else 1 for i in range(3 + len(problem.axes))])

        written, summed = shape[1] // problem.groups, problem.tensors[problem.kind.inputs[0]].shape[1]
        summed //= problem.groups
        own, within = along(0, channels), along(2, np.arange(summed))
        source_channels = within if problem.groups == 1 else own // written * summed + within
        weight_channels = [source_channels, own % written] if transposed else [own, within]

        # In a transposed pass, which taps reach a position depends on its phase within the stride.
        phases = np.zeros(positions.shape[1], np.int64)
        for axis, row in zip(problem.axes, positions[1:], strict=True):
            phases = phases * axis.stride + (row + axis.before) % axis.stride if transposed else phases
        sums = np.zeros((len(channels), positions.shape[1]))
        for phase in sorted(set(phases.tolist())):
            samples, *rows = positions[:, phases == phase]
            taps, sources, inside = [], [], np.ones(1, bool)
            for index, (axis, row) in enumerate(zip(problem.axes, rows, strict=True)):
                taps.append(along(3 + index, _taps_at(axis, int(row[0]), transposed)))
                shifts = taps[-1] * axis.dilation - axis.before
                at = along(1, row)
                sources.append((at - shifts) // axis.stride if transposed else at * axis.stride + shifts)
                inside = (
                    inside & (sources[-1] >= 0) & (sources[-1] < (axis.narrow if transposed else axis.wide))
                )
            read = self._read(problem.kind.inputs[0], [along(1, samples), source_channels, *sources])
            if problem.prologue:
                scale, shift = (
                    self._read(role, [along(1, samples % spec.shape[0]), source_channels]) if spec else None
                    for role, spec in (
                        ("x_scale", problem.prologue.scale),
                        ("x_shift", problem.prologue.shift),
                    )
                )
                problem.prologue.apply(read, scale, shift)
            read = np.where(inside, read, 0)
            weights = self._read("w", weight_channels + taps)
            length = weights[0].size
            rows_of = [array.reshape(*array.shape[:2], length) for array in (read, weights)]
            sums[:, phases == phase] = np.einsum("...i,...i->...", *rows_of)
            most = inside.reshape(len(samples), length // summed).sum(axis=1).max()
            self._longest_sum = max(self._longest_sum, int(most) * summed)
        return [positions[0][None], channels[:, None], *(row[None] for row in positions[1:])], sums

    def _filter_sums(self) -> tuple[list[Indices], Values]:
        """The sampled indices and sums of a backward-filter pass.

        The sums are [narrow channel, wide channel of its group, tap].
        """
        problem = self._problem
        shape, kind = problem.w.shape, problem.kind
        side = min(max(round((_MAX_PRODUCTS / problem.terms) ** (1 / 3)), 2), _MAX_CHANNELS // 2)
        narrow_channels, within = self._some(shape[0], side), self._some(shape[1], side)
        taps = self._positions(shape[2:], side + 1)
        groups = (
            narrow_channels // (shape[0] // problem.groups) if problem.groups > 1 else np.zeros(1, np.int64)
        )
        wide_channels = (groups[:, None] * shape[1] + within).reshape(-1)

        def planes(role: str, samples: range, channels: Indices) -> Values:
            extents = problem.tensors[role].shape[2:]
            channel, sample, *positions = np.ix_(channels, np.array(samples), *map(np.arange, extents))
            return self._read(role, [sample, channel, *positions])

        sums = np.zeros((len(narrow_channels), len(within), taps.shape[1]))
        batch = problem.x.shape[0]
        step = max(_PLANE_ELEMENTS // math.prod(problem.wide.shape[2:]), 1)
        letters = "dhw"[: len(problem.axes)]
        for start in range(0, batch, step):
            samples = range(start, min(start + step, batch))
            narrow = planes(kind.narrow, samples, narrow_channels)[:, None]
            wide = planes(kind.wide, samples, wide_channels)
            wide = wide.reshape(len(groups), len(within), *wide.shape[1:])
            for column, tap in enumerate(taps.T.tolist()):
                meetings = list(itertools.starmap(Axis.meeting, zip(problem.axes, tap, strict=True)))
                if all(in_narrow for _, in_narrow in meetings):
                    in_wide, in_narrow = (
                        [slice(r.start, r.stop, r.step) for r in rs] for rs in zip(*meetings, strict=True)
                    )
                    pair = wide[:, :, :, *in_wide], narrow[:, :, :, *in_narrow]
                    sums[..., column] += np.einsum(f"...n{letters},...n{letters}->...", *pair)
                    self._longest_sum = max(self._longest_sum, batch * math.prod(pair[1].shape[3:]))
        return [
            narrow_channels[:, None, None],
            within[None, :, None],
            *(row[None, None] for row in taps),
        ], sums


def steepness(activation: Activation | None, alpha: float) -> float:
    """About the most by which an activation magnifies an error. A clip's alpha is a bound, and no slope."""
    return 1 if activation is Activation.CLIP else max(abs(alpha), 1)


def _taps_at(axis: Axis, position: int, transposed: bool) -> Indices:
    taps = np.arange(axis.taps)
    return taps[(position + axis.before - taps * axis.dilation) % axis.stride == 0] if transposed else taps
