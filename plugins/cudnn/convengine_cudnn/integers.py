"""A quantized problem as cuDNN's convolution of int8 into int32, between the kernels of integers.cu."""

from __future__ import annotations

import struct
from dataclasses import replace

from convengine.backend import (
    DType,
    Epilogue,
    Gpu,
    Kernel,
    Kind,
    Layout,
    Problem,
    Source,
    UnsupportedError,
    align_scratch,
    chain,
    encoding_macros,
    packed_encodings,
)

_PIECE = 16  # The channels that cuDNN's tensor cores take together.
_THREADS = 256
_MAX_SIZE = 2**31
_ROLES = "x", "w", "y", "bias", "w_scale", "side_input", "workspace"
_pack = struct.Struct("3q11I2f4x").pack


def sums_problem(problem: Problem) -> Problem:
    """What cuDNN computes. It has no padding, and its y is int32, for which float32 stands."""
    if problem.kind is not Kind.CONV or len(problem.axes) != 2:
        raise UnsupportedError("cuDNN's int8 is for conv on 2 spatial axes")
    if problem.w.shape[1] % _PIECE or problem.w.shape[0] // problem.groups % _PIECE:
        raise UnsupportedError(f"cuDNN's int8 needs a multiple of {_PIECE} channels")
    for role, spec in problem.tensors.items():
        if len(spec.shape) > 1 and spec != spec.dense(Layout.CHANNELS_LAST).canonical():
            raise UnsupportedError(f"cuDNN's int8 needs {role} dense, aligned and channels-last")
    shape = *problem.x.shape[:2], *(axis.reach for axis in problem.axes)
    x = problem.x.dense(Layout.CHANNELS_LAST, shape=shape, dtype=DType.INT8).canonical()
    y = problem.y.dense(Layout.CHANNELS_LAST, dtype=DType.FLOAT32).canonical()
    if max(spec.size for spec in (x, y, problem.x, problem.w)) >= _MAX_SIZE:
        raise UnsupportedError("a tensor is too large for 32 bits")
    return replace(problem, x=x, y=y, padding=((0, 0),) * 2, epilogue=Epilogue(), encodings=None)


def source_for(problem: Problem) -> Source:
    """That of integers.cu, which depends on no extent."""
    epilogue = problem.epilogue
    return Source.of(
        __package__,
        "integers.cu",
        ELEMENT=problem.dtype,
        HAS_BIAS=bool(epilogue.bias),
        HAS_SIDE=bool(epilogue.side_input),
        ACTIVATION=epilogue.activation or "none",
        **encoding_macros(problem),
    )


def requantized(problem: Problem, convolution: Kernel, gpu: Gpu) -> Kernel:
    """The kernel of a quantized problem, from that of its `sums_problem`."""
    inner, epilogue, (down, across) = sums_problem(problem), problem.epilogue, problem.axes
    channels, shifted_count, result_count = problem.y.shape[1], inner.x.size // _PIECE, inner.y.size // 4
    sums_offset = align_scratch(inner.x.span_bytes)
    totals_offset = sums_offset + align_scratch(inner.y.span_bytes)
    scratch_offset = totals_offset + align_scratch(4 * channels)
    arguments = _pack(
        sums_offset,
        totals_offset,
        epilogue.bias.strides[0] if epilogue.bias else 0,
        problem.x.shape[1] // _PIECE,
        *(down.wide, across.wide, down.reach, across.reach, down.before, across.before),
        problem.terms // _PIECE,
        channels,
        shifted_count,
        result_count,
        epilogue.alpha,
        epilogue.beta,
    ) + packed_encodings(problem)
    source = source_for(problem)
    shift, total, finish = (
        gpu.load(source, name, threads).launcher(-(-count // threads)).bind(_ROLES, arguments)
        for name, threads, count in (
            ("shift", _THREADS, shifted_count),
            ("total", 32, 32 * channels),
            ("finish", _THREADS, result_count),
        )
    )
    offsets = {"x": 0, "y": sums_offset, "workspace": scratch_offset}
    addresses = {role: ("workspace", offset) for role, offset in offsets.items()} | {"w": ("w", 0)}
    convolve = chain(convolution.run).on(addresses)
    return Kernel(chain(shift, total, convolve, finish), scratch_offset + convolution.workspace_bytes)
