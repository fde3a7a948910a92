"""A graph's tasks with their kernels, as one list of steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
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
    scratch_end: int  # In the arena.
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


def bind_step(task: Task, runtime: Runtime, scratch_offset: Callable[[int], int]) -> Bound:
    """A task that is no convolution, with the runtime's kernel. `scratch_offset` finds it room."""
    assert not isinstance(task.work, Problem)
    offset = scratch_offset(nbytes := runtime.workspace_bytes(task.work))
    return Bound(task, chain(runtime.build(task.work)).on(_addresses(task, offset)), offset + nbytes)


def bind_convolution(task: Task, program: Program, scratch_offset: Callable[[int], int]) -> Bound:
    """A convolution with its program's kernel, for which its weights are packed now."""
    assert task.weights
    kernel = program.built.kernel
    addresses = _addresses(task, offset := scratch_offset(kernel.workspace_bytes))
    with blaming(program):
        copies = task.weights.for_kernel(kernel, program.runtime)
    addresses |= {role: (None, copy.address) for role, copy in copies.items()}
    return Bound(task, chain(kernel.run).on(addresses), offset + kernel.workspace_bytes, program, copies)


def _addresses(task: Task, scratch_offset: int) -> dict[str, Address]:
    addresses = {role: each.address for role, each in task.tensors.items()}
    return addresses | {WORKSPACE: (WORKSPACE, scratch_offset)}


class Executable:
    """All of a graph's kernels for one size. It never changes, so any number of threads may run it."""

    def __init__(self, bound: Sequence[Bound], tensor_bytes: int) -> None:
        self.bound = bound
        self.steps = chain(*(each.steps for each in bound))
        self.arena_bytes = max([tensor_bytes, *(each.scratch_end for each in bound)])
        self.programs = [each.program for each in bound if each.program]
        # Those that may be replaced, and so have their calls counted.
        self.interim = [
            p for p in self.programs if p.status is not Status.SETTLED or p.is_stand_in or p.countdown
        ]
