"""Draws each layer's speed-up, from the benchmark's JSON."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.layers import PYTORCH

_MARKERS = "osD^v<"
_TICKS = 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256


def draw(device: str, suites: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(8, 7), layout="constrained")
    axes = figure.subplots()
    for suite, marker in zip(suites, _MARKERS, strict=False):
        speedups = [row["peers_s"][PYTORCH] / row["ours_s"] for row in suite["layers"]]
        label = f"{suite['mode']}, {suite['dtype']}, {suite['layout']}"
        axes.plot(speedups, [row["layer"] for row in suite["layers"]], marker, alpha=0.7, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    ticks = [tick for tick in _TICKS if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set(title=device, xlabel="PyTorch's time over convengine's")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("chart", type=Path)
    parser.add_argument(
        "runs", type=Path, nargs="+", help="what `make bench ARGS=--json` printed, on one device"
    )
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.runs]
    figure = draw(runs[0]["device"], [suite for run in runs for suite in run["layers"]])
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(arguments.chart, metadata={"Creator": None, "Date": None})


if __name__ == "__main__":
    main()
