"""Backends whose speed, scratch and faults a test chooses. They need no PyTorch, so children start fast."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from convengine import reference
from convengine.backend import Candidate, Kernel, Tier, UnsupportedError


@dataclass
class Algorithm:
    seconds: float = 1.0  # On the fake clock.
    workspace: Any = 0  # Bytes, or a function of the problem.
    fault: Any = None  # Called with the problem, the arrays by role and the workspace, in place of the sums.
    notes: frozenset = field(default_factory=frozenset)
    tier: Tier = Tier.FIRST
    build_s: float = 0
    takes: Any = None  # A predicate on the problem.


class FakeBackend:
    device_type = "cpu"
    api_version = 1

    def __init__(self, name="fake", clock=None, version="1", **algorithms):
        self.name, self.clock, self.version = name, clock, version
        self.algorithms = algorithms or {"only": Algorithm()}
        self.runs = Counter()
        self.asked = []

    def fingerprint(self, device):
        return self.version

    def candidates(self, problem, tier):
        self.asked.append(problem)
        taken = {name: a for name, a in self.algorithms.items() if a.takes is None or a.takes(problem)}
        if not taken:
            raise UnsupportedError("not its kind of problem")
        return [
            Candidate(name, notes=a.notes, build_s=a.build_s) for name, a in taken.items() if a.tier is tier
        ]

    def build(self, problem, candidate):
        algorithm = self.algorithms[candidate.name]

        def run(operands, workspace, stream):
            self.runs[candidate.name] += 1
            if self.clock:
                self.clock.now += algorithm.seconds
            arrays = {role: spec.as_numpy(getattr(operands, role)) for role, spec in problem.tensors.items()}
            if algorithm.fault:
                algorithm.fault(problem, arrays, workspace)
            else:
                reference.compute(problem, arrays)

        return Kernel(
            run, algorithm.workspace(problem) if callable(algorithm.workspace) else algorithm.workspace
        )


class Anything(reference.ReferenceBackend):
    """It takes every inner problem as it is, on any device, so that a pinned rewrite is the only one."""

    name = "anything"
    is_last_resort = False


def plain(problem):
    return not problem.epilogue
