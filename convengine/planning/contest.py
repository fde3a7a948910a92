"""Builds, checks and times the candidates for one problem."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from convengine._support.interrupts import raise_if_interrupted
from convengine.errors import DeviceError, UnsupportedError
from convengine.ir.problem import Problem
from convengine.planning.budget import BudgetClock
from convengine.planning.errands import Errands
from convengine.planning.offers import (
    Built,
    Offer,
    OverLimit,
    Scope,
    listed,
    scratch_bytes,
)
from convengine.planning.profiler import DeviceContext, Profiler, WrongResult
from convengine.planning.records import Outcome, Trial, flatten
from convengine.planning.registry import describe_error
from convengine.planning.schedule import Mode, Schedule
from convengine.plugin_api.kernel import Backend
from convengine.selection import Race
from convengine.selection.tuner import Steps, calls_in_a_sample

NO_INNER_KERNEL = "nothing computes its inner problem"

_LARGE_BYTES = 2**31  # Past this, backends may decline a tensor whose pieces they would take.
_COPIES_SHARE = 0.7  # A rewrite whose copies take more of the best time than this cannot win.
_LACKED_MEMORY = (Outcome.OVER_LIMIT, Outcome.OUT_OF_MEMORY)


@dataclass
class TuningSession:
    """What the contests for one caller's problem, inner ones included, have in common."""

    context: DeviceContext
    mode: Mode
    clock: BudgetClock = field(default_factory=lambda: BudgetClock(set()))
    is_sliced: bool = False  # Its steps are spread over the calls of a model that is serving.
    short_of_memory: bool = False
    unchecked: bool = False  # Some contest had no memory for the buffers to verify its winner on.


@dataclass(eq=False)
class _Entry:
    """One candidate's state during a contest, which ends as a Trial."""

    name: str
    backend: str | None = None
    is_speculative: bool = False
    outcome: Outcome = Outcome.SKIPPED
    reason: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    inner: list[Trial] = field(default_factory=list)
    built: Built | None = None

    def lose(self, outcome: Outcome, reason: str) -> None:
        """Takes the candidate out of the contest, and drops its kernel."""
        self.outcome, self.reason, self.built = outcome, reason, None

    def trial(self) -> Trial:
        """The record of how the candidate has fared so far."""
        fields = {name: getattr(self, name) for name in ("name", "backend", "outcome", "reason", "inner")}
        return Trial(**fields, **self.facts)


