"""A graph's tasks with their kernels, as one list of steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convengine.dispatch.packed import PackedForm, PackedWeights
from convengine.errors import BackendError, DeviceError
from convengine.executor import StepList, chain
from convengine.graph.schedule import Task
from convengine.graph.tensors import Tensor
from convengine.ir.problem import Problem
from convengine.ir.roles import PACKED, WORKSPACE
from convengine.planning.program import Program, Status
from convengine.planning.registry import describe_error
from convengine.runtimes import Runtime
from convengine.runtimes.graph_steps import workspace_bytes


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
    form: PackedForm | None = None  # It keeps the packed weights alive.

    def blaming(self, action: Callable[[], object]) -> None:
        """Does something with the kernel. An error that another kernel may avoid becomes a KernelFailure."""
        try:
            action()
        except Exception as error:
            if self.program is None or isinstance(error, DeviceError | MemoryError):
                raise
            raise KernelFailure(self.program, error) from error


def bind_step(task: Task, runtime: Runtime, scratch_offset: int) -> Bound:
    """A task that is no convolution, with the runtime's kernel. All kernels share one scratch."""
    assert not isinstance(task.work, Problem)
    steps = chain(runtime.build(task.work)).on(_addresses(task, scratch_offset))
    return Bound(task, steps, workspace_bytes(task.work))


def bind_convolution(
    task: Task, program: Program, weights_of: Callable[[Tensor], PackedWeights], scratch_offset: int
) -> Bound:
    """A convolution with its program's kernel, for which its weights are packed now."""
    kernel, addresses = program.built.kernel, _addresses(task, scratch_offset)
    if (packing := kernel.packing) and (form := PackedForm.of(packing)):
        try:
            addresses[PACKED] = None, weights_of(task.tensors["w"])._packed(packing, form, program.runtime, 0)
        except (DeviceError, MemoryError):
            raise
        except Exception as error:
            raise KernelFailure(program, error) from error
    return Bound(
        task, chain(kernel.run).on(addresses), kernel.workspace_bytes, program, PackedForm.of(packing)
    )


def _addresses(task: Task, scratch_offset: int) -> dict[str, tuple[str | int | None, int]]:
    return {role: each.address for role, each in task.tensors.items()} | {
        WORKSPACE: (WORKSPACE, scratch_offset)
    }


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
