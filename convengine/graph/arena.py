"""Gives each of a graph's buffers an offset in one arena."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

from convengine.graph.schedule import Task
from convengine.graph.tensors import Buffer
from convengine.ir.tensor import align_scratch


def plan_arena(tasks: Sequence[Task]) -> int:
    """Sets the offsets, and returns the arena's size.

    A buffer lives from its first task to its last. It takes the place of an input that its task may
    overwrite, or else the lowest gap that fits, so that the same few bytes stay in the cache.
    """
    last_uses = {tensor.buffer: index for index, task in enumerate(tasks) for tensor in task.tensors.values()}
    live: list[Buffer] = []  # By offset.
    size = 0
    for index, task in enumerate(tasks):
        new = task.tensors["y"].buffer
        if new.is_in_arena and new not in live:
            dying = (old for old in _overwritable(task) if last_uses[old] == index)
            old = next(dying, None)
            new.offset = old.offset if old else _lowest_gap(live, new.nbytes)
            bisect.insort(live, new, key=lambda buffer: buffer.offset)
            size = max(size, align_scratch(new.offset + new.nbytes))
        live = [buffer for buffer in live if last_uses[buffer] > index]
    return size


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
        offset = align_scratch(buffer.offset + buffer.nbytes)
    return offset
