"""Quantized ONNX files on the CPU: convengine.onnx beside ONNX Runtime, OpenVINO and its own float32."""

from __future__ import annotations

import functools
import itertools
import os
import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import convengine as ce
from benchmarks.graphs import OURS, exported
from benchmarks.quantize import meaning, quantize
from benchmarks.sessions import ONNX_RUNTIME, Call, installed_binders, onnx_runtime_session
from benchmarks.timing import in_new_process, median_seconds
from benchmarks.zoo import ZOO, noise, samples
from convengine.cli.output import Output
from convengine.planning.report import format_seconds
from convengine_simd import builds
from convengine_simd.backend import SimdBackend
from convengine_simd.integer.offers import extensions_of

NETWORKS = (
    "ResNet-50",
    "resnext50_32x4d",
    "regnety_016",
    "MobileNetV2",
    "mobilenetv3_large_100",
    "cspdarknet53",
)
FLOAT32 = "our float32"
_BUDGET_S = 3.0
_CALIBRATION_BATCHES = 4
_NEW_EXTENTS = range(192, 288)
# A value at a tie may round either way, and that spreads through a network. Scaling the input by so little
# shows how far, and our error may be so many times that.
_NUDGE, _MARGIN = 2**-12, 2


class Measured(NamedTuple):
    seconds: dict[str, float]  # By side.
    errors: dict[str, float]  # The distance from the file's meaning, over that meaning's length.


def _distance(found: Sequence[Any], expected: Sequence[Any]) -> float:
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(found, expected, strict=True))


def checked_errors(file: Path, x: Any, results: dict[str, Any]) -> dict[str, float]:
    """Each side's distance from the file's meaning. It raises if ties do not explain ours."""
    expected = meaning(file, x)
    errors = {side: _distance(ys, expected) for side, ys in results.items()}
    floor = _distance(meaning(file, x * np.float32(1 + _NUDGE)), expected)
    if not errors[OURS] <= _MARGIN * floor:
        raise AssertionError(
            f"{file.name}, batch {len(x)}: our error is {errors[OURS]:.1%}, and ties explain {floor:.1%}"
        )
    return errors


def quantized_files(names: Sequence[str], folder: Path, output: Output) -> dict[str, tuple[Path, Path]]:
    """Each network's file in float32 and in int8. Those that the folder lacks are made first."""
    if ONNX_RUNTIME not in installed_binders():
        output.line(
            f"\nThe quantized files are left out: {ONNX_RUNTIME}, which makes them, is not installed."
        )
        return {}
    files = {
        name: (file, file.with_suffix(".int8.onnx")) for name, file in exported(names, folder, output).items()
    }
    for name, (source, target) in files.items():
        if not target.exists():
            torch.manual_seed(1)
            quantize(source, target, (samples(name, 2).numpy() for _ in range(_CALIBRATION_BATCHES)))
    return files


def measure(name: str, files: tuple[Path, Path], batch: int, holds_to_avx2: bool) -> Measured:
    """ONNX Runtime cannot be held to AVX2, and is then left out. It must run in a process of its own."""
    import convengine.onnx as ceo

    binders = installed_binders()
    if holds_to_avx2:
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
        del binders[ONNX_RUNTIME]
    config = ce.Config(cache={"mode": "memory", "key": "exact"})
    engine = ce.Engine(config, plugins=[SimdBackend("avx2", ())] * holds_to_avx2)
    torch.manual_seed(0)
    x = samples(name, batch).numpy()
    works: dict[str, Callable[[], Any]] = {
        side: functools.partial(ceo.load(file, engine).run, None, {"x": x})
        for side, file in zip((FLOAT32, OURS), files, strict=True)
    }
    with engine.tuning():
        works[FLOAT32]()
        results = {OURS: works[OURS]()}
    for peer, bind in binders.items():
        results[peer] = [np.full_like(y, np.nan) for y in results[OURS]]
        works[peer] = bind(Call(files[1], x, results[peer], torch.get_num_threads(), ZOO[name].dynamic_axes))
        works[peer]()
    errors = checked_errors(files[1], x, results)
    times_s = median_seconds(list(works.values()), "cpu", _BUDGET_S, many_pools=True)
    return Measured(dict(zip(works, times_s, strict=True)), errors)


