"""What a segment needs of each of its layers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from convengine.torch.training.side_stream import SideStream

Tensors: TypeAlias = Sequence[Tensor | None]


class Layer(ABC):
    """One fused operation with its gradient. Autograd sees neither. Its first operand is the image x."""

    needed: tuple[bool, ...] = ()  # For each operand, whether it needs a gradient.
    # Whether its kernels add up two gradients of its result, and add its own to one that x already has.
    adds_gradients = False

    @abstractmethod
    def forward(self, *operands: Any) -> tuple[Tensor, Any, Tensors]:
        """The result, and the value and the tensors that `backward` is to get."""

    @abstractmethod
    def backward(self, memo: Any, saved: Tensors, gradients: Tensors, side: SideStream | None) -> Tensors:
        """The gradients of the first operands, given the result's. Those that are not needed may be anything.

        If it `adds_gradients` it gets three: two of the result, and one of x. The last two may be None.
        """

    def again(self, memo: Any, saved: Tensors) -> Tensor:
        """The result once more, for a layer that is a step's `source`."""
        raise NotImplementedError
