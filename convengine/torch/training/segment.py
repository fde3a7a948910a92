"""Consecutive layers as one node of autograd, since a node for each would cost the host more than they do."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.torch.eager import outside_dynamo
from convengine.torch.handbacks import count_unfused
from convengine.torch.training.gpu import SideStream
from convengine.torch.training.layer import Layer
from convengine.torch.training.tensors import are_plain, cast_all


class Step(NamedTuple):
    """A layer, with the slots of its values in a segment's table."""

    layer: Layer
    operands: tuple[int, ...]
    result: int
    dying: tuple[int, ...]  # No later step reads these.
    joins: bool  # Whether it is to add its gradient of x to an earlier one.
    # An earlier step whose result is x, which is computed again for the backward pass in place of being
    # saved.
    source: int | None = None


@dataclass(eq=False)
class Segment:
    """Its table of values starts with its inputs. `rest` has the other slots, with any constants."""

    steps: list[Step]
    rest: list[Any]
    outputs: list[int]
    # The slots of each weight that autocast changes and of its copy, by the types of those two.
    casts: dict[tuple[torch.dtype, torch.dtype], list[tuple[int, int]]]
    images: list[int]  # The inputs that may be empty.
    # The inputs that may be written before the backward pass, which PyTorch allows unless it needs them.
    writable: list[int]
    define: Callable[..., Sequence[Tensor]]  # The same function of the inputs, in the model's own calls.
    device: torch.device
    engine: Engine | None

    def __post_init__(self) -> None:
        self.side = SideStream(self.device) if self.device.type == "cuda" else None

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        """The outputs, which autograd records."""
        if not all(inputs[slot].numel() for slot in self.images):  # They must reach no kernel.
            return self.define(*inputs)
        with torch.cuda.device(self.device.index if self.side else -1):
            outputs: Sequence[Tensor] = _apply(self, *inputs)
        return outputs

    def forward(self, inputs: Sequence[Any]) -> tuple[list[Tensor], list[tuple[Any, int]], list[Any]]:
        """The outputs, each step's memo with where its saved tensors start, and all of those."""
        values, memos, saved = [*inputs, *self.rest], [], list[Any]()
        for (_, dtype), pairs in self.casts.items():
            for (_, slot), copy in zip(
                pairs, cast_all([inputs[slot] for slot, _ in pairs], dtype), strict=True
            ):
                values[slot] = copy
        for layer, operands, result, dying, _, source in self.steps:
            values[result], memo, own = layer.forward(*[values[slot] for slot in operands])
            memos.append((memo, len(saved)))
            saved += own if source is None else (None, *own[1:])
            for slot in dying:
                values[slot] = None
        return [values[slot] for slot in self.outputs], memos, saved

    def backward(
        self, memos: list[tuple[Any, int]], saved: list[Any], gradients: Sequence[Tensor | None]
    ) -> dict[int, Tensor]:
        """The inputs' gradients by slot. It empties `saved` as it goes, so that memory is freed."""
        side = self.side if self.side and torch.cuda.is_current_stream_capturing() else None
        pending: dict[int, list[Tensor]] = defaultdict(list)
        for slot, gradient in zip(self.outputs, gradients, strict=True):
            pending[slot] += [] if gradient is None else [gradient]
        for index in reversed(range(len(self.steps))):
            self._go_back(index, memos, saved, pending, side)
        if side:
            side.join()
        return self._of_inputs(pending)

    def _go_back(
        self,
        index: int,
        memos: list[Any],
        saved: list[Any],
        pending: dict[int, list[Any]],
        side: SideStream | None,
    ) -> None:
        """Takes the gradients of a step's result out of `pending`, and puts those of its operands in."""
        (layer, operands, result, _, joins, source), (memo, start) = self.steps[index], memos[index]
        own, saved[start:] = saved[start:], []
        if not (terms := pending.pop(result, None)):
            return
        if source is not None:
            own[0] = self.steps[source].layer.again(
                memos[source][0], saved[memos[source][1] : memos[source + 1][1]]
            )
        if layer.adds_gradients:
            earlier = pending[operands[0]]
            given = [
                terms.pop(),
                _total(terms) if terms else None,
                earlier.pop() if joins and earlier else None,
            ]
        else:
            given = [_total(terms)]
        for slot, is_needed, gradient in zip(
            operands, layer.needed, layer.backward(memo, own, given, side), strict=False
        ):
            if is_needed:
                pending[slot].append(gradient)

    def _of_inputs(self, pending: dict[int, list[Tensor]]) -> dict[int, Tensor]:
        for (dtype, _), pairs in self.casts.items():
            cast = [(slot, term) for slot, copy in pairs for term in pending.pop(copy, ())]
            for (slot, _), term in zip(cast, cast_all([term for _, term in cast], dtype), strict=True):
                pending[slot].append(term)
        return {slot: _total(terms) for slot, terms in pending.items() if terms}


