"""A problem in the terms of any_size.cuh, whose kernels take their extents at run time."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence

from convengine.backend import (
    Activation,
    Axis,
    Layout,
    Problem,
    TensorSpec,
    UnsupportedError,
    packed_encodings,
)
from convengine_nvrtc.geometry import UNIT_AXIS, VECTOR_BYTES, ceil_div, round_up

_MAX_INDEX = 2**30  # Leaves an int room for the tiles and windows that overhang a tensor.
_ACTIVATIONS = {activation: code for code, activation in enumerate((None, *Activation))}
ROLES = "bias", "side_input", "w_scale"  # The addresses of a Pass, after those of x, w and y.
_NO_STRIDES = (0,) * 5
_LAYOUTS = {axes: struct.Struct(f"{'q4i' * 4}2q{'6I8i' * axes}15I6i2f4x") for axes in (1, 2, 3)}


def has_channels_innermost(spec: TensorSpec) -> bool:
    """By the named layout where there is one, so that all sizes of a family get one source."""
    return (spec.layout or spec.likely_layout) is Layout.CHANNELS_LAST


def divisor(value: int) -> tuple[int, int, int]:
    """The fields of indices.cuh's Divisor."""
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def _strides(spec: TensorSpec) -> list[int]:
    """The strides on five axes, with 0 for axes of length 1, whose stride may be too large for an int."""
    strides = [stride * (extent > 1) for extent, stride in zip(spec.shape, spec.strides, strict=True)]
    return strides + [0] * (5 - len(strides))


def _flat_strides(spec: TensorSpec) -> list[int] | None:
    """Likewise with all positions on one axis, if they are evenly spaced."""
    axes = [pair for pair in zip(spec.shape[2:], spec.strides[2:], strict=True) if pair[0] > 1]
    if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(axes)):
        return None
    return [*_strides(spec)[:2], axes[-1][1] if axes else 0, 0, 0]


