"""Selections in the SQLite file, and in the exports that carry them between machines."""

from __future__ import annotations

import json
import logging
import os
import platform
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from convengine._support.exits import delaying_exit
from convengine._support.files import cache_directory, explain_invalid, read_json
from convengine._support.limits import MAX_EXPORT_BYTES, MAX_EXPORT_ENTRIES, MAX_SELECTION_BYTES
from convengine._support.locks import is_locked
from convengine.config import Config
from convengine.errors import ConfigError
from convengine.planning.keys import Key
from convengine.planning.records import Record, Selection
from convengine.selection import SqliteStore
from convengine.selection.store import claim_name, lock_path

log = logging.getLogger("convengine")

_MIN_CLAIM_TIMEOUT_S = 60.0
_CLAIM_TIMEOUT_BUDGETS = 30


def _store_path(config: Config) -> Path:
    if config.cache.path:
        return Path(os.path.expanduser(config.cache.path))
    return cache_directory() / "selections.db"


class SelectionStore:
    """Selections as JSON in an SQLite file: the Store behind an engine's SelectionCache.

    A row that does not validate is a miss.
    """

    def __init__(self, config: Config, read_only: bool, path: Path | None = None) -> None:
        self.file = SqliteStore(
            path or _store_path(config),
            read_only=read_only,
            max_bytes=config.cache.max_size,
            timeout_s=config.cache.timeout,
            claim_timeout_s=max(_MIN_CLAIM_TIMEOUT_S, _CLAIM_TIMEOUT_BUDGETS * config.tuning_budget),
        )

    @classmethod
    def for_reading(cls, config: Config) -> SelectionStore:
        """Opens the config's file for reading.

        If the config may write the file, reading also rolls back a write that was cut short.
        """
        return cls(config, read_only=config.cache.mode != "read_write")

    @property
    def trouble(self) -> str:
        """Why the file could not be used just now, if it could not."""
        return self.file._trouble

    def get(self, key: str) -> Selection | None:
        text = self.file.get(key)
        return None if text is None else _decode(text)

    def put(self, key: str, value: Selection) -> None:
        if not value.provisional:
            self.file.put(key, _encode(value))

    def claim(self, key: str) -> AbstractContextManager[object]:
        return self.file.claim(key)

    def device_lock(self, unit: str, waits: bool = True) -> AbstractContextManager[bool]:
        """A lock that keeps other processes from timing on that hardware. It yields False on a timeout."""
        return self.file.lock(_device_lock(unit), waits)

    def is_tuned_elsewhere(self, key: str, unit: str) -> bool:
        """Whether someone else has claimed `key`, while nobody is timing on the hardware `unit`."""
        is_claimed, is_timing = (
            is_locked(lock_path(self.file.path, name)) for name in (claim_name(key), _device_lock(unit))
        )
        return is_claimed and not is_timing

    def selections(self) -> dict[Key, Selection]:
        """All the valid selections in the file, the oldest first."""
        rows = ((Key.parse(key), _decode(text)) for key, text in self.file.items().items())
        return {key: selection for key, selection in rows if key and selection}

    def add(self, selections: dict[Key, Selection]) -> None:
        """Writes the selections in one transaction, replacing any with the same keys."""
        self.file.update({str(key): _encode(selection) for key, selection in selections.items()})


def _device_lock(unit: str) -> str:
    return f"{platform.node()}-{unit}"


def _encode(selection: Selection) -> str:
    with delaying_exit():
        return selection.model_dump_json(exclude_defaults=True)


def _decode(text: str) -> Selection | None:
    if len(text) > MAX_SELECTION_BYTES:
        log.info("a stored selection has over %d bytes, and is ignored", MAX_SELECTION_BYTES)
        return None
    try:
        return Selection.model_validate_json(text)
    except pydantic.ValidationError as error:
        log.info("a stored selection is damaged, and is ignored: %s", explain_invalid(error))
        return None


class _Entry(Record):
    """One selection of an export, with its key."""

    key: Key
    selection: Selection

    @pydantic.field_validator("key")
    @classmethod
    def _well_formed(cls, key: Key) -> Key:
        if Key.parse(str(key)) != key:
            raise ValueError("expected a key as `convengine cache export` writes it")
        return key


class _Export(Record):
    """The schema of the JSON file that `convengine cache export` writes."""

    format: Literal["convengine-selections"]
    version: Literal[1]
    entries: Annotated[tuple[_Entry, ...], pydantic.FailFast()]

    @pydantic.field_validator("entries", mode="before")
    @classmethod
    def _few_enough(cls, entries: object) -> object:
        if isinstance(entries, list) and len(entries) > MAX_EXPORT_ENTRIES:
            raise ValueError(f"expected at most {MAX_EXPORT_ENTRIES:,}")
        return entries


def export_text(selections: dict[Key, Selection]) -> str:
    """The selections as the JSON text of an export."""
    entries = [
        {"key": key._asdict(), "selection": selection.model_dump(mode="json", exclude_defaults=True)}
        for key, selection in selections.items()
    ]
    return json.dumps({"format": "convengine-selections", "version": 1, "entries": entries}, indent=1) + "\n"


def read_export(path: str | os.PathLike[str]) -> dict[Key, Selection]:
    """The selections in an export. A file that is not one raises ConfigError."""
    try:
        export = _Export.model_validate(read_json(path, MAX_EXPORT_BYTES))
    except pydantic.ValidationError as error:
        raise ConfigError(
            f"{path} is not an export that this release reads: {explain_invalid(error)}"
        ) from error
    return {entry.key: entry.selection for entry in export.entries}
