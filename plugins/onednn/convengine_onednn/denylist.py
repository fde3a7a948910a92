"""Kernels that are not even tried, because they crash or stall the process, or are known to be wrong."""

from __future__ import annotations

import math
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from convengine.backend import Axis, DType, Kind, Problem


class Denial(NamedTuple):
    """A rule that excludes some implementations from some problems, with the reason."""

    implementations: str  # A pattern of their names.
    applies: Callable[[Problem], bool]
    reason: str


def _may_meet_only_padding(axis: Axis) -> bool:
    """Whether a window can lie wholly in padding, or have the whole tensor between two dilated taps."""
    return max(axis.before, axis.overhang) >= axis.window or (axis.taps > 1 and axis.dilation > axis.wide)


def _has_rare_taps(axis: Axis) -> bool:
    return axis.window > axis.wide or not all(axis.meeting(tap)[0] for tap in range(axis.taps))


def _strided_gradient_with_tail(lanes: int) -> Callable[[Problem], bool]:
    return lambda p: p.kind.result == "w" and max(p.stride) > 1 and p.wide.shape[1] % lanes != 0


def _may_saturate(problem: Problem) -> bool:
    """Without VNNI, oneDNN sums pairs of products in 16 bits. For an int8 x it halves the weights instead."""
    return problem.encodings is not None and (problem.encodings.w_bits > 7 or problem.dtype is DType.INT8)


def _has_bare_results(problem: Problem) -> bool:
    """Whether a deconv of integers has results that lie between its windows, or past the last."""
    is_integer_deconv = problem.encodings is not None and problem.kind is Kind.DECONV
    return is_integer_deconv and any(axis.overhang < 0 or axis.stride > axis.window for axis in problem.axes)


_SATURATION = "without VNNI its sums saturate, unless x is uint8 and prepacked weights lie from -64 to 64"
_OVERRUN = "its strided 1x1 filter gradient overruns its scratch unless the channels fill whole vectors"

DENIALS = (
    Denial("*:sse41", lambda p: True, "its SSE kernels crash on operands that are not aligned to 16 bytes"),
    Denial("*_1x1:avx2", _strided_gradient_with_tail(8), _OVERRUN),
    Denial("*_1x1:avx512*", _strided_gradient_with_tail(16), _OVERRUN),
    *(Denial(names, _may_saturate, _SATURATION) for names in ("*:avx2", "*:avx512_core", "*gemm*:jit")),
    Denial(
        "jit_1x1:*amx",
        lambda p: p.encodings is not None,
        "its 1x1 kernel for AMX writes outside its buffers on integers",
    ),
    Denial(
        "jit:*amx",
        lambda p: p.encodings is not None,
        "its older kernel for AMX pads integers wrongly, and can crash if the filter is dilated",
    ),
    Denial(
        "*brgconv:*",
        lambda p: p.encodings is not None and p.axes[-1].window > 4,
        "its kernels for integers get the zero point wrong in the padding of a wide filter",
    ),
    Denial(
        "jit_*int8:*",
        lambda p: max(p.dilation) > 1,
        "its older kernels for integers get the padding of a dilated filter wrong",
    ),
    *(
        Denial(names, _has_bare_results, "its older deconvs of integers are wrong where no tap reaches")
        for names in ("jit_deconvolution:*", "jit_*int8:*")
    ),
    Denial(
        "*brdgmm_dw:avx2*",
        lambda p: p.epilogue.side_input_scale != 1,
        "its AVX2 depthwise kernel scales a side input with an AVX-512 instruction",
    ),
    Denial(
        "*avx512*",
        lambda p: p.kind.result == "w" and p.dtype.itemsize == 2 and any(map(_has_rare_taps, p.axes)),
        "its 16-bit filter gradients leave taps unwritten that meet little but padding",
    ),
    Denial(
        "jit_bf16:avx512*",
        lambda p: p.kind.result == "w" and p.axes[-1].stride > p.axes[-1].wide,
        "its bfloat16 filter gradient leaves channels unwritten if the stride is longer than a row",
    ),
    Denial(
        "*brgconv_strided*",
        lambda p: any(axis.stride > 32 or axis.taps > 64 for axis in p.axes),
        "its strided kernels can take minutes to generate for a long stride or filter",
    ),
    Denial(
        "jit:avx2",
        lambda p: p.kind.result == "w" and p.axes[-1].narrow * math.prod(p.w.shape[2:]) > 2**18,
        "its AVX2 filter gradient unrolls a whole row, which for a long one makes gigabytes of code",
    ),
    Denial(
        "*",
        lambda p: any(map(_may_meet_only_padding, p.axes)),
        "its kernels can crash where a position of the filter covers only padding",
    ),
)


def reason_to_deny(problem: Problem, implementation: str) -> str:
    """The reason why an implementation must not run the problem, or "" if it may."""
    matching = (d for d in DENIALS if fnmatchcase(implementation, d.implementations) and d.applies(problem))
    return next((denial.reason for denial in matching), "")
