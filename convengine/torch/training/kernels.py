"""Allocates PyTorch's tensors for steps, and runs those. A GPU must be the current device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from convengine.arrays import adapters
from convengine.executor import StepList, chain
from convengine.ir.roles import ROLES
from convengine.ir.tensor import MAX_ALIGNMENT, Layout, TensorSpec
from convengine.runtimes import Step, runtime_for
from convengine.runtimes.graph_steps import Reduce
from convengine.torch.training.tensors import REMEMBERED, addresses, has_plain_values, is_dense


def on_gpu(tensor: Tensor) -> bool:
    """Whether the tensor takes a GPU's kernels."""
    return tensor.is_cuda


def _load(step: Step, device: torch.device) -> tuple[StepList, int, Callable[[], int]]:
    """The step's kernel, the size of its scratch, and a function that gives the current stream."""
    runtime = runtime_for(str(device))
    nbytes = runtime.workspace_bytes(step)
    if device.type == "cpu":  # Such a kernel takes the caller's number of threads.
        return chain(runtime.build(step)), nbytes, lambda: 0
    with runtime.activate():
        steps = chain(runtime.activating(chain(runtime.build(step))))
    return steps, nbytes, functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def maker(
    shape: tuple[int, ...], dtype: Any, device: torch.device, layout: Layout = Layout.ROW_MAJOR
) -> Callable[[], Tensor]:
    """A function that allocates such a tensor."""
    return adapters[Tensor]._maker(TensorSpec(shape, dtype, str(device)).dense(layout), 0)


class Images:
    """The dense, channels-last tensors of one shape and type."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.strides = TensorSpec(shape, dtype).dense(Layout.CHANNELS_LAST).strides
        self.dtype, self.empty = dtype, maker(shape, dtype, device, Layout.CHANNELS_LAST)

    def has(self, x: Tensor) -> bool:
        """Whether a kernel can read the tensor as it is."""
        is_laid_out = (x.stride() == self.strides and has_plain_values(x)) or is_dense(x)
        return is_laid_out and x.dtype is self.dtype and not x.data_ptr() % MAX_ALIGNMENT

    def dense(self, x: Tensor) -> Tensor:
        """The tensor, or a copy that a kernel can read."""
        return x if self.has(x) else self.empty().copy_(x)


_images = functools.lru_cache(REMEMBERED)(Images)


def dense(x: Tensor) -> Tensor:
    """`Images.dense`, for any tensor."""
    return _images(x.shape, x.dtype, x.device).dense(x)


class Kernel:
    """One step, which any thread may run."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.steps, nbytes, self.stream = _load(step, device)
        self._workspace = maker((nbytes,), torch.uint8, device) if nbytes else None

    def __call__(self, *operands: Tensor | None) -> None:
        """Queues it, with tensors for the first places of Operands."""
        workspace = self._workspace() if self._workspace else None
        table: Any = addresses(*operands) + [0] * (len(ROLES) - len(operands))
        self.steps(table, 0 if workspace is None else workspace.data_ptr(), self.stream())


@functools.lru_cache(REMEMBERED)
def reducer(
    source: tuple[int, int, int],
    shape: tuple[int, ...],
    reduction: str,
    dtype: torch.dtype,
    device: torch.device,
) -> Callable[[Tensor], Tensor]:
    """A function that reduces the middle axis of a dense, aligned `source`, and gives a tensor of `shape`."""
    step = Reduce(TensorSpec((source[0], 1, source[2]), dtype), TensorSpec(source, dtype), reduction)
    kernel, empty = Kernel(step, device), maker(shape, dtype, device)

    def reduce(x: Tensor) -> Tensor:
        kernel(x, None, y := empty())
        return y

    return reduce
