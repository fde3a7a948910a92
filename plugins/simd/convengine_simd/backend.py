"""What our kernels offer for a problem: the few tilings of each method that its cost model ranks best."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from convengine.backend import (
    Candidate,
    Kernel,
    Note,
    Packing,
    Problem,
    Tier,
    UnsupportedError,
    native_run,
    source_digest,
)
from convengine_simd import builds, depthwise, direct, im2col, planar, pointwise, spectral, stencil, winograd
from convengine_simd.builds import Build
from convengine_simd.costs import Estimate, Machine
from convengine_simd.descriptor import ConvDescriptor, Method, Tiling
from convengine_simd.integer.offers import IntegerKernels, extensions_of

_SOURCES = __package__, "convengine.runtimes.cpu"  # Its kernels include files of the second.
# Each method's cost model, and how many of its tilings are offered.
_Models: TypeAlias = dict[Method, tuple[Callable[[ConvDescriptor, Machine], Iterator[Estimate]], int]]
_GENERAL: _Models = {
    Method.DIRECT: (direct.estimates, 3),
    Method.WINOGRAD: (winograd.estimates, 5),
    Method.DEPTHWISE: (depthwise.estimates, 7),
    Method.FFT: (spectral.estimates, 2),
    Method.PLANAR: (planar.estimates, 2),
}
_FORWARD_ONLY: _Models = {
    Method.POINTWISE: (pointwise.estimates, 4),
    Method.STENCIL: (stencil.estimates, 3),
    Method.WINOGRAD: (winograd.piecewise_estimates, 4),
    Method.IM2COL: (im2col.estimates, 3),
}
_METHODS = _FORWARD_ONLY | _GENERAL
# Each takes some of a more general method's problems, and is all but sure to be the faster on those.
_SPECIAL_CASES = {Method.POINTWISE: Method.DIRECT, Method.STENCIL: Method.DEPTHWISE}
_WITHOUT_PROLOGUE = Method.FFT, Method.PLANAR
_MAX_COST_RATIO = 1.7  # A tiling whose estimate is this many times the best one's is not offered.
_SINGLE_THREAD_CYCLES = 40_000  # Below this estimate, one thread may be faster than several.
_MAX_THREAD_BYTES = 2**28  # The kernels keep offsets into a thread's scratch in 32 bits.
_MAX_FILTER_ROWS = 2**24  # Offsets into a panel of the filter have 32 bits too.


class SimdBackend:
    """The backend of our C kernels. It uses the processor's best instruction set, unless one is named.

    Likewise it uses all of that set's extensions for integers, unless some are listed.
    """

    name = "simd"
    device_type = "cpu"
    api_version = 1
    features = frozenset(
        {"hardswish", "hardsigmoid", "mish", "clip", "gelu_tanh", "prelu", "prologue", "int8", "rounded_sums"}
    )

    def __init__(self, instruction_set: str | None = None, extensions: tuple[str, ...] | None = None) -> None:
        self._named, self._extensions = instruction_set, extensions

    @functools.cached_property
    def _integers(self) -> IntegerKernels:
        name = self._instruction_set
        return IntegerKernels(
            name, tuple(extensions_of(name)) if self._extensions is None else self._extensions
        )

    @property
    def _instruction_set(self) -> str:
        return self._named or builds.usable_instruction_sets()[0]

    def fingerprint(self, device: str) -> str:
        return f"{self._instruction_set}, {source_digest(*_SOURCES)}"

    def candidates(self, problem: Problem, tier: Tier) -> list[Candidate]:
        if tier is Tier.FALLBACK:
            return []
        if problem.encodings:
            return self._integers.candidates(problem)
        build = builds.load(self._instruction_set, problem.dtype)
        offers = _best_offers(problem, build, build.threads())
        outdone = {_SPECIAL_CASES.get(offer.method) for offer in offers}
        likely = [offer.candidate for offer in offers if offer.method not in outdone]
        others = (offer.candidate for offer in offers if offer.method in outdone)
        return likely + [replace(each, notes=each.notes | {Note.UNLIKELY}) for each in others]

    def estimated_cost(self, problem: Problem) -> float:
        """The time of its first candidate, over that of a direct sum in float32 at the processor's peak."""
        build = builds.load(self._instruction_set, problem.dtype)
        threads, lanes = build.threads(), builds.load(self._instruction_set).LANES
        cycles = (
            self._integers.cycles(problem)
            if problem.encodings
            else _best_offers(problem, build, threads)[0].cycles
        )
        return cycles / (problem.flops / 2 / lanes / threads)

    def adapt(self, problem: Problem, candidate: Candidate) -> Candidate:
        """The best tiling for these extents that is like the candidate's, and has the same packing."""
        if problem.encodings:
            return self._integers.adapt(problem, candidate)
        method, like = _decode(candidate)
        build, conv = builds.load(self._instruction_set, problem.dtype), _descriptor(problem)
        machine, (estimates, _) = _machine(conv, build, build.threads())._replace(like=like), _METHODS[method]
        found = list(estimates(conv, machine))
        if like.threads == 1 < machine.threads:
            found += estimates(conv, machine._replace(threads=1))
        for _, tiling, _ in sorted(found, key=lambda estimate: estimate.cycles):
            if _fits(conv, build, method, tiling):
                return Candidate(candidate.name, _params(tiling), candidate.notes)
        raise UnsupportedError(f"{candidate.name} does not suit these extents")

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        if problem.encodings:
            return self._integers.build(problem, candidate)
        method, tiling = _decode(candidate)
        build = builds.load(self._instruction_set, problem.dtype)
        conv = _descriptor(problem).encode(method, tiling)
        workspace_bytes, packed_bytes, *_ = build.needs(conv)
        packing = None
        if problem.prepacked and packed_bytes:
            key = f"simd {self._instruction_set} {method.name} {_packed_form(problem, method, tiling)}"
            is_verbatim = method not in (Method.WINOGRAD, Method.FFT) and problem.dtype.itemsize > 2
            packing = Packing.of(key, packed_bytes, native_run(build.PACK, conv))
            packing = replace(packing, is_all_it_reads=True, is_verbatim=is_verbatim)
        return Kernel(native_run(build.RUN, conv), workspace_bytes, packing, resident_bytes=len(conv))


