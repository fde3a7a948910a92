"""Whole networks on 224x224 images, channels-last: frozen for inference, and converted for training."""

from __future__ import annotations

import copy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

import convengine as ce
import convengine.torch as cet
from benchmarks import runtimes
from benchmarks.networks import NETWORKS
from benchmarks.timing import in_new_process, median_seconds, seconds
from convengine.cli.output import Output
from convengine.report import format_seconds

Work = Callable[[], torch.Tensor]
_AGREEMENT = {"cpu": 1e-3, "cuda": 0.1}


class Case(NamedTuple):
    mode: str
    batch: int


CASES = {
    "cpu": [Case("inference", 1), Case("inference", 8), Case("training", 8)],
    "cuda": [
        Case("inference", 1),
        Case("inference", 64),
        Case("training", 8),
        Case("training in a graph", 128),
        Case("first training step", 128),  # From the selections that the case before has stored.
    ],
}


def _inference(model: nn.Module, x: torch.Tensor, engine: ce.Engine, has_peers: bool) -> list[Work]:
    if x.is_cuda:
        model, x = model.bfloat16(), x.bfloat16()
    model.eval().requires_grad_(False)
    frozen = cet.freeze(model, x, engine)
    return [lambda: frozen(x), lambda: model(x), *(runtimes.whole_network(model, x) if has_peers else ())]


def _training_step(model: nn.Module, x: torch.Tensor) -> Work:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda, cache_enabled=False):
            loss: torch.Tensor = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _in_a_graph(step: Work) -> Work:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        loss = step()

    def replay(_kept: Work = step) -> torch.Tensor:
        graph.replay()
        return loss

    return replay


def _network(name: str, batch: int, device: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    model = NETWORKS[name]().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model, torch.randn(batch, 3, 224, 224, device=device).contiguous(memory_format=torch.channels_last)


def _first_step(name: str, batch: int, device: str, config: ce.Config | None) -> float:
    """Without a config, it is PyTorch's. Making the engine and converting the model count."""
    torch.backends.cudnn.benchmark = True
    model, x = _network(name, batch, device)
    step = _training_step(model, x)
    return seconds(lambda: (config and cet.convert(model, ce.Engine(config)), step()), device)


def _measure(name: str, case: Case, device: str, engine: ce.Engine, has_peers: bool) -> list[float]:
    """Our seconds, PyTorch's, and those of each other peer."""
    if case.mode.startswith("first"):
        return [in_new_process(_first_step, name, case.batch, device, each) for each in (engine.config, None)]
    model, x = _network(name, case.batch, device)
    if case.mode == "inference":
        works = _inference(model, x, engine, has_peers)
    else:
        works = [_training_step(each, x) for each in (cet.convert(copy.deepcopy(model), engine), model)]
        works = [_in_a_graph(work) for work in works] if "graph" in case.mode else works
    with torch.inference_mode(case.mode == "inference"):
        ours, theirs, *others = (work().float() for work in works)
        for result in (ours, *others):
            if not (result - theirs).abs().max() <= _AGREEMENT[x.device.type] * theirs.abs().max():
                raise AssertionError(f"{name}, {case.mode}: the results differ")
        for work in works:
            work()
        return median_seconds(works, device, budget_s=2, many_pools=bool(others))


def run(names: Sequence[str], device: str, has_peers: bool, output: Output) -> list[dict[str, object]]:
    results: list[dict[str, object]] = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ce.Engine(ce.Config(cache={"path": Path(folder, "selections.db"), "key": "exact"})) as engine,
    ):
        for case in CASES[device.partition(":")[0]]:
            tracked = output.track(names, f"{case.mode}, batch {case.batch}", str)
            times_s = {
                name: _measure(name, case, device, engine, has_peers and device == "cpu") for name in tracked
            }
            speedups = {
                name: [theirs_s / ours_s, *([min(others_s) / ours_s] if others_s else [])]
                for name, (ours_s, theirs_s, *others_s) in times_s.items()
            }
            means = [statistics.geometric_mean(each) for each in zip(*speedups.values(), strict=True)]
            columns = ("network", "convengine", "over PyTorch", "over ONNX Runtime and OpenVINO")[
                : 2 + len(means)
            ]
            rows = [(name, format_seconds(times_s[name][0]), *speedups[name]) for name in names]
            cells = (
                (*row[:2], *(f"{s:.2f}x" for s in row[2:])) for row in (*rows, ("geometric mean", "", *means))
            )
            output.line(f"\nspeed-up of whole networks: {case.mode}, batch {case.batch}")
            output.table(columns, cells, right=columns[1:])
            results.append(case._asdict() | {"geometric_means": means, "seconds": times_s})
    return results
