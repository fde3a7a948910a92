"""What is known of the speed of oneDNN's kernels without timing them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from convengine.backend import Candidate, DType, Problem
from convengine_onednn.descriptors import ANY
from convengine_onednn.library import ISA_AMX, ISA_AVX512_BF16

_BF16_SPEED, _AMX_SPEED = 1.5, 4.0  # Of its bfloat16 kernels in practice, over the peak in float32.
_LANES = 16
_VECTOR_BITS = {"avx512": 512, "avx10": 512, "avx2": 256, "sse41": 128}


def estimated_cost(problem: Problem, isa: int) -> float:
    """The time of its best kernel over that of a direct sum in float32 at the processor's peak.

    It is finite only with instructions for 16-bit products. In float32 oneDNN is at best level with kernels
    that need no code generated for each shape.
    """
    if problem.dtype is not DType.BFLOAT16 or isa & ISA_AVX512_BF16 != ISA_AVX512_BF16:
        return math.inf
    speed = _AMX_SPEED if isa & ISA_AMX == ISA_AMX else _BF16_SPEED
    return math.prod(-(-count // _LANES) * _LANES / count for count in _channels(problem)) / speed


def is_outdone(problem: Problem, candidate: Candidate, others: Sequence[Candidate]) -> bool:
    """Whether one of `others` does the same with wider vectors or fewer copies, and so should win by far."""
    layout, bits = candidate.params["layout"], _vector_bits(candidate)
    is_depthwise = _channels(problem) == (1, 1)
    fills_vectors = (problem.groups if is_depthwise else min(_channels(problem))) >= _LANES
    if (
        bits
        and fills_vectors
        and any(o.params == candidate.params and _vector_bits(o) > bits for o in others)
    ):
        return True
    # On the caller's own layout, a batch-reduce kernel beats those that copy the activations, whole or by
    # im2col, and a depthwise kernel beats general ones.
    own = [other.name for other in others if {other.params["layout"]} == {problem.x.layout, problem.y.layout}]
    is_im2col = "gemm:" in candidate.name and math.prod(problem.w.shape[2:]) > 1
    if fills_vectors and any("brg" in name for name in own) and (layout == ANY or is_im2col):
        return True
    if (
        fills_vectors
        and "_dw" not in candidate.name
        and any("_dw" in name for name in own)
        and problem.kind.result != "w"
    ):
        return True
    # If the activations must be copied anyway, they may as well get the kernel's favourite layout.
    better = {ANY, *map(str, {problem.x.layout} & {problem.y.layout})}
    return layout not in (ANY, problem.x.layout, problem.y.layout) and any(
        other.name == candidate.name and other.params["layout"] in better for other in others
    )


def _channels(problem: Problem) -> tuple[int, int]:
    """A group's narrow and wide channels."""
    return problem.w.shape[0] // problem.groups, problem.w.shape[1]


def _vector_bits(candidate: Candidate) -> int:
    """The width of the vectors that the implementation's name tells of, or 0."""
    return next((bits for name, bits in _VECTOR_BITS.items() if name in candidate.name), 0)
