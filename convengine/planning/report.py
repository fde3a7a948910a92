"""Trials as text."""

from __future__ import annotations

import math

from convengine.errors import printable
from convengine.executor import chain
from convengine.planning.program import Origin, Program
from convengine.planning.records import Outcome, Trial, flatten

COLUMNS = "candidate", "time", "scratch", "error", "outcome"


def format_seconds(seconds: float | None) -> str:
    """A time with three digits and a unit, or a dash for None."""
    if seconds is None:
        return "-"
    seconds = float(f"{seconds:.3g}")
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    value = round(seconds * scale, 6)
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def format_bytes(nbytes: int | None) -> str:
    """A size with a binary unit, or a dash for None."""
    if not nbytes:
        return "-" if nbytes is None else "0"
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 3)
    return f"{nbytes / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _ranked(trials: tuple[Trial, ...]) -> tuple[Trial, ...]:
    def rank(trial: Trial) -> tuple[int, float]:
        return list(Outcome).index(trial.outcome), trial.time_s or math.inf

    return tuple(t.model_copy(update={"inner": _ranked(t.inner)}) for t in sorted(trials, key=rank))


def _fate(trial: Trial, depth: int) -> str:
    outcome = "best inside" if depth and trial.outcome is Outcome.WON else trial.outcome
    return f"{outcome}: {trial.reason}" if trial.reason else outcome


def trial_rows(trials: tuple[Trial, ...]) -> list[tuple[str, ...]]:
    """The trials as rows under COLUMNS, the best first, with a rewrite's inner trials indented below it."""
    return [
        (
            "  " * depth + trial.name,
            format_seconds(trial.time_s),
            format_bytes(trial.workspace_bytes),
            "-" if trial.error is None else f"{trial.error:.1e}",
            _fate(trial, depth),
        )
        for depth, trial in flatten(_ranked(trials))
    ]


def heading(program: Program) -> list[str]:
    """The lines that say what a program computes, where, and with which kernel."""
    lines = [
        str(program.problem),
        f"on {program.runtime.model}",
        f"{program.built.choice.name}: {program.origin}",
    ]
    if program.selection and program.origin is Origin.BORROWED:
        lines.append(f"the trials are those of {program.selection.problem}")
    if count := chain(program.built.kernel.run).python_steps:
        lines.append(f"steps that run in Python, and so take the GIL: {count}")
    return lines


def explain(program: Program) -> str:
    """A program's heading and the table of its trials."""
    rows = [COLUMNS, *trial_rows(program.selection.trials if program.selection else ())]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    table = [
        "  ".join((row[0].ljust(widths[0]), *map(str.rjust, row[1:4], widths[1:]), row[4])) for row in rows
    ]
    return printable("\n".join((*heading(program), "", *table)))
