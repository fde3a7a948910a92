"""`python -m benchmarks.export FOLDER [NETWORK ...]` writes networks of the zoo as ONNX files.

It passes over a network whose library is not installed. The benchmark runs it as a process of its own, so
that those libraries stay out of the process that is timed.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import types
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks import checks
from benchmarks.zoo import ZOO, samples

_OPSET = 17
_CALIBRATION_BATCH = 4


def file_of(name: str, folder: Path) -> Path:
    return folder / f"{name}.onnx"


def _outputs(model: nn.Module, x: Tensor) -> list[Tensor]:
    result = model(x)
    return [result] if isinstance(result, Tensor) else list(result)


@torch.no_grad()
def seeded(name: str) -> nn.Module:
    """The network in eval mode, with seeded weights under which every output depends on the input."""
    torch.manual_seed(0)
    model = ZOO[name].build()
    # A runtime may drop a bias of zeros or a scale of ones, which no trained network has.
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(0.02 * torch.randn_like(parameter))
    model = checks.calibrated(model, samples(name, _CALIBRATION_BATCH)).requires_grad_(False)
    for one, other in zip(*(_outputs(model, samples(name, 1)) for _ in range(2)), strict=True):
        checks.dependence(one, other)
    return model


def export(name: str, folder: Path) -> None:
    """Writes a file with the input "x", whose batch and spatial axes are dynamic."""
    model, x = seeded(name), samples(name, 1)
    outputs = [f"y{index}" for index in range(len(_outputs(model, x)))]
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f"{name}.{os.getpid()}.part"  # An interrupted export must not pass for a whole one.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (x,),
            unfinished,
            input_names=["x"],
            output_names=outputs,
            dynamic_axes={"x": ZOO[name].dynamic_axes},
            opset_version=_OPSET,
            dynamo=False,
        )
    unfinished.replace(file_of(name, folder))


def find_torchvision() -> None:
    """Makes timm and torchvision importable from where `make bench` puts them, unless they are installed.

    They lie apart because PyPI's torchvision fails to import beside a CPU build of PyTorch, and transformers
    imports it wherever it finds it. The failure is in the module that describes its compiled operators to
    `torch.compile`. No network here has such an operator, so an empty module takes that one's place.
    """
    sys.path.append(str(Path(sys.prefix, "exporters")))
    name = "torchvision._meta_registrations"
    sys.modules.setdefault(name, types.ModuleType(name))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.export", description="Writes ONNX files")
    parser.add_argument("folder", type=Path)
    parser.add_argument("networks", nargs="*", default=list(ZOO), help=f"by default all: {', '.join(ZOO)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.networks if name not in ZOO]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(ZOO)}")
    find_torchvision()
    for name in arguments.networks:
        if importlib.util.find_spec(ZOO[name].library):
            export(name, arguments.folder)
        else:
            print(f"{name} is left out: it needs {ZOO[name].library}")


if __name__ == "__main__":
    main()
