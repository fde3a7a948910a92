"""Our kernels that take a pass of any size: gemm.cu and plain.cu, with the arguments of any_size.cuh.

A source depends only on the type, the layouts and the tile, so a new size or layer compiles nothing.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence

from convengine.backend import (
    Activation,
    Candidate,
    DType,
    Gpu,
    Kernel,
    Layout,
    Note,
    Problem,
    Source,
    TensorSpec,
    UnsupportedError,
)
from convengine_nvrtc.geometry import UNIT_AXIS, VECTOR_BYTES, ceil_div

NAMES = "gemm", "plain"
# The rows and columns of each tile of gemm.cu, the largest first, with its depth in words. A small tile is
# for a problem that leaves the GPU idle, where fewer rounds shorten the wait.
TILES = {128: 16, 64: 32, 32: 64}
_THREADS = 128
_PLAIN_POSITIONS = 4
_MAX_PLAIN_CHANNELS = 4  # In a group, on both sides.
_STATIC_BYTES = 28  # Of shared memory, for each row of a tile and its column.
_COMPILE_S = 0.5
_SMALL_WORK, _SHORT_SUM_BYTES, _FEW_OUTPUTS = 2**31, 2**12, 2**20  # Each is some 10 microseconds on an H200.
_MAX_INDEX = 2**30  # Leaves an int room for the tiles and windows that overhang a tensor.
_ACTIVATIONS = {activation: code for code, activation in enumerate((None, *Activation))}
_NO_STRIDES = (0,) * 5
_LAYOUTS = {axes: struct.Struct(f"{'q4i' * 4}2q{'6I8i' * axes}15I6i4f4x") for axes in (2, 3)}


def candidates(problem: Problem, gpu: Gpu, has_rivals: bool = False) -> Iterator[Candidate]:
    """The one kernel that suits the problem and, if that rounds to TF32, its twin that does not.

    One that is expected to lose is UNLIKELY, unless the backend `has_rivals` to it that would oust it from a
    tuning. It must be checked there to be lent.
    """
    if problem.kind.result == "w":
        return
    pass_, notes = _Pass(problem), frozenset([Note.UNLIKELY] * (not has_rivals and not may_lead(problem)))
    if max(pass_.inputs, pass_.outputs) <= _MAX_PLAIN_CHANNELS:
        yield Candidate("plain", {}, notes, _COMPILE_S)
        return
    fitting = (
        tile
        for tile in TILES
        if tile < 2 * pass_.outputs and _shared_bytes(tile) + tile * _STATIC_BYTES <= gpu.shared_bytes
    )
    tile = next((tile for tile in fitting if pass_.blocks(tile) >= gpu.processors), min(TILES))
    has_tensor_cores, is_float32 = gpu.capability >= 80, problem.dtype is DType.FLOAT32
    if has_tensor_cores:
        rounding = [Note.TF32] * is_float32
        yield Candidate("gemm", {"tile": tile, "tensor_cores": 1}, notes.union(rounding), _COMPILE_S)
    if is_float32 or not has_tensor_cores:
        yield Candidate("gemm", {"tile": tile}, notes, _COMPILE_S)


def may_lead(problem: Problem) -> bool:
    """Whether a pass is so small that a cheap launch counts for more than a library's better kernel."""
    itemsize = problem.dtype.itemsize
    return (
        problem.kind.result != "w"
        and problem.flops * itemsize <= _SMALL_WORK
        and problem.terms * itemsize <= _SHORT_SUM_BYTES
        and problem.result.size <= _FEW_OUTPUTS
    )