class Contest:
    """The autotuning of one problem: it builds, verifies and times the candidates of one Scope.

    Every candidate is verified before it is timed, so a wrong one can neither win nor eliminate others.
    The work comes in steps, so that it can be spread over the calls of a model that is serving.
    """

    def __init__(self, problem: Problem, scope: Scope, session: TuningSession) -> None:
        self._problem = problem
        self._scope = scope
        self._session = session
        self._entries: list[_Entry] = []
        self._race: Race[_Entry] = Race(self._measure, session.clock.now)
        self._errands = Errands(scope.runtime, session.is_sliced)
        self._profiler: Profiler | None = None
        self._lacks_buffers = False

    def run(self) -> Steps[tuple[Built | None, tuple[Trial, ...]]]:
        """Tries the candidates, and returns the winner, if any works, with every candidate's Trial."""
        try:
            yield from self._try_all()
        finally:
            self._errands.cancel()
        yield from self._race._finishing(self._scope.deadline)
        winner = self._judge()
        self._profiler = None  # Frees its buffers now: this object is in a reference cycle with the race.
        return winner, tuple(entry.trial() for entry in self._entries)

    def _try_all(self) -> Steps[None]:
        natives, session = [], self._session
        for backend in self._scope.backends:
            natives.append((yield from self._native_offers(backend)))
            yield
        self._schedule = Schedule(self._problem, self._scope, natives, session.mode, session.clock.now)
        if session.mode is Mode.TIMED and self._scope.runtime.compiles:
            for offer in self._schedule.likely():
                if offer.rewrite or offer.candidate.build_s:
                    self._errands.start(offer, self._task(offer))
        for offer in self._schedule.turns(self._errands.is_pending):
            yield from self._consider(offer)
        for offer in self._schedule.enabling:
            if all(entry.is_speculative and not offer.is_speculative for entry in self._in_contention()):
                yield from self._consider(offer)
        yield from self._consider_splitting()

    def _task(self, offer: Offer) -> Callable[[], Any]:
        """What builds a backend's offer, or a rewrite's own steps. Any thread may run it."""
        return functools.partial(
            offer.build if offer.backend else offer.own_steps, self._problem, self._scope
        )

    def _in_contention(self) -> list[_Entry]:
        """The candidates that have been built and are still in the contest."""
        return [entry for entry in self._entries if entry.built]

    def _native_offers(self, backend: Backend) -> Steps[list[Offer]]:
        try:
            with self._session.clock.step(f"list {backend.name}"):
                task = functools.partial(listed, backend, self._problem, self._scope)
                return (yield from self._errands.result(backend.name, task))
        except Exception as error:
            self._entries.append(_Entry(self._scope.name_of(backend.name), backend.name))
            self._record_failure(self._entries[-1], error)
            return []

    def _consider_splitting(self) -> Steps[None]:
        """Tries the problem in pieces, if no candidate fits in memory or the likeliest winner does not."""
        tried = [e for e in self._entries if e.built or e.outcome in _LACKED_MEMORY]
        cramped = [
            t for _, t in flatten(tuple(e.trial() for e in self._entries)) if t.outcome in _LACKED_MEMORY
        ]
        if self._in_contention():
            wanted = tried[0].outcome in _LACKED_MEMORY
        else:
            large = any(spec.span_bytes >= _LARGE_BYTES for spec in self._problem.tensors.values())
            wanted = bool(cramped) or large or self._schedule.is_pinned_to_split
        sizes = [trial.workspace_bytes or 0 for trial in (cramped[:1] if self._in_contention() else cramped)]
        for offer in self._schedule.splits(min(sizes, default=0)) if wanted else ():
            entry = yield from self._consider(offer)
            if entry.built or entry.outcome is Outcome.SKIPPED:
                return

    def _consider(self, offer: Offer) -> Steps[_Entry]:
        entry = _Entry(self._scope.name_of(offer.choice.label), offer.choice.backend, offer.is_speculative)
        objection = offer.objection(self._scope)
        if not objection and self._session.mode is Mode.TIMED:
            self._race.leader_s()  # A lone candidate is timed only now, which may use up the budget.
            yield
        working = {each.backend for each in self._in_contention()}
        if objection:
            entry.lose(Outcome.FORBIDDEN, objection)
        elif working and (self._session.mode is Mode.RANKED or self._lacks_buffers):
            entry.reason = "an earlier candidate was taken without timing"
        elif working and (
            reason := self._schedule.reason_to_skip(offer, working, self._errands.is_done(offer))
        ):
            entry.reason = reason
        else:
            try:
                if (yield from self._copies_lose(offer)):
                    entry.reason = "its copies alone take most of the leader's time"
                else:
                    yield from self._try(offer, entry, self._schedule.scope_for(offer))
            except Exception as error:
                self._record_failure(entry, error)
        raise_if_interrupted()
        self._entries.append(entry)
        return entry

    def _copies_lose(self, offer: Offer) -> Steps[bool]:
        """Whether a rewrite's own steps alone take too much of the best time for it to win.

        Timing those costs far less than tuning its inner problems would.
        """
        profiler = self._profiler
        if self._session.mode is not Mode.TIMED or not (offer.rewrite and profiler and self._in_contention()):
            return False
        with self._session.clock.step("build copies"):
            steps = yield from self._errands.result(offer, self._task(offer))
        if steps is None or (leader_s := self._race.leader_s()) == math.inf:
            return False
        calls = calls_in_a_sample(leader_s)
        return all(profiler.measure(steps, calls) > _COPIES_SHARE * leader_s * calls for _ in range(2))

    def _build(self, offer: Offer, entry: _Entry, scope: Scope) -> Steps[Built]:
        if offer.backend:
            built: Built = yield from self._errands.result(offer, self._task(offer))
            return built
        lowering, inside = offer.lower(self._problem, scope)
        winners = []
        for inner in lowering.inner_problems:
            winner, trials = yield from Contest(inner, inside, self._session).run()
            entry.inner += trials
            if winner is None:
                raise UnsupportedError(NO_INNER_KERNEL)
            winners.append(winner)
        assemble = functools.partial(offer.assemble, lowering, winners, scope.runtime)
        return (yield from self._errands.result(entry, assemble))

    def _try(self, offer: Offer, entry: _Entry, scope: Scope) -> Steps[None]:
        clock, source = self._session.clock, offer.backend.name if offer.backend else offer.candidate.name
        with clock.step(f"build {source}"):
            built = yield from self._build(offer, entry, scope)
        yield
        entry.name, entry.backend = scope.name_of(built.choice.name), built.choice.leaf.backend
        entry.facts["workspace_bytes"] = scratch_bytes(built.kernel.workspace_bytes)
        profiler = self._open_profiler()
        if profiler is None:
            self._session.context.allocate(built.kernel.workspace_bytes)  # At least its scratch must fit.
            entry.built, entry.reason = built, "neither checked nor timed: no memory for buffers to try it on"
            return
        yield
        profiler.prepare(built.kernel)
        yield
        start = clock.now()
        with clock.step(f"check {source}"):
            entry.facts["error"], first_run_s = profiler.verify(built.kernel)
        # A library may generate or load code in a first run, so that is no sample, and costs no budget.
        clock.refund(min(first_run_s, clock.now() - start))
        entry.built = built
        if self._session.mode is Mode.TIMED:
            yield
            self._race._enter_after(entry, first_run_s)
            others_s = dict(self._race.times_s)
            if entry in others_s:
                self._schedule.record(offer, others_s.pop(entry), min(others_s.values(), default=math.inf))

    def _open_profiler(self) -> Profiler | None:
        if self._profiler is None and not self._lacks_buffers:
            exhaustive = self._session.mode is Mode.EXHAUSTIVE
            try:
                with self._session.clock.step("buffers"):
                    self._profiler = Profiler(
                        self._problem, self._session.context, self._scope.policy.precision, exhaustive
                    )
            except MemoryError:
                if self._scope.policy.deterministic or exhaustive:
                    raise
                self._session.short_of_memory = self._session.unchecked = self._lacks_buffers = True
        return self._profiler

    def _measure(self, entry: _Entry, calls: int) -> float | None:
        assert self._profiler
        assert entry.built
        try:
            return self._profiler.measure(entry.built.kernel, calls)
        except Exception as error:
            self._record_failure(entry, error)
            return None

    def _record_failure(self, entry: _Entry, error: Exception) -> None:
        raise_if_interrupted()
        match error:
            case DeviceError():
                raise error
            case MemoryError():
                if self._scope.policy.deterministic:  # The choice must not depend on the memory that is free.
                    raise error
                self._session.short_of_memory = True
                entry.lose(Outcome.OUT_OF_MEMORY, str(error))
            case OverLimit():
                entry.facts["workspace_bytes"] = error.needed_bytes
                entry.lose(Outcome.OVER_LIMIT, str(error))
            case UnsupportedError():
                entry.lose(Outcome.DECLINED, str(error))
            case WrongResult():
                entry.facts["error"] = error.error
                entry.lose(Outcome.WRONG, str(error))
            case _:
                entry.lose(Outcome.FAILED, f"it raised {describe_error(error)}")

    def _judge(self) -> Built | None:
        times_s = self._race.times_s
        standing = sorted(self._in_contention(), key=lambda entry: times_s.get(entry, math.inf))
        kernels = [entry.built for entry in standing if entry.built]
        for entry in standing:
            entry.facts["time_s"] = times_s.get(entry)
            if entry is standing[0]:
                entry.outcome, entry.built = Outcome.WON, None
            elif times_s.get(entry) and times_s.get(standing[0]):
                entry.lose(Outcome.SLOWER, f"{times_s[entry] / times_s[standing[0]]:.2f}x the winner's time")
            else:
                entry.lose(Outcome.SKIPPED, "it passed, and an earlier candidate was taken without timing")
        leak_free = next(filter(None, (built.leak_free for built in kernels)), None)
        return kernels[0]._replace(leak_free=leak_free) if kernels else None
