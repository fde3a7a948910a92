"""Interleaved timing, with the host's time counted."""

from __future__ import annotations

import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")

_SAMPLE_S = 0.004
_MAX_NAPS = 50
_ROUNDS = 5, 25  # The fewest and the most.


def synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize(device)


def seconds(work: Callable[[], object], device: str, calls: int = 1) -> float:
    """For each of `calls` made back to back."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def with_peak_bytes(work: Callable[[], T]) -> tuple[int, T]:
    """The most memory that the work holds on the GPU at once, and its result."""
    torch.cuda.reset_peak_memory_stats()
    before, result = torch.cuda.memory_allocated(), work()
    return torch.cuda.max_memory_allocated() - before, result


def in_new_process(measure: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def _take_over(work: Callable[[], object]) -> None:
    """Waits until no other side's threads spin, and then wakes this side's and fills the caches."""
    for _ in range(_MAX_NAPS):
        busy_s = time.process_time()
        time.sleep(_SAMPLE_S)
        if time.process_time() - busy_s < _SAMPLE_S / 10:
            break
    deadline = time.perf_counter() + _SAMPLE_S
    while time.perf_counter() < deadline:
        work()


def median_seconds(
    sides: Sequence[Callable[[], object]], device: str, budget_s: float, many_pools: bool = False
) -> list[float]:
    """The sides take turns, and turns at going first, so that drift and noise fall on all alike.

    `many_pools` says that they do not all share one pool of threads.
    """
    calls = [math.ceil(_SAMPLE_S / seconds(side, device)) for side in sides]
    samples: list[list[float]] = [[] for _ in sides]
    deadline = time.perf_counter() + budget_s
    for round_ in range(_ROUNDS[1]):
        if round_ >= _ROUNDS[0] and time.perf_counter() > deadline:
            break
        for offset in range(len(sides)):
            index = (round_ + offset) % len(sides)
            if many_pools:
                _take_over(sides[index])
            samples[index].append(seconds(sides[index], device, calls[index]))
    return [statistics.median(each) for each in samples]
