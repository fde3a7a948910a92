"""convengine beside itself on a CPU: on one thread, and in the 16-bit types."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import torch

import convengine as ce
from benchmarks.sides import Sides
from benchmarks.timing import median_seconds
from convengine.cli.output import Output
from convengine.cli.workloads import Layer
from convengine.ir.tensor import Layout
from convengine.runtimes.cpu.runtime import cpu_runtime

_TYPES = "float32", "bfloat16", "float16"
_VARIANTS = "one thread", *_TYPES[1:]


def _measure(engine: ce.Engine, layer: Layer, layout: Layout) -> list[float]:
    batch = layer.batches("cpu")[0]
    usual, *narrow = (Sides(layer, batch, "cpu", dtype, layout).our_inference(engine) for dtype in _TYPES)

    def alone() -> None:
        with cpu_runtime(1).activate():
            usual()

    works = usual, alone, *narrow
    for work in works:
        work()
    usual_s, *times_s = median_seconds(works, "cpu", budget_s=0.5)
    return [time_s / usual_s for time_s in times_s]


@torch.inference_mode()
def run(layers: Sequence[Layer], layout: Layout, output: Output) -> dict[str, dict[str, float]]:
    with ce.Engine(ce.Config(cache={"mode": "memory", "key": "exact"})) as engine:
        tracked = output.track(layers, "variants", lambda layer: layer.name)
        ratios = {layer.name: _measure(engine, layer, layout) for layer in tracked}
    ratios["geometric mean"] = [
        statistics.geometric_mean(each) for each in zip(*ratios.values(), strict=True)
    ]
    output.line(f"\ninference at the small batch, {layout}: time over that of float32 on all threads")
    rows = ((name, *(f"{ratio:.2f}x" for ratio in each)) for name, each in ratios.items())
    output.table(("layer", *_VARIANTS), rows, right=_VARIANTS)
    return {name: dict(zip(_VARIANTS, each, strict=True)) for name, each in ratios.items()}
