"""The way from a candidate that passed at one shape to a kernel for another, which lists no candidates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from convengine.errors import UnsupportedError
from convengine.ir.problem import Problem
from convengine.ir.roles import CHANNEL_ROLES
from convengine.planning.keys import family_of
from convengine.planning.offers import Built, Offer, Scope, backend_offers, rewrite_offers
from convengine.planning.records import CHAIN
from convengine.plugin_api.kernel import Backend, Tier
from convengine.rewrites import REWRITES

# The one rewrite that a route may take. Others have steps of their own, which a GPU may have to compile.
(RELABELLING,) = (rewrite for rewrite in REWRITES if rewrite.only_relabels)
_SMALL_EXTENTS = {1: 19, 2: 4, 3: 3}  # By the number of axes.
_TILE_CHANNELS = 64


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

    @property
    def name(self) -> str:
        """That of its trial."""
        return CHAIN.join(each.choice.label for each in (self.rewrite, self.offer) if each)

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


def small_relative(problem: Problem) -> Problem | None:
    """A problem of the same family that is far quicker to check a kernel on, if there is one.

    A dense layer keeps only some of its channels, but as many past the last whole tile.
    """
    kind, tensors = problem.kind, problem.tensors
    narrow = [min(axis.narrow, _SMALL_EXTENTS[len(problem.axes)]) for axis in problem.axes]
    wide = [axis.wide - (axis.narrow - n) * axis.stride for axis, n in zip(problem.axes, narrow, strict=True)]
    if min(wide) < 1 or not all(spec.layout for spec in tensors.values()):
        return None

    def few(channels: int) -> int:
        return min(channels, _TILE_CHANNELS + channels % _TILE_CHANNELS) if problem.groups == 1 else channels

    shapes = {
        kind.narrow: (1, few(problem.narrow.shape[1]), *narrow),
        kind.wide: (1, few(problem.wide.shape[1]), *wide),
        "w": (*map(few, problem.w.shape[:2]), *problem.w.shape[2:]),
    }
    shapes |= {"side_input": shapes["y"], **dict.fromkeys(CHANNEL_ROLES, shapes["y"][1:2])}
    shapes |= dict.fromkeys(problem.prologue.tensors, shapes["x"][:2])
    small = problem.with_tensors(
        {role: spec.dense(spec.layout, shape=shapes[role]) for role, spec in tensors.items()}
    )
    return small if 2 * small.flops < problem.flops and family_of(small) == family_of(problem) else None
