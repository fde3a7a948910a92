"""Pooling and upsampling as nodes of autograd."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.ir.tensor import TensorSpec
from convengine.runtimes.training_steps import Window, Windows
from convengine.torch.eager import outside_dynamo
from convengine.torch.handbacks import count_unfused
from convengine.torch.training.gpu import Images, Kernel, maker
from convengine.torch.training.tensors import REMEMBERED, applier, are_plain

_UNUSED = (None,) * 7


class _GlobalMean(torch.autograd.Function):
    """The mean over all positions. Its gradient is a broadcast, where PyTorch's is a whole tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keepdim: bool) -> Tensor:
        """The mean."""
        ctx.shape = x.shape
        return x.mean(tuple(range(2, x.dim())), keepdim)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        """The gradient."""
        (samples, channels, *positions), shape = ctx.shape, ctx.shape
        return (dy / math.prod(positions)).reshape(samples, channels, *[1] * len(positions)).expand(
            shape
        ), None


_apply_mean: Callable[..., Tensor] = applier(_GlobalMean)


def global_mean(x: Tensor, keepdim: bool) -> Tensor:
    """Applies _GlobalMean."""
    return _apply_mean(x, keepdim)


class _Kernels:
    """The two kernels that go between images of one size and their pooled ones."""

    def __init__(
        self, window: Window, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> None:
        steps = zip(shape[2:], window.taps, window.stride, window.padding, strict=True)
        pooled = *shape[:2], *((extent + 2 * end - taps) // stride + 1 for extent, taps, stride, end in steps)
        self.window, self.shape = window, shape
        self._whole, self._pooled = Images(shape, dtype, device), Images(pooled, dtype, device)
        self._choices = maker((pooled[0], *pooled[2:], pooled[1]), torch.uint8, device)
        large, small = (TensorSpec((n, *positions, c), dtype) for n, c, *positions in (shape, pooled))
        self._gather = Kernel(Windows(small, large, window, spreads=False), device)
        self._spread = Kernel(Windows(large, small, window, spreads=True), device)

    def gather(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The pooled images and, for maxima, the taps that they came from."""
        y, choices = self._pooled.empty(), self._choices() if self.window.is_max else None
        if y.numel():
            self._gather(self._whole.dense(x), y, choices, *_UNUSED)
        return y, choices

    def spread(self, y: Tensor, choices: Tensor | None) -> Tensor:
        """The transpose of `gather`."""
        x = self._whole.empty()
        if x.numel():
            self._spread(self._pooled.dense(y), x, choices, *_UNUSED)
        return x


_kernels_for = functools.lru_cache(REMEMBERED)(_Kernels)


class _Windows(torch.autograd.Function):
    """Pools images on a GPU or, if it `spreads`, repeats their pixels. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: _Kernels, spreads: bool, engine: Engine | None) -> Tensor:
        """The result."""
        y, choices = (kernels.spread(x, None), None) if spreads else kernels.gather(x)
        ctx.held = kernels, spreads, engine
        ctx.save_for_backward(choices)
        return y

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The gradient."""
        (kernels, spreads, engine), (choices,) = ctx.held, ctx.saved_tensors
        if are_plain(dy):
            dx = kernels.gather(dy)[0] if spreads else kernels.spread(dy, choices)
        else:
            count_unfused(
                engine, "a pooling's backward pass is recorded, batched or traced, so PyTorch runs it"
            )
            dx = _by_pytorch(kernels, spreads, choices, dy)
        return dx, None, None, None


_apply_windows: Callable[..., Tensor] = applier(_Windows)


def _by_pytorch(kernels: _Kernels, spreads: bool, choices: Tensor | None, dy: Tensor) -> Tensor:
    window, functional = kernels.window, torch.nn.functional
    if spreads:
        return functional.avg_pool2d(dy, window.taps, divisor_override=1)
    taps = torch.arange(math.prod(window.taps), device=dy.device)[:, None, None]
    shares = torch.ones_like(taps) if choices is None else choices.movedim(-1, 1)[:, :, None] == taps
    columns = (dy[:, :, None] * shares * window.factor).flatten(3).flatten(1, 2)
    return functional.fold(columns, kernels.shape[2:], window.taps, 1, window.padding, window.stride)


class Pooling:
    """The calls that stand for a captured graph's pooling or upsampling of images on a GPU."""

    def __init__(self, window: Window, engine: Engine | None) -> None:
        self._window, self._engine = window, engine

    def pool(self, x: Tensor) -> Tensor:
        """`max_pool2d` or `avg_pool2d`."""
        return _apply_windows(x, _kernels_for(self._window, x.shape, x.dtype, x.device), False, self._engine)

    def upsample(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Repeats each pixel over the window, in that type."""
        shape = *x.shape[:2], *map(operator.mul, x.shape[2:], self._window.taps)
        return _apply_windows(
            x.to(dtype), _kernels_for(self._window, shape, dtype, x.device), True, self._engine
        )
