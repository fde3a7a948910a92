"""The candidates that backends and rewrites offer for a problem, and how each becomes a kernel."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from convengine._support.caching import cached
from convengine.errors import UnsupportedError
from convengine.ir.problem import Problem
from convengine.ir.tensor import SCRATCH_ALIGNMENT
from convengine.planning.policy import Policy
from convengine.planning.records import CHAIN, Choice
from convengine.plugin_api.kernel import Backend, Candidate, Kernel, Note, Tier, unknown_features
from convengine.rewrites import REWRITES
from convengine.rewrites.compose import compose
from convengine.rewrites.lowering import Lowering, Rewrite, Strategy, Transform
from convengine.runtimes import Runtime

LONG_BUILD_S = 1.0  # A candidate that takes this long to compile does so for each shape.
_SHORTLIST = 2


def scratch_bytes(kernel_bytes: int) -> int:
    """The size of a caller's buffer, of any alignment, that holds an aligned workspace of `kernel_bytes`."""
    return kernel_bytes and kernel_bytes + SCRATCH_ALIGNMENT


class OverLimit(UnsupportedError):
    """A candidate needs more scratch than `workspace_limit` allows."""

    def __init__(self, needed_bytes: int, limit_bytes: int) -> None:
        super().__init__(
            f"it needs {needed_bytes:,} bytes of scratch, and workspace_limit is {limit_bytes:,}"
        )
        self.needed_bytes = needed_bytes


class Built(NamedTuple):
    """A kernel, with the Choice that names it and can build it again."""

    choice: Choice
    kernel: Kernel
    leak_free: Choice | None = None  # This choice, or else the best in its place that suits one-offs.


@dataclass(frozen=True)
class Scope:
    """The backends, rewrites, workspace and time that one problem, a caller's or an inner one, may use."""

    runtime: Runtime
    policy: Policy
    backends: tuple[Backend, ...]
    tier: Tier = Tier.FIRST
    rewrites: tuple[Rewrite, ...] = REWRITES
    path: tuple[str, ...] = ()  # The labels of the rewrites round the problem.
    reserved_bytes: int = 0  # Their temporaries.
    deadline: float = math.inf
    deprioritized: frozenset[str] = frozenset()  # Labels that are worth trying only if nothing else works.
    outclassed: frozenset[str] = frozenset()  # Algorithms that lost by far at a similar problem.
    ours: frozenset[str] = frozenset()  # The backends that came with convengine.
    is_shortlist: bool = False  # Only the first few candidates are listed, since one is almost sure to serve.
    is_one_off: bool = False  # The shape may never come again, so it is not worth a kernel of its own.

    def require_room(self, nbytes: int) -> None:
        """Raises OverLimit unless `nbytes` and the outer rewrites' temporaries fit in the workspace limit."""
        needed = scratch_bytes(self.reserved_bytes + nbytes)
        if needed > self.policy.workspace_limit:
            raise OverLimit(needed, self.policy.workspace_limit)

    def name_of(self, label: str) -> str:
        """A candidate's full name: the labels of the rewrites round it, and then its own."""
        return CHAIN.join((*self.path, label))


