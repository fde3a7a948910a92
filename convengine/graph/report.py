"""What `explain` says about a graph's steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convengine.errors import printable
from convengine.executor import StepList, chain
from convengine.graph import operations as ops
from convengine.graph.executable import Bound, Executable
from convengine.graph.nodes import Network
from convengine.planning.report import format_seconds
from convengine.runtimes import Runtime
from convengine.runtimes.graph_steps import GroupStatistics, Pointwise

_ROUNDS = 5
_GPU_CALLS = 8


class StepReport(NamedTuple):
    """One row of `explain`."""

    node: str
    operation: str
    kernel: str
    time_s: float


def time_steps(executable: Executable, runtime: Runtime, run: Callable[[StepList], None]) -> list[StepReport]:
    """Times each step in its turn, so that it finds the caches as it does in a whole run.

    A GPU runs it several times in a row, since its clock's own cost is that of a small step.
    """
    times_s, calls = np.empty((_ROUNDS, len(executable.bound))), _GPU_CALLS if runtime.call_s else 1
    issues = [functools.partial(run, chain(*[each.steps] * calls)) for each in executable.bound]
    for index in np.ndindex(times_s.shape):
        times_s[index] = runtime.measure(issues[index[1]], calls * runtime.call_s, 0)[1] / calls
    pairs = zip(executable.bound, np.median(times_s, axis=0), strict=True)
    return [StepReport(each.task.node.name, *_described(each), float(time_s)) for each, time_s in pairs]


def _described(bound: Bound) -> tuple[str, str]:
    task, program = bound.task, bound.program
    if program:
        return str(program.problem), program.built.choice.name
    what = str(task.node.operation)
    if isinstance(task.work, GroupStatistics):
        what = "group norm's statistics"
    elif isinstance(task.work, Pointwise) and not task.work.formula.terms:
        what = what if isinstance(task.node.operation, ops.Quantize) else f"copy for {what}"
    kernel = "NumPy" if bound.steps.python_steps else "built-in"
    y = task.tensors["y"].spec
    return f"{what} {f'{y.dtype} ' * y.dtype.is_integer}y={'x'.join(map(str, y.shape))}", kernel


def layers_in_floats(network: Network) -> list[str]:
    """A line for each layer that a quantized network has in floats, with the reason."""
    lines = []
    for node in network.nodes:
        if isinstance(conv := node.operation, ops.Conv) and conv.why_floats:
            lines.append(f"{node.label} runs in floats, since {conv.why_floats}.")
        elif isinstance(conv, ops.GroupNorm | ops.LayerNorm | ops.Softmax) and node.inputs[0].encoding:
            lines.append(f"{node.label} runs in floats, since it has no kernel for integers.")
    return lines


def table(steps: Sequence[StepReport]) -> str:
    """The steps as text, with their total."""
    total = StepReport("total", f"{len(steps)} steps", "", sum(step.time_s for step in steps))
    rows = [("time", "node", "kernel", "operation")]
    rows += [(format_seconds(s.time_s), printable(s.node), s.kernel, s.operation) for s in (*steps, total)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return "\n".join(
        "  ".join((row[0].rjust(widths[0]), *map(str.ljust, row[1:3], widths[1:]), row[3])) for row in rows
    )
