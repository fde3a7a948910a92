"""A problem as the kernels see it, and its spelling as the macros of problem.cuh and epilogue.cuh."""

from __future__ import annotations

import math

from convengine.backend import Axis, Layout, Operands, Problem, Source, TensorSpec, encoding_macros

VECTOR_BYTES = 16
TABLE_BYTES = 256  # The most shared memory that encodings.cuh's Table takes.
UNIT_AXIS = Axis(wide=1, narrow=1, taps=1, stride=1, dilation=1, before=0, after=0)


def ceil_div(a: int, b: int) -> int:
    """The quotient, rounded up."""
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    """The smallest multiple of `b` that is at least `a`."""
    return ceil_div(a, b) * b


def divisors(number: int, most: int) -> list[int]:
    """The divisors of `number` up to `most`, in ascending order."""
    return [d for d in range(1, min(number, most) + 1) if number % d == 0]


def sums_exactly_in_floats(problem: Problem) -> bool:
    """Whether float32 holds every partial sum of a quantized problem's integers."""
    return problem.terms * 255 * 128 <= 2**24


class Geometry:
    """A problem as the kernels see it, always with three spatial axes.

    A pass reads the tensor `source` and writes `target`. In a backward-filter pass they are the wide and the
    narrow tensor. `inputs` and `outputs` count the channels of one group in those two.
    """

    def __init__(self, problem: Problem) -> None:
        kind = problem.kind
        self.problem = problem
        self.is_backward_filter = kind.result == "w"
        self.transposed = kind.result == kind.wide
        self.source, self.target = (kind.narrow, kind.wide) if self.transposed else (kind.wide, kind.narrow)
        self.batch, self.groups, self.itemsize = problem.x.shape[0], problem.groups, problem.dtype.itemsize
        self.inputs, self.outputs = (
            problem.tensors[r].shape[1] // self.groups for r in (self.source, self.target)
        )
        self.axes = self.depth, self.height, self.width = (UNIT_AXIS,) * (
            3 - len(problem.axes)
        ) + problem.axes
        self.taps = math.prod(axis.taps for axis in self.axes)
        larger = max(problem.wide, problem.narrow, key=lambda spec: spec.size)
        self.channels_innermost = larger.likely_layout is Layout.CHANNELS_LAST

    def extent(self, axis: Axis) -> int:
        """The target's extent on that axis."""
        return axis.wide if self.transposed else axis.narrow

    def along(self, role: str, channels: int) -> int:
        """The longest vector access to runs of `channels` channels that start at multiples of that count."""
        return _vector(self.problem.tensors[role], 1, channels)

    def across(self, role: str, columns: int) -> int:
        """The longest vector access to runs of `columns` columns that never crosses the tensor's edge."""
        spec = self.problem.tensors[role]
        return _vector(spec, len(spec.shape) - 1, math.gcd(columns, spec.shape[-1]))

    def tensor(self, role: str, channels: int, columns: int = 1) -> tuple[object, ...]:
        """The template arguments of problem.cuh's Tensor, for an operand that is accessed in such runs."""
        spec, along = self.problem.tensors[role], self.along(role, channels)
        across = 1 if along > 1 else self.across(role, columns)
        return Operands._fields.index(role), spec.dtype, *_five_strides(spec), along, across

    def source_file(self, file: str, **defines: object) -> Source:
        """A kernel's Source, with `defines` and the macros that all kernels have."""
        w, epilogue = self.problem.w, self.problem.epilogue
        narrow, wide, *taps = _five_strides(w)
        channels = (wide, narrow) if self.transposed else (narrow, wide)
        if bias := epilogue.bias:
            defines["BIAS"] = Operands._fields.index("bias"), bias.dtype, 0, bias.strides[0], 0, 0, 0, 1, 1
        return Source.of(
            __package__,
            file,
            **{name: axis[:-1] for name, axis in zip(("DEPTH", "HEIGHT", "WIDTH"), self.axes, strict=True)},
            GROUPS=self.groups,
            INPUTS=self.inputs,
            OUTPUTS=self.outputs,
            TRANSPOSED=self.transposed,
            WEIGHTS=(w.dtype, narrow * (w.shape[0] // self.groups), *channels, *taps),
            PREPACKED=self.problem.prepacked,
            SCALED=epilogue.conv_scale != 1,
            ACTIVATION=epilogue.activation or "none",
            **encoding_macros(self.problem),
            **defines,
        )


def _five_strides(spec: TensorSpec) -> tuple[int, ...]:
    """The strides on five axes, with 0 for axes of length 1, whose stride may be too large for an int."""
    strides = [stride if extent > 1 else 0 for extent, stride in zip(spec.shape, spec.strides, strict=True)]
    return *strides[:2], *[0] * (5 - len(strides)), *strides[2:]


def _vector(spec: TensorSpec, axis: int, run: int) -> int:
    if spec.strides[axis] != 1:
        return 1
    others = (s for i, (n, s) in enumerate(zip(spec.shape, spec.strides, strict=True)) if i != axis and n > 1)
    return math.gcd(run, min(spec.alignment, VECTOR_BYTES) // spec.dtype.itemsize, *others)
