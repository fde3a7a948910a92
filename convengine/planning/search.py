"""Finds a problem's kernel in stages: first choices, then fallbacks, then the last resort."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from convengine.errors import ConvEngineWarning, DeviceError, OutOfMemoryError, UnsupportedError
from convengine.ir.problem import Problem
from convengine.planning.budget import BudgetClock
from convengine.planning.contest import NO_INNER_KERNEL, Contest, TuningSession
from convengine.planning.offers import Built, Scope, restore
from convengine.planning.policy import Policy
from convengine.planning.profiler import DeviceContext, Profiler
from convengine.planning.records import Outcome, Selection, Trial, flatten
from convengine.planning.registry import AvailableBackends
from convengine.planning.schedule import Mode
from convengine.plugin_api.kernel import Tier, is_last_resort
from convengine.rewrites import REWRITES

_SLOW_REFERENCE_FLOPS = 1e11
_MAX_REASONS = 3  # For each backend, in an error's message.


@dataclass(frozen=True)
class History:
    """The warnings and library loads that an engine's searches have been through, and do not repeat."""

    warned: set[str] = field(default_factory=set)  # The topics that need no more warnings.
    steps: set[str] = field(default_factory=set)  # Those whose libraries are loaded.


class Search:
    """The search for one problem's kernel, under one policy, on one device."""

    def __init__(
        self,
        problem: Problem,
        available: AvailableBackends,
        policy: Policy,
        context: DeviceContext,
        history: History,
    ) -> None:
        self.problem = problem
        self.policy = policy
        self.context = context
        self._available = available
        self._history = history
        self._last_resorts = {each.name: each for each in available.backends if is_last_resort(each)}
        self.fingerprints = available.fingerprints | {"(rewrites)": " ".join(r.name for r in REWRITES)}

    def select(self, mode: Mode, budget_s: float = math.inf) -> tuple[Selection, Built]:
        """Runs a contest for each stage until one has a winner, and returns its Selection and kernel.

        If none has, it raises UnsupportedError or OutOfMemoryError with each backend's reasons.
        """
        trials: tuple[Trial, ...] = ()
        session = TuningSession(self.context, mode, BudgetClock(self._history.steps))
        deadline = session.clock.now() + budget_s
        for number, scope in enumerate(self._stages()):
            if not scope.rewrites:
                session.mode = Mode.RANKED  # A last resort is never timed.
            built, more = Contest(self.problem, replace(scope, deadline=deadline), session).run()
            trials += tuple(trial for trial in more if trial not in trials)
            if built:
                self._warn(built, trials, fell_back=number > 0, unchecked=session.unchecked)
                # A backend that raised may work next time, so a fallback taken in its place is not stored.
                mishap = number > 0 and any(trial.outcome is Outcome.FAILED for _, trial in flatten(trials))
                skipped = any(trial.outcome is Outcome.SKIPPED for _, trial in flatten(trials))
                selection = Selection(
                    problem=str(self.problem),
                    choice=built.choice,
                    fingerprints=self.fingerprints,
                    leak_free=None if built.leak_free == built.choice else built.leak_free,
                    fallback=number > 0,
                    trials=trials,
                    budget_s=budget_s if skipped and math.isfinite(budget_s) else None,
                    provisional=session.short_of_memory or mishap,
                )
                return selection, built
        error = OutOfMemoryError if session.short_of_memory else UnsupportedError
        raise error(f"no backend can compute {self.problem} on {self.problem.device}:{self._reasons(trials)}")

    def rebuild(self, selection: Selection, borrowed: bool = False) -> Built | None:
        """Builds the kernel of an earlier selection, or returns None if that no longer works.

        The kernel is verified again, unless the selection was made for this very problem.
        """
        for scope in self._stages():
            try:
                built = restore(selection.choice, self.problem, scope, borrowed)
                if selection.problem != str(self.problem):
                    self._verify(built)
            except DeviceError:
                raise
            except Exception as error:  # Whatever the cause, it is a miss.
                if isinstance(error, MemoryError) and self.policy.deterministic:
                    raise
                if not selection.fallback:
                    break
            else:
                return built
        return None

    def _verify(self, built: Built) -> None:
        try:
            profiler = Profiler(self.problem, self.context, self.policy.precision)
        except MemoryError:
            if self.policy.deterministic:
                raise
            return  # It passed on a similar problem, so it is safer than any other unchecked candidate.
        profiler.verify(built.kernel)

    def _stages(self) -> Iterator[Scope]:
        rivals = tuple(each for each in self._available.backends if each.name not in self._last_resorts)
        if rivals:
            for tier in Tier:
                yield Scope(self.context.runtime, self.policy, rivals, tier)
        if self._last_resorts:
            yield Scope(self.context.runtime, self.policy, tuple(self._last_resorts.values()), rewrites=())

    def _warn(self, built: Built, trials: tuple[Trial, ...], fell_back: bool, unchecked: bool) -> None:
        problem, backend = self.problem, built.choice.leaf.backend
        messages = {
            f"{trial.backend} failed": f"{trial.name} is left out for {problem}: {trial.reason}"
            for _, trial in flatten(trials)
            if trial.outcome is Outcome.FAILED
        }
        if unchecked:
            messages["unchecked"] = f"there was no memory to check {built.choice.name} on, for {problem}"
        if backend in self._last_resorts:
            if problem.flops > _SLOW_REFERENCE_FLOPS or (
                problem.device != "cpu" and not self.policy.backends
            ):
                messages[backend] = f"{problem} runs on the slow {backend} backend:{self._reasons(trials)}"
        elif fell_back:
            messages[f"{backend} fell back"] = (
                f"none of {backend}'s first choices works for {problem}, so it runs on the fallback "
                f"{built.choice.name}, which may be slow. plan.explain() gives the reasons"
            )
        for topic in messages.keys() - self._history.warned:
            self._history.warned.add(topic)
            warnings.warn(messages[topic], ConvEngineWarning, stacklevel=2)

    def _reasons(self, trials: tuple[Trial, ...]) -> str:
        reasons: dict[str, dict[str, None]] = {
            name: {why: None} for name, why in self._available.absent.items()
        }
        reasons |= {backend.name: {} for backend in self._available.backends}
        for _, trial in flatten(trials):
            if trial.reason and trial.outcome not in (Outcome.SLOWER, Outcome.SKIPPED):
                reasons.setdefault(trial.backend or "rewrites", {})[trial.reason] = None
        reasons.get("rewrites", {}).pop(NO_INNER_KERNEL, None)
        return "".join(
            f"\n  {name}: {'; '.join(list(whys)[:_MAX_REASONS]) or 'offers nothing'}"
            for name, whys in reasons.items()
            if whys or name in self._available.fingerprints.keys() - self._last_resorts.keys()
        )
