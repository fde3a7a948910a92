"""Training steps of converted networks on a GPU, on channels-last 224x224 images."""

from __future__ import annotations

import copy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import nn

import convengine as ce
import convengine.torch as cet
from benchmarks import checks
from benchmarks.networks import NETWORKS, images
from benchmarks.timing import in_new_process, median_seconds, seconds
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

T = TypeVar("T")
Work = Callable[[], torch.Tensor]
EXTENT = 224
_CALIBRATION_BATCH = 4  # On the CPU, so that a first step finds the GPU's libraries unloaded.


class Case(NamedTuple):
    mode: str
    batch: int

    @property
    def is_first_step(self) -> bool:
        return self.mode.startswith("first")


CASES = [
    Case("training", 8),
    Case("training in a graph", 128),
    Case("first training step", 128),  # From the selections that the case before has stored.
]


def _in_float32() -> AbstractContextManager[None]:
    """For the results that both sides are judged by. They are computed once, so nothing is timed."""
    exactly: AbstractContextManager[None] = torch.backends.cudnn.flags(
        True, benchmark=False, allow_tf32=False
    )
    return exactly


def _compiled(model: nn.Module) -> nn.Module:
    """The strongest peer on a GPU."""
    compiled: nn.Module = torch.compile(model, dynamic=False)  # type: ignore[assignment]
    return compiled


def _loss(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(x).float().square().mean()
    return loss


def training_step(model: nn.Module, x: torch.Tensor) -> Work:
    # The rate keeps the weights where they are, however many steps are timed.
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-9, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda, cache_enabled=False):
            loss = _loss(model, x)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _training(
    name: str, model: nn.Module, x: torch.Tensor, engine: ce.Engine, has_peers: bool, in_graphs: bool
) -> list[Work]:
    exact, sides = copy.deepcopy(model).train(), (cet.convert(copy.deepcopy(model), engine), model)
    with _in_float32():
        _loss(exact, x).backward()
    peers = [_compiled(copy.deepcopy(model).train())] if has_peers and x.is_cuda else []
    works = [training_step(side, x) for side in (*sides, *peers)]
    works = [in_a_graph(work) for work in works] if in_graphs else works
    for work in works:
        work()
    checks.require_same_gradients(name, *map(checks.filter_gradients, (*sides, exact)))
    return works


def in_a_graph(step: Callable[[], T]) -> Callable[[], T]:
    """What replays the step as a CUDA graph."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay(_kept: object = step) -> T:
        graph.replay()
        return loss

    return replay


def _network(name: str, batch: int, device: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model = checks.calibrated(NETWORKS[name](), images(_CALIBRATION_BATCH, EXTENT, "cpu"))
    model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model, images(batch, EXTENT, device)


def _first_step(name: str, batch: int, device: str, config: ce.Config | None, benchmark: bool) -> float:
    """Without a config, it is PyTorch's. Making the engine and converting the model count."""
    torch.backends.cudnn.benchmark = benchmark
    model, x = _network(name, batch, device)
    step = training_step(model, x)
    return seconds(lambda: (config and cet.convert(model, ce.Engine(config)), step()), device)


def _measure(name: str, case: Case, device: str, engine: ce.Engine, has_peers: bool) -> list[float]:
    """Our seconds, PyTorch's, and those of each other peer."""
    if case.is_first_step:
        sides = (engine.config, False), (None, False), (None, True)
        return [in_new_process(_first_step, name, case.batch, device, *side) for side in sides]
    model, x = _network(name, case.batch, device)
    label = f"{name}, {case.mode}"
    torch.compiler.reset()
    works = _training(label, model, x, engine, has_peers, "graph" in case.mode)
    for work in works:
        work()
    return median_seconds(works, device, budget_s=2)


def run(names: Sequence[str], device: str, has_peers: bool, output: Output) -> list[dict[str, object]]:
    results: list[dict[str, object]] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ce.Engine(ce.Config(cache={"path": Path(folder, "selections.db"), "key": "exact"})) as engine,
    ):
        for case in CASES:
            tracked = output.track(names, f"{case.mode}, batch {case.batch}", str)
            times_s = {name: _measure(name, case, device, engine, has_peers) for name in tracked}
            speedups = {
                name: [theirs_s / ours_s, *([min(others_s) / ours_s] if others_s else [])]
                for name, (ours_s, theirs_s, *others_s) in times_s.items()
            }
            means = [statistics.geometric_mean(each) for each in zip(*speedups.values(), strict=True)]
            others = "cudnn.benchmark" if case.is_first_step else "torch.compile"
            columns = ("network", "convengine", "over PyTorch", f"over {others}")[: 2 + len(means)]
            rows = [(name, format_seconds(times_s[name][0]), *speedups[name]) for name in names]
            cells = (
                (*row[:2], *(f"{s:.2f}x" for s in row[2:])) for row in (*rows, ("geometric mean", "", *means))
            )
            output.line(f"\nspeed-up of whole networks: {case.mode}, batch {case.batch}")
            output.table(columns, cells, right=columns[1:])
            results.append(case._asdict() | {"geometric_means": means, "seconds": times_s})
    return results
