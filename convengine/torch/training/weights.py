"""Casts the weights of many convolutions in one kernel, and lets their gradients be computed on the side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from convengine.torch.eager import outside_dynamo
from convengine.torch.training.tensors import applier, are_plain

T = TypeVar("T")


class SideStream:
    """A second branch of a CUDA graph, for the gradients of weights, which nothing waits for until the end.

    Their kernels fill the gaps between those of the main branch. Outside a capture, the events would cost the
    host more than the GPU gains.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._pending: tuple[torch.cuda.Stream, object] | None = None

    def run(self, work: Callable[[], T], inputs: object) -> T:
        """Queues the work behind all that is on the current stream. `inputs` are kept until it is joined."""
        self.join()
        main = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main)
        self._pending = main, inputs
        # The weights' own node joins it, unless the caller has asked for no gradient of theirs.
        torch.autograd.Variable._execution_engine.queue_callback(self.join)
        with torch.cuda.stream(self._stream):
            return work()

    def join(self) -> None:
        """Makes the stream that started the latest work wait for it."""
        if self._pending:
            self._pending[0].wait_stream(self._stream)
            self._pending = None


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(each, dtype=dtype) for each in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _Weights(torch.autograd.Function):
    """Gives weights of one type in another, or as they are."""

    @staticmethod
    def forward(
        ctx: Any, dtype: torch.dtype, side: SideStream | None, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        """A tensor for each."""
        own = weights[0].dtype
        results = [each.detach() for each in weights] if own is dtype else _cast(weights, dtype)
        ctx.held = None if own is dtype else own, side
        ctx.set_materialize_grads(False)
        pairs = zip(results, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(each for each, is_needed in pairs if not is_needed))
        return tuple(results)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        """The gradients. Autograd itself casts those that are not plain."""
        (dtype, side), present = ctx.held, [each for each in gradients if each is not None]
        if side:
            side.join()
        if not (dtype and present and are_plain(*present)):
            return None, None, *gradients
        cast = iter(_cast(present, dtype))
        return None, None, *(each if each is None else next(cast) for each in gradients)


_apply: Callable[..., tuple[Tensor, ...]] = applier(_Weights)


class Weights(NamedTuple):
    """The call that gives a group of convolutions their weights."""

    dtype: torch.dtype
    side: SideStream | None

    def cast(self, *weights: Tensor) -> tuple[Tensor, ...]:
        """Each result may have one reader, whose gradient may come from the side stream."""
        return _apply(*self, *weights)
