"""Encodes a Problem as the ConvDescriptor of descriptor.h."""

from __future__ import annotations

import itertools
import math
import struct
from enum import IntEnum
from typing import NamedTuple

from convengine.backend import Activation, Axis, DType, Kind, Problem, Prologue, UnsupportedError

_TYPES = {DType.FLOAT16: 1, DType.BFLOAT16: 2}  # 0 is the accumulator's type.
_ACTIVATIONS = None, *Activation
_SPATIAL_AXES = 3
_MAX_STEP = 2**24  # Keeps the kernels' products of extents within 64 bits.


class Method(IntEnum):
    """A convolution algorithm. Its name in lower case is the candidate's name."""

    DIRECT = 0
    WINOGRAD = 1
    DEPTHWISE = 2
    FFT = 3
    PLANAR = 4
    POINTWISE = 5
    STENCIL = 6
    IM2COL = 7


class Pass(IntEnum):
    """The tensor that a pass writes. For a conv: forward, backward-data and backward-filter."""

    TO_NARROW = 0
    TO_WIDE = 1
    TO_FILTER = 2


class Tiling(NamedTuple):
    """The blocking parameters of a candidate, which descriptor.h explains.

    The field names are stored as the candidate's params. `shares` is the split-K factor (`splits` in C), and
    `is_near` says that the tensors fit in the cache (`fits_cache` in C).
    """

    threads: int = 1
    vectors: int = 1
    panels: int = 1
    channels: int = 1
    rows: int = 1
    columns: int = 1
    tiles: int = 1
    shares: int = 1
    copies: int = 0
    is_near: int = 0
    merges: int = 0
    pieces: int = 1


_METHOD, _TILING = struct.Struct("l"), struct.Struct(f"{len(Tiling._fields)}l")


class _Dimension(NamedTuple):
    """The batch or a spatial axis, with each tensor's stride along it."""

    axis: Axis
    strides: tuple[int, ...]  # Of the wide tensor, the narrow one and the side input.

    @property
    def is_pointwise(self) -> bool:
        """Whether each output position reads only the input at the same position."""
        axis = self.axis
        return axis.taps == axis.stride == 1 and not axis.before and axis.wide == axis.narrow

    def continues(self, inner: _Dimension) -> bool:
        """Whether this dimension and `inner` can be collapsed into one."""
        joined = tuple(stride * inner.axis.wide for stride in inner.strides)
        return self.is_pointwise and inner.is_pointwise and self.strides == joined


def _pointwise(extent: int) -> Axis:
    return Axis(extent, extent, taps=1, stride=1, dilation=1, before=0, after=0)


_UNIT = _Dimension(_pointwise(1), (0, 0, 0))


