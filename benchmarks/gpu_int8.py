"""Quantized ONNX files on a GPU, beside the same networks in our own float16."""

from __future__ import annotations

import functools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import convengine as ce
from benchmarks.graphs import OURS
from benchmarks.int8 import checked_errors, quantized_files
from benchmarks.models import in_a_graph
from benchmarks.side_by_side import side_by_side
from benchmarks.timing import median_seconds
from benchmarks.zoo import samples
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

BATCHES = 1, 64
_CHECKED_SAMPLES = 2
_BUDGET_S = 0.25


class Job(NamedTuple):
    name: str
    batch: int
    files: tuple[Path, Path]  # In float32 and in int8.

    def __str__(self) -> str:
        return f"{self.name} at batch {self.batch}"


class Result(NamedTuple):
    """The times are int8's and float16's."""

    name: str
    batch: int
    error: float
    in_graphs_s: list[float]
    direct_s: list[float]


def _in_float16(file: Path) -> Any:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(onnx.load(file), op_block_list=[], disable_shape_infer=True)


def prepare(folder: str, job: Job) -> Callable[[], Result]:
    """Tunes both, and checks ours. The quantized file reads float32 images, and the other float16."""
    import convengine.onnx as ceo

    engine = ce.Engine(ce.Config(cache={"path": Path(folder, f"{job}.db"), "key": "exact"}))
    torch.manual_seed(0)
    x = samples(job.name, job.batch)
    models = [ceo.load(each, engine, device="cuda") for each in (job.files[1], _in_float16(job.files[0]))]
    calls = [
        functools.partial(model.run, None, {"x": x.to("cuda", dtype)})
        for model, dtype in zip(models, (torch.float32, torch.float16), strict=True)
    ]
    with engine.tuning():
        outputs, _ = (call() for call in calls)
    checked = {OURS: [y[:_CHECKED_SAMPLES].cpu().numpy() for y in outputs]}
    error = checked_errors(job.files[1], x[:_CHECKED_SAMPLES].numpy(), checked)[OURS]
    replays = [*map(in_a_graph, calls)]

    def measure() -> Result:
        return Result(
            job.name,
            job.batch,
            error,
            *(median_seconds(each, "cuda", _BUDGET_S) for each in (replays, calls)),
        )

    return measure


def report(results: Sequence[Result], output: Output) -> None:
    """A table for each batch."""
    columns = "network", "int8", "error", "over float16 in CUDA graphs", "and without"
    for batch in sorted({each.batch for each in results}):
        own = [each for each in results if each.batch == batch]
        ratios = [[half_s / int8_s for int8_s, half_s in (each.in_graphs_s, each.direct_s)] for each in own]
        rows = [
            (
                each.name,
                format_seconds(each.in_graphs_s[0]),
                f"{each.error:.1%}",
                *(f"{r:.2f}x" for r in pair),
            )
            for each, pair in zip(own, ratios, strict=True)
        ]
        means = (f"{statistics.geometric_mean(each):.2f}x" for each in zip(*ratios, strict=True))
        output.line(f"\nint8 ONNX files on the GPU, batch {batch}")
        output.table(columns, [*rows, ("geometric mean", "", "", *means)], right=columns[1:])


def run(names: Sequence[str], folder: Path, output: Output) -> list[dict[str, Any]]:
    files = quantized_files(names, folder, output)
    jobs = [Job(name, batch, pair) for batch in BATCHES for name, pair in files.items()]
    with tempfile.TemporaryDirectory() as selections:
        results, failures = side_by_side(functools.partial(prepare, selections), jobs, output)
    report(results, output)
    if failures:
        raise failures[0]
    return [each._asdict() for each in results]
