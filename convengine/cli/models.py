"""Whole ONNX models for the commands, at the sizes that `--shape` gives."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from convengine.cli.output import Output
from convengine.config import Config
from convengine.engine import Engine
from convengine.errors import ConfigError, OutOfMemoryError, UnavailableError, brief, nearest_known
from convengine.ir.problem import Problem
from convengine.ir.tensor import Ints

if TYPE_CHECKING:
    from convengine.onnx import Model

Shapes = Sequence[tuple[str | None, Ints]]  # Each with its input's name, if that was given.


def is_model(path: str | Path) -> bool:
    """Whether a command takes that file for an ONNX model."""
    return Path(path).suffix.lower() == ".onnx"


def require_onnx() -> None:
    """Raises unless the onnx package is installed."""
    try:
        import onnx  # noqa: F401
    except ImportError as error:
        raise UnavailableError('reading ONNX needs the onnx extra: pip install ".[onnx]"') from error


def parse_shape(text: str) -> tuple[str | None, Ints]:
    """The value of a `--shape`."""
    name, _, extents = text.rpartition("=")
    if not re.fullmatch(r"[1-9][0-9]{0,9}([x,][1-9][0-9]{0,9})*", extents):
        raise argparse.ArgumentTypeError(f"{brief(text)} is not an input's shape such as x=1x3x224x224")
    return name or None, tuple(map(int, re.split("[x,]", extents)))


def shapes_by_name(shapes: Shapes, declared: Mapping[str, Sequence[object]]) -> dict[str, Ints]:
    """The shapes that were given, once they are checked against those of the model's inputs."""
    found: dict[str, Ints] = {}
    for given, shape in shapes:
        if given is None and len(declared) != 1:
            raise ConfigError(f"--shape needs a name, since the model's inputs are {brief(list(declared))}")
        name = next(iter(declared)) if given is None else given
        if name not in declared:
            raise ConfigError(
                f"--shape names {brief(name)}, which is no input. {nearest_known(name, declared)}"
            )
        if name in found:
            raise ConfigError(f"--shape gives {brief(name)} twice; run the command once for each size")
        pairs = zip(expected := declared[name], shape, strict=False)
        if len(expected) not in (0, len(shape)) or any(isinstance(a, int) and a != b for a, b in pairs):
            raise ConfigError(f"--shape gives {brief(name)} the shape {shape}; expected {brief(expected)}")
        found[name] = shape
    return found


def _feeds(model: Model, shapes: Shapes, batch: int = 0) -> dict[str, Any]:
    """Ones for each input. An open batch is `batch` unless that is 0, or else what `shapes` give, or 1."""
    ports = {port.name: port for port in model.get_inputs()}
    given, feeds = shapes_by_name(shapes, {name: port.shape for name, port in ports.items()}), {}
    for name, port in ports.items():
        shape: list[Any] = list(given.get(name, port.shape))
        if port.shape and not isinstance(port.shape[0], int):
            shape[0] = batch or (shape[0] if name in given else 1)
        expected = model._inputs[name]
        if expected.dtype is None or expected.dtype.hasobject:
            raise ConfigError(f"input {brief(name)} is a {port.type}, for which the command has no values")
        if not all(isinstance(n, int) for n in shape) or (expected.shape is None and name not in given):
            raise ConfigError(
                f"input {brief(name)} has the open shape {brief(port.shape)}; give it with --shape"
            )
        try:
            feeds[name] = np.ones(shape, expected.dtype)
        except (MemoryError, ValueError) as error:
            raise OutOfMemoryError(
                f"input {brief(name)} of shape {tuple(shape)} fits in no memory"
            ) from error
    return feeds


def _load(path: str | Path, engine: Engine, device: str) -> Model:
    require_onnx()
    from convengine.onnx import load

    return load(path, engine, device=device)


def graph_problems(
    path: Path, config: Config, shapes: Shapes, batches: Sequence[int] | None, device: str
) -> dict[Problem, str]:
    """The fused problems that the model poses when it runs, each with a name. This tunes nothing."""
    untuned = Config(selection="heuristic", backends=config.backends, cache={"mode": "memory"})
    problems: dict[Problem, str] = {}
    with Engine(untuned) as engine:
        model = _load(path, engine, device)
        for batch in batches or [0]:
            model.run(None, _feeds(model, shapes, batch))
            for program in (each for graph in model._graphs() for each in graph._programs()):
                problems.setdefault(program.problem, f"graph {len(problems) + 1}")
    return problems


def explain(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `explain` for a model: it runs once, and each step is printed with its kernel and its time."""
    with Engine(config) as engine:
        model = _load(arguments.problem[0], engine, arguments.device or "cpu")
        with engine.tuning():
            model.run(None, _feeds(model, arguments.shape))
        if output.as_json:
            output.data({"stages": [stage.summary() for stage in model._stages]})
        else:
            output.line(model.explain())
    return 0