def build(problem: Problem, candidate: Candidate, gpu: Gpu) -> Kernel:
    """Loads the candidate's kernel, and binds it to the problem."""
    pass_ = _Pass(problem)
    common = problem.dtype, pass_.rank, pass_.transposed, pass_.channels_innermost
    rivals: Iterable[Source] = ()
    if candidate.name == "plain":
        cuts = pass_.outputs * problem.groups, ceil_div(pass_.positions, _PLAIN_POSITIONS)
        count = math.prod(cuts) * pass_.phases
        source, blocks, shared_bytes = plain_source(*common), ceil_div(count, _THREADS), 0
    else:
        tile = int(candidate.params["tile"])
        cuts = ceil_div(pass_.outputs, tile), ceil_div(pass_.positions, tile)
        count = blocks = pass_.blocks(tile)
        family = *common, _has_channels_innermost(problem.result), "tensor_cores" in candidate.params
        vectors = pass_.has_source_vectors(), pass_.has_weight_vectors()
        source, shared_bytes = gemm_source(*family, tile, *vectors), _shared_bytes(tile)
        # A network's later layers will want other tiles, and will have whole vectors of channels.
        usual = pass_.channels_innermost, not pass_.transposed
        rivals = (gemm_source(*family, other, *usual) for other in reversed(TILES))
    arguments = pass_.arguments(cuts, count)
    launcher = gpu.load(source, "convolve", _THREADS, shared_bytes, rivals).launcher(blocks)
    roles = problem.kind.inputs[0], "w", problem.kind.result, "bias", "side_input"
    return Kernel(launcher.bind(roles, arguments), resident_bytes=len(arguments))


@functools.cache
def plain_source(dtype: DType, axes: int, transposed: bool, channels_innermost: bool) -> Source:
    """The source of plain.cu for one family of passes."""
    defines = _defines(dtype, axes, transposed, channels_innermost)
    return Source.of(__package__, "plain.cu", THREADS=_THREADS, POSITIONS=_PLAIN_POSITIONS, **defines)


@functools.cache
def gemm_source(
    dtype: DType,
    axes: int,
    transposed: bool,
    channels_innermost: bool,
    target_channels: bool,
    tensor_cores: bool,
    tile: int,
    source_vectors: bool,
    weight_vectors: bool,
) -> Source:
    """The source of gemm.cu for one family of passes."""
    return Source.of(
        __package__,
        "gemm.cu",
        ROWS=tile,
        COLUMNS=tile,
        DEPTH=TILES[tile],
        TENSOR_CORES=tensor_cores,
        SOURCE_VECTORS=source_vectors,
        WEIGHT_VECTORS=weight_vectors,
        TARGET_CHANNELS=target_channels,
        **_defines(dtype, axes, transposed, channels_innermost),
    )


def _defines(dtype: DType, axes: int, transposed: bool, channels_innermost: bool) -> dict[str, object]:
    return {
        "ELEMENT": dtype,
        "AXES": axes,
        "TRANSPOSED": transposed,
        "CHANNELS_INNERMOST": channels_innermost,
    }


def _shared_bytes(tile: int) -> int:
    """Room for two stages of both tiles, which the sums take over at the end."""
    return 4 * max(4 * tile * (TILES[tile] + 4), tile * (tile + 4))


def _has_channels_innermost(spec: TensorSpec) -> bool:
    """By the named layout where there is one, so that all sizes of a family get one source."""
    return (spec.layout or spec.likely_layout) is Layout.CHANNELS_LAST


def _divisor(value: int) -> tuple[int, int, int]:
    shift = 31 + (value - 1).bit_length()
    return value, ceil_div(1 << shift, value), shift


def _strides(spec: TensorSpec) -> list[int]:
    """The strides on five axes, with 0 for axes of length 1, whose stride may be too large for an int."""
    strides = [stride * (extent > 1) for extent, stride in zip(spec.shape, spec.strides, strict=True)]
    return strides + [0] * (5 - len(strides))


