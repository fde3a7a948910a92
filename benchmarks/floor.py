"""The time below which no direct convolution can go, from the device's measured rates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.timing import seconds
from convengine.ir.problem import Problem


class Rates(NamedTuple):
    flops_per_s: float
    bytes_per_s: float

    def floor_s(self, problem: Problem) -> float:
        moved_bytes = sum(problem.tensors[role].span_bytes for role in "xwy")
        return max(problem.flops / self.flops_per_s, moved_bytes / self.bytes_per_s)

    def __str__(self) -> str:
        return f"{self.flops_per_s / 1e9:,.0f} GFLOP/s and {self.bytes_per_s / 1e9:,.0f} GB/s"


@functools.cache
def measure_rates(device: str, dtype: str) -> Rates:
    """PyTorch's best at a large product and a copy. A CPU's copy stays within the last-level cache."""
    side, copied_bytes = (1024, 4 * 2**20) if device == "cpu" else (8192, 2**30)
    matrix = torch.randn(side, side, device=device).to(getattr(torch, dtype))
    source, target = torch.ones(2, copied_bytes, dtype=torch.uint8, device=device)
    torch.backends.cuda.matmul.allow_tf32 = True

    def best_s(work: Callable[[], object]) -> float:
        return min(seconds(work, device, calls=3) for _ in range(10))

    flops_per_s = 2 * side**3 / best_s(lambda: matrix @ matrix)
    if device == "cpu":  # Where the BLAS is poor, a dense convolution comes nearer to the peak.
        shapes = (8, 128, 50, 50), (128, 128, 3, 3)
        x, w = (torch.randn(shape).to(matrix.dtype, memory_format=torch.channels_last) for shape in shapes)
        flops_per_s = max(flops_per_s, 2 * 8 * 48**2 * w.numel() / best_s(lambda: torch.conv2d(x, w)))
    return Rates(flops_per_s, 2 * copied_bytes / best_s(lambda: target.copy_(source)))
