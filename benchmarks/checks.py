"""Checks that two sides of a network's benchmark agree, by measures that a wrong side fails."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_FLOAT32_ERROR = {"output": 2e-3, "gradient": 2e-2}  # A rounding that flips a ReLU shows in the gradients.
_TIMES_PYTORCHS_ERROR = 2.5
_MAX_BOUND = 0.7  # Zeros are off by 1, and so is the output for another input.
_MIN_DEPENDENCE = 0.05


def calibrated(model: nn.Module, x: Tensor) -> nn.Module:
    """The model in eval mode, with batch norms that fit the batch `x`, and scales and shifts of their own.

    With the statistics of a new norm, the signal dies out and the output no longer depends on the input. The
    shifts keep most units active, without which rounding errors would grow from layer to layer.
    """
    norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    with torch.no_grad():
        for norm in norms:
            norm.weight.uniform_(0.3, 0.7)
            norm.bias.uniform_(0.3, 1.0)
            norm.momentum = 1.0
        model.eval()
        for norm in norms:
            norm.train()
        model(x)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
    return model.eval()


def _distance(one: Tensor, other: Tensor | float = 0) -> float:
    return float((one.detach().double() - other).norm())


def dependence(output: Tensor, other_output: Tensor) -> float:
    """How far the outputs for two inputs lie apart. It raises if that is too little to judge anything by."""
    distance, size = _distance(output, other_output.detach()), _distance(output)
    if not distance > _MIN_DEPENDENCE * size:
        raise AssertionError(f"the output hardly depends on the input: by {distance:.1e} in {size:.1e}")
    return distance


def _require(name: str, kind: str, ours: Tensor, theirs: Tensor, exact: Tensor, unit: float) -> None:
    error, pytorchs = (_distance(each, exact.detach()) / unit for each in (ours, theirs))
    bound = min(max(_FLOAT32_ERROR[kind], _TIMES_PYTORCHS_ERROR * pytorchs), _MAX_BOUND)
    if not error <= bound:
        raise AssertionError(f"{name}: the results differ by {error:.1e}, and PyTorch's by {pytorchs:.1e}")


def require_same_output(name: str, ours: Tensor, theirs: Tensor, exact: Tensor, other_exact: Tensor) -> None:
    """The last two are PyTorch's in float32, for this input and for another. Their distance is the unit."""
    _require(name, "output", ours, theirs, exact, dependence(exact, other_exact))


def require_close(name: str, output: Tensor, expected: Tensor, other_expected: Tensor) -> None:
    """For float32 alone. The distance between the outputs expected for two inputs is the unit."""
    error = _distance(output, expected) / dependence(expected, other_expected)
    if not error <= _FLOAT32_ERROR["output"]:
        raise AssertionError(f"{name}: the results differ by {error:.1e}")


def filter_gradients(model: nn.Module) -> dict[str, Tensor]:
    """Those of each convolution's weights. One that is missing counts as zeros."""
    weights = {name: each for name, each in model.named_parameters() if each.dim() > 2}
    return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights.items()}


def require_same_gradients(
    name: str, ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor], exact: Mapping[str, Tensor]
) -> None:
    """Each layer is judged by itself. `exact` are PyTorch's in float32."""
    for layer, gradient in exact.items():
        _require(f"{name}, {layer}", "gradient", ours[layer], theirs[layer], gradient, _distance(gradient))
