"""The commands `tune` and `explain`."""

from __future__ import annotations

import argparse
import warnings
from typing import Any

from convengine.arrays.foreign import ForeignAdapter
from convengine.cli import models
from convengine.cli.onnx_layers import read_onnx
from convengine.cli.output import Output
from convengine.cli.workloads import PASSES, problems_of, read_workload
from convengine.config import Config
from convengine.dispatch.workspace import device_context
from convengine.errors import ConfigError, ConvEngineError, ConvEngineWarning, StoreError, UnsupportedError
from convengine.ir.notation import parse_problem
from convengine.ir.problem import Problem
from convengine.ir.tensor import Layout, device_name
from convengine.planning import report
from convengine.planning.planner import Planner
from convengine.planning.program import Origin, Program
from convengine.planning.registry import Registry
from convengine.planning.store import SelectionStore
from convengine.runtimes import runtime_for


class _DevicePlanner:
    """A planner on one device, without an engine: these commands have problems, and no arrays."""

    def __init__(self, config: Config, device: str | None, ahead: bool) -> None:
        registry = Registry.for_config(config.backends)
        self.device = device_name(device or registry.preferred_device)
        self.planner = Planner(config, registry, ahead)

    def program(self, problem: Problem) -> Program:
        """Selects and builds the problem's kernel now, without settling for an interim one."""
        runtime = runtime_for(self.device)
        with runtime.activate():
            return self.planner.program(
                problem, device_context(runtime, ForeignAdapter(), None, 0), settle=True
            )


def _summary(program: Program) -> dict[str, Any]:
    winner = program.selection.winner if program.selection else None
    return {
        "problem": str(program.problem),
        "device": program.runtime.model,
        "winner": program.built.choice.name,
        "backend": program.built.choice.leaf.backend,
        "origin": program.origin.name.lower(),
        "time_s": winner and winner.time_s,
        "workspace_bytes": winner and winner.workspace_bytes,
    }


def _check_shapes(arguments: argparse.Namespace, is_model: bool) -> None:
    if arguments.shape and not is_model:
        raise ConfigError("--shape is for the inputs of a model, whose name ends in .onnx")


def _tune_all(
    tuner: _DevicePlanner, problems: dict[Problem, str], keys: list[str], output: Output
) -> dict[str, Any]:
    """Tunes named problems, adds their selections' keys to `keys`, and says how each fared."""
    rows, failures, before = [], [], tuner.planner.counters.stats.tunings
    for problem in output.track(problems, "tuning", problems.__getitem__):
        try:
            program = tuner.program(problem)
        except (UnsupportedError, MemoryError) as error:
            failures.append({"layer": problems[problem], "problem": str(problem), "reason": str(error)})
            continue
        keys += [program.key] * (program.origin is not Origin.TRIVIAL)
        rows.append(
            {"layer": problems[problem], "pass": problem.kind, "batch": problem.x.shape[0]}
            | _summary(program)
        )
    return {"tunings": tuner.planner.counters.stats.tunings - before, "problems": rows, "failures": failures}


def tune(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `tune`, which selects and stores a kernel for each problem of a workload or ONNX model."""
    if config.cache.mode == "memory":
        raise ConfigError("cache.mode is 'memory', so what is tuned ahead would be lost; expected a file")
    tuner = _DevicePlanner(config, arguments.device, ahead=True)
    path = arguments.workload
    _check_shapes(arguments, is_model := models.is_model(path))
    layers = read_onnx(path, arguments.shape) if is_model else read_workload(path)
    settings = (
        arguments.passes,
        arguments.batch,
        Layout(arguments.layout),
        arguments.dtype,
        arguments.prepacked,
    )
    if any(isinstance(layer, str) for layer in layers) and settings != (
        PASSES[:1],
        None,
        Layout.ROW_MAJOR,
        None,
        False,
    ):
        warnings.warn(
            f"the options apply to the layers of {path}; its lines are tuned as they stand",
            ConvEngineWarning,
            stacklevel=1,
        )
    try:
        problems = problems_of(layers, tuner.device, *settings)
    except ConfigError as error:
        raise ConfigError(f"{path}, {error}") from error
    file = SelectionStore(config, read_only=False).file
    file.update({})  # Fails now, and not after the work, if the file cannot be written.

    fused, skipped = {}, None
    if is_model:
        try:
            fused = models.graph_problems(path, config, arguments.shape, arguments.batch, tuner.device)
        except ConvEngineError as error:
            if arguments.shape:
                raise
            skipped = str(error)  # Its layers need neither its weights nor its other nodes.

    keys: list[str] = []
    of_layers, of_graph = (_tune_all(tuner, each, keys, output) for each in (problems, fused))
    rows, failures = (of_layers[part] + of_graph[part] for part in ("problems", "failures"))
    tuner.planner.close()

    stats = tuner.planner.counters.stats
    graph = {"graph": of_graph | {"skipped": skipped}} if fused or skipped else {}
    output.data({"path": str(file.path)} | of_layers | graph)
    output.table(
        ("layer", "pass", "batch", "winner", "time", "scratch", "origin"),
        (
            (
                r["layer"],
                r["pass"],
                r["batch"],
                r["winner"],
                report.format_seconds(r["time_s"]),
                report.format_bytes(r["workspace_bytes"]),
                r["origin"],
            )
            for r in rows
        ),
        right=("batch", "time", "scratch"),
    )
    for failure in failures:
        output.line(f"{failure['layer']}: {failure['reason']}")
    if skipped:
        output.line(f"Only the layers are tuned, since the model does not run as a whole: {skipped}")
    if missing := set(keys) - set(file.keys()):
        raise StoreError(
            f"{len(missing)} selections are not in {file.path}: memory was short, or the file is full"
        )
    output.line(
        f"\n{stats.tunings} of {len(problems) + len(fused)} problems tuned, in {stats.tuning_s:.1f} s"
    )
    output.line(f"Their selections are in {file.path}")
    return 1 if failures else 0


def explain(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `explain`, which selects a kernel for one problem and prints how every candidate fared."""
    _check_shapes(
        arguments, is_model := len(arguments.problem) == 1 and models.is_model(arguments.problem[0])
    )
    if is_model:
        return models.explain(arguments, config, output)
    tuner = _DevicePlanner(config, arguments.device, ahead=False)
    problem = parse_problem(" ".join(arguments.problem), tuner.device)
    (program,) = [tuner.program(each) for each in output.track([problem], "selecting")]
    tuner.planner.close()
    trials = program.selection.trials if program.selection else ()
    output.data(_summary(program) | {"trials": [trial.model_dump(mode="json") for trial in trials]})
    output.line("\n".join(report.heading(program)) + "\n")
    output.table(report.COLUMNS, report.trial_rows(trials), right=report.COLUMNS[1:4])
    return 0