class ConvDescriptor:
    """A problem in the form that the C kernels take.

    It always has three spatial axes. Pointwise axes are collapsed into the last as far as the strides allow.
    """

    def __init__(self, problem: Problem) -> None:
        _require_support(problem)
        self.problem = problem
        self.pass_ = Pass((problem.kind.narrow, problem.kind.wide, "w").index(problem.kind.result))
        self.groups = problem.groups
        self.wide_channels, self.narrow_channels = problem.w.shape[1], problem.w.shape[0] // problem.groups
        self.inputs, self.outputs = self.wide_channels, self.narrow_channels
        if self.pass_ is Pass.TO_WIDE:
            self.inputs, self.outputs = self.outputs, self.inputs
        self.taps = math.prod(problem.w.shape[2:])
        self._tensors = problem.wide, problem.narrow, problem.epilogue.side_input or problem.narrow
        self._dimensions = self._joined_dimensions()
        self.batch = self._dimensions[0].axis.wide
        self.axes = [dimension.axis for dimension in self._dimensions[1:]]
        self.extents = [axis.wide if self.pass_ is Pass.TO_WIDE else axis.narrow for axis in self.axes]
        self._encoded_problem = self._encode_problem()

    @property
    def is_plain_forward(self) -> bool:
        """Whether it is a conv's forward pass whose tensors have the type that it sums in."""
        problem = self.problem
        return problem.kind is Kind.CONV and problem.dtype is problem.dtype.accumulator

    @property
    def is_forward_in_place(self) -> bool:
        """Whether it is a conv's forward pass whose tensors hold their channels as vectors already."""
        has_vectors = all(spec.strides[1] == 1 or spec.shape[1] == 1 for spec in self._tensors)
        return self.is_plain_forward and has_vectors

    @property
    def has_contiguous_rows(self) -> bool:
        """Whether the elements of a row follow one another, in every activation tensor."""
        return self._dimensions[-1].strides == (1, 1, 1)

    @property
    def has_seamless_rows(self) -> bool:
        """Whether each row of the narrow tensor, and of the side input, starts where the last one ends."""
        height, width = self._dimensions[-2:]
        return height.strides[1:] == tuple(stride * width.axis.narrow for stride in width.strides[1:])

    def _joined_dimensions(self) -> list[_Dimension]:
        """The batch and the three spatial axes, after collapsing."""
        strides = list(zip(*(spec.strides for spec in self._tensors), strict=True))
        samples = _Dimension(_pointwise(self.problem.x.shape[0]), strides[0])
        axes = (
            axis._replace(dilation=1) if axis.taps == 1 < axis.dilation else axis
            for axis in self.problem.axes
        )
        kept = [d for d in map(_Dimension, axes, strides[2:]) if d.axis.wide > 1 or not d.is_pointwise]
        while len(kept) > 1 and kept[-2].continues(kept[-1]):
            inner, outer = kept.pop(), kept.pop()
            kept.append(_Dimension(_pointwise(outer.axis.wide * inner.axis.wide), inner.strides))
        may_join_samples = not self.problem.prologue.is_per_sample  # The kernels must know each one's row.
        if may_join_samples and not kept:
            samples, kept = _UNIT, [samples]
        elif may_join_samples and len(kept) == 1 and samples.continues(kept[0]):
            samples, kept = _UNIT, [kept[0]._replace(axis=_pointwise(samples.axis.wide * kept[0].axis.wide))]
        return [samples, *[_UNIT] * (_SPATIAL_AXES - len(kept)), *kept]

    def encode(self, method: Method, tiling: Tiling) -> bytes:
        """The bytes of the C struct, with that method and tiling."""
        return _METHOD.pack(method) + self._encoded_problem + _TILING.pack(*tiling)

    def _encode_problem(self) -> bytes:
        problem, epilogue = self.problem, self.problem.epilogue
        samples, *spatial = self._dimensions
        numbers = [
            self.pass_,
            _TYPES.get(problem.dtype, 0),
            problem.kind.is_deconv,
            problem.prepacked,
        ]
        numbers += self.batch, self.groups, self.wide_channels, self.narrow_channels
        for axis in self.axes:
            numbers += axis.wide, axis.narrow, axis.taps, axis.stride, axis.dilation, axis.before
        for i, spec in enumerate(self._tensors):
            numbers += samples.strides[i], spec.strides[1], *(dimension.strides[i] for dimension in spatial)
        numbers += *problem.w.strides[:2], next((stride for _, stride in reversed(_taps(problem))), 1)
        numbers += (_TYPES.get(epilogue.bias.dtype, 0), epilogue.bias.strides[0]) if epilogue.bias else (0, 0)
        numbers.append(_ACTIVATIONS.index(epilogue.activation))
        return struct.pack(f"{len(numbers)}l4d", *numbers, *epilogue.all_scalars) + _encode_prologue(
            problem.prologue
        )


def _encode_prologue(prologue: Prologue) -> bytes:
    rows = (spec.shape[0] if spec else 0 for spec in (prologue.scale, prologue.shift))
    return struct.pack("3l2d", *rows, _ACTIVATIONS.index(prologue.activation), prologue.alpha, prologue.beta)


def _taps(problem: Problem) -> list[tuple[int, int]]:
    """The extent and stride of each axis of the filter that has several taps."""
    return [pair for pair in zip(problem.w.shape[2:], problem.w.strides[2:], strict=True) if pair[0] > 1]


def _require_support(problem: Problem) -> None:
    bias = problem.epilogue.bias
    if bias and bias.dtype.accumulator is not problem.dtype.accumulator:
        raise UnsupportedError(f"it takes no {bias.dtype} bias for {problem.dtype}")
    if any(outer != extent * inner for (_, outer), (extent, inner) in itertools.pairwise(_taps(problem))):
        raise UnsupportedError(f"w has strides {problem.w.strides}, whose taps are not evenly spaced")
    if any(max(axis.stride, axis.window, abs(axis.before)) >= _MAX_STEP for axis in problem.axes):
        raise UnsupportedError(f"stride, padding and the dilated filter must be below {_MAX_STEP}")
