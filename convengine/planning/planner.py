"""Keeps each problem's Program, and replaces it when it fails or a better one has been tuned."""

from __future__ import annotations

import contextlib
import functools
import glob
import logging
import math
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace

from convengine._support.interrupts import keeping_interrupts
from convengine.config import Config
from convengine.errors import (
    AllocatorError,
    ArgumentError,
    CaptureError,
    ConfigError,
    OutOfMemoryError,
    UnsupportedError,
)
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem
from convengine.ir.tensor import DType
from convengine.planning.keys import unscaled_line
from convengine.planning.offers import Built
from convengine.planning.phase import Phase
from convengine.planning.policy import Policy
from convengine.planning.profiler import DeviceContext
from convengine.planning.program import CALLS_BEFORE_TUNING, Origin, Program, Status
from convengine.planning.records import Choice
from convengine.planning.registry import Registry
from convengine.planning.search import History, Search
from convengine.planning.selector import Selector, rank
from convengine.planning.slices import Job
from convengine.planning.stats import Counters
from convengine.planning.stats import Stats as Stats  # Released pickles name it here.
from convengine.planning.timing import Stopwatch
from convengine.rewrites.compose import compose
from convengine.rewrites.dequantize import requantize
from convengine.rewrites.lowering import Lowering
from convengine.runtimes import Runtime
from convengine.selection.tuner import Steps

log = logging.getLogger("convengine")

_RUN_BEFORE_RETUNING_S = 30.0  # A kernel that won on noisy timings is challenged once it has run this long.
_COUNTERS = {
    Origin.TUNED: "tunings",
    Origin.RETUNED: "retunings",
    Origin.RECALLED: "recalls",
    Origin.BORROWED: "borrowings",
    Origin.RANKED: "rankings",
}


