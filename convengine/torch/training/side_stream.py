"""A second stream for a backward pass in a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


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
