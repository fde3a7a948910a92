"""Training steps on the CPU, channels-last: converted and compiled, beside eager PyTorch and Inductor."""

from __future__ import annotations

import copy
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import convengine as ce
import convengine.torch as cet
from benchmarks import checks
from benchmarks.export import find_torchvision, seeded
from benchmarks.footprint import peak_bytes
from benchmarks.models import Work, training_step
from benchmarks.timing import in_new_process, median_seconds
from benchmarks.zoo import samples
from convengine.cli.output import Output
from convengine.planning.report import format_seconds

NETWORKS = "ResNet-50", "resnext50_32x4d", "MobileNetV2", "mobilenetv3_large_100", "vae_decoder"
BACKEND, INDUCTOR, CONVERTED, EAGER = "the backend", "Inductor", "convert", "PyTorch"
SIDES: dict[str, Callable[..., Any]] = {
    BACKEND: lambda model, engine: torch.compile(model, backend="convengine", options={"engine": engine}),
    INDUCTOR: lambda model, engine: torch.compile(model, dynamic=False),
    CONVERTED: cet.convert,
    EAGER: lambda model, engine: model,
}
_BATCH = 8
_BUDGET_S = 10.0
_WARM_UP_STEPS = 3


def _engine(store: Path) -> ce.Engine:
    return ce.Engine(ce.Config(cache={"path": store, "key": "exact"}))


def _warm_steps(name: str, sides: Sequence[str], engine: ce.Engine) -> tuple[list[nn.Module], list[Work]]:
    find_torchvision()
    torch.compiler.reset()
    layout = torch.channels_last
    model, x = seeded(name).requires_grad_().to(memory_format=layout), samples(name, _BATCH)  # type: ignore[call-overload]
    models = [*(copy.deepcopy(model) for _ in sides[1:]), model]
    x = x.contiguous(memory_format=layout) if x.dim() == 4 else x
    works = [training_step(SIDES[side](each, engine), x) for side, each in zip(sides, models, strict=True)]
    for work in works * _WARM_UP_STEPS:
        work()
    return models, works


def _times(name: str, sides: Sequence[str], store: Path) -> tuple[dict[str, float], list[str]]:
    """Each side's seconds, and what is wrong with a peer's gradients. Ours must be right."""
    with _engine(store) as engine:
        models, works = _warm_steps(name, sides, engine)
        gradients, faults = dict(zip(sides, map(checks.filter_gradients, models), strict=True)), []
        expected = {layer: each for layer, each in gradients[EAGER].items() if each.any()}  # Some are unused.
        for side in sides:
            try:
                checks.require_same_gradients(f"{name}, {side}", gradients[side], expected, expected)
            except AssertionError as error:
                if side != INDUCTOR:
                    raise
                faults.append(str(error))
        return dict(zip(sides, median_seconds(works, "cpu", _BUDGET_S), strict=True)), faults


def _peak(name: str, side: str, store: Path) -> int:
    """The most memory that a process holds in warm steps."""
    _, (work,) = _warm_steps(name, [side], engine := _engine(store))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    with engine:
        work(), work()
    return peak_bytes()


def run(names: Sequence[str], has_inductor: bool, output: Output) -> dict[str, object]:
    sides = [side for side in SIDES if has_inductor or side != INDUCTOR]
    pairs = [pair for pair in ((CONVERTED, EAGER), (BACKEND, EAGER), (BACKEND, INDUCTOR)) if pair[1] in sides]
    times_s, peaks = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "selections.db")
        for name in output.track(names, "training steps"):
            times_s[name], faults = in_new_process(_times, name, sides, store)
            for fault in faults:
                output.line(f"A peer is wrong, and is timed all the same: {fault}")
            peaks[name] = {side: in_new_process(_peak, name, side, store) for side in pairs[-1]}
    speedups = {name: [each[peer] / each[ours] for ours, peer in pairs] for name, each in times_s.items()}
    means = [statistics.geometric_mean(each) for each in zip(*speedups.values(), strict=True)]
    rows = [
        (
            name,
            format_seconds(times_s[name][BACKEND]),
            *(f"{each:.2f}x" for each in speedups[name]),
            ", ".join(f"{each / 2**20:.0f} MiB" for each in peaks[name].values()),
        )
        for name in names
    ]
    columns = "network", BACKEND, *map(" over ".join, pairs), f"peak memory: {', '.join(pairs[-1])}"
    output.line(f"\ntraining steps on {torch.get_num_threads()} CPU threads, float32, batch {_BATCH}")
    output.table(
        columns, [*rows, ("geometric mean", "", *(f"{each:.2f}x" for each in means), "")], right=columns[1:]
    )
    return {
        "geometric_means": dict(zip(columns[2:], means, strict=False)),
        "seconds": times_s,
        "peak_bytes": peaks,
    }
