"""Problems on which libraries have been many times too slow, one pass at a time."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

import convengine as ce
from benchmarks.sides import Sides, torch_precision
from benchmarks.timing import median_seconds
from convengine.cli.output import Output
from convengine.cli.workloads import PASSES, Layer
from convengine.ir.tensor import Layout
from convengine.planning.report import format_seconds


class Case(NamedTuple):
    layer: Layer
    batch: int
    gpu_only: bool
    deterministic: bool


def _case(batch: int, gpu_only: bool = False, deterministic: bool = False, **fields: Any) -> Case:
    return Case(Layer(**fields), batch, gpu_only, deterministic)


CASES = (
    _case(1, name="inverse STFT", op="deconv", x=(1026, 224), w=(1026, 1, 1024), stride=256),
    _case(
        1024,
        name="video patches",
        x=(3, 2, 14, 14),
        w=(1280, 3, 2, 14, 14),
        stride=(2, 14, 14),
        dtype="bfloat16",
    ),
    _case(1, name="1024 taps", x=(32, 16000), w=(32, 32, 1024)),
    _case(4, name="depthwise 31x31", x=(384, 32, 32), w=(384, 1, 31, 31), padding=15, groups=384),
    _case(8, True, name="video autoencoder", x=(384, 3, 34, 34), w=(384, 384, 3, 3, 3), dtype="bfloat16"),
    _case(
        32,
        True,
        True,
        name="dilated, deterministic",
        x=(512, 32, 32),
        w=(64, 512, 3, 3),
        padding=2,
        dilation=2,
    ),
)


def _measure(case: Case, device: str) -> list[dict[str, Any]]:
    sides = Sides(case.layer, case.batch, device, case.layer.dtype, Layout.ROW_MAJOR)
    precision = torch_precision(device, case.layer.dtype)
    config = ce.Config(precision=precision, deterministic=case.deterministic, cache={"mode": "memory"})
    # A timed choice may differ between runs, so determinism takes that from PyTorch too.
    flags = torch.backends.cudnn.flags(
        enabled=True, benchmark=not case.deterministic, deterministic=case.deterministic
    )
    rows = []
    with ce.Engine(config) as engine, flags:
        winners = sides.our_winners(engine, "training")
        passes = zip(PASSES, winners, sides.our_passes(engine), sides.torch_passes(), strict=True)
        for index, (which, winner, ours, theirs) in enumerate(passes):
            exact = functools.partial(sides.exact_training, slice(index, index + 1))
            sides.require_agreement(ours, theirs, config.precision, exact)
            ours_s, torch_s = median_seconds([ours, theirs], device, budget_s=0.5)
            rows.append(
                {
                    "case": case.layer.name,
                    "pass": which,
                    "ours_s": ours_s,
                    "torch_s": torch_s,
                    "winner": winner,
                }
            )
    return rows


@torch.inference_mode()
def run(device: str, output: Output) -> list[dict[str, Any]]:
    cases = [case for case in CASES if device != "cpu" or not case.gpu_only]
    tracked = output.track(cases, "hard cases", lambda case: case.layer.name)
    rows = [row for case in tracked for row in _measure(case, device)]
    columns = "case", "pass", "convengine", "PyTorch", "speed-up", "winner"
    cells = (
        (
            r["case"],
            r["pass"],
            format_seconds(r["ours_s"]),
            format_seconds(r["torch_s"]),
            f"{r['torch_s'] / r['ours_s']:.2f}x",
            r["winner"],
        )
        for r in rows
    )
    output.line("\nhard cases, row_major")
    output.table(columns, cells, right=columns[2:5])
    return rows
