"""Checks every candidate of one backend, on every element."""

from __future__ import annotations

from collections.abc import Iterable

from convengine.arrays.foreign import ForeignAdapter
from convengine.kernel import Backend, Tier
from convengine.planning.contest import Contest, Meet, Mode
from convengine.planning.offers import Scope
from convengine.planning.policy import Policy
from convengine.planning.records import Outcome, Trial, flatten
from convengine.precision import Precision
from convengine.problem import Problem
from convengine.registry import Registry, home_device
from convengine.runtimes import runtime_for
from convengine.scratch import site_for
from convengine.testing.problems import problems as standard_problems

FAULTS = Outcome.WRONG, Outcome.FAILED


def resolve(backend: Backend | str) -> Backend:
    """An installed backend by name, or the backend itself. Raises UnavailableError if it cannot run."""
    name = backend if isinstance(backend, str) else backend.name
    registry = Registry([] if isinstance(backend, str) else [backend], [name])
    registry.require_all()
    return registry.allowed[0]


def check_problem(backend: Backend | str, problem: Problem, precision: Precision = "standard") -> list[Trial]:
    """The trials of all that the backend offers for `problem`, in both tiers and inside rewrites.

    Each candidate that `precision` allows runs between guard bands, on poisoned scratch, and is compared
    with float64. One that passed has an `error`; one that did not has the outcome "wrong" or "failed".
    """
    backend = resolve(backend)
    runtime = runtime_for(problem.device)
    meet = Meet(site_for(runtime, ForeignAdapter(), None, 0), Mode.EXHAUSTIVE)
    with runtime.activate():
        scopes = [Scope(runtime, Policy(precision=precision), (backend,), tier) for tier in Tier]
        return [trial for scope in scopes for _, trial in flatten(Contest(problem, scope, meet).run()[1])]


def assert_conforms(
    backend: Backend | str, problems: Iterable[Problem] | None = None, precision: Precision = "standard"
) -> None:
    """Raises AssertionError if any candidate is wrong or raises, or if the backend computes nothing."""
    backend = resolve(backend)
    faults, passed = [], 0
    for problem in standard_problems(home_device(backend)) if problems is None else problems:
        for trial in check_problem(backend, problem, precision):
            if trial.outcome in FAULTS:
                faults.append(f"{problem}: {trial.name}: {trial.reason}")
            else:
                passed += trial.error is not None
    if faults or not passed:
        raise AssertionError("\n".join(faults) or f"{backend.name} declined every problem")
