"""The calls that stand for a captured graph's norms."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from convengine.torch.training.fused import Surroundings, fused_norm
from convengine.torch.training.norm import Norm, Parameters


class FusedLayer(Surroundings):
    """Each method takes the residual, and then the arguments of PyTorch's function."""

    def batch_norm(
        self,
        residual: Tensor | None,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Any:
        """`torch.nn.functional.batch_norm`."""
        norm = Norm(input.shape[1] if training else 0, False, eps, self.activation, momentum, self.dtype)
        return fused_norm(norm, self, input, Parameters(weight, bias, running_mean, running_var), residual)

    def group_norm(
        self,
        residual: Tensor | None,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        _cudnn: bool = True,
    ) -> Any:
        """`torch.nn.functional.group_norm`."""
        norm = Norm(num_groups, True, eps, self.activation, dtype=self.dtype)
        return fused_norm(norm, self, input, Parameters(weight, bias), residual)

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
    ) -> Any:
        """`torch.nn.functional.instance_norm`, without running statistics."""
        return self.group_norm(residual, input, input.shape[1], weight, bias, eps)

    def scale(self, residual: Tensor | None, x: Tensor, scale: Tensor, shift: Tensor | None = None) -> Any:
        """`x * scale + shift`, where those two are alike at all positions, as in a gate or a frozen norm."""
        scale, shift = _by_channel(scale, x), None if shift is None else _by_channel(shift, x)
        is_per_sample = any(each is not None and len(each) > 1 for each in (scale, shift))
        norm = Norm(0, is_per_sample, activation=self.activation, dtype=self.dtype)
        return fused_norm(norm, self, x, Parameters(scale, shift), residual)


def _by_channel(factor: Tensor, x: Tensor) -> Tensor:
    return factor.reshape((*[1] * (x.dim() - factor.dim()), *factor.shape)[:2])
