"""Frozen networks on a GPU in bfloat16, beside `torch.compile` with Inductor's freezing."""

from __future__ import annotations

import copy
import functools
import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor.config
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import convengine as ce
import convengine.torch as cet
from benchmarks.export import find_torchvision, seeded
from benchmarks.floor import Rates, measure_rates
from benchmarks.frozen import STOCK
from benchmarks.models import in_a_graph
from benchmarks.side_by_side import side_by_side
from benchmarks.timing import in_new_process, median_seconds, with_peak_bytes
from benchmarks.zoo import ZOO, noise
from convengine.cli.output import Output
from convengine.planning.report import format_seconds
from convengine.torch.agreement import outputs_of

OURS, INDUCTOR, AUTOTUNED = "frozen", "torch.compile", "max-autotune"
FULL_VAE = "VAE decoder"
# The shape of a sample, and the large batch. Other networks take 64 images of 224x224.
_SIZES = {"vae_decoder": ((4, 32, 32), 32), "hifigan": ((128, 80), 16), FULL_VAE: ((4, 128, 128), 1)}
_AUTOTUNED_NETWORKS = "ResNet-50", "mobilenetv3_large_100", "convnext_tiny"
_CHECKED_SAMPLES = 2
_MAX_ERROR = 2  # Times stock PyTorch's, against float64.
_BUDGET_S = 0.25


class Case(NamedTuple):
    """One network at one batch."""

    name: str
    batch: int
    sides: dict[str, Callable[[], object]]
    flops: float
    unavoidable_bytes: int  # Those of the input, the weights and the outputs.
    error: float  # Ours over stock PyTorch's.


class Result(NamedTuple):
    """A case's measurements, by side."""

    name: str
    batch: int
    floor_s: float
    error: float
    in_graphs_s: dict[str, float]
    direct_s: dict[str, float]
    peak_bytes: dict[str, int]


