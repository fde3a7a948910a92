"""The first pass through ResNet-50's convolutions in a new process, cold and from a warm store."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import torch

import convengine as ce
from benchmarks.sides import Sides
from benchmarks.timing import in_new_process, seconds
from convengine.cli.output import Output
from convengine.cli.workloads import Layer
from convengine.ir.tensor import Layout
from convengine.planning.report import format_seconds


@torch.inference_mode()
def _first_pass(
    layers: list[Layer], mode: str, batch: int, device: str, dtype: str, store: Path | None, benchmark: bool
) -> float:
    """The seconds of one pass, which is PyTorch's without a store.

    Imports and the inputs are not counted; making the engine is.
    """
    torch.backends.cudnn.benchmark = benchmark
    if store:  # So that a cold pass compiles all its kernels, and a warm one none.
        os.environ["XDG_CACHE_HOME"] = os.environ["CUDA_CACHE_PATH"] = str(store.parent)
    all_sides = [Sides(layer, batch, device, dtype, Layout.CHANNELS_LAST) for layer in layers]

    def first_pass() -> None:
        engine = ce.Engine(ce.Config(cache={"path": store})) if store else None
        for sides in all_sides:
            (getattr(sides, f"our_{mode}")(engine) if engine else getattr(sides, f"torch_{mode}")())()

    return seconds(first_pass, device)


def run(layers: list[Layer], device: str, dtype: str, output: Output) -> list[dict[str, object]]:
    cases = [("inference", 1), ("training", 1 if device == "cpu" else 64)]
    results: list[dict[str, object]] = []
    rows = []
    for mode, batch in output.track(cases, "starting", lambda case: case[0]):
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "selections.db")
            sides = {"cold": (store, False), "warm store": (store, False), "PyTorch": (None, False)}
            if device != "cpu":
                sides["with cudnn.benchmark"] = None, True
            # PyTorch goes twice, since the first process also pays for reading the libraries from disk.
            _, *times_s = (
                in_new_process(_first_pass, layers, mode, batch, device, dtype, *side)
                for side in (sides["PyTorch"], *sides.values())
            )
        results.append({"mode": mode, "batch": batch, "seconds": dict(zip(sides, times_s, strict=True))})
        rows.append((mode, batch, *map(format_seconds, times_s)))
    output.line(f"\nfirst pass through ResNet-50's convolutions, {dtype}, channels_last")
    columns = "mode", "batch", *sides
    output.table(columns, rows, right=columns[1:])
    return results
