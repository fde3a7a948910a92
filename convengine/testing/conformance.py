"""Checks every candidate of one backend, on every element."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from convengine.arrays.foreign import ForeignAdapter
from convengine.dispatch.workspace import device_context
from convengine.ir.precision import Precision
from convengine.ir.problem import Problem
from convengine.planning.contest import Contest, TuningSession
from convengine.planning.offers import Scope
from convengine.planning.policy import Policy
from convengine.planning.records import Outcome, Trial, flatten
from convengine.planning.registry import Registry, home_device
from convengine.planning.schedule import Mode
from convengine.plugin_api.kernel import Backend, Tier
from convengine.runtimes import runtime_for
from convengine.selection.tuner import complete
from convengine.testing.problems import problems as standard_problems
from convengine.testing.problems import quantized_problems


@dataclass
class Tally:
    """The totals of a conformance run on one backend."""

    passed: int = 0  # Candidates.
    declined: int = 0  # Problems.
    faults: list[tuple[Problem, Trial]] = field(default_factory=list)

    @property
    def conforms(self) -> bool:
        """Whether some candidate passed and none failed, so declining every problem does not conform."""
        return self.passed > 0 and not self.faults


def resolve(backend: Backend | str) -> Backend:
    """An installed backend by name, or the backend itself. Raises UnavailableError if it cannot run."""
    name = backend if isinstance(backend, str) else backend.name
    return Registry.for_config([name], [] if isinstance(backend, str) else [backend]).allowed[0]


def check_problem(backend: Backend | str, problem: Problem, precision: Precision = "standard") -> list[Trial]:
    """The trials of all that the backend offers for `problem`, in both tiers and inside rewrites.

    Each candidate that `precision` allows runs between guard bands, on poisoned scratch, and is compared
    with float64. One that passed has an `error`; one that did not has the outcome "wrong" or "failed".
    """
    backend = resolve(backend)
    runtime = runtime_for(problem.device)
    session = TuningSession(device_context(runtime, ForeignAdapter(), None, 0), Mode.EXHAUSTIVE)
    with runtime.activate():
        scopes = [Scope(runtime, Policy(precision=precision), (backend,), tier) for tier in Tier]
        results = [complete(Contest(problem, scope, session).run()) for scope in scopes]
    return [trial for _, trials in results for _, trial in flatten(trials)]


def tally(backend: Backend, problems: Iterable[Problem], precision: Precision) -> Tally:
    """Checks the backend on each problem, and counts what passed, what failed and what it declined."""
    result = Tally()
    for problem in problems:
        trials = check_problem(backend, problem, precision)
        faults = [trial for trial in trials if trial.outcome in (Outcome.WRONG, Outcome.FAILED)]
        passed = sum(
            trial.error is not None and bool(trial.backend) and trial not in faults for trial in trials
        )
        result.faults += [(problem, trial) for trial in faults]
        result.passed += passed
        result.declined += not (passed or faults)
    return result


def suite_for(backend: Backend, device: str | None = None) -> list[Problem]:
    """The standard problems, with the quantized ones if the backend declares int8."""
    device, has_integers = device or home_device(backend), "int8" in getattr(backend, "features", ())
    return standard_problems(device) + (quantized_problems(device) if has_integers else [])


def assert_conforms(
    backend: Backend | str, problems: Iterable[Problem] | None = None, precision: Precision = "standard"
) -> None:
    """Raises AssertionError if any candidate is wrong or raises, or if the backend computes nothing."""
    backend = resolve(backend)
    result = tally(backend, suite_for(backend) if problems is None else problems, precision)
    if not result.conforms:
        faults = "\n".join(f"{problem}: {trial.name}: {trial.reason}" for problem, trial in result.faults)
        raise AssertionError(faults or f"{backend.name} declined every problem")
