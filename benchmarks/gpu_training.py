"""Training steps on a GPU under bfloat16 autocast, channels-last, beside eager PyTorch and Inductor."""

from __future__ import annotations

import copy
import functools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import convengine as ce
from benchmarks import checks
from benchmarks.export import seeded
from benchmarks.models import Work, in_a_graph, training_step
from benchmarks.side_by_side import side_by_side
from benchmarks.timing import median_seconds, with_peak_bytes
from benchmarks.training import BACKEND, CONVERTED, EAGER, INDUCTOR, SIDES
from benchmarks.zoo import noise
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

_IMAGES = (3, 224, 224), (8, 128)  # The shape of a sample, and the two batches.
_SIZES = {"vae_decoder": ((4, 32, 32), (8, 32))}
_ROW_MAJOR = "Inductor, row-major"  # For those networks, whose group norms PyTorch computes in that layout.
_WARM_UP_STEPS = 4
_MAX_GAP = 0.9  # Between two sides' gradients in 16 bits. Zeros are off by 1.
_BUDGET_S = 2.0
_MAX_ERROR = 2  # Of any filter's gradient, times the largest of stock PyTorch's.


class Job(NamedTuple):
    """A network at its small or its large batch. Only the large one is also timed in CUDA graphs."""

    name: str
    is_large: bool

    def __str__(self) -> str:
        return self.name


class Result(NamedTuple):
    """A job's measurements, by side."""

    name: str
    is_large: bool
    # Of the backend's filter gradients over stock PyTorch's: the median and the largest.
    errors: tuple[float, ...]
    direct_s: dict[str, float]
    in_graphs_s: dict[str, float]
    peak_bytes: dict[str, int]  # What a step allocates beyond the weights and the optimizer's state.


def _errors(name: str, models: dict[str, nn.Module], x: Tensor | None) -> tuple[float, ...]:
    """Checks our gradients against those of float32 on x. A large batch has room only for stock PyTorch's."""
    if x is None:
        theirs = {layer: each for layer, each in checks.filter_gradients(models[EAGER]).items() if each.any()}
        for side in (BACKEND, CONVERTED):
            ours = checks.filter_gradients(models[side])
            if wrong := [
                layer
                for layer, each in theirs.items()
                if not (ours[layer] - each).norm() < each.norm() * _MAX_GAP
            ]:
                raise AssertionError(f"{name}, {side}: the gradient of {wrong[0]} is not PyTorch's")
        return ()
    exact = copy.deepcopy(models[EAGER])
    exact.zero_grad()
    with torch.backends.cudnn.flags(True, benchmark=False, allow_tf32=False):
        exact(x).square().mean().backward()
    expected = {layer: each for layer, each in checks.filter_gradients(exact).items() if each.any()}
    found = {side: checks.filter_gradients(model) for side, model in models.items()}
    errors = {
        side: [float((own[layer] - each).norm() / each.norm()) for layer, each in expected.items()]
        for side, own in found.items()
    }
    # In 16 bits a rounding flips some ReLUs, in other layers on each side, and few samples make each one
    # count.
    for side in (BACKEND, CONVERTED):
        if not all(each <= _MAX_ERROR * max(errors[EAGER]) for each in errors[side]):
            raise AssertionError(
                f"{name}, {side}: an error is {max(errors[side]):.1e}, and PyTorch's {max(errors[EAGER]):.1e}"
            )
    ratios = [ours / theirs for ours, theirs in zip(errors[BACKEND], errors[EAGER], strict=True)]
    return statistics.median(ratios), max(ratios)


def _peak_bytes(model: nn.Module, work: Callable[[], Any]) -> tuple[int, Any]:
    """With the work's result."""
    model.zero_grad()
    return with_peak_bytes(work)


def _seconds(works: dict[str, Any]) -> dict[str, float]:
    return dict(zip(works, median_seconds([*works.values()], "cuda", _BUDGET_S), strict=True))


def _at_their_best(by_side: dict[str, Any]) -> dict[str, Any]:
    """With the better of Inductor's two layouts."""
    if _ROW_MAJOR in by_side:
        by_side[INDUCTOR] = min(by_side[INDUCTOR], by_side.pop(_ROW_MAJOR))
    return by_side


