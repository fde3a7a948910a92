"""The selections that a new shape can borrow, which are those of its layer's other shapes."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator

from convengine._support.caching import cached
from convengine.errors import ConvEngineError
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem
from convengine.ir.tensor import Ints
from convengine.planning.keys import Key
from convengine.planning.offers import Built, Offer, backend_offers
from convengine.planning.program import CALLS_BEFORE_TUNING
from convengine.planning.records import CHAIN, Outcome, Selection
from convengine.planning.schedule import Mode
from convengine.planning.search import Search
from convengine.planning.store import SelectionStore
from convengine.plugin_api.kernel import Backend, Tier, is_adaptable
from convengine.selection import SelectionCache

_CAPACITY = 1000  # Of each kind of thing that is remembered.
_MAX_KEYS = 256  # In one family. The oldest leave.
# A kernel that cannot be adapted is built and checked for each new shape, which takes about so many runs and
# seconds. Only a candidate that is slower still is not worth adapting.
_CHECK_RUNS = 3
_BUILD_S = 0.003
_OUTCLASSED = 1.5  # Times the winner's time.
_FAR = 8  # Times more or fewer flops.
_RUN_BEFORE_TUNING_S = 1.0  # A slow stand-in is tuned before its 100th call, once it has run this long,
_MIN_CALLS_BEFORE_TUNING = 10  # but not before this call.


class Lender:
    """A selection that other shapes borrow, with the work that they would all repeat."""

    def __init__(self, key: Key, selection: Selection, search: Search) -> None:
        self.key = key
        self.text = str(key)
        self.selection = selection
        self._backends = {backend.name: backend for backend in search.rivals if is_adaptable(backend)}
        self._device = search.problem.device

    def lend(self, search: Search, one_off: bool, may_trust: bool) -> Built | None:
        """A kernel for the search's problem, or None if this selection has none that works there.

        A shape that may be a `one_off` gets the kernel that is quickest to have, rather than to run.
        """
        selection, problem = self.selection, search.problem
        if selection.fallback:  # A first-tier candidate may well take this shape, if not the lender's.
            return search.select(Mode.RANKED)[1]
        if one_off and self._adaptable:
            own, offer = self._adaptable
            return search.adapt(offer, may_trust and own.epilogue.scalars == problem.epilogue.scalars)
        if one_off and selection.leak_free:
            selection = selection.model_copy(update={"choice": selection.leak_free})
        return search.rebuild(selection, borrowed=True)

    def is_near(self, key: Key) -> bool:
        """Whether its timings say much about that problem."""
        return key.distance(self.key) <= _FAR

    def calls_before_tuning(self, key: Key) -> int:
        """At which of its calls a problem that borrows from this lender is worth tuning."""
        if self.selection.timed and not self.is_near(key):
            return 1  # Even a one-off is tuned, to lend to the sizes round it.
        call_s = self.selection.time_s * int(key.flops) / int(self.key.flops)
        calls = _RUN_BEFORE_TUNING_S / call_s if call_s > 0 else math.inf
        return math.ceil(min(max(calls, _MIN_CALLS_BEFORE_TUNING), CALLS_BEFORE_TUNING))

    @cached
    def outclassed(self) -> frozenset[str]:
        """The algorithms that lost by far with all their params, and so are not worth timing nearby."""
        best_s: dict[str, float] = {}
        for trial in self.selection.trials:
            if trial.time_s:
                algorithm = re.sub(r"\(.*", "", trial.name.partition(CHAIN)[0])
                best_s[algorithm] = min(trial.time_s, best_s.get(algorithm, math.inf))
        limit_s = _OUTCLASSED * min(best_s.values(), default=0)
        return frozenset(algorithm for algorithm, time_s in best_s.items() if time_s > limit_s)

    @cached
    def _adaptable(self) -> tuple[Problem, Offer] | None:
        """The lender's problem, with the best candidate that passed there and that can be adapted."""
        passed = [
            trial
            for trial in self.selection.trials
            if trial.outcome in (Outcome.WON, Outcome.SLOWER) and trial.error is not None
            if trial.backend in self._backends and CHAIN not in trial.name
        ]
        best = min(passed, key=lambda trial: trial.time_s or math.inf, default=None)
        if best is None or (best.time_s or 0) > _CHECK_RUNS * self.selection.time_s + _BUILD_S:
            return None
        return _find_offer(
            self._backends[best.backend or ""], best.name, self.selection.problem, self._device
        )


