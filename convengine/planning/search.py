"""Finds a problem's kernel in stages: first choices, then fallbacks, then the last resort."""

from __future__ import annotations

import logging
import math
import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace

from convengine.errors import (
    ConvEngineWarning,
    DeviceError,
    OutOfMemoryError,
    UnsupportedError,
)
from convengine.ir.problem import Problem
from convengine.planning.budget import BudgetClock
from convengine.planning.contest import NO_INNER_KERNEL, Contest, TuningSession
from convengine.planning.keys import family_of
from convengine.planning.offers import Built, Scope, listed, restore, rewrite_offers, scratch_bytes
from convengine.planning.policy import Policy
from convengine.planning.profiler import DeviceContext, Profiler
from convengine.planning.records import Outcome, Selection, Trial, flatten
from convengine.planning.registry import AvailableBackends, describe_error
from convengine.planning.routes import Route, small_relative
from convengine.planning.schedule import Mode
from convengine.plugin_api.kernel import Tier, estimated_cost, is_adaptable, is_last_resort
from convengine.rewrites import REWRITES
from convengine.rewrites.lowering import Rewrite
from convengine.selection.cache import SelectionCache
from convengine.selection.tuner import Steps, complete

log = logging.getLogger("convengine")

_REWRITES_FINGERPRINT = {"(rewrites)": " ".join(rewrite.name for rewrite in REWRITES)}
_SLOW_REFERENCE_FLOPS = 1e11
_MAX_REASONS = 3  # For each backend, in an error's message.
_REMEMBERED_CHECKS = 16384