@dataclass(frozen=True, eq=False)
class Offer:
    """A candidate, with the backend or the rewrite that offers it."""

    candidate: Candidate
    backend: Backend | None = None
    rewrite: Rewrite | None = None

    @cached
    def choice(self) -> Choice:
        """The Choice that names this candidate, as yet without choices for any inner problems."""
        return _choice(str(self.candidate), self.backend.name if self.backend else None)

    @property
    def algorithm(self) -> str:
        """The label without the params."""
        return f"{self.backend.name}:{self.candidate.name}" if self.backend else self.candidate.name

    @property
    def is_speculative(self) -> bool:
        """Whether it is a rewrite that changes the arithmetic, so that only timing shows if it pays."""
        return self.rewrite is not None and self.rewrite.strategy is Strategy.SPECULATIVE

    @property
    def suits_one_offs(self) -> bool:
        """Whether it neither keeps memory nor compiles for each shape that it is built for."""
        return Note.LEAKS not in self.candidate.notes and self.candidate.build_s < LONG_BUILD_S

    @property
    def piece_count(self) -> int:
        """Into how many pieces it cuts the problem: 1 unless it is a splitting rewrite."""
        return self.rewrite.piece_count(self.candidate) if self.rewrite else 1

    def objection(self, scope: Scope) -> str:
        """Why the scope's policy forbids this candidate, or "" if it is allowed."""
        return scope.policy.objection((*scope.path, self.choice.label), self.candidate, bool(self.rewrite))

    def build(self, problem: Problem, scope: Scope) -> Built:
        """Builds the kernel of a backend's candidate."""
        assert self.backend
        kernel = self.backend.build(problem, self.candidate)
        if not isinstance(kernel, Kernel) or kernel.workspace_bytes < 0:
            raise TypeError(f"build returned {kernel!r}; expected a convengine.backend.Kernel")
        if kernel.packing and not problem.prepacked:
            raise TypeError("build returned a kernel that packs weights which are not prepacked")
        scope.require_room(kernel.workspace_bytes)
        return Built(self.choice, kernel, self.choice if self.suits_one_offs else None)

    def lower(self, problem: Problem, scope: Scope) -> tuple[Lowering, Scope]:
        """The steps of a rewrite's candidate, and the scope of its inner problems."""
        assert self.rewrite
        lowering = self.rewrite.lower(problem, self.candidate)
        scope.require_room(lowering.temporary_bytes)
        return lowering, replace(
            scope,
            rewrites=scope.rewrites[scope.rewrites.index(self.rewrite) + 1 :],
            path=(*scope.path, self.choice.label),
            reserved_bytes=scope.reserved_bytes + lowering.temporary_bytes,
            outclassed=frozenset(),
        )

    def assemble(self, lowering: Lowering, inner: Sequence[Built], runtime: Runtime) -> Built:
        """Builds the kernel of a rewrite's candidate, from one for each of its inner problems."""
        kernels = {problem: each.kernel for problem, each in zip(lowering.inner_problems, inner, strict=True)}
        choice = Choice(candidate=str(self.candidate), inner=tuple(each.choice for each in inner))
        leak_free = tuple(each.leak_free for each in inner)
        leaks = not (self.suits_one_offs and all(leak_free))
        kernel = compose(lowering, kernels, runtime)
        return Built(choice, kernel, None if leaks else choice.model_copy(update={"inner": leak_free}))

    def own_steps(self, problem: Problem, scope: Scope) -> Kernel | None:
        """A rewrite's kernel without its inner problems, if it has both those and steps of its own."""
        if not self.rewrite:
            return None
        lowering = self.rewrite.lower(problem, self.candidate)
        steps = [step for step in lowering.steps if isinstance(step, Transform)]
        if len(steps) in (0, len(lowering.steps)):
            return None
        scope.require_room(lowering.temporary_bytes)
        return compose(replace(lowering, steps=list(steps), packing_steps=[]), {}, scope.runtime)


@functools.lru_cache(1024)  # A layer's sizes share it.
def _choice(candidate: str, backend: str | None) -> Choice:
    return Choice(candidate=candidate, backend=backend)


def backend_offers(backend: Backend, problem: Problem, tier: Tier) -> Iterator[Offer]:
    """A backend's candidates for `problem` in one tier, as offers."""
    if unknown := unknown_features(backend, problem):
        raise UnsupportedError(
            "it has no int8" if "int8" in unknown else f"it does not fuse {' or '.join(sorted(unknown))}"
        )
    for candidate in backend.candidates(problem, tier):
        if not isinstance(candidate, Candidate):
            raise TypeError(f"candidates gave {candidate!r}; expected a convengine.backend.Candidate")
        yield Offer(candidate, backend=backend)


def listed(backend: Backend, problem: Problem, scope: Scope) -> list[Offer]:
    """The offers of a backend that a contest in this scope takes."""
    offers = backend_offers(backend, problem, scope.tier)
    if scope.is_shortlist:
        ready = (
            each for each in offers if each.candidate.build_s < LONG_BUILD_S and not each.objection(scope)
        )
        return list(itertools.islice(ready, _SHORTLIST))
    return list(offers)


def rewrite_offers(rewrite: Rewrite, problem: Problem) -> list[Offer]:
    """A rewrite's candidates for `problem`, as offers. A prologue is removed before any other rewrite."""
    if (problem.prologue and not rewrite.removes_prologue) or (
        problem.encodings and not rewrite.takes_integers
    ):
        return []
    return [Offer(candidate, rewrite=rewrite) for candidate in rewrite.candidates(problem)]


def restore(choice: Choice, problem: Problem, scope: Scope, borrowed: bool = False) -> Built:
    """Builds an earlier choice, or raises UnsupportedError if it is not on offer or not allowed.

    A `borrowed` one was made for another shape, and may take the same algorithm with other params.
    """
    if choice.backend:
        backends = [backend for backend in scope.backends if backend.name == choice.backend]
        offers = (offer for backend in backends for offer in backend_offers(backend, problem, scope.tier))
    else:
        offers = (offer for rewrite in scope.rewrites for offer in rewrite_offers(rewrite, problem))
    algorithm = choice.candidate.partition("(")[0] if borrowed and choice.backend else None
    match = None
    for offer in offers:
        if str(offer.candidate) == choice.candidate and not offer.objection(scope):
            match = offer
            break
        if match is None and offer.candidate.name == algorithm and not offer.objection(scope):
            match = offer
    if match is None:
        raise UnsupportedError(f"{choice.label} is not on offer")
    if match.backend:
        return match.build(problem, scope)
    lowering, inside = match.lower(problem, scope)
    if len(lowering.inner_problems) > len(choice.inner):
        raise UnsupportedError(f"{choice.label} has more inner problems than it had")
    pairs = zip(choice.inner, lowering.inner_problems, strict=False)
    return match.assemble(lowering, [restore(*pair, inside, borrowed) for pair in pairs], scope.runtime)
