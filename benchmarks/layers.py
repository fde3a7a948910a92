"""Warm calls on single layers, in training and in inference."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

import convengine as ce
from benchmarks.floor import Rates, measure_rates
from benchmarks.peers import Peer
from benchmarks.sides import Sides, torch_precision
from benchmarks.timing import median_seconds
from convengine.cli.output import Output
from convengine.cli.workloads import Layer
from convengine.ir.tensor import Layout
from convengine.planning.report import format_seconds

MODES = "training", "inference"
PYTORCH = "PyTorch"
BEST = "the best"
OUTLIER = 20  # A greater speed-up says that PyTorch has no kernel for the layer. No mean rests on that.


class Suite(NamedTuple):
    mode: str
    dtype: str
    layout: Layout

    def __str__(self) -> str:
        return f"{self.mode}, {self.dtype}, {self.layout}"


class Result(NamedTuple):
    layer: str
    group: str
    batch: int
    ours_s: float
    floor_s: float
    peers_s: dict[str, float]
    winners: list[str]

    def speedup(self, peer: str) -> float:
        return self.peers_s[peer] / self.ours_s


def _measure(
    engine: ce.Engine,
    layer: Layer,
    batch: int,
    suite: Suite,
    device: str,
    peers: Mapping[str, Peer],
    rates: Rates,
) -> Result:
    sides = Sides(layer, batch, device, suite.dtype, suite.layout)
    exact = None
    if suite.mode == "training":
        ours, theirs = sides.our_training(engine), [(PYTORCH, sides.torch_training())]
        exact = sides.exact_training
    else:
        ours, theirs = sides.our_inference(engine), [(PYTORCH, sides.torch_inference())]
        theirs += [(name, work) for name, peer in peers.items() for work in peer(sides)]
    for _, work in theirs:
        sides.require_agreement(ours, work, engine.config.precision, exact)
    works = [ours, *(work for _, work in theirs)]
    budget_s = (0.25 if device == "cpu" else 0.05) * len(works)
    ours_s, *times_s = median_seconds(works, device, budget_s, many_pools=device == "cpu" and len(works) > 2)
    peers_s: dict[str, float] = {}
    for (name, _), time_s in zip(theirs, times_s, strict=True):
        peers_s[name] = min(time_s, peers_s.get(name, time_s))
    if len(peers_s) > 2:
        peers_s[BEST] = min(peers_s.values())
    winners = sides.our_winners(engine, suite.mode)
    return Result(
        layer.name, layer.group, batch, ours_s, len(winners) * rates.floor_s(sides.problem), peers_s, winners
    )


@torch.inference_mode()
def run(
    layers: Sequence[Layer], suite: Suite, device: str, peers: Mapping[str, Peer], output: Output
) -> dict[str, object]:
    batches = slice(-1, None) if suite.mode == "training" else slice(None)
    cases = [(layer, batch) for layer in layers for batch in layer.batches(device)[batches]]
    precision = torch_precision(device, suite.dtype)
    rates = measure_rates(device, suite.dtype)
    with ce.Engine(ce.Config(precision=precision, cache={"mode": "memory", "key": "exact"})) as engine:
        tracked = output.track(cases, suite.mode, lambda case: case[0].name)
        results = [_measure(engine, *case, suite, device, peers, rates) for case in tracked]

    names = list(results[0].peers_s)
    output.line(f"\n{suite}; the floor is for {rates}")
    columns = "layer", "batch", "convengine", "over floor", *(c for name in names for c in (name, "speed-up"))
    rows = (
        (
            r.layer,
            r.batch,
            format_seconds(r.ours_s),
            f"{r.ours_s / r.floor_s:.2f}x",
            *(
                cell
                for name in names
                for cell in (format_seconds(r.peers_s[name]), f"{r.speedup(name):.2f}x")
            ),
        )
        for r in results
    )
    output.table(columns, rows, right=columns[1:])
    counted = [r for r in results if r.speedup(PYTORCH) <= OUTLIER] or results
    for r in results:
        if r not in counted:
            output.line(f"left out of the means: {r.layer}, batch {r.batch}, at {r.speedup(PYTORCH):.0f}x")
    means = {name: statistics.geometric_mean(r.speedup(name) for r in counted) for name in names}
    for name, mean in means.items():
        lowest, layer, batch = min((r.speedup(name), r.layer, r.batch) for r in results)
        output.line(
            f"against {name}: geometric mean {mean:.2f}x; lowest {lowest:.2f}x ({layer}, batch {batch})"
        )
    groups = sorted({r.group for r in counted if r.group})
    for group in groups * (len(groups) > 1):
        mean = statistics.geometric_mean(r.speedup(names[-1]) for r in counted if r.group == group)
        output.line(f"  {group} layers against {names[-1]}: {mean:.2f}x")
    return suite._asdict() | {"geometric_means": means, "layers": [r._asdict() for r in results]}