def prepare(folder: str, sides: Sequence[str], job: Job) -> Callable[[], Result]:
    """Tunes and compiles each side."""
    (shape, batches), layout = _SIZES.get(job.name, _IMAGES), torch.channels_last
    engine = ce.Engine(
        ce.Config(cache={"path": Path(folder, f"{job.name}-{job.is_large}.db"), "key": "exact"})
    )
    model = seeded(job.name).requires_grad_().to("cuda", memory_format=layout)  # type: ignore[call-overload]
    x = noise(batches[job.is_large], *shape).to("cuda", memory_format=layout)
    models, works = {side: copy.deepcopy(model) for side in sides}, dict[str, Work]()
    inputs, wrappers = dict.fromkeys(sides, x), SIDES | {_ROW_MAJOR: SIDES[INDUCTOR]}
    if job.name in _SIZES and INDUCTOR in sides:
        models[_ROW_MAJOR], inputs[_ROW_MAJOR] = (
            model.to(memory_format=torch.contiguous_format),
            x.contiguous(),
        )
    for side, own in models.items():
        works[side] = training_step(wrappers[side](own, engine), inputs[side])
        for _ in range(_WARM_UP_STEPS):
            works[side]()
            torch.cuda.empty_cache()  # For the other processes.
    errors = _errors(job.name, models, None if job.is_large else x)

    def measure() -> Result:
        direct_s, peak_bytes, replays = _seconds(works), {}, {}
        for side in (side for side in (BACKEND, INDUCTOR, _ROW_MAJOR) if job.is_large and side in works):
            peak_bytes[side], replays[side] = _peak_bytes(
                models[side], functools.partial(in_a_graph, works[side])
            )
        in_graphs_s = _seconds(replays)
        replays.clear()
        for each in models.values():
            each.zero_grad()
        torch.cuda.empty_cache()
        measured: list[dict[str, Any]] = [direct_s, in_graphs_s, peak_bytes]
        return Result(*job, errors, *map(_at_their_best, measured))

    return measure


def report(results: Sequence[Result], output: Output) -> None:
    """A table for each batch."""
    for is_large in sorted({each.is_large for each in results}):
        chosen = [each for each in results if each.is_large == is_large]
        ratios = {
            f"{ours} over {peer}{suffix}": [
                getattr(each, field)[peer] / getattr(each, field)[ours] for each in chosen
            ]
            for field, suffix in (("in_graphs_s", " in CUDA graphs"), ("direct_s", ""))
            for ours, peer in ((BACKEND, INDUCTOR), (CONVERTED, EAGER))
            if peer in getattr(chosen[0], field)
        }
        rows: list[tuple[str, ...]] = [
            (
                each.name,
                format_seconds((each.in_graphs_s or each.direct_s)[BACKEND]),
                *(f"{column[index]:.2f}x" for column in ratios.values()),
                ", ".join(f"{n / 2**20:,.0f} MiB" for n in each.peak_bytes.values())
                or ", ".join(f"{n:.2f}x" for n in each.errors),
            )
            for index, each in enumerate(chosen)
        ]
        rows.append(
            (
                "geometric mean",
                "",
                *(f"{statistics.geometric_mean(each):.2f}x" for each in ratios.values()),
                "",
            )
        )
        last = (
            f"peak memory: {', '.join(chosen[0].peak_bytes)}"
            if is_large
            else "error over stock's: median, largest"
        )
        columns = "network", BACKEND, *ratios, last
        output.line(
            f"\ntraining steps on the GPU, bfloat16 autocast, {'a large batch' if is_large else 'batch 8'}"
        )
        output.table(columns, rows, right=columns[1:])


def run(names: Sequence[str], has_inductor: bool, output: Output) -> list[dict[str, Any]]:
    sides = [side for side in SIDES if has_inductor or side != INDUCTOR]
    jobs = [Job(name, is_large) for is_large in (True, False) for name in names]
    with tempfile.TemporaryDirectory() as folder:
        results, failures = side_by_side(functools.partial(prepare, folder, sides), jobs, output)
    report(results, output)
    if failures:
        raise failures[0]
    return [each._asdict() for each in results]
