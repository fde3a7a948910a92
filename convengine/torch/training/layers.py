"""The calls that stand for a captured graph's norms, and for the convolutions before them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from convengine.engine import Engine
from convengine.ir.formula import Term
from convengine.torch.arguments import find_geometry
from convengine.torch.eager import Prepared
from convengine.torch.passes import Pass
from convengine.torch.training.fused import fused_norm
from convengine.torch.training.kernels import Norm


@dataclass
class FusedLayer:
    """What follows a norm. Each method takes the residual, and then the arguments of PyTorch's function."""

    engine: Engine | None
    activation: Term | None = None
    activate: Callable[[Tensor], Tensor] | None = None  # The same, as the model calls it.

    def batch_norm(
        self,
        residual: Tensor | None,
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: Any = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`torch.nn.functional.batch_norm`."""
        if not training:
            inverse = (running_var + eps).rsqrt()
            scale = inverse if weight is None else weight * inverse
            return self._apply(Norm(0, False), input, scale, bias, residual, running_mean)[0]
        y, statistics = self._apply(Norm(input.shape[1], False, eps), input, weight, bias, residual)
        if running_mean is not None and statistics is not None:
            count = input.numel() // input.shape[1]
            # Through `data`, since PyTorch's own update leaves their versions alone too.
            running_mean.data.lerp_(statistics[0, 0], momentum)
            running_var.data.lerp_(statistics[4, 0] * (count / (count - 1)), momentum)
        return y

    def group_norm(
        self,
        residual: Tensor | None,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        _cudnn: bool = True,
    ) -> Tensor:
        """`torch.nn.functional.group_norm`."""
        return self._apply(Norm(num_groups, True, eps), input, weight, bias, residual)[0]

    def instance_norm(
        self,
        residual: Tensor | None,
        input: Tensor,
        running_mean: None = None,
        running_var: None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`torch.nn.functional.instance_norm`, without running statistics."""
        return self.group_norm(residual, input, input.shape[1], weight, bias, eps)

    def scale(self, residual: Tensor | None, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        """`x * scale + shift`, where those two are alike at all positions, as in a gate or a frozen norm."""
        scale, shift = _by_channel(scale, x), None if shift is None else _by_channel(shift, x)
        is_per_sample = any(each is not None and len(each) > 1 for each in (scale, shift))
        return self._apply(Norm(0, is_per_sample), x, scale, shift, residual)[0]

    def _apply(
        self,
        norm: Norm,
        x: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        residual: Tensor | None,
        centre: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        scale = x.new_ones(x.shape[1]) if scale is None else scale
        shift = x.new_zeros(x.shape[1]) if shift is None else shift
        norm = norm._replace(activation=self.activation)
        return fused_norm(x, scale, shift, residual, centre, norm, self.activate, self.engine)


def _by_channel(factor: Tensor, x: Tensor) -> Tensor:
    return factor.reshape((*[1] * (x.dim() - factor.dim()), *factor.shape)[:2])


class ChannelsLastConv:
    """A converted convolution whose result is channels-last, whatever its operands are."""

    def __init__(self, is_deconv: bool, steps: tuple[Any, ...], engine: Engine | None) -> None:
        self._is_deconv, self._steps, self._engine = is_deconv, steps, engine
        self._prepared: dict[object, Prepared] = {}

    def convolve(self, x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        """Runs the forward pass, which autograd records."""
        key = w.shape, w.stride()
        if key not in self._prepared:
            geometry = find_geometry(self._is_deconv, w.shape[2:], *self._steps)
            assert geometry
            self._prepared[key] = Prepared(Pass(geometry, None, True), x, w)
        return self._prepared[key].run(self._engine, x, w, bias)


def global_mean(x: Tensor, keepdim: bool) -> Tensor:
    """The mean over all positions. The gradient of a sum is a broadcast, where that of a mean is a tensor."""
    return torch.sum(x, tuple(range(2, x.dim())), keepdim) / math.prod(x.shape[2:])
