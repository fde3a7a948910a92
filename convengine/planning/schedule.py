"""The order in which a contest tries its offers, and which are not worth their time."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from enum import Enum, auto

from convengine.ir.problem import Problem
from convengine.planning.offers import LONG_BUILD_S, Offer, Scope, rewrite_offers
from convengine.plugin_api.kernel import Note
from convengine.rewrites.lowering import Strategy

# Libraries list one algorithm with dozens of params, the likeliest first. Once _PATIENT_SHARE of the
# budget is spent, the rest are skipped after _PATIENCE in a row that fail to beat the leader by _GAIN.
# One that is _FAR_BEHIND times slower counts twice. From then on, Note.UNLIKELY is heeded too.
_PATIENT_SHARE = 0.005
_PATIENCE = 4
_GAIN = 0.97
_FAR_BEHIND = 1.3
_HOPELESS = 2  # A backend whose best takes this many times the leader's time is not worth a long build.
# On an asynchronous device, a leader that takes a few times the cost of a call leaves little to gain. Below
# _SHORT_CALLS, no long build is tried, and a backend's own ranking is trusted after _BACKEND_PATIENCE losses.
# Below _TINY_CALLS, neither is a rewrite tried, nor are other params of an algorithm waited for.
_SHORT_CALLS = 5
_TINY_CALLS = 1.5
_BACKEND_PATIENCE = 8
_VERY_SLOW_BUILD_S = 2.0  # A candidate that takes this long to compile loses its rank.


class Mode(Enum):
    """How a contest picks its winner."""

    TIMED = auto()  # The fastest candidate that passes its check wins.
    RANKED = auto()  # The first candidate that passes wins.
    EXHAUSTIVE = auto()  # Likewise, but all are checked, on every element.


class Schedule:
    """The order of one contest's offers.

    Those in `queue` compete. Those in `enabling` are tried if only speculative rewrites have worked.
    `natives` has a list of offers for each backend.
    """

    def __init__(
        self,
        problem: Problem,
        scope: Scope,
        natives: list[list[Offer]],
        mode: Mode,
        clock: Callable[[], float],
    ) -> None:
        timed = mode is Mode.TIMED
        self._scope = scope
        self._clock = clock
        self._splits: list[Offer] = []
        self.is_pinned_to_split = False
        self.enabling: list[Offer] = []
        sources, fast_copies = list(natives), scope.runtime.fast_copies
        for rewrite in scope.rewrites:
            offers = rewrite_offers(rewrite, problem)
            if rewrite.strategy is Strategy.SPLITTING:
                self._splits = offers
                self.is_pinned_to_split = rewrite.name in scope.policy.pin
                continue
            rivals = [offer for offer in offers if rewrite.competes(problem, offer.candidate, fast_copies)]
            if mode is Mode.RANKED and rewrite.strategy is Strategy.SPECULATIVE:
                rivals = [
                    each for each in rivals if scope.is_shortlist and rewrite.pays(problem, each.candidate)
                ]
            sources += [[offer] for offer in rivals]
            self.enabling[:0] = [offer for offer in offers if offer not in rivals]  # The mildest first.
        self.enabling.sort(key=lambda offer: offer.is_speculative)
        # When timing, each source's best comes first, in case the budget runs out.
        rows = itertools.zip_longest(*sources) if timed else sources
        offered = [offer for row in rows for offer in row if offer]
        firsts = {source[0] for source in natives if source}

        def turn(offer: Offer) -> int:
            build_s = offer.candidate.build_s
            if not timed:
                if offer.rewrite and scope.is_shortlist and offer.rewrite.pays(problem, offer.candidate):
                    return -1
                is_poor = build_s >= _VERY_SLOW_BUILD_S or Note.UNLIKELY in offer.candidate.notes
                return is_poor or (scope.is_one_off and not offer.suits_one_offs)
            if not _is_likely(offer):
                return 2
            # Kernels that are quick to compile are made for this very problem, and likely to win.
            return 0 if build_s or offer in firsts else 1

        self.queue = sorted(offered, key=turn)

        # Where a separate epilogue pass is slow, a kernel that can fuse the epilogue is not tried unfused
        # as well. Each backend's first candidate is, in case unfusing pays for this problem.
        fused = (offer.choice.label for source in natives for offer in source[1:])
        self._fused = frozenset(fused if timed and not fast_copies else ())
        self._losses: Counter[str] = Counter()  # In a row, by algorithm and by backend.
        self._leader_s = math.inf
        self._best_s: dict[str | None, float] = {}  # By backend.
        now = self._clock()
        self._patient_until = now + _PATIENT_SHARE * (scope.deadline - now)

    def likely(self) -> list[Offer]:
        """The offers that will almost surely get their turn, and so are worth building ahead of it."""
        allowed = [
            offer
            for offer in self.queue
            if offer.candidate.build_s < LONG_BUILD_S
            if not (offer.objection(self._scope) or self.reason_to_skip(offer, ()))
        ]
        firsts = {offer.backend and offer.backend.name: offer for offer in reversed(allowed)}.values()
        return [offer for offer in allowed if _is_likely(offer) or offer in firsts]

    def turns(self, is_compiling: Callable[[Offer], bool]) -> Iterator[Offer]:
        """The offers of `queue` in order, but that a backend's need not wait for one that is compiling."""
        waiting = list(self.queue)
        while waiting:
            ready = (each for each in waiting if each.backend and _is_likely(each) and not is_compiling(each))
            offer = next(ready, waiting[0]) if waiting[0].backend and is_compiling(waiting[0]) else waiting[0]
            waiting.remove(offer)
            yield offer

    def splits(self, needed_bytes: int) -> list[Offer]:
        """The offers that split the problem, from the coarsest that could fit `needed_bytes` in the limit."""
        limit = self._scope.policy.workspace_limit
        enough = [offer for offer in self._splits if offer.piece_count * limit >= needed_bytes]
        return enough or self._splits[-1:]

    def scope_for(self, offer: Offer) -> Scope:
        """The scope to build an offer in, with its part of the time that is left.

        A rewrite's inner contests share that time with later rewrites, and with the backends.
        """
        scope, now = self._scope, self._clock()
        later = self.queue[self.queue.index(offer) + 1 :] if offer in self.queue else []
        shares = 1 + sum(bool(other.rewrite) for other in later) + any(other.backend for other in later)
        deprioritized = (
            self._fused if offer.rewrite and offer.rewrite.removes_epilogue else scope.deprioritized
        )
        return replace(scope, deadline=now + (scope.deadline - now) / shares, deprioritized=deprioritized)

    def reason_to_skip(self, offer: Offer, working: Collection[str | None], is_built: bool = False) -> str:
        """Why an offer is not worth trying, or "" if it is.

        Ask only once some candidate works. `working` names the backends that have one.
        """
        scope, now = self._scope, self._clock()
        if now >= scope.deadline:
            return "the tuning budget ran out"
        if not is_built and now + offer.candidate.build_s >= scope.deadline:
            return "compiling it would exceed the budget"
        if offer.choice.label in scope.deprioritized:
            return "it also runs fused"
        if offer.algorithm in scope.outclassed:
            return "it lost by far at a similar problem"
        if self._has_little_to_gain(offer, is_built):
            return "the leader takes little more than a launch"
        best_s = self._best_s.get(offer.choice.backend, 0)
        if offer.candidate.build_s >= LONG_BUILD_S and best_s > _HOPELESS * self._leader_s:
            return "it takes long to compile, and its backend is far behind"
        if now < self._patient_until:
            return ""
        if Note.UNLIKELY in offer.candidate.notes and self._has_likelier(offer, working):
            return f"it {Note.UNLIKELY}"
        if self._losses[offer.algorithm] >= _PATIENCE:
            return "other params of this algorithm brought no gain"
        return ""

    def _has_likelier(self, offer: Offer, working: Collection[str | None]) -> bool:
        """Whether a kernel works that it is expected to lose to. Rewrites know only our own backends."""
        return not self._scope.ours.isdisjoint(working) if offer.rewrite else offer.choice.backend in working

    def _has_little_to_gain(self, offer: Offer, is_built: bool) -> bool:
        call_s, build_s = self._scope.runtime.call_s, offer.candidate.build_s
        if self._leader_s < _TINY_CALLS * call_s and (
            (offer.rewrite and not offer.rewrite.only_relabels)
            or (build_s and not is_built and offer.algorithm in self._losses)
        ):
            return True
        # What is quick to compile is ours, and may be wanted for other sizes even if it loses here.
        is_unpromising = not build_s and self._losses[offer.choice.backend or ""] >= _BACKEND_PATIENCE
        return self._leader_s < _SHORT_CALLS * call_s and (build_s >= LONG_BUILD_S or is_unpromising)

    def record(self, offer: Offer, time_s: float, leader_s: float) -> None:
        """Notes whether an offer beat the best time, so that an algorithm that keeps losing is dropped."""
        backend = offer.choice.backend
        self._leader_s = min(time_s, leader_s)
        self._best_s[backend] = min(time_s, self._best_s.get(backend, math.inf))
        for name in filter(None, (offer.algorithm, backend)):
            if time_s < _GAIN * leader_s:
                self._losses[name] = 0
            else:
                self._losses[name] += 1 + (time_s > _FAR_BEHIND * leader_s)


def _is_likely(offer: Offer) -> bool:
    return offer.candidate.build_s < LONG_BUILD_S and Note.UNLIKELY not in offer.candidate.notes
