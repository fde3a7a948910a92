"""Allocates PyTorch's tensors for a GPU's steps, and runs those on PyTorch's current stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convengine.executor import chain
from convengine.ir.tensor import MAX_ALIGNMENT, Layout, TensorSpec
from convengine.runtimes import Runtime, Step, runtime_for
from convengine.torch.training.tensors import addresses, has_plain_values, is_dense


def holds(tensor: Tensor) -> bool:
    """Whether the tensor is on a GPU."""
    return tensor.is_cuda


def _open(device: torch.device) -> tuple[Runtime, Callable[[], int]]:
    """The device's runtime, and a function that gives its current stream."""
    return runtime_for(str(device)), functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def maker(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, strides: Any = None
) -> Callable[[], Tensor]:
    """A function that allocates such a tensor, which is row-major unless it has strides."""
    strides = strides or TensorSpec(shape, dtype).strides
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


class Images:
    """The dense, channels-last tensors of one shape and type."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.strides = TensorSpec(shape, dtype).dense(Layout.CHANNELS_LAST).strides
        self.empty = maker(shape, dtype, device, self.strides)

    def has(self, x: Tensor) -> bool:
        """Whether a kernel can read the tensor as it is."""
        is_laid_out = (x.stride() == self.strides and has_plain_values(x)) or is_dense(x)
        return is_laid_out and not x.data_ptr() % MAX_ALIGNMENT

    def dense(self, x: Tensor) -> Tensor:
        """The tensor, or a copy that a kernel can read."""
        return x if self.has(x) else self.empty().copy_(x)


class Kernel:
    """One step, which any thread may run."""

    def __init__(self, step: Step, device: torch.device) -> None:
        runtime, self._stream = _open(device)
        with runtime.activate():
            self._run = chain(runtime.activating(chain(runtime.build(step))))
        nbytes = runtime.workspace_bytes(step)
        self._workspace = maker((nbytes,), torch.uint8, device) if nbytes else None

    def __call__(self, *operands: Tensor | None) -> None:
        """Queues it, with a tensor or None for each of the ten places of Operands."""
        workspace = self._workspace and self._workspace()
        table: Any = addresses(*operands)
        self._run(table, 0 if workspace is None else workspace.data_ptr(), self._stream())
