"""The convolutions that stand between fused layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.torch.eager import Held, Prepared, backward_passes, outside_dynamo
from convengine.torch.engines import engine_for
from convengine.torch.passes import Geometry, Pass
from convengine.torch.profiling import call
from convengine.torch.training.tensors import applier, are_plain
from convengine.torch.training.weights import SideStream


class _Convolution(torch.autograd.Function):
    """A convolution that may add a residual, and compute its weights' gradients on a side stream."""

    @staticmethod
    def forward(
        ctx: Any, held: Held, side: SideStream | None, x: Tensor, w: Tensor, bias: Any, residual: Any
    ) -> Tensor:
        """The result."""
        (prepared, engine), ctx.held, ctx.side = held, held, side
        ctx.save_for_backward(x, w)
        return call(engine or engine_for(x, prepared.is_filter), *prepared.forward, x, w, bias, residual)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of x, the weights, the bias and the residual."""
        saved, (*needed, needs_residual) = ctx.saved_tensors, ctx.needs_input_grad
        of_residual = dy if needs_residual else None
        if not (ctx.side and any(needed[3:]) and are_plain(dy) and torch.cuda.is_current_stream_capturing()):
            return *backward_passes(ctx.held, saved, needed, dy), of_residual
        of_weights = ctx.side.run(
            lambda: backward_passes(ctx.held, saved, [False] * 3 + needed[3:], dy), (saved, dy)
        )
        of_x = backward_passes(ctx.held, saved, needed[:3] + [False] * 2, dy)
        return *of_x[:3], *of_weights[3:], of_residual


_apply: Callable[..., Tensor] = applier(_Convolution)


class ChannelsLastConv:
    """A convolution whose result is channels-last, whatever its operands are. They have its type."""

    def __init__(self, geometry: Geometry, engine: Engine | None) -> None:
        self.side: SideStream | None = None
        self._pass, self._engine = Pass(geometry, None, True), engine
        self._prepared: dict[object, Prepared] = {}

    def convolve(self, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None = None) -> Tensor:
        """Runs the forward pass, which autograd records."""
        key = w.shape, w.stride()
        if not (prepared := self._prepared.get(key)):
            prepared = self._prepared[key] = Prepared(self._pass, x, w)
        if residual is None and not (self.side and torch.cuda.is_current_stream_capturing()):
            return prepared.run(self._engine, x, w, bias)
        return _apply((prepared, self._engine), self.side, x, w, bias, residual)


def doubling_weights(w: Tensor, dtype: torch.dtype) -> Tensor:
    """Those of the deconv that is a doubling by the nearest pixel, and then a conv with `w`."""
    with torch._C._DisableAutocast():  # Each pixel meets two neighbouring taps on each axis.
        sums = torch.nn.functional.avg_pool2d(w, 2, 1, 1, divisor_override=1)
    return sums.flip(2, 3).transpose(0, 1).to(dtype, copy=True, memory_format=torch.channels_last)
