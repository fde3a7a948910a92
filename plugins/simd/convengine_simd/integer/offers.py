"""The candidates for a quantized problem, and their kernels."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from convengine.backend import Candidate, Kernel, Packing, Problem, UnsupportedError, native_run
from convengine_simd import builds
from convengine_simd.integer import tilings
from convengine_simd.integer.layer import Layer, Tiling
from convengine_simd.integer.tilings import Machine

TILES = "int8_tiles"
# Each method's number in layer.h, and its cost model.
_METHODS = {
    TILES: (0, tilings.products),
    "int8_dots": (0, tilings.products),
    "int8_depthwise": (1, tilings.depthwise),
    "int8_winograd": (2, tilings.winograd),
}
_OFFERED = 4  # Of one method.
# The contest times a kernel on weights that are in the cache, and in a network they are not. So it only
# chooses among tilings whose estimates, which count that, are close. Methods may be further apart.
_MAX_TILING_RATIO, _MAX_METHOD_RATIO = 1.25, 2
_MAX_THREAD_BYTES = 2**28  # The kernels keep offsets into a thread's scratch in 32 bits.
_SINGLE_THREAD_CYCLES = 20_000


class _Offer(NamedTuple):
    """A method with one of its tilings, and their estimated cost."""

    cycles: float
    method: str
    tiling: Tiling

    @property
    def candidate(self) -> Candidate:
        """The candidate that names it."""
        pairs = zip(Tiling._field_defaults.items(), self.tiling, strict=True)
        return Candidate(self.method, {name: value for (name, default), value in pairs if value != default})


_layer = functools.lru_cache(1)(Layer)  # Adapting a candidate and building it both need it.


def _tiling(candidate: Candidate) -> Tiling:
    return Tiling(**{key: int(value) for key, value in candidate.params.items()})


def _load(name: str) -> Any:
    return importlib.import_module(f"{__package__}._{name}_32")


@functools.cache
def extensions_of(instruction_set: str) -> list[str]:
    """The builds that add dot products of bytes to an instruction set, and that can run here."""
    wanted = {"avx512": ("avx512_vnni", "amx"), "avx2": ("avx2_vnni",)}.get(instruction_set, ())
    built = [name for name in wanted if importlib.util.find_spec(f"{__package__}._{name}_32")]
    return [name for name in built if _load("portable").support()[name]]


class IntegerKernels:
    """Those of one instruction set, with some of its extensions."""

    def __init__(self, instruction_set: str, extensions: tuple[str, ...]) -> None:
        vectors = next((name for name in extensions if name.endswith("vnni")), instruction_set)
        self._names = {
            method: "amx" if method == TILES else vectors
            for method in _METHODS
            if method != TILES or "amx" in extensions
        }
        self._threads = builds.load(instruction_set).threads
        self._offers = functools.lru_cache(64)(self._list)

    def candidates(self, problem: Problem) -> list[Candidate]:
        """The likeliest winner comes first."""
        return [each.candidate for each in self._offers(problem.with_default_scalars(), self._threads())]

    def cycles(self, problem: Problem) -> float:
        """The estimate for its first candidate."""
        return self._offers(problem.with_default_scalars(), self._threads())[0].cycles

    def adapt(self, problem: Problem, candidate: Candidate) -> Candidate:
        """The best tiling for these extents that is like the candidate's, and has the same packing."""
        for offer in self._of_method(_layer(problem), candidate.name, self._threads(), _tiling(candidate)):
            return offer.candidate
        raise UnsupportedError(f"{candidate.name} does not suit these extents")

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        """The kernel of one of its candidates."""
        name, layer = self._names[candidate.name], _layer(problem)
        module, tiling = _load(name), _tiling(candidate)
        context = layer.encode(_METHODS[candidate.name][0], tiling)
        workspace_bytes, packed_bytes, _ = module.needs(context)
        packing = None
        if problem.prepacked:
            form = name, candidate.name, problem.w, problem.groups, tiling.merges, problem.dilation[-1] == 1
            packing = Packing.of(f"simd {form}", packed_bytes, native_run(module.PACK, context))
            packing = replace(packing, is_all_it_reads=True)
        return Kernel(native_run(module.RUN, context), workspace_bytes, packing, resident_bytes=len(context))

    def _list(self, problem: Problem, threads: int) -> list[_Offer]:
        layer, offers = Layer(problem), []
        for method in self._names:
            own = list(itertools.islice(self._of_method(layer, method, threads), _OFFERED))
            offers += [each for each in own if each.cycles <= _MAX_TILING_RATIO * own[0].cycles]
        if not offers:
            raise UnsupportedError("its windows are too large for a thread's buffers")
        return [each for each in sorted(offers) if each.cycles <= _MAX_METHOD_RATIO * min(offers).cycles]

    def _of_method(
        self, layer: Layer, method: str, threads: int, like: Tiling | None = None
    ) -> Iterator[_Offer]:
        """The best tiling of each kind, the best first."""
        module = _load(self._names[method])
        number, estimate = _METHODS[method]
        machine = Machine(module.LANES, module.TERMS, method == TILES, threads, like)
        found = list(estimate(layer, machine))
        if found and threads > 1 and min(found).cycles < _SINGLE_THREAD_CYCLES:
            found += estimate(layer, machine._replace(threads=1))
        seen = set()
        for cycles, tiling, kind in sorted(found):
            key = kind, tiling.threads
            if key not in seen and module.needs(layer.encode(number, tiling))[2] <= _MAX_THREAD_BYTES:
                seen.add(key)
                yield _Offer(cycles, method, tiling)
