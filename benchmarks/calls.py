"""The host's time for a warm call, on layers so small that their arithmetic does not count."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import convengine as ce
from benchmarks.timing import median_seconds
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

BACKENDS = {"cpu": ("simd", "onednn"), "cuda": ("nvrtc", "cudnn")}  # Ours, and the vendor's.
CHANNELS = {"cpu": 8, "cuda": 64}


def _measure(device: str, dtype: torch.dtype, groups: int) -> dict[str, float]:
    kind = device.partition(":")[0]
    (ours, vendors), channels = BACKENDS[kind], CHANNELS[kind]
    x, w = (
        torch.randn(shape, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)
        for shape in ((1, channels, 8, 8), (channels, channels // groups, 3, 3))
    )

    def call(backend: str, rewrite: str = "", **epilogue: str) -> Callable[[], object]:
        line = (
            ce.Engine(ce.Config(selection="heuristic")).plan("conv", x, w, groups=groups, **epilogue).problem
        )
        pins = {line: rewrite} if rewrite else {}
        engine = ce.Engine(ce.Config(backends=[backend], pin=pins, cache={"mode": "memory"}))
        work = functools.partial(engine.conv, x, w, groups=groups, **epilogue)  # type: ignore[arg-type]
        expected = F.conv2d(x, w, groups=groups)
        torch.testing.assert_close(work(), expected.relu() if epilogue else expected, atol=0.5, rtol=0.02)
        return work

    sides: dict[str, Callable[[], object]] = {"F.conv2d": functools.partial(F.conv2d, x, w, groups=groups)}
    sides |= {ours: call(ours), vendors: call(vendors)}
    sides[f"unfuse > {ours}"] = call(ours, "unfuse", activation="relu")
    return dict(zip(sides, median_seconds(list(sides.values()), device, budget_s=2), strict=True))


@torch.inference_mode()
def run(device: str, dtype: str, output: Output) -> dict[str, dict[str, float]]:
    channels = CHANNELS[device.partition(":")[0]]
    layers = {"depthwise": channels, "grouped": channels // 4}
    times_s = {name: _measure(device, getattr(torch, dtype), groups) for name, groups in layers.items()}
    output.line(f"\na warm call on 1x{channels}x8x8 with 3x3 filters, {dtype}; `unfuse` adds a second step")
    rows = (
        (layer, side, format_seconds(time_s), f"{time_s / sides['F.conv2d']:.2f}")
        for layer, sides in times_s.items()
        for side, time_s in sides.items()
    )
    columns = "layer", "call", "time", "of F.conv2d's"
    output.table(columns, rows, right=columns[2:])
    return times_s