class _Pass:
    """A problem in the terms of any_size.cuh."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._source, target = problem.tensors[problem.kind.inputs[0]], problem.result
        self.transposed = problem.kind.result == problem.kind.wide
        self.channels_innermost = _has_channels_innermost(self._source)
        self.inputs, self.outputs = self._source.shape[1] // problem.groups, target.shape[1] // problem.groups
        self.positions, self.terms, self.phases = target.shape[0], self.inputs, 1
        self._axes: list[int] = []
        self.rank = max(len(problem.axes), 2)  # A 1-D pass shares the sources of 2-D ones.
        for axis in (*problem.axes, UNIT_AXIS)[: self.rank]:
            inputs, outputs, phases, tap_step, input_step = axis.wide, axis.narrow, 1, 1, axis.dilation
            if self.transposed:
                inputs, outputs, phases = outputs, inputs, axis.stride
                common = math.gcd(axis.stride, axis.dilation)
                tap_step, input_step = axis.stride // common, -axis.dilation // common
            positions, steps = ceil_div(outputs, phases), ceil_div(axis.taps, tap_step)
            self._axes += (*_divisor(positions), *_divisor(steps), inputs, outputs, *axis[2:6])
            self._axes += tap_step, input_step
            self.positions *= positions
            self.terms *= steps
            self.phases *= phases
        self._weights = _strides(problem.w)
        self._group_stride = self._weights[0] * (problem.w.shape[0] // problem.groups)
        if self.transposed:
            self._weights[:2] = self._weights[1::-1]

    def blocks(self, tile: int) -> int:
        """The thread blocks of gemm.cu with that tile."""
        return (
            ceil_div(self.outputs, tile) * ceil_div(self.positions, tile) * self._problem.groups * self.phases
        )

    def has_source_vectors(self) -> bool:
        """Whether the source holds each run of terms that fills a vector as one, aligned."""
        sample, channel, *others = _strides(self._source)
        return (
            self.channels_innermost
            and channel == 1
            and self._is_aligned(self._source, self.inputs, sample, *others)
        )

    def has_weight_vectors(self) -> bool:
        """Whether the weights do."""
        w, (output, channel, *taps) = self._problem.w, self._weights
        if self.channels_innermost:
            return channel == 1 and self._is_aligned(w, self.inputs, output, self._group_stride, *taps)
        return not self.transposed and w.has_layout(Layout.ROW_MAJOR) and self._is_aligned(w, self.terms)

    def _has_quads(self, spec: TensorSpec, strides: Sequence[int]) -> bool:
        """Whether a result holds each four channels of a group as an aligned vector."""
        sample, channel, *others = strides
        return (
            channel == 1
            and math.gcd(self.outputs, spec.alignment // spec.dtype.itemsize, sample, *others) % 4 == 0
        )

    def _is_aligned(self, spec: TensorSpec, *counts: int) -> bool:
        return math.gcd(spec.alignment, math.gcd(*counts) * spec.dtype.itemsize) % VECTOR_BYTES == 0

    def arguments(self, cuts: tuple[int, int], count: int) -> bytes:
        """The Arguments after the addresses, for a grid whose `count` parts the kernel numbers."""
        problem, epilogue = self._problem, self._problem.epilogue
        bias, side_input = epilogue.bias, epilogue.side_input
        source, target = _strides(self._source), _strides(problem.result)
        side = _strides(side_input) if side_input else _NO_STRIDES
        reaches = (
            axis.wide + axis.reach + axis.before + axis.stride + axis.dilation for axis in problem.axes
        )
        indices = *reaches, *source[1:], *target[1:], *side[1:], *problem.w.shape, self.positions, self.terms
        weights = problem.w.span_bytes // problem.dtype.itemsize
        if (
            max(*map(abs, indices), weights, count, self._source.shape[1], problem.result.shape[1])
            >= _MAX_INDEX
        ):
            raise UnsupportedError("an extent or a stride is too large for 32 bits")
        return _LAYOUTS[self.rank].pack(
            *source,
            *self._weights,
            *target,
            *side,
            self._group_stride,
            bias.strides[0] if bias else 0,
            *self._axes,
            *_divisor(self.inputs),
            *_divisor(self.outputs),
            *_divisor(problem.groups),
            *_divisor(cuts[0]),
            *_divisor(cuts[1]),
            self.positions,
            self.terms,
            0 if bias is None else 1 + (bias.dtype is not problem.dtype),
            side_input is not None,
            _ACTIVATIONS[epilogue.activation],
            self._has_quads(problem.result, target) and (not side_input or self._has_quads(side_input, side)),
            *epilogue.all_scalars,
        )
