"""What the fused layers ask of PyTorch's tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from convengine.arrays.torch import PLAIN_TYPES
from convengine.torch.observers import is_intercepted

REMEMBERED = 2048  # The sizes of layers whose kernels are kept.


def addresses(*tensors: Tensor | None) -> list[int]:
    """With 0 for a tensor that is absent."""
    return [0 if each is None else each.data_ptr() for each in tensors]


def has_plain_values(x: Tensor) -> bool:
    """Whether a tensor's memory holds its values, which PyTorch may also negate or zero lazily."""
    return not (x.is_neg() or x._is_zerotensor())


def is_dense(x: Tensor) -> bool:
    """Whether a tensor is dense and channels-last, with plain values."""
    return x.movedim(1, -1).is_contiguous() and has_plain_values(x)


def are_plain(*gradients: Tensor | None) -> bool:
    """Whether a backward pass may give these to kernels, since nothing records, batches or traces it."""
    if torch.is_grad_enabled() or is_intercepted():
        return False
    for each in gradients:
        if not (
            each is None
            or (type(each) in PLAIN_TYPES and torch._C._has_storage(each) and has_plain_values(each))
        ):
            return False
    return True
