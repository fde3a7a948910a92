"""Prepares networks for a GPU in processes side by side, and then times each alone."""

from __future__ import annotations

import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

import torch
import torch._inductor.config

from benchmarks.export import find_torchvision
from convengine.cli.output import Output

T = TypeVar("T")
Job = TypeVar("Job")
_MAX_WAIT_S = 3600


def _in_turn(
    prepare: Callable[[Job], Callable[[], T]], job: Job, cores: int, all_ready: Any, alone: Any
) -> T:
    find_torchvision()
    torch.backends.cudnn.benchmark, torch._inductor.config.compile_threads = True, cores
    try:
        try:
            measure = prepare(job)
            torch.cuda.synchronize()
        finally:
            all_ready.wait(_MAX_WAIT_S)
        with alone:
            return measure()
    finally:
        all_ready.wait(_MAX_WAIT_S)  # A process that ends would disturb those that are being timed.


def side_by_side(
    prepare: Callable[[Job], Callable[[], T]], jobs: Sequence[Job], output: Output
) -> tuple[list[T], list[BaseException]]:
    """The results of the functions that `prepare` gives, and the errors of the jobs that have none.

    Those are for raising after the report, since the other jobs have taken minutes.
    """
    results: list[T] = []
    failures: list[BaseException] = []
    context, width = multiprocessing.get_context("spawn"), len(os.sched_getaffinity(0)) + 1
    groups = [jobs[i : i + width] for i in range(0, len(jobs), width)]
    for group in output.track(groups, "networks", lambda group: ", ".join(map(str, group))):
        with context.Manager() as manager, ProcessPoolExecutor(len(group), context) as pool:
            turns: Any = max(width // len(group), 1), manager.Barrier(len(group)), manager.Lock()
            futures = [pool.submit(functools.partial(_in_turn, prepare, job, *turns)) for job in group]
            failures += filter(None, (future.exception() for future in futures))
            results += (future.result() for future in futures if not future.exception())
    return results, failures
