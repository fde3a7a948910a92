"""`make bench`."""

import argparse
import fnmatch
import itertools
from pathlib import Path

import torch

from benchmarks import (
    calls,
    flax_steps,
    frozen,
    gpu_frozen,
    gpu_int8,
    gpu_training,
    graphs,
    hard,
    heuristic,
    host_steps,
    int8,
    layers,
    models,
    sizes,
    speech,
    start,
    training,
    variants,
)
from benchmarks.networks import NETWORKS
from benchmarks.peers import PEERS
from benchmarks.zoo import ZOO
from convengine.backend import DType, Layout, device_model
from convengine.cli.output import Output
from convengine.cli.workloads import Layer, read_workload

ROOT = Path(__file__).parent.parent
WORKLOADS = ROOT / "configs" / "workloads"
PARTS = (
    *layers.MODES,
    "variants",
    "calls",
    "hard",
    "networks",
    "gpu_frozen",
    "gpu_int8",
    "gpu_steps",
    "steps",
    "flax",
    "graphs",
    "int8",
    "frozen",
    "speech",
    "sizes",
    "heuristic",
    "start",
)


def _read(path: Path) -> list[Layer]:
    return [layer for layer in read_workload(path) if isinstance(layer, Layer)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description="convengine beside PyTorch")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--workload", type=Path, default=WORKLOADS / "layers.json")
    parser.add_argument("--layers", default="*", help="a pattern of layer names")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layouts", nargs="+", type=Layout, default=[Layout.CHANNELS_LAST, Layout.ROW_MAJOR])
    parser.add_argument(
        "--dtypes", nargs="+", choices=list(DType), help="by default float32, and bfloat16 on a GPU"
    )
    parser.add_argument(
        "--networks",
        nargs="+",
        choices=[*ZOO, *frozen.STOCK],
        default=[*ZOO, *frozen.STOCK],
        help="the part `networks` has the first five, and only `frozen` has the last four",
    )
    parser.add_argument(
        "--batches", nargs="+", type=int, default=[1, 8], help="of `graphs`, `int8` and `frozen`"
    )
    parser.add_argument(
        "--models", type=Path, default=ROOT / "build" / "models", help="where the ONNX files are kept"
    )
    parser.add_argument("--no-peers", action="store_true", help="compare with eager PyTorch alone")
    parser.add_argument(
        "--no-inductor",
        action="store_true",
        help="in the parts for whole networks, where it compiles for long",
    )
    parser.add_argument("--max-autotune", action="store_true", help="in `gpu_frozen`, on three networks")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    chosen = [layer for layer in _read(arguments.workload) if fnmatch.fnmatch(layer.name, arguments.layers)]
    if not chosen:
        parser.error(f"no layer's name matches {arguments.layers!r}")
    if min(arguments.batches) < 1:
        parser.error(f"a batch has at least one sample, not {min(arguments.batches)}")

    torch.backends.cudnn.benchmark = True
    device, output = arguments.device, Output(arguments.json)
    dtype = "float32" if device == "cpu" else "bfloat16"
    choices = itertools.product(arguments.dtypes or [dtype], arguments.layouts, layers.MODES)
    suites = [layers.Suite(mode, each, layout) for each, layout, mode in choices]
    if device != "cpu" and not arguments.dtypes and Layout.ROW_MAJOR in arguments.layouts:
        suites.append(layers.Suite("training", "float32", Layout.ROW_MAJOR))
    peers = {} if arguments.no_peers else PEERS[device.partition(":")[0]]
    output.line(f"{device_model(device)}; PyTorch {torch.__version__}")
    results: dict[str, object] = {"device": device_model(device), "torch": torch.__version__, "dtype": dtype}
    results["layers"] = [
        layers.run(chosen, suite, device, peers if suite.dtype == dtype else {}, output)
        for suite in suites
        if suite.mode in arguments.parts
    ]
    if "variants" in arguments.parts and device == "cpu":
        results["variants"] = variants.run(chosen, arguments.layouts[0], output)
    if "calls" in arguments.parts:
        results["calls"] = calls.run(device, dtype, output)
        results["host_steps"] = host_steps.run(device, dtype, output)
    if "hard" in arguments.parts:
        results["hard"] = hard.run(device, output)
    names = [name for name in arguments.networks if name in NETWORKS]
    if "networks" in arguments.parts and names and device != "cpu":
        results["networks"] = models.run(names, device, bool(peers), output)
    has_inductor = not (arguments.no_inductor or arguments.no_peers)
    if "gpu_frozen" in arguments.parts and device != "cpu":
        results["gpu_frozen"] = gpu_frozen.run(
            arguments.networks, has_inductor, arguments.max_autotune, output
        )
    quantized = [name for name in int8.NETWORKS if name in arguments.networks]
    if "gpu_int8" in arguments.parts and device != "cpu":
        results["gpu_int8"] = gpu_int8.run(quantized, arguments.models, output)
    names = [name for name in training.NETWORKS if name in arguments.networks]
    if "gpu_steps" in arguments.parts and names and device != "cpu":
        results["gpu_steps"] = gpu_training.run(names, has_inductor, output)
    if "steps" in arguments.parts and names:
        results["steps"] = training.run(names, has_inductor, output)
    if "flax" in arguments.parts and not arguments.no_peers:
        results["flax"] = flax_steps.run(device, output)
    # These four run on the CPU whatever the device, and need the ONNX runtimes.
    if "graphs" in arguments.parts and not arguments.no_peers:
        names = [name for name in arguments.networks if name in ZOO]
        results["graphs"] = graphs.run(names, arguments.batches, arguments.models, output)
    if "int8" in arguments.parts and not arguments.no_peers:
        results["int8"] = int8.run(quantized, arguments.batches, arguments.models, output)
    if "frozen" in arguments.parts and not arguments.no_peers:
        chosen_runs = arguments.networks, arguments.batches, arguments.models
        results["frozen"] = frozen.run(*chosen_runs, not arguments.no_inductor, output)
    if "speech" in arguments.parts and not arguments.no_peers:
        results["speech"] = speech.run(output)
    if "sizes" in arguments.parts:
        results["sizes"] = sizes.run(device, output)
    if "heuristic" in arguments.parts:
        results["heuristic"] = heuristic.run(chosen, device, dtype, output)
    if "start" in arguments.parts:
        results["start"] = start.run(_read(WORKLOADS / "resnet50.json"), device, dtype, output)
    output.data(results)


if __name__ == "__main__":
    main()
