"""What backends and rewrites offer, and what they build."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Protocol, runtime_checkable

from convengine.executor import Run
from convengine.ir.problem import Problem
from convengine.ir.roles import Operands as Operands

API_VERSION = 1


class Tier(Enum):
    """Which of its candidates a backend is asked for.

    FALLBACK candidates aim only at working, and are asked for when no FIRST one does.
    """

    FIRST = "first"
    FALLBACK = "fallback"


class Note(StrEnum):
    """A property of a candidate that rules it out for some uses."""

    TF32 = "rounds float32 inputs to TF32"
    INDIRECT = "is not a direct sum"  # Winograd, FFT, or products with inserted zeros.
    DROPS_NAN = "may drop a NaN in its activation"
    NONDETERMINISTIC = "is not deterministic"
    LEAKS = "keeps memory for each shape that it is built for"  # So one-off shapes do not borrow it.
    UNLIKELY = "is expected to lose"  # So short tunings skip it, once another of its backend's works.


@dataclass(frozen=True)
class Candidate:
    """One way to compute a problem. Its name and params must tell it from the backend's others.

    `build_s` is a guess at how long it takes to compile. Such a candidate is tried only if that much of
    the tuning budget is left, and from a second up only after the others.
    """

    name: str
    params: Mapping[str, int | str] = field(default_factory=dict)
    notes: frozenset[Note] = frozenset()
    build_s: float = 0.0

    def __str__(self) -> str:
        params = ",".join(f"{name}={value}" for name, value in self.params.items())
        return f"{self.name}({params})" if params else self.name


@dataclass(frozen=True)
class Packing:
    """How a kernel transforms constant weights, once, into `Operands.packed`.

    `run(w, packed, stream)` fills `nbytes`. Kernels whose `key`s are equal share one copy, so a key
    must name the backend and everything that the copy depends on, apart from the weights' values.

    The two flags let a graph free the plain weights. `is_all_it_reads` says that the kernel never reads `w`,
    and `is_verbatim` that the copy holds each weight unchanged, and nothing else but zeros.
    """

    key: str
    nbytes: int
    run: Callable[[int, int, int], None]
    is_all_it_reads: bool = False
    is_verbatim: bool = False

    @classmethod
    def of(cls, key: str, nbytes: int, run: Run) -> Packing:
        """A Packing from a kernel's `run` that reads `w`, writes `packed` and has no workspace."""
        return cls(key, nbytes, lambda w, packed, stream: run(Operands(0, w, 0, packed=packed), 0, stream))


@dataclass(frozen=True)
class Kernel:
    """A built candidate. Any number of threads may call `run(operands, workspace, stream)` at once.

    It writes the result's elements and `workspace_bytes` at `workspace`, and nothing else. The device
    is current while it runs. On a GPU it queues its work on `stream` and does not wait. A `run` in
    Python holds the GIL. One from `native_run` or `Launcher.bind` does not.

    `resident_bytes` is about how much memory the kernel itself holds, such as its generated code.
    """

    run: Run
    workspace_bytes: int = 0
    packing: Packing | None = None
    resident_bytes: int = 48 * 2**10


@runtime_checkable
class Backend(Protocol):
    """A source of convolution kernels for one type of device, which is what a plugin implements.

    Making one must be cheap and load no library.

    Five members are optional, and the functions below describe them: `features`, `is_last_resort`,
    `estimated_cost`, `adapt` and `adapting_s`.
    """

    name: str
    device_type: str  # "cpu", "cuda", or "any".
    api_version: int

    def fingerprint(self, device: str) -> str:
        """Text that changes whenever old timings stop being valid.

        Raises UnavailableError, saying what to install, if the backend cannot run on `device`.
        """

    def candidates(self, problem: Problem, tier: Tier) -> Iterable[Candidate]:
        """The kernels that the backend has for `problem` as it is, likeliest winner first.

        It runs no kernel.

        To decline with a reason that users can read, raise UnsupportedError.
        """

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        """Builds one of `candidates(problem, ...)`, or raises UnsupportedError."""


def unknown_features(backend: Backend, problem: Problem) -> frozenset[str]:
    """Those of `problem.features` that are not in the backend's `features`, which by default is empty.

    A backend is never shown a problem that has any, since it might compute it without them.
    """
    return problem.features.difference(getattr(backend, "features", ()))


def is_last_resort(backend: Backend) -> bool:
    """Whether the backend has `is_last_resort = True`: it is never timed, and serves what no other can."""
    return getattr(backend, "is_last_resort", False)


def estimated_cost(backend: Backend, problem: Problem) -> float:
    """The backend's `estimated_cost(problem)`, by which backends are ranked. Without one it is infinite.

    It is the time of its first candidate, over that of a direct sum in float32 at the device's peak.
    """
    try:
        if unknown_features(backend, problem):
            return math.inf
        return float(backend.estimated_cost(problem))  # type: ignore[attr-defined]
    except Exception:  # If the backend is at fault, `candidates` will show that.
        return math.inf


def is_adaptable(backend: Backend) -> bool:
    """Whether the backend has `adapt(problem, candidate)`, which quickly gives a candidate for new extents.

    `candidate` was offered for a problem that differs only in batch and extents. The result is the same
    algorithm, with the same packing. No candidate that LEAKS, or whose `build_s` is a second, is passed.
    """
    return hasattr(backend, "adapt")


def adapting_s(backend: Backend) -> float:
    """The backend's `adapting_s`: about how long it takes to adapt and build a candidate. By default, 0."""
    return getattr(backend, "adapting_s", 0.0)
