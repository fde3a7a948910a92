"""The `cache` commands."""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from convengine.cli.output import Output
from convengine.cli.writing import is_same_file, is_standard_output, write_file
from convengine.config import Config
from convengine.errors import ConfigError, StoreError
from convengine.planning.keys import Key
from convengine.planning.records import Selection
from convengine.planning.report import format_seconds
from convengine.planning.store import SelectionStore, export_text, read_export

_SQLITE_HEADER = b"SQLite format 3\0"


def _row(key: Key, selection: Selection) -> dict[str, Any]:
    time_s = selection.winner and selection.winner.time_s
    names = {"device": key.model, "policy": key.policy, "problem": key.problem}
    return names | {"winner": selection.choice.name, "time_s": time_s}


def list_(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `cache list`, which prints the stored selections by device and policy."""
    store = SelectionStore.for_reading(config)
    rows = [_row(*entry) for entry in store.selections().items()]
    output.data({"path": str(store.file.path), "selections": rows})
    sections = defaultdict(list)
    for row in rows:
        sections[row["device"], row["policy"]].append(
            (row["problem"], row["winner"], format_seconds(row["time_s"]))
        )
    for (device, policy), section in sections.items():
        output.line(f"{device}; policy {policy}")
        output.table(("problem", "winner", "time"), section, right=("time",))
        output.line()
    output.line(f"{len(rows)} selections in {store.file.path}")
    return 0


def export(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `cache export`, which writes the stored selections as JSON to a file or standard output."""
    store = SelectionStore.for_reading(config)
    selections, target = store.selections(), arguments.file
    if target is None or is_standard_output(target):
        sys.stdout.write(export_text(selections))
        return 0
    if is_same_file(target, store.file.path):
        raise ConfigError(f"{target} is the selection file itself; expected another file to export to")
    try:
        write_file(target, export_text(selections))
    except OSError as error:
        raise StoreError(f"{target} cannot be written: {error.strerror}") from error
    output.data({"path": str(target), "exported": len(selections)})
    output.line(f"{len(selections)} selections exported to {target}")
    return 0


def import_(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `cache import`, which adds an export's selections to the selection file."""
    store, selections = SelectionStore(config, read_only=False), read_export(arguments.file)
    store.add(selections)
    if missing := set(map(str, selections)) - set(store.file.keys()):
        raise StoreError(f"{len(missing)} of {len(selections)} selections do not fit; raise cache.max_size")
    output.data({"path": str(store.file.path), "imported": len(selections)})
    output.line(f"{len(selections)} selections imported into {store.file.path}")
    return 0


def clear(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `cache clear`, which removes all stored selections."""
    file = SelectionStore(config, read_only=False).file
    count = len(file.keys())  # This also sets a damaged file aside.
    file.clear()
    output.data({"path": str(file.path), "removed": count})
    output.line(f"{count} selections removed from {file.path}")
    return 0


def _read_any(path: Path, config: Config) -> dict[Key, Selection]:
    try:
        with path.open("rb") as file:
            is_store = file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    return SelectionStore(config, read_only=True, path=path).selections() if is_store else read_export(path)


def diff(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs `cache diff`, which shows the problems whose winner differs between devices or files.

    It compares the files given; with fewer than two, the config's own file joins them.
    """
    sources = [(str(path), _read_any(path, config)) for path in arguments.files]
    if len(sources) < 2:
        sources.insert(0, ("cache", SelectionStore.for_reading(config).selections()))
    by_problem: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for source, selections in sources:
        for key, selection in selections.items():
            by_problem[key.problem].append({"source": source} | _row(key, selection))
    shared = {
        p: rows for p, rows in by_problem.items() if len({(r["source"], r["device"]) for r in rows}) > 1
    }
    differing = {
        problem: rows for problem, rows in shared.items() if len({row["winner"] for row in rows}) > 1
    }

    output.data(
        {"compared": len(shared), "differences": [{"problem": p, "choices": r} for p, r in differing.items()]}
    )
    for problem, rows in differing.items():
        columns = ["source", "device", *["policy"] * (len({row["policy"] for row in rows}) > 1), "winner"]
        output.line(problem)
        cells = ([*(row[column] for column in columns), format_seconds(row["time_s"])] for row in rows)
        output.table([*columns, "time"], cells, right=("time",))
        output.line()
    output.line(f"The choices differ for {len(differing)} of the {len(shared)} problems that are in common")
    return 0
