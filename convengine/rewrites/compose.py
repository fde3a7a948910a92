"""Joins a Lowering and its inner kernels into one Kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convengine.ir.problem import Problem
from convengine.ir.tensor import align_scratch
from convengine.plugin_api.kernel import Kernel, Operands, Packing
from convengine.rewrites.lowering import PACKED, WORKSPACE, Inner, Lowering, Transform
from convengine.rewrites.view import View
from convengine.runtimes import Elementwise, Fourier, FrameSum, Runtime

# A step finds its addresses in one tuple: the operands, the workspace, and a 0 for absent tensors.
_SLOTS = {name: slot for slot, name in enumerate((*Operands._fields, WORKSPACE, None))}
_Step = Callable[[Sequence[int], int], None]
_Place = tuple[str | None, int]


def compose(lowering: Lowering, kernels: Mapping[Problem, Kernel], runtime: Runtime) -> Kernel:
    if _only_relabels(lowering):
        return kernels[lowering.inner_problems[0]]
    packs = _Packs(lowering, runtime)
    steps = [
        _transform(step, runtime)
        if isinstance(step, Transform)
        else _inner(step, kernels[step.problem], packs, lowering.temporary_bytes)
        for step in lowering.steps
    ]

    def run(operands: Operands, workspace: int, stream: int) -> None:
        bases = (*operands, workspace, 0)
        for step in steps:
            step(bases, stream)

    # Inner problems run one after another, so they share the workspace that follows the temporaries.
    inner_bytes = max((kernel.workspace_bytes for kernel in kernels.values()), default=0)
    return Kernel(run, lowering.temporary_bytes + inner_bytes, packs.packing())


def _only_relabels(lowering: Lowering) -> bool:
    """Whether the one step reads the operands where they are, so that its kernel serves as it is."""
    match lowering.steps:
        case [Inner(views=views)]:
            return all(_place(view) == (role, 0) for role, view in views.items())
    return False


def _place(view: View | None) -> _Place:
    return (view.buffer, view.offset_bytes) if view else (None, 0)


def _resolver(places: Sequence[_Place]) -> Callable[[Sequence[int]], Any]:
    """A function from the buffers' addresses to those of `places`."""
    pick = operator.itemgetter(*(_SLOTS[buffer] for buffer, _ in places))
    offsets = [offset for _, offset in places]
    if not any(offsets):
        return pick
    return lambda bases: map(operator.add, pick(bases), offsets)


def _runtimes_kernel(step: Transform, runtime: Runtime) -> Callable[..., None]:
    match step.operation:
        case Elementwise():
            return runtime.elementwise(step.operation)
        case Fourier():
            return runtime.fourier(step.operation)
        case FrameSum():
            return runtime.frame_sum(step.operation)
    return runtime.spectral_product(step.operation)


def _transform(step: Transform, runtime: Runtime) -> _Step:
    run = _runtimes_kernel(step, runtime)
    resolve = _resolver([_place(view) for view in step.views])

    def transform(bases: Sequence[int], stream: int) -> None:
        run(*resolve(bases), stream)

    return transform


def _inner(step: Inner, kernel: Kernel, packs: _Packs, workspace_offset: int) -> _Step:
    packed = packs.place_for(step.views["w"], kernel.packing) if kernel.packing else (None, 0)
    resolve = _resolver([_place(step.views.get(role)) for role in Operands._fields[:-1]] + [packed])
    run, workspace = kernel.run, _SLOTS[WORKSPACE]

    def inner(bases: Sequence[int], stream: int) -> None:
        run(tuple.__new__(Operands, resolve(bases)), bases[workspace] + workspace_offset, stream)

    return inner


class _Packs:
    """Lays out the packed weights: the rewrite's own copies, then each inner kernel's."""

    def __init__(self, lowering: Lowering, runtime: Runtime) -> None:
        self._own = tuple(lowering.packing_steps)
        self._steps = [_transform(step, runtime) for step in self._own]
        self._nbytes = lowering.packed_bytes
        self._offsets: dict[tuple[_Place, str], int] = {}

    def place_for(self, weights: View, packing: Packing) -> _Place:
        key = _place(weights), packing.key
        if key not in self._offsets:
            self._offsets[key] = self._nbytes
            resolve = _resolver([_place(weights), (PACKED, self._nbytes)])
            self._steps.append(lambda bases, stream: packing.run(*resolve(bases), stream))  # type: ignore[call-arg]
            self._nbytes += align_scratch(packing.nbytes)
        return PACKED, self._offsets[key]

    def packing(self) -> Packing | None:
        def run(w: int, packed: int, stream: int) -> None:
            bases = (*Operands(0, w, 0, packed=packed), 0, 0)
            for step in self._steps:
                step(bases, stream)

        return Packing(repr((self._own, self._offsets)), self._nbytes, run) if self._steps else None
