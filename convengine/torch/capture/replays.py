"""Notices what the replay of a CUDA graph does to folded weights.

A replay runs no Python. So it can write weights without clearing their marks, as an optimiser's step
does, and it can run our kernels after the weights have changed.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_SAMPLED_BYTES = 128  # Of each weight.
_STALE = (
    "convengine: a weight has changed since this CUDA graph was captured with a folded copy. Capture it again"
)


class Samples:
    """Some bytes of each of a model's weights."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        devices = {each.device for each in weights}
        self._views = [[_sample(each) for each in weights if each.device == device] for device in devices]
        self._expected = [*map(torch.cat, self._views)]
        # A graph that is captured later shows itself, by clearing the marks of what it writes.
        self.may_be_replayed = any(issubclass(type(each), torch.cuda.CUDAGraph) for each in gc.get_objects())

    def have_changed(self) -> bool:
        """Whether a replay has changed the weights. If there may have been one, it waits for the GPU."""
        return self.may_be_replayed and not all(torch.equal(*pair) for pair in self._pairs())

    def assert_in_replays(self) -> None:
        """Has the CUDA graph that is being captured fail if the weights differ when it runs."""
        for found, expected in self._pairs():
            torch._assert_async((found == expected).all(), _STALE)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(map(torch.cat, self._views), self._expected, strict=True)


def _sample(weight: Tensor) -> Tensor:
    """An odd step meets the high and the low bytes of the numbers."""
    memory = torch.empty(0, dtype=torch.uint8, device=weight.device).set_(weight.untyped_storage())
    return memory[:: len(memory) // _SAMPLED_BYTES | 1]
