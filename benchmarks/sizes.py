"""Converted and frozen networks on inputs of changing size, beside stock PyTorch, at default settings."""

from __future__ import annotations

import copy
import functools
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import convengine as ce
import convengine.torch as cet
from benchmarks import checks, networks
from benchmarks.timing import in_new_process, median_seconds, seconds
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

REQUESTS = 120
_RECURRING_SHAPE = 1, 3, 256, 320
_MAX_RECURRING_S = 90.0
_IDLE_S = 10.0  # With no tuning for this long, a recurring size has converged.


class _Speech(nn.Module):
    """wav2vec2-base with seeded weights."""

    def __init__(self) -> None:
        from transformers import Wav2Vec2Config, Wav2Vec2Model  # Slow to import.

        super().__init__()
        self.model = Wav2Vec2Model(Wav2Vec2Config())

    def forward(self, clip: Tensor) -> Tensor:
        features: Tensor = self.model(clip).last_hidden_state
        return features


def _image_network(make: Callable[[], nn.Module]) -> nn.Module:
    return checks.calibrated(make(), networks.images(4, 224))


_IMAGES = [(1, 3, *extents) for extents in itertools.product(range(160, 385), repeat=2)]
_CLIPS = [(1, samples) for samples in range(16_000, 64_000)]
# Each network, with the shape of its first call and those that it may be asked for.
STREAMS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], list[Any]]] = {
    "ResNet-50": (functools.partial(_image_network, networks.resnet50), (1, 3, 224, 224), _IMAGES),
    "MobileNetV2": (functools.partial(_image_network, networks.mobilenetv2), (1, 3, 224, 224), _IMAGES),
    "wav2vec2": (_Speech, (1, 32_000), _CLIPS),
}


def _stock(name: str, device: str) -> nn.Module:
    torch.manual_seed(0)
    return STREAMS[name][0]().eval().requires_grad_(False).to(device)


def _engine(folder: str, device: str) -> ce.Engine:
    """With a new store, and the precision that PyTorch's own defaults give."""
    precision = "standard" if device == "cpu" else "tf32"
    return ce.Engine(ce.Config(precision=precision, cache={"path": Path(folder, "selections.db")}))


def _converted(stock: nn.Module, folder: str, device: str) -> tuple[nn.Module, ce.Engine]:
    engine = _engine(folder, device)
    return cet.convert(copy.deepcopy(stock), engine), engine


def _request(model: nn.Module, x: Tensor) -> tuple[float, Tensor]:
    outputs = []
    return seconds(lambda: outputs.append(model(x)), str(x.device)), outputs[0]


@torch.no_grad()
def _stream(name: str, way: str, device: str) -> dict[str, list[float]]:
    """Each side's seconds for each request. The sides take turns at going first."""
    stock, (_, first, shapes) = _stock(name, device), STREAMS[name]
    unseen = random.Random(0).sample([shape for shape in shapes if shape != first], REQUESTS)
    times_s: dict[str, list[float]] = {"convengine": [], "PyTorch": []}
    with tempfile.TemporaryDirectory() as folder:
        if way == "frozen":
            model = cet.freeze(stock, torch.randn(first, device=device), _engine(folder, device))
            torch.compiler.set_stance("fail_on_recompile")
        else:
            model, _ = _converted(stock, folder, device)
        sides = {"convengine": model, "PyTorch": stock}
        for number, shape in enumerate((first, *unseen)):
            x, outputs = torch.randn(shape, device=device), {}
            for side in sorted(sides, reverse=number % 2 == 1):
                time_s, outputs[side] = _request(sides[side], x)
                times_s[side] += [time_s] * (number > 0)
            ours, theirs = outputs["convengine"], outputs["PyTorch"]
            if not (ours - theirs).norm() <= (1e-3 if device == "cpu" else 3e-2) * theirs.norm():
                raise AssertionError(f"{name}: the outputs differ at the shape {shape}")
    return times_s


@torch.no_grad()
def _recurring(name: str, device: str) -> dict[str, float]:
    """Serves one new size until its tuning is over, and compares the outcome with tuning at once."""
    stock, x = _stock(name, device), torch.randn(_RECURRING_SHAPE, device=device)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        (model, engine), (tuned, _) = _converted(stock, folder, device), _converted(stock, other, device)
        tuned(x)
        model(torch.randn(STREAMS[name][1], device=device))
        first = last = engine.stats()
        times_s, start = [], time.perf_counter()
        tuned_at = start
        while (now := time.perf_counter()) < start + _MAX_RECURRING_S:
            if engine.stats().tuning_s > last.tuning_s:
                last, tuned_at = engine.stats(), now
            elif last is not first and now > tuned_at + _IDLE_S:
                break
            times_s.append(_request(model, x)[0])
        ours_s, tuned_s = median_seconds([lambda: model(x), lambda: tuned(x)], device, budget_s=5)
    return {
        "usual_s": statistics.median(times_s),
        "slowest_s": max(times_s),
        "converged_s": tuned_at - start,
        "tuning_share": (last.tuning_s - first.tuning_s) / max(tuned_at - start, 1e-9),
        "over_tuned": ours_s / tuned_s,
    }


def run(device: str, output: Output) -> dict[str, object]:
    names = list(STREAMS)
    cases = output.track(list(itertools.product(names, ("converted", "frozen"))), "new sizes", ", ".join)
    streams = {", ".join(case): in_new_process(_stream, *case, device) for case in cases}
    output.line(f"\n{REQUESTS} sizes that are new, after one call; convengine's time, then PyTorch's")
    columns: tuple[str, ...] = "network", "speed-up", "median", "slowest"
    rows = (
        (
            name,
            f"{sum(sides['PyTorch']) / sum(sides['convengine']):.2f}x",
            *(
                ", ".join(format_seconds(pick(each)) for each in sides.values())
                for pick in (statistics.median, max)
            ),
        )
        for name, sides in streams.items()
    )
    output.table(columns, rows, right=columns[1:])

    tracked = output.track(names[:2], "a size that recurs", str)
    recurring = {name: in_new_process(_recurring, name, device) for name in tracked}
    output.line("\none new size, again and again")
    columns = "network", "usual", "slowest", "tuned after", "tuning's share", "time over tuned at once"
    cells = (
        (
            name,
            *(format_seconds(r[figure]) for figure in ("usual_s", "slowest_s", "converged_s")),
            f"{r['tuning_share']:.1%}",
            f"{r['over_tuned']:.2f}x",
        )
        for name, r in recurring.items()
    )
    output.table(columns, cells, right=columns[1:])
    return {"streams": streams, "recurring": recurring}
