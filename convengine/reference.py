"""The backend of last resort: plain sums in float64, on NumPy, for every problem and device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine._support.locks import lock_across_fork
from convengine.backend import Backend, Candidate, Kernel, Operands, Problem, Tier, hookimpl
from convengine.ir.problem import FEATURES
from convengine.runtimes import runtime_for

_BLOCK_ELEMENTS = 1 << 16  # Of each temporary, unless one position's channels or one tap's weights are more.

_Block = tuple[range, ...]  # Samples, then a range on each spatial axis.
_multiplying = lock_across_fork()  # A fork hangs if OpenBLAS's threads are at work for another thread.


def compute(problem: Problem, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Writes the result, which is among `arrays`, a small block at a time so that it needs no scratch."""
    with np.errstate(all="ignore"):
        if problem.kind.result == "w":
            _filter_gradient(problem, arrays)
            return
        for block in _blocks(problem, problem.kind.result):
            _result_block(problem, arrays, block)


def _blocks(problem: Problem, role: str) -> Iterator[_Block]:
    """Tiles the samples and positions of one tensor."""
    shape = problem.tensors[role].shape
    room = _BLOCK_ELEMENTS // max(problem.x.shape[1], problem.y.shape[1])
    tilings: list[list[range]] = []
    for extent in reversed((shape[0], *shape[2:])):
        length = min(max(room, 1), extent)
        room //= extent
        tilings.insert(0, [range(start, min(start + length, extent)) for start in range(0, extent, length)])
    return itertools.product(*tilings)


def _index(block: _Block) -> tuple[slice, ...]:
    samples, *positions = (slice(r.start, r.stop, r.step) for r in block)
    return samples, slice(None), *positions


