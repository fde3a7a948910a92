"""Warm calls on single layers, in training and in inference."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

import convengine as ce
from benchmarks.sides import Sides
from benchmarks.timing import median_seconds
from convengine.cli.output import Output
from convengine.cli.workloads import Layer
from convengine.report import format_seconds
from convengine.tensor import Layout

MODES = "training", "inference"


class Result(NamedTuple):
    layer: str
    batch: int
    ours_s: float
    torch_s: float

    @property
    def speedup(self) -> float:
        return self.torch_s / self.ours_s


def _measure(
    engine: ce.Engine, layer: Layer, batch: int, mode: str, device: str, dtype: str, layout: Layout
) -> Result:
    sides = Sides(layer, batch, device, dtype, layout)
    if mode == "training":
        pair = sides.our_training(engine), sides.torch_training()
    else:
        pair = sides.our_inference(engine), sides.torch_inference()
    sides.require_agreement(*pair)
    ours_s, torch_s = median_seconds(pair, device, budget_s=1.0 if device == "cpu" else 0.1)
    return Result(layer.name, batch, ours_s, torch_s)


@torch.inference_mode()
def run(
    layers: Sequence[Layer], mode: str, device: str, dtype: str, layout: Layout, output: Output
) -> dict[str, object]:
    batches = slice(-1, None) if mode == "training" else slice(None)
    cases = [(layer, batch) for layer in layers for batch in layer.batches(device)[batches]]
    with ce.Engine(ce.Config(cache={"mode": "memory", "key": "exact"})) as engine:
        tracked = output.track(cases, mode, lambda case: case[0].name)
        results = [_measure(engine, layer, batch, mode, device, dtype, layout) for layer, batch in tracked]
    mean = statistics.geometric_mean(result.speedup for result in results)
    slowest = min(results, key=lambda result: result.speedup)

    output.line(f"\n{mode}, {dtype}, {layout}")
    columns = "layer", "batch", "convengine", "PyTorch", "speed-up"
    rows = (
        (r.layer, r.batch, format_seconds(r.ours_s), format_seconds(r.torch_s), f"{r.speedup:.2f}x")
        for r in results
    )
    output.table(columns, rows, right=columns[1:])
    output.line(
        f"geometric mean {mean:.2f}x; lowest {slowest.speedup:.2f}x ({slowest.layer}, batch {slowest.batch})"
    )
    return {"mode": mode, "layout": layout, "geometric_mean": mean, "layers": [r._asdict() for r in results]}
