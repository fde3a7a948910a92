"""Text by key in an SQLite file that many processes share. docs/selections.md gives the format."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from convengine._support.locks import file_lock, lock_across_fork
from convengine.errors import ConvEngineWarning, StoreError

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"cvng")
_CLAIM_FILES = 64
_MAX_UNSAVED = 1000
_TABLE = "CREATE TABLE selections (key TEXT PRIMARY KEY NOT NULL, value TEXT NOT NULL, written REAL NOT NULL)"
_DAMAGE = "SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_ERROR"  # The last is a missing table or column.
_NO_ROLLBACK = "SQLITE_READONLY_ROLLBACK", "SQLITE_CANTOPEN", "SQLITE_IOERR_DELETE"
_DEAD_WRITER = (
    "a writer died and left a journal beside it, which it takes write access to roll back. Do not delete the "
    "journal: read the file once in the mode 'read_write', as a user who may write both and their folder"
)

# A connection must not cross a fork, so each lives for one operation, under this lock.
_connecting = lock_across_fork()


def claim_name(key: str, level: str = "key") -> str:
    """The name of the lock file for `key`: one of a fixed number for each level, chosen by hash."""
    return f"{level}-{zlib.crc32(key.encode()) % _CLAIM_FILES}"


def lock_path(store: Path, name: str) -> Path:
    """The path of the lock file `name`, in a folder beside the store's file."""
    return store.parent / f"{store.name}.locks" / name