_descriptor = functools.lru_cache(1)(ConvDescriptor)  # Choosing and building a kernel need it several times.


def _params(tiling: Tiling) -> dict[str, int]:
    """The tiling's fields that are not defaults."""
    return {
        k: v for (k, default), v in zip(Tiling._field_defaults.items(), tiling, strict=True) if v != default
    }


def _decode(candidate: Candidate) -> tuple[Method, Tiling]:
    return Method[candidate.name.upper()], Tiling(**{k: int(v) for k, v in candidate.params.items()})


def _machine(conv: ConvDescriptor, build: Build, threads: int) -> Machine:
    return Machine(build.LANES, build.MAX_VECTORS, conv.problem.dtype.accumulator.itemsize, threads)


def _fits(conv: ConvDescriptor, build: Build, method: Method, tiling: Tiling) -> bool:
    """Whether the kernels' offsets stay within 32 bits."""
    is_short = conv.taps * conv.inputs <= _MAX_FILTER_ROWS
    return is_short and build.needs(conv.encode(method, tiling))[2] <= _MAX_THREAD_BYTES


def _packed_form(problem: Problem, method: Method, tiling: Tiling) -> tuple[object, ...]:
    """All that the packed weights depend on. Extents are no part of it, so that many shapes share a copy."""
    conv = _descriptor(problem)
    form = problem.w, conv.groups, conv.pass_.name, [(axis.taps, axis.stride) for axis in conv.axes]
    if method in (Method.DEPTHWISE, Method.PLANAR, Method.STENCIL):
        return form
    sizes = (
        (tiling.merges,)
        if method in (Method.DIRECT, Method.POINTWISE)
        else (tiling.rows, tiling.columns, tiling.pieces)
    )
    return *form, tiling.vectors, *sizes


class _Offer(NamedTuple):
    """A method with one of its tilings, and their estimated cost."""

    cycles: float
    method: Method
    tiling: Tiling

    @property
    def is_direct(self) -> bool:
        """Whether each output is a plain sum of its own products."""
        return self.method not in (Method.WINOGRAD, Method.FFT) and not self.tiling.merges

    @property
    def candidate(self) -> Candidate:
        """The candidate that names it."""
        notes = frozenset([] if self.is_direct else [Note.INDIRECT])
        return Candidate(self.method.name.lower(), _params(self.tiling), notes)


@functools.lru_cache(64)
def _best_offers(problem: Problem, build: Build, threads: int) -> list[_Offer]:
    """Each set of methods has a list of its own, so that no newer method displaces a stored choice."""
    conv = _descriptor(problem)
    machine = _machine(conv, build, threads)
    if not (general := _shortlist(conv, build, machine, _GENERAL)):
        raise UnsupportedError("its windows are too large for a thread's buffers")
    return sorted(general + _shortlist(conv, build, machine, _FORWARD_ONLY))


def _shortlist(conv: ConvDescriptor, build: Build, machine: Machine, methods: _Models) -> list[_Offer]:
    offers = sorted(_offers(conv, build, machine, methods))
    if offers and machine.threads > 1 and offers[0].cycles < _SINGLE_THREAD_CYCLES:
        offers = sorted(offers + sorted(_offers(conv, build, machine._replace(threads=1), methods))[:2])
    # A strict policy needs the best direct sum, however poor it is beside the others.
    strict = next((offer for offer in offers if offer.is_direct), None)
    return [o for o in offers if o.cycles < _MAX_COST_RATIO * offers[0].cycles or o is strict]


def _offers(conv: ConvDescriptor, build: Build, machine: Machine, methods: _Models) -> Iterator[_Offer]:
    for method, (estimates, count) in methods.items():
        if conv.problem.prologue and method in _WITHOUT_PROLOGUE:
            continue
        best: dict[Hashable, _Offer] = {}
        for cycles, tiling, kind in sorted(estimates(conv, machine), key=lambda estimate: estimate[:2]):
            offer = _Offer(cycles, method, tiling)
            wanted = len(best) < count or (offer.is_direct and not any(o.is_direct for o in best.values()))
            if wanted and kind not in best and _fits(conv, build, method, tiling):
                best[kind] = offer
        yield from best.values()
