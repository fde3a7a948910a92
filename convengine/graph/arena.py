"""Gives each of a graph's buffers an offset in one arena."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from convengine.graph.schedule import Task
from convengine.graph.tensors import Buffer
from convengine.ir.tensor import align_scratch

_MAX_CACHED_BYTES = 2**25  # In a larger arena, its size counts for more than which bytes are used again.
_offset_of = operator.attrgetter("offset")


class Arena(NamedTuple):
    """The bytes that a graph's tensors take, and the buffers that are alive during each task."""

    tensor_bytes: int
    live: list[list[Buffer]]

    def scratch_offset(self, index: int, nbytes: int) -> int:
        """Where the task with that index may have its scratch."""
        return _lowest_gap(sorted(self.live[index], key=_offset_of), nbytes) if nbytes else 0


def plan_arena(tasks: Sequence[Task]) -> Arena:
    """Sets the offsets.

    A buffer lives from its first task to its last. It takes the place of an input that its task may
    overwrite, or else the lowest gap that fits, so that the same few bytes stay in the cache.
    """
    last_uses = {tensor.buffer: index for index, task in enumerate(tasks) for tensor in task.tensors.values()}
    live: list[Buffer] = []  # By offset.
    lives: list[list[Buffer]] = []
    founders: dict[Buffer, Buffer] = {}  # The first of the buffers that take each other's place.
    for index, task in enumerate(tasks):
        new = task.tensors["y"].buffer
        if new.is_in_arena and new not in founders:
            dying = (old for old in _overwritable(task) if last_uses[old] == index)
            old = next(dying, None)
            new.offset, founders[new] = (
                (old.offset, founders[old]) if old else (_lowest_gap(live, new.nbytes), new)
            )
            bisect.insort(live, new, key=_offset_of)
        lives.append(live)
        live = [buffer for buffer in live if last_uses[buffer] > index]
    if _end_of(founders) > _MAX_CACHED_BYTES:
        _pack_by_size(founders, lives)
    return Arena(_end_of(founders), lives)


def _pack_by_size(founders: dict[Buffer, Buffer], lives: list[list[Buffer]]) -> None:
    """Places the largest buffers first, which leaves fewer holes, if that takes less room."""
    rivals: dict[Buffer, set[Buffer]] = {founder: set() for founder in founders.values()}
    for live in lives:
        together = {founders[buffer] for buffer in live}
        for founder in together:
            rivals[founder] |= together
    twins: dict[Buffer, Buffer] = {}
    for founder in sorted(rivals, key=lambda buffer: -buffer.nbytes):
        placed = sorted((twins[each] for each in rivals[founder] if each in twins), key=_offset_of)
        twins[founder] = twin = Buffer(founder.nbytes)
        twin.offset = _lowest_gap(placed, twin.nbytes)
    if _end_of(twins.values()) < _end_of(founders):
        for buffer, founder in founders.items():
            buffer.offset = twins[founder].offset


def _end_of(buffers: Iterable[Buffer]) -> int:
    return align_scratch(max((buffer.offset + buffer.nbytes for buffer in buffers), default=0))


def _overwritable(task: Task) -> list[Buffer]:
    """The buffers of the arena that the task reads only at the very elements that it writes."""
    y = task.tensors["y"]

    def is_like_y(role: str) -> bool:
        tensor = task.tensors[role]
        fits = tensor.buffer.is_in_arena and (tensor.buffer.nbytes, tensor.start) == (
            y.buffer.nbytes,
            y.start,
        )
        return fits and role in task.overwritable and tensor.spec.canonical() == y.spec.canonical()

    alike = [role for role in task.overwritable if is_like_y(role)]
    others = [tensor.buffer for role, tensor in task.tensors.items() if role not in alike]
    return [task.tensors[role].buffer for role in alike if task.tensors[role].buffer not in others]


def _lowest_gap(live: list[Buffer], nbytes: int) -> int:
    offset = 0
    for buffer in live:
        if offset + nbytes <= buffer.offset:
            break
        offset = max(offset, align_scratch(buffer.offset + buffer.nbytes))
    return offset