def _total(terms: list[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


class _Segment(torch.autograd.Function):
    """Runs a Segment.

    A backward pass that is itself recorded, batched or traced differentiates the definition. So the inputs
    are kept for it, and those that may be written are only held, since autograd would refuse any pass after a
    write.
    """

    @staticmethod
    def forward(ctx: Any, segment: Segment, *inputs: Any) -> tuple[Tensor, ...]:
        """The outputs."""
        outputs, ctx.memos, saved = segment.forward(inputs)
        kept, ctx.held = list(inputs), {}
        for slot in segment.writable:
            ctx.held[slot], kept[slot] = (kept[slot], _version_of(kept[slot])), None
        kind = segment.device.type
        ctx.segment, ctx.autocast = (
            segment,
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False),
        )
        # For one such sample and a channels-last gradient, PyTorch's own norms go wrong on a CPU.
        ctx.row_major = [
            slot for slot in segment.images if len(inputs[slot]) == 1 and inputs[slot].is_contiguous()
        ]
        ctx.save_for_backward(*kept, *saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of the inputs."""
        saved, count, held = list(ctx.saved_tensors), len(ctx.needs_input_grad) - 1, ctx.held
        ctx.maybe_clear_saved_tensors()
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        if is_last and any(each is not None for each in saved):  # Autograd then refuses another pass.
            del ctx.held
        if are_plain(*gradients):
            del saved[:count], held
            with torch._C._DisableAutocast():
                found = ctx.segment.backward(ctx.memos, saved, gradients)
        else:
            count_unfused(
                ctx.segment.engine, "a backward pass is recorded, batched or traced, so PyTorch runs it"
            )
            found = _by_definition(ctx, saved[:count], held, gradients)
        for slot in ctx.row_major:
            found[slot] = (
                None if found.get(slot) is None else found[slot].clone(memory_format=torch.contiguous_format)
            )
        return None, *map(found.get, range(count))


def _like(y: Tensor, dy: Tensor) -> Tensor:
    return (
        dy.to(y.dtype).clone(memory_format=torch.contiguous_format) if y.is_contiguous() else dy.to(y.dtype)
    )


def _version_of(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _by_definition(
    ctx: Any, inputs: list[Any], held: dict[int, tuple[Any, int]], gradients: Sequence[Tensor | None]
) -> dict[int, Tensor]:
    """Runs the forward pass again in PyTorch, and differentiates that."""
    for slot, (value, version) in held.items():
        if _version_of(value) != version:
            raise RuntimeError(
                "a tensor that a fused layer read has been modified in place, and a backward pass that is "
                "recorded or batched needs it as it was"
            )
        inputs[slot] = value
    is_recorded, slots = (
        torch.is_grad_enabled(),
        [i for i, each in enumerate(ctx.needs_input_grad[1:]) if each],
    )
    with torch.enable_grad(), torch.autocast(*ctx.autocast):
        # Copies, since one input may depend on another, and running statistics must not move twice.
        inputs = [each.clone() if isinstance(each, Tensor) else each for each in inputs]
        pairs = [
            (y, dy)
            for y, dy in zip(ctx.segment.define(*inputs), gradients, strict=True)
            if dy is not None and y.requires_grad
        ]
    found = torch.autograd.grad(
        [y for y, _ in pairs],
        [inputs[slot] for slot in slots],
        [_like(y, dy) for y, dy in pairs],
        create_graph=is_recorded,
        allow_unused=True,
    )
    return dict(zip(slots, found, strict=True))


# Skips the Python part of Function.apply, which only `torch.func`'s transforms need.
_apply: Callable[..., Any] = super(torch.autograd.Function, _Segment).apply
