"""Frozen PyTorch networks on the CPU in float32, beside eager PyTorch, Inductor and their ONNX files."""

from __future__ import annotations

import functools
import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import convengine as ce
import convengine.torch as cet
from benchmarks import checks, graphs
from benchmarks.export import find_torchvision, seeded
from benchmarks.sessions import installed_binders
from benchmarks.timing import in_new_process, median_seconds, seconds
from benchmarks.zoo import samples
from convengine.cli.output import Output
from convengine.planning.report import format_seconds
from convengine.torch.agreement import outputs_of

FROZEN, EAGER, INDUCTOR, RUNTIMES, FILE = (
    "frozen",
    "PyTorch",
    "Inductor",
    "the faster runtime",
    "convengine.onnx",
)
_BUDGET_S = 3.0


class Stock(NamedTuple):
    """A model of another library's, which is timed without an ONNX file."""

    build: Callable[[Any], nn.Module]  # From the library.
    shape: tuple[int, ...]
    library: str = "transformers"
    method: str = "forward"


def _vae(diffusers: Any) -> nn.Module:
    """Stable Diffusion's, at its full size, with seeded weights."""
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model: nn.Module = diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512), layers_per_block=2, **kinds
    )
    return model


STOCK = {
    "DETR": Stock(
        lambda m: m.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50"), (1, 3, 480, 640)
    ),
    "wav2vec2": Stock(lambda m: m.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h"), (1, 48_000)),
    "VAE decoder": Stock(_vae, (1, 4, 16, 16), "diffusers", "decode"),
    "BiT-50": Stock(lambda m: m.BitModel(m.BitConfig(global_padding="same")), (1, 3, 224, 224)),
}


def _checked_works(
    name: str, model: nn.Module, method: str, x: Tensor, engine: ce.Engine, has_inductor: bool
) -> dict[str, Callable[[], object]]:
    def entry(module: nn.Module) -> Any:
        return module if method == "forward" else getattr(module, method)

    def first_output(side: Any, x: Tensor) -> Tensor:
        return next(iter(outputs_of(side(x)).values()))

    torch.compiler.reset()
    sides = {FROZEN: entry(cet.freeze(model, x, engine, method=method)), EAGER: entry(model)}
    if has_inductor:
        sides[INDUCTOR] = torch.compile(entry(model), dynamic=False)
    # Inductor reads this switch from its config, and not from a call's options.
    with torch._inductor.config.patch(freezing=True):
        expected, other = (first_output(sides[EAGER], each) for each in (x, 1 - x))
        for side, call in sides.items():
            checks.require_close(f"{name}, {side}", first_output(call, x), expected, other)
    return {side: functools.partial(call, x) for side, call in sides.items()}


def _times(works: Mapping[str, Callable[[], object]]) -> graphs.Times:
    return dict(
        zip(works, median_seconds(list(works.values()), "cpu", _BUDGET_S, many_pools=True), strict=True)
    )


@torch.no_grad()
def _measure(name: str, file: Path, batch: int, engine: ce.Engine, has_inductor: bool) -> graphs.Times:
    works = _checked_works(name, seeded(name), "forward", samples(name, batch), engine, has_inductor)
    binders = installed_binders()
    times_s = _times(works | graphs.checked_works(name, file, batch, engine, binders))
    times_s[FILE] = times_s.pop(graphs.OURS)
    times_s[RUNTIMES] = min([times_s.pop(peer) for peer in binders])
    return times_s


@torch.no_grad()
def _measure_stock(name: str, engine: ce.Engine, has_inductor: bool) -> graphs.Times:
    torch.manual_seed(0)
    stock = STOCK[name]
    model = stock.build(importlib.import_module(stock.library)).eval()
    return _times(_checked_works(name, model, stock.method, torch.randn(stock.shape), engine, has_inductor))


def _freezing_s(name: str, store: Path) -> float:
    """It counts making the engine, and importing Dynamo."""
    model, x = seeded(name), samples(name, 1)
    return seconds(lambda: cet.freeze(model, x, ce.Engine(ce.Config(cache={"path": store}))), "cpu")


def _report(title: str, times_s: Mapping[str, graphs.Times], output: Output) -> dict[str, object]:
    peers = [side for side in next(iter(times_s.values())) if side != FROZEN]
    speedups = {name: [each[peer] / each[FROZEN] for peer in peers] for name, each in times_s.items()}
    means = [statistics.geometric_mean(each) for each in zip(*speedups.values(), strict=True)]
    rows = [(name, format_seconds(times_s[name][FROZEN]), each) for name, each in speedups.items()]
    cells = ((*row[:2], *(f"{s:.2f}x" for s in row[2])) for row in (*rows, ("geometric mean", "", means)))
    columns = "network", FROZEN, *(f"over {peer}" for peer in peers)
    output.line(f"\nfrozen on {torch.get_num_threads()} CPU threads, float32, {title}")
    output.table(columns, cells, right=columns[1:])
    return {"title": title, "geometric_means": dict(zip(peers, means, strict=True)), "seconds": times_s}


def run(
    names: Sequence[str], batches: Sequence[int], folder: Path, has_inductor: bool, output: Output
) -> dict[str, object]:
    find_torchvision()
    files = graphs.exported([name for name in names if name not in STOCK], folder, output)
    stock = [name for name in names if name in STOCK and importlib.util.find_spec(STOCK[name].library)]
    tables, results = [], dict[str, object]()
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "selections.db")
        with ce.Engine(ce.Config(cache={"path": store})) as engine:
            for batch in batches if files else ():
                tracked = output.track(files, f"frozen, batch {batch}")
                times_s = {name: _measure(name, files[name], batch, engine, has_inductor) for name in tracked}
                tables.append(_report(f"batch {batch}", times_s, output))
            if stock:
                tracked = output.track(stock, "frozen, stock models")
                times_s = {name: _measure_stock(name, engine, has_inductor) for name in tracked}
                tables.append(_report("stock models at batch 1", times_s, output))
        if "ResNet-50" in files and 1 in batches:
            results["freezing_s"] = time_s = in_new_process(_freezing_s, "ResNet-50", store)
            output.line(f"\nFreezing ResNet-50 in a new process, from a warm store: {format_seconds(time_s)}")
    return results | {"tables": tables}
