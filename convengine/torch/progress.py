"""The progress bar of `freeze`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from convengine.engine import Engine
from convengine.ir.problem import Problem


@contextlib.contextmanager
def showing_tunings(engine: Engine) -> Iterator[None]:
    """Shows each problem that the block tunes, if standard error is a terminal."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("freezing: {task.completed} tuned"),
        progress.BarColumn(20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description:.60}", markup=False),
    )
    # Redrawn between problems only: a thread that draws would disturb the timing.
    bar = progress.Progress(
        *columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False
    )
    task, watchers = bar.add_task("", total=None), engine._planner.phase.watchers

    def show(problem: Problem) -> None:
        if console.is_terminal:
            bar.start()
            bar.update(task, advance=1, description=str(problem), refresh=True)

    watchers.append(show)
    try:
        yield
    finally:
        watchers.remove(show)
        bar.live.stop()
