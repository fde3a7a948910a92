"""Tables and progress bars for people, or JSON for programs."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from convengine.errors import printable

T = TypeVar("T")

_PIPE_WIDTH = 1000  # Lines that go to a file or a pipe are not folded.


def _literal(text: object) -> Text:
    """Text that Rich prints as it is. Names come from files, so they must never be read as markup."""
    return Text(printable(text))


class Output:
    """Prints a command's results, as text or as JSON.

    Results go to standard output, and progress to standard error.
    """

    def __init__(self, as_json: bool = False) -> None:
        self.as_json = as_json
        self._console = Console(highlight=False, quiet=as_json)
        if not self._console.is_terminal:
            self._console.width = _PIPE_WIDTH

    def data(self, value: object) -> None:
        """Prints the whole result as JSON, if `--json` was given."""
        if self.as_json:
            print(json.dumps(value, indent=1))

    def line(self, text: str = "") -> None:
        """Prints a line of text, unless `--json` was given."""
        self._console.print(_literal(text))

    def table(
        self, columns: Sequence[str], rows: Iterable[Sequence[object]], right: Collection[str] = ()
    ) -> None:
        """Prints a table with the columns in `right` aligned to the right, unless `--json` was given."""
        table = Table(box=None, pad_edge=False)
        for column in columns:
            table.add_column(
                column,
                justify="right" if column in right else "left",
                overflow="fold",
                no_wrap=column in right,
            )
        for row in rows:
            table.add_row(*map(_literal, row))
        with self._console.capture() as drawn:
            self._console.print(table)
        for row in drawn.get().splitlines():
            print(row.rstrip())

    def track(self, items: Collection[T], verb: str, label: Callable[[T], str] = str) -> Iterator[T]:
        """Yields the items, and shows a progress bar if standard error is a terminal."""
        console = Console(stderr=True)
        columns = (
            progress.TextColumn(verb),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description:.60}", markup=False),
        )
        # Redrawn between items only: a thread that draws would disturb the timing.
        bar = progress.Progress(
            *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
        )
        with bar:
            task = bar.add_task("", total=len(items))
            for done, item in enumerate(items):
                bar.update(task, completed=done, description=printable(label(item)), refresh=True)
                yield item
