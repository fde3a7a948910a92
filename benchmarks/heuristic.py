"""`selection = "heuristic"` beside tuning on single layers, and its first pass beside PyTorch's."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import torch

import convengine as ce
import convengine.torch as cet
from benchmarks import networks
from benchmarks.sides import Sides
from benchmarks.timing import in_new_process, median_seconds, seconds
from convengine.cli.output import Output
from convengine.cli.workloads import Layer
from convengine.ir.tensor import Layout
from convengine.planning.report import format_seconds


@torch.no_grad()
def _first_pass(device: str, converts: bool) -> float:
    """Through the whole of ResNet-50 at batch 1. Making the engine and converting the model count."""
    model, x = networks.resnet50().eval().to(device), torch.randn(1, 3, 224, 224, device=device)
    config = ce.Config(selection="heuristic")
    return seconds(lambda: (cet.convert(model, ce.Engine(config)) if converts else model)(x), device)


@torch.inference_mode()
def _speeds(layers: Sequence[Layer], device: str, dtype: str, output: Output) -> dict[str, dict[str, float]]:
    """For each mode and layer, the tuned time over the heuristic's."""
    tuned = ce.Engine(ce.Config(cache={"mode": "memory", "key": "exact"}))
    engines = tuned, ce.Engine(ce.Config(selection="heuristic"))
    speeds: dict[str, dict[str, float]] = {"inference": {}, "training": {}}
    for layer in output.track(layers, "heuristic", lambda layer: layer.name):
        for mode, index in (("inference", 0), ("training", -1)):
            sides = Sides(layer, layer.batches(device)[index], device, dtype, Layout.CHANNELS_LAST)
            works = [getattr(sides, f"our_{mode}")(engine) for engine in engines]
            sides.require_agreement(*works)
            tuned_s, heuristic_s = median_seconds(works, device, budget_s=0.3)
            speeds[mode][layer.name] = tuned_s / heuristic_s
    return speeds


def run(layers: Sequence[Layer], device: str, dtype: str, output: Output) -> dict[str, object]:
    speeds = _speeds(layers, device, dtype, output)
    output.line("\nthe heuristic's speed, as a share of the tuned speed")
    for mode, shares in speeds.items():
        lowest = min(shares, key=shares.__getitem__)
        mean = statistics.geometric_mean(shares.values())
        output.line(f"{mode}: geometric mean {mean:.0%}; lowest {shares[lowest]:.0%} ({lowest})")
    times_s = [
        [in_new_process(_first_pass, device, converts) for converts in (True, False)] for _ in range(3)
    ]
    ours_s, theirs_s = map(statistics.median, zip(*times_s, strict=True))
    output.line(
        f"first pass through ResNet-50: {format_seconds(ours_s)}; PyTorch's {format_seconds(theirs_s)}"
    )
    return {"speeds": speeds, "first_pass_s": {"convengine": ours_s, "PyTorch": theirs_s}}
