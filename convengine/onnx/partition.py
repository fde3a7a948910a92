"""Divides a model's steps into stages, which are ours and another runtime's in turn."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from convengine.onnx.importer import Imported, Kind, Step

# The multiplications that pay for leaving another runtime and coming back, and for a new size's planning.
MIN_WORK = 2**29
# With the input that has their weights.
_PRODUCTS = dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), 1)
_PRODUCTS |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), 3)
_USUAL_EXTENTS = {1: 256, 2: 48, 3: 16}  # What an open extent counts as, by the number of spatial axes.


class Part(NamedTuple):
    """The steps of one stage, in order."""

    kind: Kind
    steps: list[Step]


def partition(model: Imported) -> list[Part]:
    """As few stages as the steps allow. It makes those of our steps foreign that would not pay."""
    writers = {name: step for step in model.steps for name in step.writes}
    sources = {step: [writers[name] for name in step.reads if name in writers] for step in model.steps}
    while True:
        choices = (_levels(model.steps, sources, first) for first in (Kind.OURS, Kind.FOREIGN))
        levels = min(choices, key=lambda each: len({each[s] for s in each if s.kind is not Kind.SHAPES}))
        if not _hand_back(model, sources, levels):
            break
    stages: defaultdict[int, list[Step]] = defaultdict(list)
    for step in model.steps:
        if step.kind is not Kind.SHAPES:
            stages[levels[step]].append(step)
    return [Part(steps[0].kind, steps) for _, steps in sorted(stages.items())]


def _levels(steps: Sequence[Step], sources: Mapping[Step, list[Step]], first: Kind) -> dict[Step, int]:
    """The earliest stage for each step, if the even stages are of the kind `first`."""
    levels: dict[Step, int] = {}
    for step in steps:
        level = max((levels[each] for each in sources[step]), default=0)
        levels[step] = level + (step.kind is not Kind.SHAPES and (step.kind is first) == level % 2)
    return levels


def _hand_back(model: Imported, sources: Mapping[Step, list[Step]], levels: Mapping[Step, int]) -> bool:
    """Makes each group of our steps foreign that is not worth its crossings, and says whether any was."""
    after = {step for step in model.steps if step.kind is Kind.FOREIGN}
    before = set(after)
    for step in model.steps:
        if not after.isdisjoint(sources[step]):
            after.add(step)
    for step in reversed(model.steps):
        if step in before:
            before.update(sources[step])

    has_changed = False
    for group in list(_groups(model.steps, sources, levels)):
        follows, precedes = not after.isdisjoint(group), not before.isdisjoint(group)
        products = [step for step in group if step.node.op_type in _PRODUCTS]
        if not products and (follows or precedes):
            reason = "it has no convolution beside it"
        elif follows and precedes and sum(_work(model, step) for step in products) < MIN_WORK:
            reason = "it is too little work to leave ONNX Runtime for"
        else:
            continue
        has_changed = True
        for step in group:
            step.kind, step.reason = Kind.FOREIGN, reason
    return has_changed


def _groups(
    steps: Sequence[Step], sources: Mapping[Step, list[Step]], levels: Mapping[Step, int]
) -> Iterator[set[Step]]:
    """Our steps, in groups that are connected within one stage."""
    neighbours: dict[Step, list[Step]] = {step: [] for step in steps if step.kind is Kind.OURS}
    for step in neighbours:
        for source in sources[step]:
            if source.kind is Kind.OURS and levels[source] == levels[step]:
                neighbours[step].append(source)
                neighbours[source].append(step)
    while neighbours:
        group, pending = set(), [next(iter(neighbours))]
        while pending:
            group.add(step := pending.pop())
            pending += neighbours.pop(step, ())
        yield group


def _work(model: Imported, step: Step) -> int:
    """About how many multiplications a product with constant weights makes."""
    operator, x = step.node.op_type, step.node.input[0]
    weights: Any = model.values[step.node.input[_PRODUCTS[operator]]]
    shape: Any = model.values[x if operator == "ConvTranspose" else step.writes[0]].shape
    batch, extents = shape[:1], shape[2:] if "Conv" in operator else shape[1:-1]
    work = int(weights.size) * (batch[0] if len(shape) > 1 and isinstance(batch[0], int) else 1)
    for extent in extents:
        work *= extent if isinstance(extent, int) else _USUAL_EXTENTS.get(len(extents), 1)
    return work
