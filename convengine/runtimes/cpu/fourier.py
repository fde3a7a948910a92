"""Builds a real Fourier transform from the passes in kernels/fourier_passes.c.

A row of reals is transformed as half as many complex numbers, and a pass of butterflies then separates the
spectra of its even and odd elements. Each further axis takes one pass of complex transforms.
"""

from __future__ import annotations

import math
import struct
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convengine.executor import Run, chain, native_run
from convengine.ir.roles import WORKSPACE
from convengine.runtimes.steps import Fourier

_MAX_WHOLE_ROW = 256  # Complex numbers. A longer row is transformed as a matrix, whose lines fill the lanes.


class _Lines(NamedTuple):
    """Where a pass finds or leaves its lines: a buffer, and strides that count complex numbers."""

    buffer: str
    batch: int
    line: int
    element: int


def build(step: Fourier, module: ModuleType) -> Run:
    """The kernel of a Fourier step, on that build of the passes."""
    passes = _Passes(step, module)
    steps = [passes.along_rows(), passes.butterflies(), *map(passes.along_axis, range(len(step.lengths) - 1))]
    return chain(*(reversed(steps) if step.inverse else steps))


def _roots(exponents: NDArray[Any], length: int) -> NDArray[np.complex128]:
    roots: NDArray[np.complex128] = np.exp(exponents * (-2j * np.pi / length))
    return roots


class _Passes:
    """Makes the passes of one transform."""

    def __init__(self, step: Fourier, module: ModuleType) -> None:
        self._step, self._module = step, module
        self._half = step.lengths[-1] // 2
        self._pitch = self._half + 1
        self._rows = step.count * math.prod(step.lengths[:-1])
        self._complex = f"c{2 * step.dtype.itemsize}"

    def along_rows(self) -> Run:
        """Transforms each row, as complex numbers."""
        half, pitch, rows, lanes = self._half, self._pitch, self._rows, self._module.LANES
        if half <= _MAX_WHOLE_ROW:
            return self._transforms(half, 1, rows, _Lines("y", 0, pitch, 1))
        # The four-step algorithm: transform the columns, multiply by twiddle factors, transpose, and
        # transform the columns again. The squarest matrix wastes the least cache, and whole vectors no lanes.
        divisors = (n for n in range(math.isqrt(half) // 2, math.isqrt(half) + 1) if half % n == 0)
        height = max(divisors, key=lambda n: ((n % lanes == 0) + (half // n % lanes == 0), n), default=1)
        width = half // height
        twiddles = _roots(np.outer(range(height), range(width)), half)
        columns, transposed = _Lines("y", pitch, 1, width), _Lines(WORKSPACE, pitch, height, 1)
        return chain(
            self._transforms(height, rows, width, columns, transposed, twiddles),
            self._transforms(
                width, rows, height, _Lines(WORKSPACE, pitch, 1, height), _Lines("y", pitch, 1, height)
            ),
        )

    def butterflies(self) -> Run:
        """Turns each row's complex transform into its real one, or the reverse."""
        roots = _roots(np.arange(self._half // 2 + 1), 2 * self._half)
        twiddles = (1j * roots.conj() if self._step.inverse else -0.5j * roots).astype(self._complex)
        context = struct.pack("P3l", twiddles.ctypes.data, self._rows, self._half, self._step.inverse)
        return native_run(self._module.RUN_REAL_BUTTERFLIES, context, None, twiddles)

    def along_axis(self, axis: int) -> Run:
        """Transforms the spectra of the rows along an outer axis."""
        lengths = self._step.lengths
        batches = self._step.count * math.prod(lengths[:axis])
        lines = math.prod(lengths[axis + 1 : -1]) * self._pitch
        return self._transforms(lengths[axis], batches, lines, _Lines("y", lengths[axis] * lines, 1, lines))

    def _transforms(
        self,
        length: int,
        batches: int,
        lines: int,
        source: _Lines,
        target: _Lines | None = None,
        twiddles: NDArray[Any] | None = None,
    ) -> Run:
        target, roots = target or source, _roots(np.arange(length), length)
        tables = [part.astype(self._step.dtype.numpy) for part in (roots.real, roots.imag)]
        tables += [] if twiddles is None else [twiddles.astype(self._complex)]
        addresses = *(table.ctypes.data for table in tables), 0
        strides = (2 * stride for side in (source, target) for stride in side[1:])
        context = struct.pack("l3P9l", length, *addresses[:3], batches, lines, self._step.inverse, *strides)
        run = native_run(self._module.RUN_LINE_TRANSFORMS, context, None, tables)
        return chain(run).on({"x": (source.buffer, 0), "y": (target.buffer, 0)})
