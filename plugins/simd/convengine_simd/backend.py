"""What our kernels offer for a problem: the few tilings of each method that its cost model ranks best."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from convengine.backend import Candidate, Kernel, Note, Packing, Problem, Tier, UnsupportedError
from convengine_simd import builds, depthwise, direct, winograd
from convengine_simd.builds import Build
from convengine_simd.costs import Guess, Machine
from convengine_simd.job import Job, Method, Tiling

_REVISION = 1  # Of this plugin's kernels and candidates: raising it makes stored selections stale.
_METHODS = {
    Method.DIRECT: (direct.guesses, 3),
    Method.WINOGRAD: (winograd.guesses, 5),
    Method.DEPTHWISE: (depthwise.guesses, 7),
}
_HOPELESS = 1.6  # Times the best guess.
_ALONE_CYCLES = 40_000  # Up to which one thread may beat a team.
_MAX_THREAD_BYTES = 2**28  # The kernels keep offsets in a thread's scratch in 32 bits,
_MAX_FILTER_ROWS = 2**24  # and those in a panel of the filter.


class SimdBackend:
    """It takes the processor's best instruction set, unless one is named."""

    name = "simd"
    device_type = "cpu"
    api_version = 1

    def __init__(self, instruction_set: str | None = None) -> None:
        self._named = instruction_set

    @property
    def _instruction_set(self) -> str:
        return self._named or builds.usable_instruction_sets()[0]

    def fingerprint(self, device: str) -> str:
        return f"{self._instruction_set}, revision {_REVISION}"

    def candidates(self, problem: Problem, tier: Tier) -> list[Candidate]:
        if tier is Tier.FALLBACK:
            return []
        build = builds.load(self._instruction_set, problem.dtype)
        if offers := _offers(problem, build, build.threads()):
            return list(offers)
        raise UnsupportedError("its windows are too large for a thread's buffers")

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        method = Method[candidate.name.upper()]
        tiling = Tiling(**{name: int(value) for name, value in candidate.params.items()})
        build, job = builds.load(self._instruction_set, problem.dtype), Job(problem).encode(method, tiling)
        workspace_bytes, packed_bytes, *_ = build.needs(job)
        packing = None
        if problem.prepacked:
            key = f"simd {self._instruction_set} {method.name} {_packed_form(problem, method, tiling)}"
            packing = Packing(key, packed_bytes, functools.partial(build.pack, job))
        return Kernel(functools.partial(build.run, job), workspace_bytes, packing)


def _packed_form(problem: Problem, method: Method, tiling: Tiling) -> tuple[object, ...]:
    """All that the packed weights depend on. Extents are no part of it, so that many shapes share a copy."""
    job = Job(problem)
    form = problem.w, job.groups, job.pass_.name, [(axis.taps, axis.stride) for axis in job.axes]
    if method is Method.WINOGRAD:
        return *form, tiling.vectors, tiling.rows, tiling.columns
    return (*form, tiling.vectors, tiling.merges) if method is Method.DIRECT else form


@functools.lru_cache(64)
def _offers(problem: Problem, build: Build, threads: int) -> list[Candidate]:
    job = Job(problem)
    if job.taps * job.inputs > _MAX_FILTER_ROWS:
        return []
    machine = Machine(build.LANES, build.MAX_VECTORS, problem.dtype.accumulator.itemsize, threads)
    found = _best_guesses(job, build, machine)
    if threads > 1 and found and found[0][0].cycles < _ALONE_CYCLES:
        found += _best_guesses(job, build, machine._replace(threads=1))[:2]
    found.sort()
    offers, best_cycles = [], {}
    for guess, method in found:
        notes = frozenset([Note.INDIRECT] if method is Method.WINOGRAD or guess.tiling.merges else [])
        # A strict policy needs the best direct sum, however poor it is beside the others.
        if notes not in best_cycles or guess.cycles < _HOPELESS * found[0][0].cycles:
            best_cycles[notes] = guess.cycles
            params = {k: v for k, v in guess.tiling._asdict().items() if v != Tiling._field_defaults[k]}
            offers.append(Candidate(method.name.lower(), params, notes))
    return offers


def _best_guesses(job: Job, build: Build, machine: Machine) -> list[tuple[Guess, Method]]:
    found = []
    for method, (guesses, count) in _METHODS.items():
        best: dict[Hashable, Guess] = {}
        for guess in sorted(guesses(job, machine), key=lambda guess: guess[:2]):
            wanted = len(best) < count or (not guess.tiling.merges and all(g.tiling.merges for g in best.values()))
            if wanted and guess.kind not in best:
                if build.needs(job.encode(method, guess.tiling))[2] <= _MAX_THREAD_BYTES:
                    best[guess.kind] = guess
        found += [(guess, method) for guess in best.values()]
    return sorted(found)
