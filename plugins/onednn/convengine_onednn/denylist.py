"""Kernels that must not even be tried, because they crash the process, hang it or corrupt its memory."""

from __future__ import annotations

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from convengine.backend import Problem


class Denial(NamedTuple):
    implementations: str  # A pattern of their names.
    applies: Callable[[Problem], bool]
    reason: str


DENIALS = (
    Denial("*:sse41", lambda p: True, "its SSE kernels crash on operands that are not aligned to 16 bytes"),
    Denial(
        "*jit_1x1:avx2",
        lambda p: p.kind.result == "w" and max(p.stride) > 1 and p.wide.shape[1] % 8 != 0,
        "its strided filter gradient overruns its scratch unless the channels fill whole vectors",
    ),
    Denial(
        "*brdgmm_dw:avx2*",
        lambda p: p.epilogue.side_input_scale != 1,
        "its AVX2 depthwise kernel scales a side input with an AVX-512 instruction",
    ),
    Denial(
        "*",
        lambda p: any(max(a.before, a.overhang) >= a.window for a in p.axes),
        "its kernels can crash where a place of the filter lies wholly in the padding",
    ),
)


def reason_to_deny(problem: Problem, implementation: str) -> str:
    """Empty if the implementation may run."""
    matching = (d for d in DENIALS if fnmatchcase(implementation, d.implementations) and d.applies(problem))
    return next((denial.reason for denial in matching), "")
