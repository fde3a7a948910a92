"""The steps that a runtime builds: all that lies between convolutions.

A step's kernel is called like any other. It reads `x`, and `w` if it has a second input, and it writes `y`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from convengine.ir.epilogue import Epilogue
from convengine.ir.tensor import DType, Ints, TensorSpec
from convengine.runtimes.graph_steps import GpuStep, GraphStep
from convengine.runtimes.training_steps import NormStep, Windows


@dataclass(frozen=True)
class Copy:
    """A copy of bytes, from any address to any other."""

    nbytes: int


class Limit(NamedTuple):
    """A bounds check on a view: only the elements with `0 <= start + sum(steps * index) < extent` exist."""

    start: int
    steps: Ints
    extent: int


class Loop(NamedTuple):
    """One loop of an elementwise step."""

    extent: int
    steps: Ints  # The stride of each of the step's `operands`, 0 for an absent one, then each limit's step.


@dataclass(frozen=True)
class Elementwise:
    """A step that computes `result = epilogue(source)`, between any strides and types.

    No source stands for zeros.

    The source or the side input may be the result itself. Outside any of the `limits`, the source is not read
    and counts as zero; or, if the step `clips`, nothing is read or written.
    """

    result: TensorSpec
    source: TensorSpec | None
    epilogue: Epilogue = Epilogue()  # noqa: RUF009 - frozen
    limits: tuple[Limit, ...] = ()
    clips: bool = False

    @property
    def operands(self) -> tuple[TensorSpec | None, ...]:
        """Result, source, bias, side input and, only for a PReLU, slope: all with the result's shape."""
        operands = self.result, self.source, self._by_channel(self.epilogue.bias), self.epilogue.side_input
        return (*operands, self._by_channel(self.epilogue.slope)) if self.epilogue.slope else operands

    def _by_channel(self, spec: TensorSpec | None) -> TensorSpec | None:
        if spec is None:
            return None
        strides = [spec.strides[0] if axis == 1 else 0 for axis in range(len(self.result.shape))]
        return TensorSpec(self.result.shape, spec.dtype, spec.device, strides, spec.alignment)

    @property
    def loops(self) -> list[Loop]:
        """The loop nest, from the result's innermost axis outward, with axes merged where possible."""
        shape = self.result.shape
        rows = [spec.strides if spec else (0,) * len(shape) for spec in self.operands]
        rows += [limit.steps for limit in self.limits]
        return loops_over(self.result, rows)


def loops_over(result: TensorSpec, rows: Sequence[Sequence[int]]) -> list[Loop]:
    """The loops over a result's elements, from its innermost axis outward, for tensors with those strides."""
    loops: list[Loop] = []
    for axis in reversed(result.axis_order):
        extent, steps = result.shape[axis], tuple([row[axis] for row in rows])
        if loops and steps == tuple([loops[-1].extent * step for step in loops[-1].steps]):
            loops[-1] = Loop(loops[-1].extent * extent, loops[-1].steps)
        elif extent > 1:
            loops.append(Loop(extent, steps))
    return loops or [Loop(1, (0,) * len(rows))]


@dataclass(frozen=True)
class Fourier:
    """Unscaled real transforms of `lengths`, in place, of `count` dense signals.

    Each length is a product of twos, threes and fives, and the last is even.
    The last axis has room for its spectrum, as pairs of real and imaginary parts. The signals are `y`, and
    the workspace must be as large.
    """

    count: int
    lengths: Ints
    dtype: DType
    inverse: bool = False

    @property
    def shape(self) -> Ints:
        """The shape of the buffer of real numbers that holds the signals, or their spectra."""
        return self.count, *self.lengths[:-1], 2 * (self.lengths[-1] // 2 + 1)


@dataclass(frozen=True)
class SpectralProduct:
    """A step that multiplies spectra and sums the products over channels.

    It computes `result[a, g, b] = sum(left[a, g, k] * right[b, g, k] for each k)`, on dense spectra along
    axis 3.
    """

    result: TensorSpec
    left: TensorSpec
    right: TensorSpec
    conjugates_right: bool


@dataclass(frozen=True)
class FrameSum:
    """A step that adds overlapping frames, as col2im does, and writes zeros where none lies.

    `frames` are [batch, channel, (frame, tap) for each axis].

    On an axis, a tap falls on `start + frame * hop + tap`, if `result` has that index. No start is past 0.
    """

    result: TensorSpec
    frames: TensorSpec
    starts: Ints
    hops: Ints


Step: TypeAlias = (
    Copy | Elementwise | Fourier | SpectralProduct | FrameSum | GraphStep | GpuStep | NormStep | Windows
)
