"""The elementwise work that follows a forward pass, and its definition in NumPy."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convengine.ir.tensor import TensorSpec


class Activation(StrEnum):
    """The activation functions that an epilogue can apply."""

    RELU = "relu"
    RELU6 = "relu6"
    LEAKY_RELU = "leaky_relu"
    ELU = "elu"
    SIGMOID = "sigmoid"
    TANH = "tanh"
    GELU = "gelu"
    SILU = "silu"
    HARDSWISH = "hardswish"  # x * clip(x / 6 + 1 / 2, 0, 1)
    HARDSIGMOID = "hardsigmoid"  # clip(alpha * x + beta, 0, 1)
    MISH = "mish"
    CLIP = "clip"  # min(max(x, alpha), beta), where either bound may be infinite.
    GELU_TANH = "gelu_tanh"
    PRELU = "prelu"  # A leaky ReLU with the epilogue's `slope` for each channel.


DEFAULT_ALPHAS = {
    Activation.LEAKY_RELU: 0.01,
    Activation.ELU: 1.0,
    Activation.HARDSIGMOID: 1 / 6,
    Activation.CLIP: -1.0,
}
DEFAULT_BETAS = {Activation.HARDSIGMOID: 0.5, Activation.CLIP: 1.0}
# Those that every backend knows. Each later one is a feature, which a backend must declare.
BASIC_ACTIVATIONS = frozenset(list(Activation)[: list(Activation).index(Activation.HARDSWISH)])


@dataclass(frozen=True)
class Epilogue:
    """The elementwise work that is fused after a forward pass.

    It computes `activation(conv_scale * value + side_input_scale * side_input + bias)`, where the bias runs
    along axis 1. So does `slope`, which is there just if the activation is PRELU. It is dense, and of x's
    type.
    """

    bias: TensorSpec | None = None
    side_input: TensorSpec | None = None
    conv_scale: float = 1.0
    side_input_scale: float = 1.0
    activation: Activation | None = None
    alpha: float = 0.0
    beta: float = 0.0
    slope: TensorSpec | None = None

    def __bool__(self) -> bool:
        return bool(self.bias or self.side_input or self.activation) or self.conv_scale != 1

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """Its tensors by role: bias, side_input and slope, where there are any."""
        specs = ("bias", self.bias), ("side_input", self.side_input), ("slope", self.slope)
        return {role: spec for role, spec in specs if spec}

    @property
    def scalars(self) -> tuple[float, float, float]:
        """The two scales and alpha."""
        return self.conv_scale, self.side_input_scale, self.alpha

    @property
    def all_scalars(self) -> tuple[float, float, float, float]:
        """The two scales, alpha and beta."""
        return self.conv_scale, self.side_input_scale, self.alpha, self.beta

    def with_default_scalars(self) -> Epilogue:
        """The epilogue with default scales, alpha and beta. Those that agree in this share a selection."""
        alpha, beta = default_parameters(self.activation)
        if self.all_scalars == (1, 1, alpha, beta):
            return self
        return replace(self, conv_scale=1.0, side_input_scale=1.0, alpha=alpha, beta=beta)

    def accumulate(
        self, values: NDArray[Any], bias: NDArray[Any] | None, side_input: NDArray[Any] | None
    ) -> None:
        """Applies all but the activation to `values`, in place. The other two broadcast against it."""
        if self.conv_scale != 1:
            values *= self.conv_scale
        if side_input is not None:
            values += side_input if self.side_input_scale == 1 else side_input * self.side_input_scale
        if bias is not None:
            values += bias

    def activate(self, values: NDArray[Any], slope: NDArray[Any] | None = None) -> None:
        """Applies the activation to `values`, in place. A PReLU's `slope` broadcasts against it."""
        activate(values, self.activation, self.alpha if slope is None else slope, self.beta)


def default_parameters(activation: Activation | None) -> tuple[float, float]:
    """An activation's default alpha and beta. One that it does not take is 0."""
    return (
        (DEFAULT_ALPHAS.get(activation, 0.0), DEFAULT_BETAS.get(activation, 0.0))
        if activation
        else (0.0, 0.0)
    )


def activate(
    values: NDArray[Any], activation: Activation | None, alpha: float | NDArray[Any], beta: float
) -> None:
    """Applies an activation to `values`, in place. A NaN stays a NaN. A PReLU's slope is `alpha`."""
    match activation:
        case Activation.RELU:
            np.maximum(values, 0, out=values)
        case Activation.RELU6:
            np.clip(values, 0, 6, out=values)
        case Activation.LEAKY_RELU | Activation.PRELU:
            np.copyto(values, values * alpha, where=values < 0)
        case Activation.ELU:
            np.copyto(values, np.expm1(np.minimum(values, 0)) * alpha, where=values < 0)
        case Activation.SIGMOID:
            np.reciprocal(1 + np.exp(-values), out=values)
        case Activation.TANH:
            np.tanh(values, out=values)
        case Activation.GELU:
            from scipy.special import ndtr  # Slow to import, and nothing else needs it.

            values *= ndtr(values)
        case Activation.SILU:
            values /= 1 + np.exp(-values)
        case Activation.HARDSWISH:
            values *= np.clip(values + 3, 0, 6) / 6
        case Activation.HARDSIGMOID:
            np.clip(values * alpha + beta, 0, 1, out=values)
        case Activation.MISH:
            values *= np.tanh(np.logaddexp(values, 0))
        case Activation.CLIP:
            np.minimum(np.maximum(values, alpha), beta, out=values)
        case Activation.GELU_TANH:
            values /= 1 + np.exp(-math.sqrt(8 / math.pi) * values * (1 + 0.044715 * values * values))
