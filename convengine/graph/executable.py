"""A graph's tasks with their kernels, as one list of steps."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convengine.errors import BackendError, DeviceError
from convengine.executor import Address, StepList, chain
from convengine.graph.schedule import Task
from convengine.ir.problem import Problem
from convengine.ir.roles import WORKSPACE
from convengine.planning.program import Program, Status
from convengine.planning.registry import describe_error
from convengine.runtimes import Runtime


class KernelFailure(BackendError):
    """The kernel of a convolution raised."""

    def __init__(self, program: Program, error: Exception) -> None:
        super().__init__(f"{program.built.choice.name} raised {describe_error(error)}, on {program.problem}")
        self.program = program


class Bound(NamedTuple):
    """A task with its kernel, on the addresses of its tensors."""

    task: Task
    steps: StepList
    workspace_bytes: int
    program: Program | None = None
    copies: object = None  # Of the weights, which it keeps alive.


@contextlib.contextmanager
def blaming(program: Program | None) -> Iterator[None]:
    """Turns an error that another kernel may avoid into a KernelFailure."""
    try:
        yield
    except Exception as error:
        if program is None or isinstance(error, DeviceError | MemoryError):
            raise
        raise KernelFailure(program, error) from error


def bind_step(task: Task, runtime: Runtime, scratch_offset: int) -> Bound:
    """A task that is no convolution, with the runtime's kernel. All kernels share one scratch."""
    assert not isinstance(task.work, Problem)
    steps = chain(runtime.build(task.work)).on(_addresses(task, scratch_offset))
    return Bound(task, steps, runtime.workspace_bytes(task.work))


def bind_convolution(task: Task, program: Program, scratch_offset: int) -> Bound:
    """A convolution with its program's kernel, for which its weights are packed now."""
    assert task.weights
    kernel, addresses = program.built.kernel, _addresses(task, scratch_offset)
    with blaming(program):
        copies = task.weights.for_kernel(kernel, program.runtime)
    addresses |= {role: (None, copy.address) for role, copy in copies.items()}
    return Bound(task, chain(kernel.run).on(addresses), kernel.workspace_bytes, program, copies)


def _addresses(task: Task, scratch_offset: int) -> dict[str, Address]:
    addresses = {role: each.address for role, each in task.tensors.items()}
    return addresses | {WORKSPACE: (WORKSPACE, scratch_offset)}


class Executable:
    """All of a graph's kernels for one size. It never changes, so any number of threads may run it."""

    def __init__(self, bound: Sequence[Bound], tensor_bytes: int) -> None:
        self.bound = bound
        self.steps = chain(*(each.steps for each in bound))
        self.arena_bytes = tensor_bytes + max((each.workspace_bytes for each in bound), default=0)
        self.programs = [each.program for each in bound if each.program]
        # Those that may be replaced, and so have their calls counted.
        self.interim = [
            p for p in self.programs if p.status is not Status.SETTLED or p.is_stand_in or p.countdown
        ]