class Planner:
    """Gives each problem its Program.

    `ahead` is for tuning ahead of time. `direct` allows only direct sums, unless a problem is pinned. The
    planner of an engine's variant shares the counters and the phase of its `parent`.
    """

    def __init__(
        self,
        config: Config,
        registry: Registry,
        ahead: bool = False,
        direct: bool = False,
        parent: Planner | None = None,
    ) -> None:
        self.counters: Counters = parent.counters if parent else Counters()
        self.phase: Phase = parent.phase if parent else Phase()
        self._registry = registry
        self._selector = Selector(config, self.phase, ahead)
        self.selections = self._selector.selections
        self._programs: weakref.WeakValueDictionary[tuple[Problem, Runtime], Program]
        self._programs = weakref.WeakValueDictionary()
        self._policy = Policy(
            config.backends and tuple(backend.name for backend in registry.allowed),
            config.precision,
            config.deterministic,
            config.workspace_limit,
            config.exclude,
            direct=direct,
        )
        self._pins = {_pinned_line(line): name for line, name in config.pin.items()}
        self._failed: dict[Problem, tuple[str, ...]] = {}
        self._squeezed: dict[Problem, int] = {}
        self._history = History()

    def program(self, problem: Problem, context: DeviceContext, settle: bool = False) -> Program:
        """Selects and builds the problem's kernel, or returns the Program that it already has.

        `settle` asks for a selection of the problem's own, in place of an interim one.
        """
        earlier = self._programs.get((problem, context.runtime))
        if earlier and (self.is_settled(earlier) if settle else self.may_serve(earlier, context.stream)):
            return earlier
        if context.runtime.is_capturing(context.stream):
            raise CaptureError(
                f"{problem} is new to this engine, and cannot be prepared while a CUDA graph is being "
                "captured. Warm up first: make the same call once before the capture"
            )
        settle = settle or bool(earlier or self.phase.warm_ups)
        start = time.perf_counter()
        with keeping_interrupts():
            program = (
                _trivial(problem, context.runtime)
                if problem.is_empty
                else self._plan(problem, context, settle)
            )
        elapsed_s = time.perf_counter() - start
        if program.origin in (Origin.TUNED, Origin.RETUNED):
            self.counters.add(tuning_s=elapsed_s)
            for watcher in self.phase.watchers.copy():
                watcher(problem)
        self._adopt(program, earlier, elapsed_s)
        return program

    def is_settled(self, program: Program) -> bool:
        """Whether calls may take the program without telling the planner."""
        return program.status is Status.SETTLED and not (program.is_stand_in and self._selector.tunes)

    def may_serve(self, program: Program, stream: int) -> bool:
        """Whether the program may take one more call on `stream`. Nothing is replaced during a capture."""
        if program.status is Status.DUE or (program.is_stand_in and self.phase.warm_ups):
            return program.status is not Status.FAILED and program.runtime.is_capturing(stream)
        return program.status is not Status.FAILED

    def count_call(self, program: Program, context: Callable[[], DeviceContext]) -> None:
        """Counts a call that the program is about to serve, and tunes for a moment if it is time to."""
        program.count_call()
        recurs, slicer = program.status is Status.RECURRING, self.phase.slicer
        if not slicer.is_ready(has_work=recurs):
            return
        own = context()
        with own.runtime.activate(), keeping_interrupts():
            if not own.runtime.is_capturing(own.stream):
                slicer.advance(own, functools.partial(self._job, program, own) if recurs else None)

    def retire(self, program: Program) -> None:
        """Keeps a kernel that has failed out of its problem's later selections."""
        problem, label = program.problem, glob.escape(program.built.choice.leaf.label)
        self._failed[problem] = (*self._failed.get(problem, ()), label)
        self._withdraw(program)
        self.counters.add(failures=1)

    def may_halve_workspace(self, program: Program) -> bool:
        """Whether another kernel with less scratch may take the program's place."""
        return not self._policy.deterministic and program.built.kernel.workspace_bytes > 0

    def halve_workspace(self, program: Program) -> None:
        """Withdraws a program whose scratch could not be allocated, and limits the next to half as much."""
        self._squeezed[program.problem] = program.built.kernel.workspace_bytes // 2
        self._withdraw(program)

    def close(self) -> None:
        """Stores what could not be stored before, and forgets the selections."""
        self.phase.slicer.cancel()
        self._selector.close()

    def _withdraw(self, program: Program) -> None:
        self._programs.pop((program.problem, program.runtime), None)
        program.fail()

    def _adopt(self, program: Program, earlier: Program | None, elapsed_s: float) -> None:
        """Makes a new program its problem's own, and decides when it is looked at again."""
        selection = program.selection
        if selection and not program.is_stand_in and program.origin is not Origin.BORROWED:
            # A doubtful choice gets another chance, ever more rarely in case the pressure is there to stay.
            program.retries = earlier.retries + 1 if earlier and earlier.origin is not Origin.BORROWED else 0
            if selection.provisional:
                program.replace_at_call(CALLS_BEFORE_TUNING * 4**program.retries)
            elif selection.noisy and self._selector.tunes_any_time:
                calls = math.ceil(_RUN_BEFORE_RETUNING_S / max(selection.time_s, 1e-6))
                program.doubt_after(calls * 4**program.retries)
        if program.origin in _COUNTERS:
            self.counters.add(**{_COUNTERS[program.origin]: 1})
        if log.isEnabledFor(logging.INFO):
            name = program.built.choice.name
            log.info("%s: %s, %s in %.3f s", program.problem, name, program.origin, elapsed_s)
        self._programs[program.problem, program.runtime] = program
        if earlier:
            earlier.give_way(program)

    def _search(self, problem: Problem, context: DeviceContext) -> Search:
        """The search for the problem's kernel, under the config's policy, its pin and its past failures."""
        policy = self._policy
        if self._pins and (pin := self._pins.get(unscaled_line(problem))):
            policy = replace(policy, pin=pin, direct=False)
        if self._failed and problem in self._failed:
            policy = replace(policy, exclude=policy.exclude + self._failed[problem])
        return Search(problem, self._registry.available(problem.device), policy, context, self._history)

    def _plan(self, problem: Problem, context: DeviceContext, settle: bool) -> Program:
        search = self._search(problem, context)
        if self._squeezed and (limit := self._squeezed.pop(problem, None)) is not None:
            try:
                return rank(search.under(replace(search.policy, workspace_limit=limit)), provisional=True)
            except UnsupportedError as error:
                raise OutOfMemoryError(f"scratch cannot be allocated, and with less {error}") from error
        if self._failed and problem in self._failed:
            return self._selector.select(search, settle=True) if self._selector.tunes else rank(search)
        return self._selector.select(search, settle)

    def _job(self, program: Program, context: DeviceContext) -> Job:
        """The tuning of a stand-in's problem, in slices. If it fails, the stand-in serves on."""
        problem = program.problem
        stopwatch = Stopwatch(problem, context, self._selector.store)

        def steps() -> Steps[None]:
            if program.status is not Status.RECURRING:
                return
            program.retries += 1
            program.replace_at_call(CALLS_BEFORE_TUNING * 4**program.retries)
            try:
                search = self._search(problem, context)
                successor = yield from self._selector.tuning(program, search, stopwatch)
            except (UnsupportedError, AllocatorError, MemoryError) as error:
                log.info("%s cannot be tuned now: %s", problem, error)
                return
            if successor and self._programs.get((problem, program.runtime)) is program:
                self._adopt(successor, program, stopwatch.elapsed_s)

        @contextlib.contextmanager
        def guard() -> Iterator[bool]:
            start = time.perf_counter()
            with stopwatch.running(waits=False) as alone:
                yield alone
            self.counters.add(tuning_s=time.perf_counter() - start)

        return Job(context, steps(), guard)


def _pinned_line(line: str) -> str:
    try:
        # On a GPU, since only there does a problem's line keep its alignment.
        return unscaled_line(parse_problem(line, "cuda"))
    except (ArgumentError, TypeError) as error:
        raise ConfigError(f"pin: {error}") from error


def _trivial(problem: Problem, runtime: Runtime) -> Program:
    """The program of an empty problem, whose sums are all zero, so that only the epilogue is left to do."""
    lowering = Lowering(problem)
    operands = lowering.operands
    if problem.result.size and problem.encodings:
        lowering.transform(zeros := lowering.temporary(problem.y.dense(dtype=DType.FLOAT32)), None)
        requantize(lowering, zeros)
    elif problem.result.size:
        lowering.transform(operands[problem.kind.result], None, problem.epilogue, operands.get("side_input"))
    built = Built(Choice(candidate="empty"), compose(lowering, {}, runtime))
    return Program(problem, runtime, built, Origin.TRIVIAL)
