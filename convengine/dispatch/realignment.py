"""Inputs at an address that is no multiple of their elements' size, such as weights mapped from a file.

No kernel may read those, so their bytes are copied first.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from convengine.ir.problem import Problem
from convengine.ir.tensor import MAX_ALIGNMENT, TensorSpec, align_scratch
from convengine.plugin_api.kernel import Kernel, Operands
from convengine.runtimes import Runtime


def realigned_bytes(spec: TensorSpec) -> int:
    """The room that `realign` needs."""
    return align_scratch(spec.span_bytes + MAX_ALIGNMENT)


def realign(spec: TensorSpec, address: int, room: int, runtime: Runtime, stream: int) -> int:
    """Copies a tensor into the aligned memory at `room`, with its strides. Returns the copy's address."""
    low = spec.bounds[0]
    start = room + low % MAX_ALIGNMENT
    runtime.copy(start, address + low, spec.span_bytes, stream)
    return start - low


def realigning(kernel: Kernel, problem: Problem, roles: Sequence[str], runtime: Runtime) -> Kernel:
    """The kernel, run on copies of the inputs in those roles, which follow its own workspace."""
    if not roles:
        return kernel
    copies, nbytes = [], align_scratch(kernel.workspace_bytes)
    for role in roles:
        spec = problem.tensors[role]
        copies.append((Operands._fields.index(role), spec, nbytes))
        nbytes += realigned_bytes(spec)

    def run(operands: Operands, workspace: int, stream: int) -> None:
        addresses = list(operands)
        for index, spec, offset in copies:
            addresses[index] = realign(spec, addresses[index], workspace + offset, runtime, stream)
        kernel.run(Operands(*addresses), workspace, stream)

    return replace(kernel, run=run, workspace_bytes=nbytes)
