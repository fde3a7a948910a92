"""Runs consecutive layers forward and backward, over a table of values."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from convengine.torch.training.layer import Layer
from convengine.torch.training.side_stream import SideStream

Pending: TypeAlias = dict[int, list[Any]]  # For each slot, the terms of its gradient.


class Step(NamedTuple):
    """A layer, with the slots of its values."""

    layer: Layer
    operands: tuple[int, ...]
    result: int
    dying: tuple[int, ...]  # No later step reads these.
    joins: bool  # Whether it is to add its gradient of x to an earlier one.
    source: int | None  # The step that computes x again for the backward pass, if x is not to be saved.


class Memo(NamedTuple):
    """What a step's forward pass leaves: its layer's own value, and where its saved tensors lie."""

    value: Any
    saved: slice


class Segment(NamedTuple):
    """The table starts with the inputs. `rest` has its other slots, with any constants."""

    steps: list[Step]
    rest: list[Any]
    outputs: list[int]
    # The slots of each weight that autocast changes and of its copy, by the types of those two.
    casts: dict[tuple[torch.dtype, torch.dtype], list[tuple[int, int]]]

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Tensor], list[Memo], list[Any]]:
        """The outputs, and the memos and saved tensors of all steps."""
        values, memos, saved = [*inputs, *self.rest], [], list[Any]()
        for (_, dtype), pairs in self.casts.items():
            for slot, copy in _cast([(own, inputs[weight]) for weight, own in pairs], dtype):
                values[slot] = copy
        for layer, operands, result, dying, _, source in self.steps:
            values[result], memo, own = layer.forward(*[values[slot] for slot in operands])
            memos.append(Memo(memo, slice(len(saved), len(saved) + len(own))))
            saved += own if source is None else (None, *own[1:])
            for slot in dying:
                values[slot] = None
        return [values[slot] for slot in self.outputs], memos, saved

    def backward(
        self, memos: list[Memo], saved: list[Any], gradients: Sequence[Tensor | None], side: SideStream | None
    ) -> dict[int, Tensor]:
        """The inputs' gradients by slot. It empties `saved` as it goes, so that memory is freed."""
        pending: Pending = defaultdict(list)
        for slot, gradient in zip(self.outputs, gradients, strict=True):
            pending[slot] += [] if gradient is None else [gradient]
        for step, memo in zip(reversed(self.steps), reversed(memos), strict=True):
            own, saved[memo.saved] = saved[memo.saved], []
            if pending[step.result]:
                if step.source is not None:
                    source = memos[step.source]
                    own[0] = self.steps[step.source].layer.again(source.value, saved[source.saved])
                _go_back(step, memo.value, own, pending, side)
        if side:
            side.join()
        for (dtype, _), pairs in self.casts.items():
            terms = [(weight, term) for weight, own in pairs for term in pending.pop(own, ())]
            for slot, term in _cast(terms, dtype):
                pending[slot].append(term)
        return {slot: _total(terms) for slot, terms in pending.items() if terms}


def _go_back(step: Step, memo: Any, saved: list[Any], pending: Pending, side: SideStream | None) -> None:
    """Takes the gradients of a step's result out of `pending`, and puts those of its operands in."""
    layer, terms, earlier = step.layer, pending.pop(step.result), pending[step.operands[0]]
    if layer.adds_gradients:
        addend = earlier.pop() if step.joins and earlier else None
        given = [terms.pop(), _total(terms) if terms else None, addend]
    else:
        given = [_total(terms)]
    found = layer.backward(memo, saved, given, side)
    for slot, is_needed, gradient in zip(step.operands, layer.needed, found, strict=False):
        if is_needed:
            pending[slot].append(gradient)


def _total(terms: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def _cast(pairs: list[tuple[int, Tensor]], dtype: torch.dtype) -> Iterable[tuple[int, Tensor]]:
    """The same slots with copies in that type, which take few kernels on a GPU."""
    copies = [torch.empty_like(each, dtype=dtype) for _, each in pairs]
    if copies:
        torch._foreach_copy_(copies, [each for _, each in pairs])
    return zip((slot for slot, _ in pairs), copies, strict=True)
