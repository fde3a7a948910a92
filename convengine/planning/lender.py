"""One selection, as the source of kernels for its layer's other shapes."""

from __future__ import annotations

import contextlib
import math
import re
from typing import NamedTuple

from convengine._support.caching import cached
from convengine.errors import ConvEngineError
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem
from convengine.planning.keys import Key
from convengine.planning.offers import Built
from convengine.planning.program import CALLS_BEFORE_TUNING
from convengine.planning.records import CHAIN, Outcome, Selection, Trial, flatten
from convengine.planning.routes import RELABELLING, Route
from convengine.planning.schedule import Mode
from convengine.planning.search import Search
from convengine.plugin_api.kernel import adapting_s, is_adaptable

_ONE_OFF_RUNS = 4  # A network has several layers of one shape, so even a one-off's kernel runs so often.
# A kernel that cannot be adapted is built and checked for each new shape, which takes about so many runs and
# seconds, or longer on a device that compiles. Only a candidate that is slower still is not worth adapting.
_CHECK_RUNS = 3
_BUILD_S = 0.003
_COMPILING_BUILD_S = 0.05
# Most of a CPU kernel's scratch holds transformed weights, whose cost is the same at any size.
_SCRATCH_BYTE_S = 1.2e-10
_OUTCLASSED = 1.5  # Times the winner's time.
_FAR = 8  # Times more or fewer flops.
_RUN_BEFORE_TUNING_S = 1.0  # A slow stand-in is tuned before its 100th call, once it has run this long,
_MIN_CALLS_BEFORE_TUNING = 10  # but not before this call.


class _Option(NamedTuple):
    """A trial to adapt, with the two parts of what it costs a one-off to have and to run."""

    trial: Trial
    fixed_s: float
    scaled_s: float  # At the lender's size. It grows with the flops.


class Lender:
    """A selection that other shapes borrow, with the work that they would all repeat."""

    def __init__(self, key: Key, selection: Selection, search: Search) -> None:
        self.key = key
        self.text = str(key)
        self.selection = selection
        self._flops, self._time_s = int(key.flops), selection.time_s
        self._backends = {backend.name: backend for backend in search.rivals if is_adaptable(backend)}
        self._device = search.problem.device
        self._build_s = _COMPILING_BUILD_S if search.context.runtime.compiles else _BUILD_S
        self._scratch_s = _SCRATCH_BYTE_S * (self._device == "cpu")
        self._routes: dict[str, Route | None] = {}

    def lend(self, search: Search, one_off: bool, may_trust: bool) -> Built | None:
        """A kernel for the search's problem, or None if this selection has none that works there.

        A shape that may be a `one_off` gets the kernel that is quickest to have, rather than to run.
        """
        selection = self.selection
        if selection.fallback:  # A first-tier candidate may well take this shape, if not the lender's.
            return search.select(Mode.RANKED, one_off=one_off)[1]
        if one_off and (built := self._adapt(search, may_trust)):
            return built
        if one_off and selection.leak_free:
            selection = selection.model_copy(update={"choice": selection.leak_free})
        return search.rebuild(selection, borrowed=True)

    def is_near(self, key: Key) -> bool:
        """Whether its timings say much about that problem."""
        return key.distance(self.key) <= _FAR

    def calls_before_tuning(self, key: Key) -> int:
        """At which of its calls a problem that borrows from this lender is worth tuning."""
        if self.selection.timed and int(key.flops) > _FAR * self._flops:
            return 1  # So large a one-off is worth tuning, to lend to the sizes round it.
        call_s = self._time_s * int(key.flops) / self._flops
        calls = _RUN_BEFORE_TUNING_S / call_s if call_s > 0 else math.inf
        return math.ceil(min(max(calls, _MIN_CALLS_BEFORE_TUNING), CALLS_BEFORE_TUNING))

    @cached
    def outclassed(self) -> frozenset[str]:
        """The algorithms that lost by far with all their params, and so are not worth timing nearby.

        Those that have been lent are left out, so that a shape that is tuned nearby can lend them too.
        """
        best_s: dict[str, float] = {}
        for trial in self.selection.trials:
            if trial.time_s:
                algorithm = _algorithm(trial.name)
                best_s[algorithm] = min(trial.time_s, best_s.get(algorithm, math.inf))
        limit_s = _OUTCLASSED * min(best_s.values(), default=0)
        lent = {_algorithm(name) for name, route in self._routes.copy().items() if route}
        return frozenset(algorithm for algorithm, time_s in best_s.items() if time_s > limit_s) - lent

    def _adapt(self, search: Search, may_trust: bool) -> Built | None:
        """Adapts the candidate that is quickest to have and to run, or else another backend's best."""
        scale, tried = search.problem.flops / self._flops, set()
        limit_s = _CHECK_RUNS * scale * self._time_s + self._build_s
        for trial, *_ in sorted(self._adaptable, key=lambda each: each.fixed_s + scale * each.scaled_s):
            if trial.backend in tried or scale * (trial.time_s or 0) > limit_s:
                continue
            if (route := self._route(trial)) and self._problem:
                # With other scales, another of the backend's methods may work where this one does not.
                if has_same_scalars := self._problem.scalars == search.problem.scalars:
                    tried.add(trial.backend)
                if built := search.adapt(route, may_trust, not has_same_scalars):
                    return built
        return None

    @cached
    def _adaptable(self) -> list[_Option]:
        """The trials that passed, and that may have a route."""
        return [
            self._option(trial)
            for _, trial in flatten(self.selection.trials)
            if trial.outcome in (Outcome.WON, Outcome.SLOWER) and trial.error is not None and not trial.inner
            if trial.backend in self._backends and trial.name.split(CHAIN)[:-1] in ([], [RELABELLING.name])
        ]

    def _option(self, trial: Trial) -> _Option:
        whole_s = trial.time_s or 0
        fixed_s = min((trial.workspace_bytes or 0) * self._scratch_s, whole_s / 2)
        having_s = adapting_s(self._backends[trial.backend or ""])
        return _Option(trial, _ONE_OFF_RUNS * fixed_s + having_s, _ONE_OFF_RUNS * (whole_s - fixed_s))

    @cached
    def _problem(self) -> Problem | None:
        with contextlib.suppress(ConvEngineError):
            return parse_problem(self.selection.problem, self._device)
        return None

    def _route(self, trial: Trial) -> Route | None:
        if trial.name not in self._routes:
            route = None
            with contextlib.suppress(ConvEngineError, ValueError):
                if self._problem:
                    backend = self._backends[trial.backend or ""]
                    route = Route.find(backend, trial.name.split(CHAIN), self._problem)
            self._routes[trial.name] = route
        return self._routes[trial.name]


def _algorithm(name: str) -> str:
    """A trial's outermost label, without the params."""
    return re.sub(r"\(.*", "", name.partition(CHAIN)[0])
