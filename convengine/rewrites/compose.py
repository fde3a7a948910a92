"""Joins a Lowering and its inner kernels into one Kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from convengine.executor import Address, StepList, chain
from convengine.ir.problem import Problem
from convengine.ir.roles import PACKED, WORKSPACE, Operands
from convengine.ir.tensor import align_scratch
from convengine.plugin_api.kernel import Kernel, Packing
from convengine.rewrites.lowering import Inner, Lowering, Transform
from convengine.rewrites.view import View
from convengine.runtimes import Runtime

_STEP_BYTES = 2**11


def compose(lowering: Lowering, kernels: Mapping[Problem, Kernel], runtime: Runtime) -> Kernel:
    """The kernel of a rewrite: one flat list of its steps and those of its inner kernels."""
    if _only_relabels(lowering):
        return kernels[lowering.inner_problems[0]]
    packed = _PackedLayout(lowering, runtime)
    steps = [
        _transform(step, runtime)
        if isinstance(step, Transform)
        else _inner(step, kernels[step.problem], packed, lowering.temporary_bytes)
        for step in lowering.steps
    ]
    # Inner problems run one after another, so they share the workspace that follows the temporaries.
    inner_bytes = max((kernel.workspace_bytes for kernel in kernels.values()), default=0)
    resident_bytes = sum(kernel.resident_bytes for kernel in kernels.values()) + _STEP_BYTES * len(steps)
    packing = packed.packing()
    if packing and not _reads_weights(lowering, kernels):
        packing = replace(packing, is_all_it_reads=True, is_verbatim=packed.is_verbatim)
    return Kernel(chain(*steps), lowering.temporary_bytes + inner_bytes, packing, resident_bytes)


def _only_relabels(lowering: Lowering) -> bool:
    """Whether the one step reads the operands where they are, so that its kernel serves as it is."""
    match lowering.steps:
        case [Inner(views=views)]:
            return all(view.address == (role, 0) for role, view in views.items())
    return False


def _reads_weights(lowering: Lowering, kernels: Mapping[Problem, Kernel]) -> bool:
    """Whether a call reads the plain weights."""
    for step in lowering.steps:
        packing = kernels[step.problem].packing if isinstance(step, Inner) else None
        if any(view.buffer == "w" for view in step.views.values()) and not (
            packing and packing.is_all_it_reads
        ):
            return True
    return False


def _addresses(step: Transform | Inner) -> dict[str, Address]:
    return {role: view.address for role, view in step.views.items()}


def _transform(step: Transform, runtime: Runtime) -> StepList:
    return chain(runtime.build(step.operation)).on(_addresses(step))


def _inner(step: Inner, kernel: Kernel, packed: _PackedLayout, workspace_offset: int) -> StepList:
    addresses = _addresses(step) | {WORKSPACE: (WORKSPACE, workspace_offset)}
    if kernel.packing:
        addresses[PACKED] = packed.add(step.views["w"], kernel.packing)
    return chain(kernel.run).on(addresses)


class _PackedLayout:
    """Lays out the packed weights: the rewrite's own copies, then each inner kernel's."""

    def __init__(self, lowering: Lowering, runtime: Runtime) -> None:
        self._own = tuple(lowering.packing_steps)
        self._steps = [_transform(step, runtime) for step in self._own]
        self._nbytes = lowering.packed_bytes
        self._offsets: dict[tuple[Address, str], int] = {}
        self._weights = lowering.operands["w"]
        self.is_verbatim = False  # It is just one inner kernel's verbatim copy of all the weights.

    def add(self, weights: View, packing: Packing) -> Address:
        """Makes room for an inner kernel's copy of `weights`, and returns where that lies."""

        def pack(operands: Operands, workspace: int, stream: int) -> None:
            packing.run(operands.w, operands.packed, stream)

        key = weights.address, packing.key
        if key not in self._offsets:
            is_whole = weights.buffer == "w" and weights.spec.size == self._weights.spec.size
            self.is_verbatim = packing.is_verbatim and is_whole and not self._steps
            self._offsets[key] = self._nbytes
            self._steps.append(chain(pack).on({"w": weights.address, PACKED: (PACKED, self._nbytes)}))
            self._nbytes += align_scratch(packing.nbytes)
        return PACKED, self._offsets[key]

    def packing(self) -> Packing | None:
        """What fills all of it, if there is anything to pack."""
        if not self._steps:
            return None
        return Packing.of(repr((self._own, self._offsets)), self._nbytes, chain(*self._steps))
