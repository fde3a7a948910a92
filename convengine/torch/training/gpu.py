"""Allocates PyTorch's tensors for a GPU's steps, and runs those on its current device and stream."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from convengine.arrays import adapters
from convengine.executor import chain
from convengine.ir.roles import ROLES
from convengine.ir.tensor import MAX_ALIGNMENT, Layout, TensorSpec
from convengine.runtimes import Runtime, Step, runtime_for
from convengine.runtimes.graph_steps import Reduce
from convengine.torch.training.tensors import REMEMBERED, addresses, has_plain_values, is_dense

T = TypeVar("T")


def holds(tensor: Tensor) -> bool:
    """Whether the tensor is on a GPU."""
    return tensor.is_cuda


def _open(device: torch.device) -> tuple[Runtime, Callable[[], int]]:
    """The device's runtime, and a function that gives its current stream."""
    return runtime_for(str(device)), functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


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
        runtime, self.stream = _open(device)
        with runtime.activate():
            self.steps = chain(runtime.activating(chain(runtime.build(step))))
        nbytes = runtime.workspace_bytes(step)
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


class SideStream:
    """A second branch of a CUDA graph, for the gradients of weights, which nothing waits for until the end.

    Their kernels fill the gaps between those of the main branch. Outside a capture, the events would cost the
    host more than the GPU gains.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._inputs: object = None

    def run(self, work: Callable[[], T], inputs: object) -> T:
        """Queues the work behind that of the current stream. Its inputs are kept until it is joined."""
        self.join()
        self._stream.wait_stream(torch.cuda.current_stream())
        self._inputs = inputs
        with torch.cuda.stream(self._stream):
            return work()

    def join(self) -> None:
        """Makes the current stream wait for the latest work."""
        if self._inputs is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._inputs = None
