"""The layers that pool and upsample."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from convengine.ir.tensor import TensorSpec
from convengine.runtimes.training_steps import Window, Windows
from convengine.torch.training import kernels
from convengine.torch.training.kernels import Images, Kernel, maker
from convengine.torch.training.layer import Layer, Tensors
from convengine.torch.training.tensors import REMEMBERED


class GlobalMean(Layer):
    """The mean over all positions. Its gradient is a broadcast, where PyTorch's is a whole tensor."""

    def __init__(self, keepdim: bool) -> None:
        self._keepdim = keepdim

    def forward(self, x: Tensor) -> tuple[Tensor, Any, Tensors]:
        samples, channels, *positions = x.shape
        shape = samples, channels, *[1] * (len(positions) * self._keepdim)
        if kernels.on_gpu(x):
            source = samples, math.prod(positions), channels
            return kernels.reducer(source, shape, "mean", x.dtype, x.device)(kernels.dense(x)), x.shape, ()
        return x.mean(tuple(range(2, x.dim())), self._keepdim), x.shape, ()

    def backward(self, memo: torch.Size, saved: Tensors, gradients: Any, side: object) -> Tensors:
        shares = gradients[0] / math.prod(memo[2:])
        return (shares.reshape(*memo[:2], *[1] * len(memo[2:])).expand(memo),)


class _Kernels:
    """The two kernels that go between images of one size and their pooled ones."""

    def __init__(
        self, window: Window, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        steps = zip(shape[2:], window.taps, window.stride, window.padding, strict=True)
        pooled = *shape[:2], *((extent + 2 * end - taps) // stride + 1 for extent, taps, stride, end in steps)
        self._whole, self._pooled = Images(shape, dtype, device), Images(pooled, dtype, device)
        self._choices = maker((math.prod(pooled),), torch.uint8, device) if window.is_max else None
        large, small = (TensorSpec((n, *positions, c), dtype) for n, c, *positions in (shape, pooled))
        self._gather = Kernel(Windows(small, large, window, spreads=False), device)
        self._spread = Kernel(Windows(large, small, window, spreads=True), device)

    def gather(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The pooled images and, for maxima, the taps that they came from."""
        y, choices = self._pooled.empty(), self._choices() if self._choices else None
        self._gather(self._whole.dense(x), y, choices)
        return y, choices

    def spread(self, y: Tensor, choices: Tensor | None = None) -> Tensor:
        """The transpose of `gather`."""
        self._spread(self._pooled.dense(y), x := self._whole.empty(), choices)
        return x


kernels_for = functools.lru_cache(REMEMBERED)(_Kernels)


class Pooling(Layer):
    """`max_pool2d` or `avg_pool2d`."""

    def __init__(self, window: Window) -> None:
        self._window = window

    def forward(self, x: Tensor) -> tuple[Tensor, Any, Tensors]:
        own = kernels_for(self._window, x.shape, x.dtype, x.device)
        y, choices = own.gather(x)
        return y, own, (choices,)

    def backward(self, memo: _Kernels, saved: Tensors, gradients: Any, side: object) -> Tensors:
        return (memo.spread(gradients[0], saved[0]),)


class Upsampling(Layer):
    """Repeats each pixel. The result has that type."""

    def __init__(self, factors: tuple[int, ...], dtype: torch.dtype) -> None:
        self.factors, self._dtype = factors, dtype

    def forward(self, x: Tensor) -> tuple[Tensor, Any, Tensors]:
        shape = *x.shape[:2], *map(operator.mul, x.shape[2:], self.factors)
        own = kernels_for(Window(self.factors, self.factors, (0, 0)), shape, self._dtype, x.device)
        return own.spread(x.to(self._dtype)), (own, x.dtype), ()

    def backward(self, memo: Any, saved: Tensors, gradients: Any, side: object) -> Tensors:
        own, dtype = memo
        return (own.gather(gradients[0])[0].to(dtype),)
