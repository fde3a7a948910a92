"""A quantized problem as the Layer of layer.h."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from convengine.backend import Activation, Axis, Encoding, Kind, Problem, TensorSpec, UnsupportedError

_ACTIVATIONS = None, *Activation
_NO_AXIS = Axis(1, 1, 1, 1, 1, 0, 0)


class Tiling(NamedTuple):
    """As in layer.h."""

    threads: int = 1
    rows: int = 1
    columns: int = 1
    strips: int = 1
    merges: int = 1


class Layer:
    """The problem on three axes. The positions of a plain pointwise layer all lie on the last."""

    def __init__(self, problem: Problem) -> None:
        _require_support(problem)
        self.problem, self.groups = problem, problem.groups
        self.outputs, self.inputs = problem.w.shape[0] // problem.groups, problem.w.shape[1]
        self.taps = math.prod(problem.w.shape[2:])
        tensors = problem.x, problem.y, problem.epilogue.side_input or problem.y
        is_plain = all(axis[2:] == _NO_AXIS[2:] for axis in problem.axes)
        pitches = [_pitch(spec) for spec in tensors] if is_plain else [0]
        self.axes: tuple[Axis, ...]
        if all(pitches):
            positions = problem.y.size // problem.y.shape[1]
            self.batch, self.axes = (
                1,
                (_NO_AXIS, _NO_AXIS, _NO_AXIS._replace(wide=positions, narrow=positions)),
            )
            self._steps = [step for pitch in pitches for step in (0, 0, 0, pitch)]
        else:
            self.batch, self.axes = problem.x.shape[0], (_NO_AXIS, _NO_AXIS, *problem.axes)[-3:]
            self._steps = [step for spec in tensors for step in (spec.strides[0], *_spatial(spec))]

    def encode(self, method: int, tiling: Tiling) -> bytes:
        """The context of its kernels."""
        problem, epilogue, encodings = self.problem, self.problem.epilogue, self.problem.encodings
        assert encodings
        numbers = [
            method,
            *tiling,
            problem.prepacked,
            self.batch,
            self.groups,
            self.inputs,
            self.outputs,
        ]
        numbers += (number for axis in self.axes for number in axis[:6])
        numbers += *self._steps, problem.x.span_bytes, *problem.w.strides[:2], *_spatial(problem.w)
        numbers.append(_ACTIVATIONS.index(epilogue.activation))
        tail = map(_encoding, (encodings.x, encodings.y, encodings.side_input, encodings.sums))
        return struct.pack(f"{len(numbers)}l4d", *numbers, *epilogue.all_scalars) + b"".join(tail)


def _require_support(problem: Problem) -> None:
    if problem.kind is not Kind.CONV:
        raise UnsupportedError("it has no deconv on integers")
    for role, spec in problem.tensors.items():
        axis = len(spec.shape) > 1
        if role != "w" and (min(spec.strides) < 0 or (spec.shape[axis] > 1 and spec.strides[axis] != 1)):
            raise UnsupportedError(f"on integers, it needs the channels of {role} to be contiguous")


def _spatial(spec: TensorSpec) -> tuple[int, ...]:
    return (0, 0, *spec.strides[2:])[-3:]


def _pitch(spec: TensorSpec) -> int:
    """The step from each position to the next, through all samples, or 0 if they are not evenly spaced."""
    axes = [
        (spec.shape[i], spec.strides[i]) for i in (*range(len(spec.shape) - 1, 1, -1), 0) if spec.shape[i] > 1
    ]
    pitch = reach = axes[0][1] if axes else spec.shape[1]
    for extent, stride in axes:
        if stride != reach:
            return 0
        reach *= extent
    return pitch


def _encoding(encoding: Encoding | None) -> bytes:
    return struct.pack("fiii", *encoding.unsigned[:2], -encoding.bounds[0], True) if encoding else bytes(16)