def _find_offer(backend: Backend, label: str, line: str, device: str) -> tuple[Problem, Offer] | None:
    """Looks a stored label up among what is offered, since no stored params may reach a backend."""
    with contextlib.suppress(ConvEngineError):
        problem = parse_problem(line, device)
        for offer in backend_offers(backend, problem, Tier.FIRST):
            if offer.choice.label == label:
                return problem, offer
    return None


class Relatives:
    """An index of a planner's selections by family, so that borrowing reads no file.

    With `same_weights`, a family's problems differ only in batch and extents.
    """

    def __init__(
        self, selections: SelectionCache[str, Selection], store: SelectionStore | None, same_weights: bool
    ) -> None:
        self._selections = selections
        self._store = store
        self._same_weights = same_weights
        self._families: SelectionCache[str, dict[Key, None]] = SelectionCache(_CAPACITY)
        self._lenders: SelectionCache[Key, Lender] = SelectionCache(_CAPACITY)
        self._layers: SelectionCache[tuple[object, ...], Ints] = SelectionCache(_CAPACITY)

    def add(self, key: Key, selection: Selection, search: Search) -> None:
        """Notes a selection that was just made or recalled for the search's problem."""
        if selection.provisional:
            return
        family = self._family(key)
        family[key] = None
        for oldest in list(family)[:-_MAX_KEYS]:
            family.pop(oldest, None)
        self._lenders._remember(key, Lender(key, selection, search))
        self.note_layer(search)

    def note_layer(self, search: Search) -> None:
        """Notes that the search's problem has had a kernel."""
        self._layers.get_or_select(_layer(search), lambda: search.problem.x.shape)

    def has_other_size(self, search: Search) -> bool:
        """Whether the problem's layer first came with an input of another size, even in another family."""
        return self._layers.recall(_layer(search)) not in (None, search.problem.x.shape)

    def may_be_stored(self, key: Key) -> bool:
        """Whether the file is worth asking for `key`: its family has one of that size, or is not known."""
        family = self._families.recall(key.prefix(self._same_weights))
        return not family or len(family) >= _MAX_KEYS or key.flops in [k.flops for k in family.copy()]

    def nearest(
        self, key: Key, search: Search, is_fresh: Callable[[Selection], bool], wanted: int
    ) -> Iterator[Lender]:
        """The lenders of `key`'s family, the nearest in size first.

        The file is searched again, unless `wanted` of them are known.
        """
        family = self._family(key, wanted)
        for relative in sorted(family.copy(), key=lambda other: (key.distance(other), other)):
            lender = self._lenders.recall(relative)
            if lender is None:
                selection = self._selections.get(str(relative), lambda s: is_fresh(s) and not s.provisional)
                if selection is None:
                    family.pop(relative, None)
                    continue
                self._lenders._remember(relative, lender := Lender(relative, selection, search))
            yield lender

    def clear(self) -> None:
        """Forgets everything."""
        for cache in (self._families, self._lenders, self._layers):
            cache.clear()

    def _family(self, key: Key, wanted: int = 1) -> dict[Key, None]:
        prefix = key.prefix(self._same_weights)
        family = self._families.get_or_select(prefix, dict)
        if len(family) < wanted and self._store:
            family.update(dict.fromkeys(filter(None, map(Key.parse, self._store.file.keys(prefix)))))
        return family


def _layer(search: Search) -> tuple[object, ...]:
    """What stays the same for one layer of a model, whose padding and layouts may follow its input's size."""
    problem, epilogue = search.problem, search.problem.epilogue
    steps = problem.stride, problem.dilation, problem.groups
    extras = epilogue.bias, epilogue.side_input is None, epilogue.activation, problem.prepacked
    return search.context.runtime, problem.kind, problem.w, steps, extras
