"""A segment as one node of autograd. A node for each layer would cost the host more than the layer does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.torch.eager import outside_dynamo
from convengine.torch.handbacks import count_unfused
from convengine.torch.training.segment import Segment
from convengine.torch.training.side_stream import SideStream
from convengine.torch.training.tensors import are_plain


@dataclass(eq=False)
class Recorded:
    """The call that stands for a segment in a captured graph."""

    segment: Segment
    define: Callable[..., Sequence[Tensor]]  # The same function of the inputs, in the model's own calls.
    images: list[int]  # The inputs that are some layer's x.
    writable: list[int]  # Those that may be written before the backward pass.
    device: torch.device
    engine: Engine | None

    def __post_init__(self) -> None:
        self.side = SideStream(self.device) if self.device.type == "cuda" else None

    def run(self, *inputs: Any) -> Sequence[Tensor]:
        """The outputs."""
        if not all(inputs[slot].numel() for slot in self.images):  # An empty batch must reach no kernel.
            return self.define(*inputs)
        with torch.cuda.device(self.device.index if self.side else -1):
            return _apply(self, *inputs)


class _Segment(torch.autograd.Function):
    """A backward pass that is itself recorded, batched or traced differentiates the definition.

    So the inputs are kept for it. Those that may be written are held and not saved, since autograd would
    refuse any pass after a write, where PyTorch's own layers allow it.
    """

    @staticmethod
    def forward(ctx: Any, call: Recorded, *inputs: Any) -> tuple[Tensor, ...]:
        """The outputs."""
        outputs, ctx.memos, saved = call.segment.forward(inputs)
        ctx.call, ctx.held, kept, kind = call, {}, list(inputs), call.device.type
        for slot in call.writable:
            ctx.held[slot], kept[slot] = (kept[slot], _version_of(kept[slot])), None
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), False
        ctx.lone = [slot for slot in call.images if _is_one_row_major_sample(inputs[slot])]
        ctx.save_for_backward(*kept, *saved)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients of the inputs."""
        call, saved, count, held = ctx.call, list(ctx.saved_tensors), len(ctx.needs_input_grad) - 1, ctx.held
        ctx.maybe_clear_saved_tensors()
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        if is_last and any(each is not None for each in saved):  # Autograd then refuses another pass.
            del ctx.held
        if are_plain(*gradients):
            del saved[:count], held
            side = call.side if call.side and torch.cuda.is_current_stream_capturing() else None
            with torch._C._DisableAutocast():
                found = call.segment.backward(ctx.memos, saved, gradients, side)
        else:
            count_unfused(call.engine, "a backward pass is recorded, batched or traced, so PyTorch runs it")
            found = _by_definition(ctx, _with_held(saved[:count], held), gradients)
        found |= {slot: _row_major(found[slot]) for slot in ctx.lone if found.get(slot) is not None}
        return None, *map(found.get, range(count))


# Skips the Python part of Function.apply, which only `torch.func`'s transforms need.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Segment).apply


def _is_one_row_major_sample(x: Tensor) -> bool:
    """On a CPU, PyTorch's own norms go wrong if such a tensor gets a gradient with other strides."""
    return x.shape[:1] == (1,) and x.is_contiguous()


def _row_major(gradient: Tensor) -> Tensor:
    return gradient.clone(memory_format=torch.contiguous_format)


def _version_of(value: Any) -> int:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def _with_held(inputs: list[Any], held: dict[int, tuple[Any, int]]) -> list[Any]:
    if any(_version_of(value) != version for value, version in held.values()):
        raise RuntimeError(
            "a tensor that a fused layer read has been modified in place, and a backward pass that is "
            "recorded or batched needs it as it was"
        )
    return [held[slot][0] if slot in held else each for slot, each in enumerate(inputs)]


def _by_definition(ctx: Any, inputs: list[Any], gradients: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """Runs the forward pass again in PyTorch, and differentiates that."""
    is_recorded, outputs, given = torch.is_grad_enabled(), [], []
    with torch.enable_grad(), torch.autocast(*ctx.autocast):
        # Copies, since one input may depend on another, and running statistics must not move twice.
        inputs = [each.clone() if isinstance(each, Tensor) else each for each in inputs]
        results = ctx.call.define(*inputs)
    for y, dy in zip(results, gradients, strict=True):
        if dy is not None and y.requires_grad:
            outputs.append(y)
            given.append((_row_major(dy) if _is_one_row_major_sample(y) else dy).to(y.dtype))
    wanted = {slot: inputs[slot] for slot, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed}
    found = torch.autograd.grad(
        outputs, [*wanted.values()], given, create_graph=is_recorded, allow_unused=True
    )
    return dict(zip(wanted, found, strict=True))
