"""The host's time for one layer of a training step, by each way of calling us from PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import convengine as ce
import convengine.torch as cet
from benchmarks.timing import median_seconds
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

_LAYERS = 40
_SHAPES = {"cpu": (1, 8, 2, 2), "cuda": (1, 64, 8, 8)}  # So small that the arithmetic does not count.
_WARM_UP_STEPS = 3


def _warm_step(model: Any, x: torch.Tensor) -> Callable[[], object]:
    weights, dy = [*model.parameters()], torch.ones_like(x)

    def step() -> object:
        return torch.autograd.grad(model(x), weights, dy)

    for _ in range(_WARM_UP_STEPS):
        step()
    return step


def run(device: str, dtype: str, output: Output) -> dict[str, float]:
    shape, engine = _SHAPES[device.partition(":")[0]], ce.Engine(ce.Config(selection="heuristic"))
    where: Any = {"device": device, "dtype": getattr(torch, dtype), "memory_format": torch.channels_last}
    stock = nn.Sequential(*(nn.Conv2d(shape[1], shape[1], 1, bias=False) for _ in range(_LAYERS))).to(**where)
    converted, x = cet.convert(copy.deepcopy(stock), engine), torch.randn(shape).to(**where)
    models = {"PyTorch": stock, "convert": converted}
    sides = {name: _warm_step(each, x) for name, each in models.items()}
    sides |= {f"{name}, compiled": _warm_step(torch.compile(each), x) for name, each in models.items()}
    times_s = dict(zip(sides, median_seconds([*sides.values()], device, budget_s=2), strict=True))
    # It acts on the whole process, so it cannot take turns with the others.
    with cet.override(engine=engine):
        (times_s["override"],) = median_seconds([_warm_step(stock, x)], device, budget_s=1)
    times_s = {name: each / _LAYERS for name, each in times_s.items()}
    output.line(f"\na 1x1 layer of a training step on {'x'.join(map(str, shape))}, {dtype}")
    output.table(
        ("way", "time"), ((name, format_seconds(each)) for name, each in times_s.items()), right=["time"]
    )
    return times_s
