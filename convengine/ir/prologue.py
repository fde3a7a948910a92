"""The elementwise work that precedes a forward pass, and its definition in NumPy."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from convengine.ir.epilogue import Activation, activate, default_parameters
from convengine.ir.tensor import TensorSpec


@dataclass(frozen=True)
class Prologue:
    """The elementwise work that is fused before a forward pass.

    It replaces x by `activation(scale * x + shift)` before x is padded, so that the padding stays zero. The
    scale and the shift are dense and of x's type. Each is [1, C] or, with a row for each sample, [N, C].
    The activation is any but PRELU.
    """

    scale: TensorSpec | None = None
    shift: TensorSpec | None = None
    activation: Activation | None = None
    alpha: float = 0.0
    beta: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.scale or self.shift or self.activation)

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        """Its tensors by role: x_scale and x_shift, where there are any."""
        return {role: spec for role, spec in (("x_scale", self.scale), ("x_shift", self.shift)) if spec}

    @property
    def is_per_sample(self) -> bool:
        """Whether its scale or its shift differs from one sample to the next."""
        return any(spec.shape[0] > 1 for spec in self.tensors.values())

    def with_default_scalars(self) -> Prologue:
        """The prologue with the default alpha and beta. Those that agree in this share a selection."""
        alpha, beta = default_parameters(self.activation)
        return self if (self.alpha, self.beta) == (alpha, beta) else replace(self, alpha=alpha, beta=beta)

    def apply(self, values: NDArray[Any], scale: NDArray[Any] | None, shift: NDArray[Any] | None) -> None:
        """Applies the prologue to `values`, in place. The other two broadcast against it."""
        if scale is not None:
            values *= scale
        if shift is not None:
            values += shift
        activate(values, self.activation, self.alpha, self.beta)