def _taps(problem: Problem, block: _Block, in_wide: bool) -> Iterator[tuple[tuple[int, ...], _Block, _Block]]:
    """Each tap that meets `block`, with the wide and the narrow elements that it joins there."""
    by_axis = []
    for axis, limits in zip(problem.axes, block[1:], strict=True):
        meetings = []
        for tap in range(axis.taps):
            wide, narrow = axis.meeting(tap)
            own = wide if in_wide else narrow
            first, stop = (max(-((own.start - end) // own.step), 0) for end in (limits.start, limits.stop))
            if own[first:stop]:
                meetings.append((tap, wide[first:stop], narrow[first:stop]))
        by_axis.append(meetings)
    for meeting in itertools.product(*by_axis):
        taps, wides, narrows = zip(*meeting, strict=True)
        yield taps, (block[0], *wides), (block[0], *narrows)


def _matrices(array: NDArray[Any], block: _Block, groups: int) -> NDArray[np.float64]:
    """A block of a tensor in float64, as [groups, channels of a group, elements of the block]."""
    values = np.ascontiguousarray(array[_index(block)].swapaxes(0, 1), dtype=np.float64)
    return values.reshape(groups, -1, math.prod(map(len, block)))


def _source_matrices(
    problem: Problem, arrays: Mapping[str, NDArray[Any]], block: _Block
) -> NDArray[np.float64]:
    """`_matrices` of the activations that the pass reads, after any prologue or less their zero point."""
    source = arrays[problem.kind.inputs[0]]
    if problem.encodings:
        return _matrices(source, block, problem.groups) - problem.encodings.x.zero_point
    if not problem.prologue:
        return _matrices(source, block, problem.groups)

    def rows(role: str) -> NDArray[np.float64] | None:
        if role not in arrays:
            return None
        own = np.broadcast_to(arrays[role], source.shape[:2])[_index(block)[:2]]
        return own.astype(np.float64).reshape(*own.shape, *[1] * len(problem.axes))

    values = source[_index(block)].astype(np.float64)
    problem.prologue.apply(values, rows("x_scale"), rows("x_shift"))
    return _matrices(values, tuple(range(len(each)) for each in block), problem.groups)


def _matmul(left: NDArray[np.float64], right: NDArray[np.float64]) -> NDArray[np.float64]:
    with _multiplying:
        return left @ right


def _result_block(problem: Problem, arrays: Mapping[str, NDArray[Any]], block: _Block) -> None:
    kind, groups = problem.kind, problem.groups
    in_wide = kind.result == kind.wide
    channels = problem.result.shape[1]
    by_tap = np.moveaxis(arrays["w"], (0, 1), (-2, -1))
    sums = np.zeros((channels, *map(len, block)))
    for taps, wide, narrow in _taps(problem, block, in_wide):
        written, read = (wide, narrow) if in_wide else (narrow, wide)
        weights = by_tap[taps].astype(np.float64).reshape(groups, -1, problem.w.shape[1])
        weights = weights.swapaxes(1, 2) if in_wide else weights
        multiply = np.multiply if weights.shape[2] == 1 else _matmul
        positions = (
            slice(r.start - b.start, r.stop - b.start, r.step) for r, b in zip(written, block, strict=True)
        )
        target = sums[:, *positions]
        target += multiply(weights, _source_matrices(problem, arrays, read)).reshape(target.shape)

    values = sums.swapaxes(0, 1)
    bias, slope, w_scale = (
        arrays[role].astype(np.float64).reshape(-1, *[1] * len(problem.axes)) if role in arrays else None
        for role in ("bias", "slope", "w_scale")
    )
    side_input = arrays["side_input"][_index(block)].astype(np.float64) if "side_input" in arrays else None
    if (encodings := problem.encodings) and w_scale is not None:
        values = encodings.finish(values * w_scale, problem.epilogue, bias, side_input, slope)
        values = encodings.y.encode(values) if encodings.y else values
    else:
        problem.epilogue.accumulate(values, bias, side_input)
        problem.epilogue.activate(values, slope)
    arrays[kind.result][_index(block)] = values


def _filter_gradient(problem: Problem, arrays: Mapping[str, NDArray[Any]]) -> None:
    kind, groups = problem.kind, problem.groups
    sums = np.zeros((*problem.w.shape[2:], groups, problem.w.shape[0] // groups, problem.w.shape[1]))
    for block in _blocks(problem, kind.narrow):
        for taps, wide, narrow in _taps(problem, block, in_wide=False):
            slid_over = _matrices(arrays[kind.wide], wide, groups)
            sums[taps] += _matmul(_matrices(arrays[kind.narrow], narrow, groups), slid_over.swapaxes(1, 2))
    arrays["w"][...] = np.moveaxis(sums.reshape(*problem.w.shape[2:], *problem.w.shape[:2]), (-2, -1), (0, 1))


class ReferenceBackend:
    """The backend of last resort, which computes any problem in NumPy, copying a GPU's to the host."""

    name = "reference"
    device_type = "any"
    api_version = 1
    features = FEATURES
    is_last_resort = True

    def fingerprint(self, device: str) -> str:
        return "1"

    def candidates(self, problem: Problem, tier: Tier) -> list[Candidate]:
        return [Candidate("numpy")] if tier is Tier.FIRST else []

    def build(self, problem: Problem, candidate: Candidate) -> Kernel:
        def run(operands: Operands, workspace: int, stream: int) -> None:
            tensors = problem.tensors.items()
            compute(problem, {role: spec.as_numpy(getattr(operands, role)) for role, spec in tensors})

        def run_through_host(operands: Operands, workspace: int, stream: int) -> None:
            runtime = runtime_for(problem.device)
            starts, copies, addresses = {}, {}, {}
            for role, spec in problem.tensors.items():
                starts[role] = getattr(operands, role) + spec.bounds[0]
                copies[role] = runtime.download(starts[role], spec.span_bytes, stream)
                addresses[role] = copies[role].ctypes.data - spec.bounds[0]
            run(Operands(**addresses), workspace, stream)
            runtime.upload(starts[problem.kind.result], copies[problem.kind.result], stream)

        return Kernel(run if problem.device == "cpu" else run_through_host)


@hookimpl
def convengine_backends() -> list[Backend]:
    """Registers the reference backend, as any plugin does its own."""
    return [ReferenceBackend()]