@dataclass(frozen=True)
class History:
    """The warnings, library loads and checks that an engine's searches do not repeat."""

    warned: set[str] = field(default_factory=set)  # The topics that need no more warnings.
    steps: set[str] = field(default_factory=set)  # Those whose libraries are loaded.
    # The candidates that have passed a check on a layer with its scalars, at some size.
    passed: SelectionCache[Hashable, bool] = field(default_factory=lambda: SelectionCache(_REMEMBERED_CHECKS))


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
        self.rivals = tuple(each for each in available.backends if each.name not in self._last_resorts)
        self.fingerprints = available.fingerprints | _REWRITES_FINGERPRINT

    def under(self, policy: Policy) -> Search:
        """The same search under another policy."""
        return Search(self.problem, self._available, policy, self.context, self._history)

    def select(
        self, mode: Mode, budget_s: float = math.inf, one_off: bool = False
    ) -> tuple[Selection, Built]:
        """Runs a contest for each stage until one has a winner, and returns its Selection and kernel.

        If none has, it raises UnsupportedError or OutOfMemoryError with each backend's reasons.

        A `one_off` gets a kernel that is compiled for its shape only if nothing else works.
        """
        return complete(self._selecting(self._stages(mode, one_off), mode, budget_s, is_needed=True))

    def trusting(self) -> tuple[Selection, Built] | None:
        """What a ranked `select` would take, if that is a kernel of ours, but checked on a small relative.

        It returns None if there is no such way. A GPU checks a large problem as quickly as a small one.
        """
        scope = next(self._stages(Mode.RANKED))
        backend = scope.backends[0]
        is_trusted = scope.is_shortlist and is_adaptable(backend) and backend.name in self._available.ours
        if scope.runtime.compiles or not is_trusted or not (small := small_relative(self.problem)):
            return None
        try:
            offer = listed(backend, self.problem, scope)[0]
            built, lesser = offer.build(self.problem, scope), Route(offer).build(small, scope)
            error = Profiler(small, self.context, self.policy.precision).verify(lesser.kernel).error
        except Exception:  # Whatever the cause, a contest will tell of it.
            return None
        trial = Trial(
            name=built.choice.name,
            backend=backend.name,
            outcome=Outcome.WON,
            reason="it was checked on a smaller input",
            workspace_bytes=scratch_bytes(built.kernel.workspace_bytes),
            error=error,
        )
        line, fingerprints = str(self.problem), self.fingerprints
        selection = Selection(
            problem=line, choice=built.choice, fingerprints=fingerprints, trials=(trial,), timed=False
        )
        return selection, built

    def improving(self, budget_s: float, outclassed: frozenset[str]) -> Steps[tuple[Selection, Built]]:
        """A timed `select` in steps, for a problem that has a kernel. It takes none that is unchecked.

        The `outclassed` algorithms are tried only if nothing else works.
        """
        stages = (replace(scope, outclassed=outclassed) for scope in self._stages(Mode.TIMED))
        return self._selecting(stages, Mode.TIMED, budget_s, is_needed=False)

    def _selecting(
        self, stages: Iterator[Scope], mode: Mode, budget_s: float, is_needed: bool
    ) -> Steps[tuple[Selection, Built]]:
        trials: tuple[Trial, ...] = ()
        session = TuningSession(self.context, mode, BudgetClock(self._history.steps), is_sliced=not is_needed)
        deadline = session.clock.now() + budget_s
        for scope in stages:
            is_last = is_last_resort(scope.backends[0])
            if is_last:
                session.mode = Mode.RANKED  # A last resort is never timed.
            fell_back = scope.tier is Tier.FALLBACK or (is_last and bool(self.rivals))
            scope = replace(scope, deadline=deadline)
            built, more = yield from session.clock.pausing(Contest(self.problem, scope, session).run())
            trials += tuple(trial for trial in more if trial not in trials)
            if built and (is_needed or not session.unchecked):
                self._warn(built, trials, fell_back, unchecked=session.unchecked)
                # A backend that raised may work next time, so a fallback taken in its place is not stored.
                mishap = fell_back and any(trial.outcome is Outcome.FAILED for _, trial in flatten(trials))
                skipped = any(trial.outcome is Outcome.SKIPPED for _, trial in flatten(trials))
                selection = Selection(
                    problem=str(self.problem),
                    choice=built.choice,
                    fingerprints=self.fingerprints,
                    leak_free=None if built.leak_free == built.choice else built.leak_free,
                    fallback=fell_back,
                    trials=trials,
                    budget_s=budget_s if skipped and math.isfinite(budget_s) else None,
                    timed=mode is Mode.TIMED,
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
                    self._verify(built, selection.choice.name)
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

    def adapt(self, route: Route, may_trust: bool, has_new_scalars: bool) -> Built | None:
        """Builds what was offered for other extents, and lists nothing else.

        It returns None if that does not work. If `may_trust`, a kernel of our own backends is not verified,
        except once with each set of scalars that is new to the lender.
        """
        try:
            built = route.build(self.problem, Scope(self.context.runtime, self.policy, self.rivals))
            is_trusted = may_trust and built.choice.leaf.backend in self._available.ours
            if not is_trusted or (has_new_scalars and not self._history.passed.get(self._check(route.name))):
                self._verify(built, route.name)
        except DeviceError:
            raise
        except Exception as error:  # Whatever the cause, it is a miss.
            log.info("%s cannot borrow %s: %s", self.problem, route.offer.choice.label, describe_error(error))
            return None
        return built

    def _check(self, name: str) -> Hashable:
        """What a check of that candidate shows, for all sizes of the problem's layer."""
        problem = self.problem
        return (
            name,
            family_of(problem),
            problem.w.shape,
            problem.scalars,
            problem.device,
            self.policy.precision,
        )

    def _verify(self, built: Built, name: str) -> None:
        """`name` is that of the lender's candidate, which the kernel was adapted from."""
        try:
            profiler = Profiler(self.problem, self.context, self.policy.precision)
        except MemoryError:
            if self.policy.deterministic:
                raise
            return  # It passed on a similar problem, so it is safer than any other unchecked candidate.
        profiler.verify(built.kernel)
        self._history.passed.get_or_select(self._check(name), lambda: True)

    def _stages(self, mode: Mode | None = None, one_off: bool = False) -> Iterator[Scope]:
        runtime, rivals = self.context.runtime, self.rivals
        if mode and not self.policy.backends:  # A config's list is in rank order already.
            costs = {backend.name: estimated_cost(backend, self.problem) for backend in rivals}
            # A deterministic choice cannot depend on whether the shape is a one-off, so it is made like one.
            spares_compiler = runtime.compiles and (one_off or self.policy.deterministic)
            if mode is not Mode.RANKED or not spares_compiler:
                rivals = tuple(sorted(rivals, key=lambda backend: costs[backend.name]))
            if mode is Mode.RANKED and rivals and costs[rivals[0].name] < math.inf:
                # Listing all the candidates would take milliseconds.
                bold = runtime.compiles and not spares_compiler
                rewrites = tuple(each for each in REWRITES if bold and _pays(each, self.problem))
                yield Scope(runtime, self.policy, rivals[:1], rewrites=rewrites, is_shortlist=True)
        if rivals:
            for tier in Tier:
                yield Scope(runtime, self.policy, rivals, tier, ours=self._available.ours, is_one_off=one_off)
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


def _pays(rewrite: Rewrite, problem: Problem) -> bool:
    return any(rewrite.pays(problem, offer.candidate) for offer in rewrite_offers(rewrite, problem))
