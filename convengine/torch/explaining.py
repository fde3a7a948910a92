"""Says how a frozen or compiled model ran."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from convengine.errors import ArgumentError, printable
from convengine.planning.report import format_seconds
from convengine.torch.entry import FrozenMethod
from convengine.torch.freezing import call_with
from convengine.torch.methods import method_in
from convengine.torch.visits import Trip, Visit, recording

_NAMED_PLACES = 3


def explain(model: Any, example_inputs: Any = None) -> str:
    """What a frozen model's latest call fused, what it left to PyTorch and why, and where its time went.

    Given `example_inputs`, it makes such a call first. A model from `torch.compile` needs them.
    """
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    found = (
        (f"{path}.{name}".lstrip("."), method_in(each))
        for path, module in modules
        for name, each in vars(module).items()
    )
    methods = {name: method for name, method in found if isinstance(method, FrozenMethod)}
    if example_inputs is None and not methods:
        raise ArgumentError("the model is not frozen; expected one from freeze, or else example_inputs")
    trips: dict[str, Trip | None] = {}
    if example_inputs is not None:
        call_with(model, example_inputs)  # This one may compile.
        start = time.perf_counter()
        with recording() as seen:
            call_with(model, example_inputs)
        if seen or not methods:
            obstacle = "" if seen else "it is not compiled with the backend convengine"
            trips["the model"] = Trip(seen, obstacle, time.perf_counter() - start)
    trips |= {name: method.trip for name, method in methods.items()}
    return "\n".join(line for name, trip in trips.items() for line in _lines(printable(name), trip))


def _lines(name: str, trip: Trip | None) -> Iterator[str]:
    if trip is None:
        yield f"{name} has not run since it was copied or loaded."
        return
    if trip.obstacle:
        yield f"{name} ran as Python, with converted convolutions, because {printable(trip.obstacle)}."
        return
    captured_s = sum(visit.time_s for visit in trip.visits)
    graphs_s = sum(run.time_s for visit in trip.visits if visit.folded for run in visit.folded.runs)
    if any(visit.has_prepared for visit in trip.visits):
        yield f"{name} took {format_seconds(trip.time_s)} to prepare and to run for the first time."
    else:
        parts = graphs_s, max(captured_s - graphs_s, 0), trip.time_s - captured_s
        shares = "{} in graphs, {} in single operations and {} in Python".format(*map(format_seconds, parts))
        yield f"{name} took {format_seconds(trip.time_s)}: {shares}."
    parts_run = Counter(visit._replace(time_s=0, has_prepared=False) for visit in trip.visits)
    for number, (visit, count) in enumerate(parts_run.items(), 1):
        yield f"\nCaptured part {number} of {len(parts_run)}" + f", which ran {count} times" * (count > 1)
        yield from _visit_lines(visit)


def _visit_lines(visit: Visit) -> Iterator[str]:
    if folded := visit.folded:
        for run in folded.runs:
            yield f"\n{run.graph.explain()}"
        if folded.layers:
            yield "\nFused layers:"
            yield from (f"  {printable(name)}" for name in folded.layers)
        if folded.left:
            yield "\nLeft outside the graphs, to PyTorch or to converted convolutions:"
        for (operation, reason), places in folded.left.items():
            named = ", ".join(list(dict.fromkeys(places))[:_NAMED_PLACES]) + ", ..." * (
                len(set(places)) > _NAMED_PLACES
            )
            yield printable(f"  {len(places)} x {operation}: {reason} ({named})")
        if count := folded.compiled_stretches:
            yield f"Inductor compiles {count} stretch{'es' * (count > 1)} of those."
    else:
        yield f"Nothing in it is fused, because {visit.obstacle}."
    if visit.end:
        yield printable(f"Python takes over after it: {visit.end}")
