"""Keeps one size of a graph supplied with the kernels that its engine has chosen."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence

from convengine.arrays import ArrayAdapter
from convengine.dispatch.workspace import device_context
from convengine.engine import Engine
from convengine.errors import ConvEngineWarning
from convengine.graph.arena import plan_arena
from convengine.graph.executable import Bound, Executable, KernelFailure, bind_convolution, bind_step
from convengine.graph.schedule import Task
from convengine.ir.problem import Problem
from convengine.planning.profiler import DeviceContext
from convengine.runtimes import Runtime


class Linker:
    """Makes the Executable of some tasks, and another whenever one of its kernels is replaced.

    `settle` asks for kernels that are tuned for this size, and none that are borrowed.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        engine: Engine,
        runtime: Runtime,
        adapter: ArrayAdapter,
        stream: int,
        settle: bool,
    ) -> None:
        self.runtime = runtime
        self._tasks, self._settle = tasks, settle
        self._planner = engine._planner
        self._context = functools.partial(device_context, runtime, adapter, engine._allocator)
        self._arena = plan_arena(tasks)
        runtime.require_free(self._arena.tensor_bytes)
        self.executable = self._link([None] * len(tasks), stream)

    def next_call(self, stream: int) -> Executable:
        """Counts a call, which may tune for a moment, and returns what is to serve it."""
        executable, planner = self.executable, self._planner
        if not all(planner.may_serve(program, stream) for program in executable.interim):
            executable = self.executable = self._link(executable.bound, stream)
        for program in executable.interim:
            planner.count_call(program, lambda: self._context(stream))
        return executable

    def replace(self, failure: KernelFailure, stream: int) -> None:
        """Has another kernel take the place of one that has raised."""
        self._retire(failure)
        self.executable = self._link(self.executable.bound, stream)

    def _retire(self, failure: KernelFailure) -> None:
        self._planner.retire(failure.program)
        warnings.warn(f"{failure}. Another candidate takes its place", ConvEngineWarning, stacklevel=2)

    def _link(self, earlier: Sequence[Bound | None], stream: int) -> Executable:
        context = self._context(stream)
        with self.runtime.activate():
            bound = [
                old
                if old and not (old.program and not self._planner.may_serve(old.program, stream))
                else self._bind(index, context)
                for index, old in enumerate(earlier)
            ]
        self._settle = False
        return Executable(bound, self._arena.tensor_bytes)

    def _bind(self, index: int, context: DeviceContext) -> Bound:
        task, scratch_offset = self._tasks[index], functools.partial(self._arena.scratch_offset, index)
        if not isinstance(task.work, Problem):
            return bind_step(task, self.runtime, scratch_offset)
        while True:
            tunings = self._planner.counters["tunings"]
            program = self._planner.program(task.work, context, self._settle)
            # A call that has waited for one layer's tuning is a warm-up, so the later layers borrow nothing.
            self._settle |= self._planner.counters["tunings"] > tunings
            try:
                return bind_convolution(task, program, scratch_offset)
            except KernelFailure as failure:
                self._retire(failure)
