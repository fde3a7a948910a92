"""Wraps a kernel in layout conversions, for arrays with other strides than it was selected for."""

from __future__ import annotations

from dataclasses import replace

from convengine.errors import ArgumentError, CaptureError
from convengine.ir.problem import Problem
from convengine.planning.offers import scratch_bytes
from convengine.planning.program import Program
from convengine.plugin_api.kernel import Kernel
from convengine.rewrites.compose import compose
from convengine.rewrites.lowering import Lowering

_SPARSE_SPAN_BYTES = 16 * 2**20
_SPARSE_RATIO = 16


def compacted(problem: Problem) -> Problem:
    """The problem with a dense tensor in place of each small view of a much larger array.

    Tuning would otherwise have to allocate the view's whole span.
    """
    sparse = {
        role: spec.dense()
        for role, spec in problem.tensors.items()
        if not spec.layout
        and spec.span_bytes > max(_SPARSE_SPAN_BYTES, _SPARSE_RATIO * spec.size * spec.dtype.itemsize)
    }
    return problem.with_tensors(sparse) if sparse else problem


def with_layout_conversions(program: Program, problem: Problem, limit_bytes: int, stream: int) -> Kernel:
    """The program's kernel for `problem`, which may differ from its own in strides and alignment."""
    given = problem.tensors
    copies = {
        role: spec
        for role, spec in program.problem.tensors.items()
        if given[role].strides != spec.strides or given[role].alignment < spec.alignment
    }
    if not copies:
        return program.built.kernel
    role, spec = next(iter(copies.items()))
    mismatch = (
        f"{role} has strides {given[role].strides} and alignment {given[role].alignment}; "
        f"expected the planned {spec.strides} and {spec.alignment}"
    )
    if not all(spec.is_nested for spec in copies.values()):
        raise ArgumentError(mismatch)
    lowering = Lowering(replace(problem, prepacked=program.problem.prepacked))
    lowering.compute_on_copies(copies)
    with program.runtime.activate():
        if program.runtime.is_capturing(stream):
            raise CaptureError(f"{mismatch}. Warm up first: make the same call once before the capture")
        kernel = compose(lowering, {lowering.inner_problems[0]: program.built.kernel}, program.runtime)
    if scratch_bytes(kernel.workspace_bytes) > limit_bytes:
        raise ArgumentError(f"{mismatch}, since a copy would not fit in workspace_limit")
    return kernel
