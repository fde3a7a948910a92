"""The way from a candidate that passed at one shape to a kernel for another, which lists no candidates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from convengine.errors import UnsupportedError
from convengine.ir.problem import Problem
from convengine.planning.offers import Built, Offer, Scope, backend_offers, rewrite_offers
from convengine.plugin_api.kernel import Backend, Tier
from convengine.rewrites.as_2d import As2d

# The one rewrite that a route may take. Others have steps of their own, which a GPU may have to compile.
RELABELLING = As2d()


class Route(NamedTuple):
    """An offer of a backend that can `adapt` it, and that of the rewrite round it, if there is one."""

    offer: Offer
    rewrite: Offer | None = None

    @classmethod
    def find(cls, backend: Backend, labels: Sequence[str], problem: Problem) -> Route | None:
        """Looks a trial's labels up among what is offered, since no stored params may reach a backend."""
        rewrite = None
        if len(labels) > 1:
            (rewrite,) = rewrite_offers(RELABELLING, problem)
            (problem,) = RELABELLING.lower(problem, rewrite.candidate).inner_problems
        offers = backend_offers(backend, problem, Tier.FIRST)
        offer = next((offer for offer in offers if offer.choice.label == labels[-1]), None)
        return cls(offer, rewrite) if offer and offer.suits_one_offs else None

    def build(self, problem: Problem, scope: Scope) -> Built:
        """The kernel for a problem of the same family. It raises UnsupportedError if there is none."""
        if self.rewrite:
            lowering, inside = _allowed(self.rewrite, scope).lower(problem, scope)
            inner = Route(self.offer).build(lowering.inner_problems[0], inside)
            return self.rewrite.assemble(lowering, [inner], scope.runtime)
        backend: Any = self.offer.backend
        return _allowed(Offer(backend.adapt(problem, self.offer.candidate), backend), scope).build(
            problem, scope
        )


def _allowed(offer: Offer, scope: Scope) -> Offer:
    if objection := offer.objection(scope):
        raise UnsupportedError(objection)
    return offer
