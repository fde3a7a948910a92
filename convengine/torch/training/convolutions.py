"""The layer that is a convolution."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from convengine.engine import Engine
from convengine.torch.eager import Prepared
from convengine.torch.engines import engine_for
from convengine.torch.passes import Geometry, Pass, sum_by_channel
from convengine.torch.profiling import call
from convengine.torch.training import kernels
from convengine.torch.training.layer import Layer, Tensors
from convengine.torch.training.side_stream import SideStream

# Of a filter gradient on the side stream. Larger ones fill the card alone, and lose by sharing it.
_MAX_SIDE_PRODUCTS = 4 * 10**9


class Convolution(Layer):
    """Its epilogue may add a residual. The result is channels-last, and has the type of the weights."""

    def __init__(self, geometry: Geometry, engine: Engine | None) -> None:
        self._pass, self._engine = Pass(geometry, None, True), engine
        self._prepared: dict[object, Prepared] = {}

    def forward(
        self, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None = None
    ) -> tuple[Tensor, Any, Tensors]:
        key, dtype = (w.shape, w.stride()), x.dtype
        if not (prepared := self._prepared.get(key)):
            prepared = self._prepared[key] = Prepared(self._pass, x, w)
        x = x if dtype is w.dtype else x.to(w.dtype)
        kind, options = prepared.forward
        y = call(self._engine or engine_for(x, prepared.is_filter), kind, options, x, w, bias, residual)
        return y, (prepared, tuple(x.shape), dtype), (x if self.needed[1] else None, w)

    def backward(self, memo: Any, saved: Any, gradients: Any, side: SideStream | None) -> Tensors:
        (prepared, shape, dtype), (x, w), (dy,), needed = memo, saved, gradients, self.needed
        engine, dx = self._engine or engine_for(dy, prepared.is_filter), None

        def of_weights() -> tuple[Tensor | None, Tensor | None]:
            kind, options = prepared.backward_filter
            dw = call(engine, kind, options, x, dy) if needed[1] else None
            return dw, _bias_gradient(dy) if needed[2] else None

        is_small = (
            side
            and w.numel() * min(dy.numel() // dy.shape[1], math.prod(shape) // shape[1]) <= _MAX_SIDE_PRODUCTS
        )
        dw, of_bias = side.run(of_weights, (x, dy)) if side and is_small else of_weights()
        if needed[0]:
            kind, before, after = prepared.backward_data
            dx = call(engine, kind, (*before, shape, *after), dy, w)
            dx = dx if dx.dtype is dtype else dx.to(dtype)
        return dx, dw, of_bias, dy


def _bias_gradient(dy: Tensor) -> Tensor:
    if not kernels.on_gpu(dy):
        return sum_by_channel(dy)
    source = 1, dy.numel() // dy.shape[1], dy.shape[1]
    return kernels.reducer(source, source[2:], "sum", dy.dtype, dy.device)(kernels.dense(dy))


def doubling_weights(w: Tensor) -> Tensor:
    """Those of the deconv that is a doubling by the nearest pixel, and then a 3x3 conv with `w`."""
    # Each pixel meets two neighbouring taps on each axis. The pooling's own padding would not do: with that,
    # PyTorch 2.11's gradient is wrong on a GPU, for channels-last weights.
    with torch._C._DisableAutocast():
        sums = F.avg_pool2d(F.pad(w, (1,) * 4), 2, 1, divisor_override=1)
    return sums.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