class _Decoding(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae, vae.encoder = vae, None

    def forward(self, latents: Tensor) -> Any:
        return self.vae.decode(latents, return_dict=False)[0]


def _library(name: str) -> str:
    return (STOCK if name == FULL_VAE else ZOO)[name].library


def _model(name: str) -> nn.Module:
    torch.manual_seed(0)
    model = (
        _Decoding(STOCK[name].build(importlib.import_module("diffusers")))
        if name == FULL_VAE
        else seeded(name)
    )
    model = model.eval().requires_grad_(False).to("cuda", torch.bfloat16)
    return model if name == "hifigan" else model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _flat(result: Any) -> Tensor:
    return torch.cat([each[:_CHECKED_SAMPLES].flatten() for each in outputs_of(result).values()]).double()


def _compiled(model: nn.Module, x: Tensor, mode: str | None) -> Callable[[], object]:
    def call(x: Tensor) -> Any:
        return model(x)

    call.__code__ = call.__code__.replace()  # Dynamo keeps its graphs on the code.
    compiled = functools.partial(torch.compile(call, dynamic=False, mode=mode), x)
    with torch._inductor.config.patch(freezing=True):
        compiled()
    return compiled


def prepare(name: str, model: nn.Module, batch: int, engine: ce.Engine, peers: Sequence[str]) -> Case:
    """Tunes and compiles each side, and measures our error against float64."""
    x = noise(batch, *_SIZES.get(name, ((3, 224, 224),))[0]).to("cuda", torch.bfloat16)
    x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    frozen = cet.freeze(model, x, engine)
    result = frozen(x)
    exact = _flat(copy.deepcopy(model).double()(x[:_CHECKED_SAMPLES].double()))
    error = float((_flat(result) - exact).norm() / (_flat(model(x)) - exact).norm())
    with FlopCounterMode(display=False) as counter:
        model(x)
    sides: dict[str, Callable[[], object]] = {OURS: functools.partial(frozen, x)}
    sides |= {
        peer: _compiled(model, x, "max-autotune-no-cudagraphs" if peer == AUTOTUNED else None)
        for peer in peers
    }
    moved = x, *model.parameters(), *outputs_of(result).values()
    torch.cuda.empty_cache()
    return Case(name, batch, sides, counter.get_total_flops(), sum(each.nbytes for each in moved), error)


def measure(case: Case, replays: Sequence[Callable[[], object]], rates: Rates) -> Result:
    """Times the sides in their CUDA graphs and, at batch 1, without."""
    calls = list(case.sides.values())
    peak_bytes = {side: with_peak_bytes(call)[0] for side, call in case.sides.items()}
    in_graphs_s, direct_s = (
        dict(zip(case.sides, median_seconds(works, "cuda", _BUDGET_S), strict=False))
        for works in (replays, calls if case.batch == 1 else ())
    )
    floor_s = max(case.flops / rates.flops_per_s, case.unavoidable_bytes / rates.bytes_per_s)
    return Result(case.name, case.batch, floor_s, case.error, in_graphs_s, direct_s, peak_bytes)


@torch.no_grad()
def _network(
    folder: str, has_inductor: bool, has_autotuning: bool, rates: Rates, name: str
) -> Callable[[], list[Result]]:
    peers = [INDUCTOR, *[AUTOTUNED] * (has_autotuning and name in _AUTOTUNED_NETWORKS)] * has_inductor
    engine = ce.Engine(ce.Config(cache={"path": Path(folder, f"{name}.db"), "key": "exact"}))
    model, large = _model(name), _SIZES.get(name, ((), 64))[1]
    cases = [prepare(name, model, batch, engine, peers) for batch in sorted({1, large})]
    replays = [[*map(in_a_graph, case.sides.values())] for case in cases]
    return torch.no_grad()(lambda: [measure(*pair, rates) for pair in zip(cases, replays, strict=True)])


def _table(title: str, results: Sequence[Result], field: str, output: Output) -> None:
    rows, speedups = [], list[float]()
    for each in results:
        times_s = getattr(each, field)
        ratios = [
            times_s[peer] / times_s[OURS] if peer in times_s else None for peer in (INDUCTOR, AUTOTUNED)
        ]
        speedups += filter(None, ratios[:1])
        others = times_s[OURS] / each.floor_s, each.error
        cells = (f"{ratio:.2f}x" if ratio else "" for ratio in (*ratios, *others))
        rows.append((each.name, each.batch, format_seconds(times_s[OURS]), *cells))
    columns = (
        "network",
        "batch",
        OURS,
        f"over {INDUCTOR}",
        f"over {AUTOTUNED}",
        "times the floor",
        "error over stock's",
    )
    means = [("geometric mean", "", "", f"{statistics.geometric_mean(speedups):.2f}x")] if speedups else []
    output.line(f"\nfrozen on the GPU, bfloat16, {title}")
    output.table(columns, rows + means, right=columns[1:])


def run(
    names: Sequence[str], has_inductor: bool, has_autotuning: bool, output: Output
) -> list[dict[str, Any]]:
    find_torchvision()
    names = [
        name
        for name in names
        if (name in ZOO or name == FULL_VAE) and importlib.util.find_spec(_library(name))
    ]
    rates = in_new_process(measure_rates, "cuda:0", "bfloat16")
    output.line(f"\nThe floor is the larger of a network's flops and its unavoidable bytes, at {rates}")
    with tempfile.TemporaryDirectory() as folder:
        found, failures = side_by_side(
            functools.partial(_network, folder, has_inductor, has_autotuning, rates), names, output
        )
    results = [each for own in found for each in own]
    zoo = [each for each in results if each.name != FULL_VAE]
    for title, chosen, field in (
        ("in CUDA graphs, batch 1", [each for each in zoo if each.batch == 1], "in_graphs_s"),
        ("in CUDA graphs, a large batch", [each for each in zoo if each.batch > 1], "in_graphs_s"),
        ("without CUDA graphs, batch 1", [each for each in zoo if each.batch == 1], "direct_s"),
        ("a full-size VAE decoder at 1024x1024", [each for each in results if each not in zoo], "direct_s"),
    ):
        if chosen:
            _table(title, chosen, field, output)
    for each in (each for each in results if each not in zoo):
        output.line(
            "A call's peak memory: "
            + ", ".join(f"{side} {n / 2**20:,.0f} MiB" for side, n in each.peak_bytes.items())
        )
    for each in (each for each in results if not each.error <= _MAX_ERROR):
        failures.append(AssertionError(f"{each.name}: the error is {each.error:.1f} times stock PyTorch's"))
    if failures:
        raise failures[0]
    return [each._asdict() for each in results]
