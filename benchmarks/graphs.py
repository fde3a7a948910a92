"""Whole networks from ONNX files on the CPU in float32: convengine.onnx beside ONNX Runtime and OpenVINO."""

from __future__ import annotations

import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

import convengine as ce
from benchmarks import checks, footprint
from benchmarks.export import file_of
from benchmarks.sessions import ONNX_RUNTIME, OPENVINO, Binder, Call, installed_binders
from benchmarks.timing import median_seconds
from benchmarks.zoo import ZOO, samples
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

OURS = "convengine"
_BUDGET_S = 1.5
_FOOTPRINTS = "ResNet-50", "mobilenetv3_large_100", "densenet121", "vae_decoder"

Times = dict[str, float]  # Seconds, by side.


def exported(names: Sequence[str], folder: Path, output: Output) -> dict[str, Path]:
    """The networks' files. Those that the folder lacks are exported first, if their library is installed."""
    files = {name: file_of(name, folder) for name in names}
    if missing := [name for name in names if not files[name].exists()]:
        command = sys.executable, "-m", "benchmarks.export", str(folder.resolve()), *missing
        subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=subprocess.DEVNULL, check=True)
    for name in missing:
        if not files[name].exists():
            output.line(f"{name} is left out: exporting it needs {ZOO[name].library}")
            del files[name]
    return files


def checked_works(
    name: str, file: Path, batch: int, engine: ce.Engine, binders: Mapping[str, Binder]
) -> dict[str, Callable[[], object]]:
    """Each side's run on one input, once its outputs have agreed with ONNX Runtime's."""
    import convengine.onnx as ceo

    torch.manual_seed(0)
    x, other_x = (samples(name, batch).numpy() for _ in range(2))
    with engine.tuning():  # So that no kernel is still being replaced while the sides are timed.
        ours = functools.partial(ceo.load(file, engine).run, None, {"x": x})
        results = {OURS: [np.array(y) for y in ours()]}
    works: dict[str, Callable[[], object]] = {OURS: ours}
    for peer, bind in binders.items():
        results[peer] = [np.full(y.shape, np.nan, np.float32) for y in results[OURS]]
        call = Call(file, x, results[peer], torch.get_num_threads(), ZOO[name].dynamic_axes)
        works[peer] = bind(call)

    # The check is on the second input, so it also fails a side that repeats its first result.
    works[ONNX_RUNTIME]()
    for_first_x = [y.copy() for y in results[ONNX_RUNTIME]]
    x[...] = other_x
    results[OURS] = [np.array(y) for y in ours()]
    for peer in binders:
        works[peer]()
    for side, ys in results.items():
        for index, arrays in enumerate(zip(ys, results[ONNX_RUNTIME], for_first_x, strict=True)):
            label = f"{name}, batch {batch}, output {index} of {side}"
            checks.require_close(label, *map(torch.from_numpy, arrays))
    return works


def _measure(name: str, file: Path, batch: int, engine: ce.Engine, binders: Mapping[str, Binder]) -> Times:
    works = checked_works(name, file, batch, engine, binders)
    times_s = median_seconds(list(works.values()), "cpu", _BUDGET_S, many_pools=True)
    return dict(zip(works, times_s, strict=True))


def _report_times(batch: int, times_s: Mapping[str, Times], output: Output) -> dict[str, object]:
    sides = list(next(iter(times_s.values())))
    speedups = {
        name: (min(each[peer] for peer in sides[1:]) / each[OURS], each[ONNX_RUNTIME] / each[OURS])
        for name, each in times_s.items()
    }
    means = [statistics.geometric_mean(each) for each in zip(*speedups.values(), strict=True)]
    rows = [
        (
            name,
            "x".join(map(str, ZOO[name].sample_shape)),
            *map(format_seconds, each.values()),
            *(f"{speedup:.2f}x" for speedup in speedups[name]),
        )
        for name, each in times_s.items()
    ]
    rows.append(("geometric mean", "", *[""] * len(sides), *(f"{mean:.2f}x" for mean in means)))
    columns = "network", "sample", *sides, "over the faster", f"over {ONNX_RUNTIME}"
    output.line(f"\nONNX files on {torch.get_num_threads()} CPU threads, float32, batch {batch}")
    output.table(columns, rows, right=columns[1:])
    geometric_means = dict(zip(("the faster", ONNX_RUNTIME), means, strict=True))
    return {"batch": batch, "geometric_means": geometric_means, "seconds": times_s}


def _report_footprints(files: Mapping[str, Path], store: Path, output: Output) -> dict[str, object]:
    """For a few of the networks, or for the first if none of those was chosen."""
    names = [name for name in files if name in _FOOTPRINTS] or list(files)[:1]
    pairs = {
        name: footprint.compare(files[name], (1, *ZOO[name].sample_shape), torch.get_num_threads(), store)
        for name in output.track(names, "new processes")
    }
    rows = [
        (
            name,
            side,
            *map(format_seconds, (each.import_s, each.start_s)),
            f"{each.peak_bytes / 2**20:.0f} MiB",
        )
        for name, pair in pairs.items()
        for side, each in zip((OURS, ONNX_RUNTIME), pair, strict=True)
    ]
    columns = "network", "side", "imports", "loading and the first run", "peak memory"
    output.line("\nONNX files in a new process without PyTorch, batch 1, from a warm store")
    output.table(columns, rows, right=columns[2:])
    return {
        name: {OURS: ours._asdict(), ONNX_RUNTIME: theirs._asdict()} for name, (ours, theirs) in pairs.items()
    }


def run(names: Sequence[str], batches: Sequence[int], folder: Path, output: Output) -> dict[str, object]:
    binders = installed_binders()
    if ONNX_RUNTIME not in binders:
        output.line(f"\nThe ONNX files are left out: {ONNX_RUNTIME}, which checks them, is not installed.")
        return {}
    if OPENVINO not in binders:
        output.line(f"\n{OPENVINO} is not installed, so {ONNX_RUNTIME} is the only peer.")
    if not (files := exported(names, folder, output)):
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        store, reports = Path(scratch, "selections.db"), []
        with ce.Engine(ce.Config(cache={"path": store})) as engine:
            for batch in batches:
                tracked = output.track(files, f"ONNX files, batch {batch}")
                times_s = {name: _measure(name, files[name], batch, engine, binders) for name in tracked}
                reports.append(_report_times(batch, times_s, output))
        return {"batches": reports, "footprints": _report_footprints(files, store, output)}