class Pass:
    """A forward or backward-data pass.

    With a `piece`, each filter step has a multiple of so many terms, and the pass has as few axes as it can.
    Otherwise a 1-D pass has two, and so shares the sources of 2-D ones.
    """

    def __init__(self, problem: Problem, piece: int = 0) -> None:
        self._problem = problem
        self._source, target = problem.tensors[problem.kind.inputs[0]], problem.result
        self.transposed = problem.kind.result == problem.kind.wide
        self.channels_innermost = has_channels_innermost(self._source)
        self.inputs, self.outputs = self._source.shape[1] // problem.groups, target.shape[1] // problem.groups
        self._step_terms = round_up(self.inputs, piece or 1)
        self.positions, self.terms, self.phases = target.shape[0], self._step_terms, 1
        specs = self._source, target, problem.epilogue.side_input
        axes, strides = problem.axes, [_strides(spec) if spec else _NO_STRIDES for spec in specs]
        self.is_flat = False  # Each position reads just its own, and all lie on one axis.
        if not piece:
            axes = (*axes, UNIT_AXIS)[: max(len(axes), 2)]
        elif all((a.taps, a.stride, a.before, a.wide) == (1, 1, 0, a.narrow) for a in axes):
            flat = [_flat_strides(spec) if spec else _NO_STRIDES for spec in specs]
            if all(flat):
                count, self.is_flat = math.prod(target.shape[2:]), True
                axes, strides = (Axis(count, count, 1, 1, 1, 0, 0),), list(filter(None, flat))
        self._strides, self.rank = strides, len(axes)
        self._reach = max(axis.wide + axis.reach + axis.before + axis.stride + axis.dilation for axis in axes)
        self._axes: list[int] = []
        for axis in axes:
            inputs, outputs, phases, tap_step, input_step = axis.wide, axis.narrow, 1, 1, axis.dilation
            if self.transposed:
                inputs, outputs, phases = outputs, inputs, axis.stride
                common = math.gcd(axis.stride, axis.dilation)
                tap_step, input_step = axis.stride // common, -axis.dilation // common
            positions, steps = ceil_div(outputs, phases), ceil_div(axis.taps, tap_step)
            self._axes += (*divisor(positions), *divisor(steps), inputs, outputs, *axis[2:6])
            self._axes += tap_step, input_step
            self.positions *= positions
            self.terms *= steps
            self.phases *= phases
        self._weights = _strides(problem.w)
        self._group_stride = self._weights[0] * (problem.w.shape[0] // problem.groups)
        if self.transposed:
            self._weights[:2] = self._weights[1::-1]

    def blocks(self, rows: int, columns: int) -> int:
        """The tiles of so many positions by so many channels that cover the result."""
        tiles = ceil_div(self.outputs, columns) * ceil_div(self.positions, rows)
        return tiles * self._problem.groups * self.phases

    def has_source_vectors(self) -> bool:
        """Whether the source holds each run of terms that fills a vector as one, aligned."""
        return self.channels_innermost and self.source_run() * self._source.dtype.itemsize == VECTOR_BYTES

    def has_weight_vectors(self) -> bool:
        """Whether the weights do."""
        w, (output, channel, *taps) = self._problem.w, self._weights
        if self.channels_innermost:
            return channel == 1 and _is_aligned(w, self.inputs, output, self._group_stride, *taps)
        return not self.transposed and w.has_layout(Layout.ROW_MAJOR) and _is_aligned(w, self.terms)

    def source_run(self) -> int:
        """How many channels of a group one aligned access to the source can take."""
        return _run(self._source, self._strides[0], self.inputs, VECTOR_BYTES // self._source.dtype.itemsize)

    def result_run(self, most: int) -> int:
        """Likewise for the result and the side input, up to `most`."""
        specs = self._problem.result, self._problem.epilogue.side_input
        pairs = zip(specs, self._strides[1:], strict=True)
        return min(_run(spec, strides, self.outputs, most) for spec, strides in pairs if spec)

    def arguments(self, cuts: tuple[int, int], count: int) -> bytes:
        """The struct after its addresses, for a grid whose `count` parts the kernel numbers."""
        problem, epilogue = self._problem, self._problem.epilogue
        bias, (source, target, side) = epilogue.bias, self._strides
        indices = (
            self._reach,
            *source[1:],
            *target[1:],
            *side[1:],
            *problem.w.shape,
            self.positions,
            self.terms,
        )
        weights = problem.w.span_bytes // problem.dtype.itemsize
        channels = self._source.shape[1], problem.result.shape[1]
        if max(*map(abs, indices), weights, count, *channels) >= _MAX_INDEX:
            raise UnsupportedError("an extent or a stride is too large for 32 bits")
        return _LAYOUTS[self.rank].pack(
            *source,
            *self._weights,
            *target,
            *side,
            self._group_stride,
            bias.strides[0] if bias else 0,
            *self._axes,
            *divisor(self._step_terms),
            *divisor(self.outputs),
            *divisor(problem.groups),
            *divisor(cuts[0]),
            *divisor(cuts[1]),
            self.positions,
            self.terms,
            0 if bias is None else 1 + (bias.dtype is not problem.dtype),
            epilogue.side_input is not None,
            _ACTIVATIONS[epilogue.activation],
            self.result_run(4) == 4,
            epilogue.alpha,
            epilogue.beta,
        ) + packed_encodings(problem)


def _run(spec: TensorSpec, strides: Sequence[int], channels: int, most: int) -> int:
    sample, channel, *others = strides
    aligned = most if spec.alignment == VECTOR_BYTES else spec.alignment // spec.dtype.itemsize
    return math.gcd(most, channels, aligned, sample, *others) if channel == 1 else 1


def _is_aligned(spec: TensorSpec, *counts: int) -> bool:
    return math.gcd(spec.alignment, math.gcd(*counts) * spec.dtype.itemsize) % VECTOR_BYTES == 0