class SqliteStore:
    """A Store of text by key, of at most `max_bytes`: the oldest entries make room for new ones.

    `get`, `keys`, `put` and `flush` never raise: a file that cannot be used costs one warning. The
    methods that manage the file as a whole raise StoreError. `timeout_s` bounds each wait for the
    file, and `claim_timeout_s` each wait for another process's selection.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        read_only: bool = False,
        max_bytes: int = 64 * 2**20,
        timeout_s: float = 5.0,
        claim_timeout_s: float = 60.0,
    ) -> None:
        self.path = Path(path).absolute()
        self._read_only = read_only
        self._max_bytes = max_bytes
        self._timeout_s = timeout_s
        self._claim_timeout_s = claim_timeout_s
        self._unsaved: dict[str, str] = {}
        self._warned = False
        self._trouble = ""  # Why the last operation failed, if it did.
        # The connection modes that have timed out. They do not wait again until they have once succeeded.
        self._timed_out: set[str] = set()

    def get(self, key: str) -> str | None:
        with self._tolerantly():
            for (value,) in self._read("SELECT CAST(value AS TEXT) FROM selections WHERE key = ?", key):
                return value
        return None

    def keys(self, prefix: str = "") -> list[str]:
        """The stored keys that start with `prefix`."""
        with self._tolerantly():
            query = "SELECT key FROM selections WHERE key >= ? AND key < ?"
            return [key for (key,) in self._read(query, prefix, prefix + "\U0010ffff")]
        return []

    def put(self, key: str, value: str) -> None:
        """Stores an entry, and with it any that could not be written before."""
        if not self._read_only:
            self._unsaved[key] = value
            self.flush()
            if len(self._unsaved) > _MAX_UNSAVED:
                self._unsaved.pop(key, None)

    def flush(self) -> None:
        """Tries again to write the entries that `put` could not."""
        entries = self._unsaved.copy()
        if entries:
            with self._tolerantly():
                self.update(entries)
                for key in entries:
                    self._unsaved.pop(key, None)

    def claim(self, key: str, level: str = "key") -> AbstractContextManager[bool]:
        """A lock that keeps other processes from selecting for `key`.

        Keys share a few files, so claims that are held together must be of different levels.
        """
        return self.lock(claim_name(key, level))

    def lock(self, name: str, waits: bool = True) -> AbstractContextManager[bool]:
        """A lock against the other processes that write this file. It yields False on a timeout."""
        if self._read_only:
            return contextlib.nullcontext(True)
        return file_lock(lock_path(self.path, name), self._claim_timeout_s if waits else 0)

    def items(self) -> dict[str, str]:
        """All the entries, the oldest first."""
        query = "SELECT CAST(key AS TEXT), CAST(value AS TEXT) FROM selections ORDER BY written, key"
        return {key: value for key, value in self._read(query)}  # noqa: C416 - rows are not typed as pairs

    def update(self, entries: Mapping[str, str]) -> None:
        """Writes all of `entries`, or none."""
        with self._transaction() as database:
            rows = [(key, value, time.time()) for key, value in entries.items()]
            database.executemany("INSERT OR REPLACE INTO selections VALUES (?, ?, ?)", rows)
            while _used_bytes(database) > self._max_bytes and _evict_oldest(database):
                pass

    def clear(self) -> None:
        """Deletes all the entries."""
        if self.path.exists():
            with self._transaction() as database:
                database.execute("DELETE FROM selections")

    def _read(self, query: str, *parameters: str) -> list[tuple[str, ...]]:
        if not os.path.exists(self.path):
            return []
        with self._connection("ro" if self._read_only else "rw") as database:
            database.execute("BEGIN")
            return database.execute(query, parameters).fetchall() if self._has_schema(database) else []

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if self._read_only:
            raise StoreError(f"{self.path} is opened read-only")
        with self._connection("rwc") as database:
            # Asked only of a new file: it makes the file shrink when entries leave.
            if not _pragma(database, "page_count"):
                database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("BEGIN IMMEDIATE")
            if not self._has_schema(database):
                database.execute(_TABLE)
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            yield database
            database.execute("COMMIT")

    @contextlib.contextmanager
    def _connection(self, mode: str) -> Iterator[sqlite3.Connection]:
        try:
            if mode == "rwc":
                self.path.parent.mkdir(parents=True, exist_ok=True)
            uri = f"{self.path.as_uri()}?mode={mode}"
            timeout_s = 0 if mode in self._timed_out else self._timeout_s
            with (
                _connecting,
                contextlib.closing(
                    sqlite3.connect(uri, timeout_s, isolation_level=None, uri=True)
                ) as database,
            ):
                database.text_factory = lambda data: data.decode(errors="replace")
                yield database
            self._timed_out.discard(mode)
            self._trouble = ""
        except (sqlite3.Error, OSError) as error:
            code, cause = getattr(error, "sqlite_errorname", ""), str(error)
            if code.startswith("SQLITE_BUSY"):
                self._timed_out.update({mode, "rwc"})  # What cannot be read cannot be written.
            elif code in _NO_ROLLBACK and os.path.exists(f"{os.path.realpath(self.path)}-journal"):
                cause = _DEAD_WRITER
            raise StoreError(f"{self.path} cannot be used: {cause}") from error

    def _has_schema(self, database: sqlite3.Connection) -> bool:
        """Whether the file has our table, which a new one has not. Raises if it is not ours to touch."""
        application, version = (_pragma(database, name) for name in ("application_id", "user_version"))
        schema = database.execute("SELECT lower(type), CAST(name AS TEXT), sql FROM sqlite_master").fetchall()
        if not (application or version or schema):
            return False
        if application != _APPLICATION_ID:
            raise StoreError(f"{self.path} is another program's database, and is left untouched")
        if version != FORMAT_VERSION:
            raise StoreError(
                f"{self.path} has format version {version}, but this release reads {FORMAT_VERSION}; "
                "it is left untouched"
            )
        # Views, triggers and a table's own expressions are SQL that would run inside our statements.
        definitions = {
            sql for kind, name, sql in schema if kind in ("view", "trigger") or name.lower() == "selections"
        }
        if definitions != {_TABLE}:
            error = sqlite3.DatabaseError("its tables are not those of its format")
            error.sqlite_errorname = "SQLITE_CORRUPT"
            raise error
        return True

    @contextlib.contextmanager
    def _tolerantly(self) -> Iterator[None]:
        try:
            yield
        except StoreError as error:
            code = getattr(error.__cause__, "sqlite_errorname", "")
            consequence = "New selections are kept in memory."
            self._trouble = str(error)
            real = Path(os.path.realpath(self.path))  # A link stays a link, and a device a device.
            if code.startswith(_DAMAGE) and not self._read_only and os.path.isfile(real):
                with contextlib.suppress(OSError):
                    aside = real.replace(f"{real}.damaged")
                    consequence = f"It was moved to {aside.name}, and a new file takes its place."
            if not self._warned:
                self._warned = True
                warnings.warn(f"The selection file {error}. {consequence}", ConvEngineWarning, stacklevel=4)


def _pragma(database: sqlite3.Connection, name: str) -> int:
    return int(database.execute(f"PRAGMA {name}").fetchone()[0])


def _used_bytes(database: sqlite3.Connection) -> int:
    pages = _pragma(database, "page_count") - _pragma(database, "freelist_count")
    return pages * _pragma(database, "page_size")


def _evict_oldest(database: sqlite3.Connection) -> int:
    """Deletes a twentieth of the entries, so that a full file is not sorted at every write."""
    return database.execute(
        "DELETE FROM selections WHERE rowid IN (SELECT rowid FROM selections ORDER BY written, rowid"
        " LIMIT (SELECT count(*) / 20 + 1 FROM selections))"
    ).rowcount