def measure_new_sizes(name: str, file: Path) -> list[float]:
    """The median seconds of ours and of ONNX Runtime, for an image whose size neither has seen."""
    import convengine.onnx as ceo

    sizes = list(itertools.product(_NEW_EXTENTS, repeat=2))
    random.Random(0).shuffle(sizes)
    image = noise(1, 3, _NEW_EXTENTS.stop, _NEW_EXTENTS.stop).numpy()

    def serving(model: Any) -> Callable[[], Any]:
        model.run(None, {"x": samples(name, 1).numpy()})
        images = (image[..., :height, :width].copy() for height, width in sizes)
        return lambda: model.run(None, {"x": next(images)})

    engine = ce.Engine(ce.Config(cache={"mode": "memory"}))
    models = ceo.load(file, engine), onnx_runtime_session(file, torch.get_num_threads())
    return median_seconds([*map(serving, models)], "cpu", _BUDGET_S, many_pools=True)


def _report_new_sizes(times_s: dict[str, list[float]], output: Output) -> dict[str, object]:
    title, columns = "int8 ONNX files, each image of a new size", (OURS, ONNX_RUNTIME, f"over {ONNX_RUNTIME}")
    rows = [(name, *map(format_seconds, each), f"{each[1] / each[0]:.2f}x") for name, each in times_s.items()]
    output.line(f"\n{title}")
    output.table(("network", *columns), rows, right=columns)
    return {"title": title, "networks": times_s}


def _report(title: str, results: dict[str, Measured], output: Output) -> dict[str, object]:
    sides = list(next(iter(results.values())).errors)
    ratios = {
        name: (min(seconds[peer] for peer in sides[1:]) / seconds[OURS], seconds[FLOAT32] / seconds[OURS])
        for name, (seconds, _) in results.items()
    }
    means = [statistics.geometric_mean(each) for each in zip(*ratios.values(), strict=True)]
    rows = [
        (
            name,
            *(f"{format_seconds(seconds[s])}, {errors[s]:.1%}" for s in sides),
            *(f"{r:.2f}x" for r in ratios[name]),
        )
        for name, (seconds, errors) in results.items()
    ]
    rows.append(("geometric mean", *[""] * len(sides), *(f"{mean:.2f}x" for mean in means)))
    columns = "network", *(f"{side}: time, error" for side in sides), "over the faster", f"over {FLOAT32}"
    output.line(f"\n{title}")
    output.table(columns, rows, right=columns[1:])
    networks = {name: each._asdict() for name, each in results.items()}
    return {
        "title": title,
        "geometric_means": dict(zip(columns[-2:], means, strict=True)),
        "networks": networks,
    }


def run(
    names: Sequence[str], batches: Sequence[int], folder: Path, output: Output
) -> list[dict[str, object]]:
    binders, files = installed_binders(), quantized_files(names, folder, output)
    best = builds.usable_instruction_sets()[0]
    machines = {" and ".join((best, *extensions_of(best))): False}
    machines |= {"held to avx2": True} if extensions_of(best) and len(binders) > 1 else {}
    reports = []
    for machine, is_held in machines.items() if files else ():
        for batch in batches:
            title = f"int8 ONNX files on {torch.get_num_threads()} CPU threads, {machine}, batch {batch}"
            results = {
                n: in_new_process(measure, n, files[n], batch, is_held) for n in output.track(files, title)
            }
            reports.append(_report(title, results, output))
    if files and 1 in batches:
        times_s = {name: in_new_process(measure_new_sizes, name, pair[1]) for name, pair in files.items()}
        reports.append(_report_new_sizes(times_s, output))
    return reports
