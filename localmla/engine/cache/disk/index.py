"""The private folder, and the SQLite file in it through which processes take turns."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from localmla.engine.cache.disk.entries import FORMAT_VERSION, files_in
from localmla.platform.private_files import make_private_folder

INDEX = "index.sqlite"
_TIMEOUT_S = 2  # for another process, which holds the lock while it writes one page
# Any other error says that the file is not the index that we wrote.
_TRANSIENT = ("BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "NOMEM", "PERM", "READONLY")
_TYPES: dict[str, type] = {"key": bytes, "tokens": bytes, "bytes": int}

# `used` counts up with each use. An entry's is never above its parent's.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    key BLOB PRIMARY KEY,
    parent BLOB NOT NULL,
    tokens BLOB NOT NULL,
    depth INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    used INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS children ON entries (parent, tokens);
CREATE INDEX IF NOT EXISTS ages ON entries (used, depth DESC, bytes);
CREATE TABLE IF NOT EXISTS users (
    key BLOB REFERENCES entries ON DELETE CASCADE,
    chat TEXT,
    PRIMARY KEY (key, chat)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS deleted_chats (chat TEXT PRIMARY KEY, time REAL NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class DamagedIndexError(OSError):
    """The folder has been emptied."""


@contextlib.contextmanager
def transaction(folder: Path, writes: bool) -> Iterator[sqlite3.Connection]:
    """Each opens the file afresh, since anyone may delete it. What fails is an `OSError`."""
    _make_private(folder)
    try:
        with contextlib.closing(sqlite3.connect(folder / INDEX, timeout=_TIMEOUT_S)) as index:
            index.row_factory = _checked_row
            for setting in ("synchronous = OFF", "foreign_keys = ON", "secure_delete = ON"):
                index.execute(f"PRAGMA {setting}")
            [version] = index.execute("PRAGMA user_version").fetchone()
            if version == 0:
                index.executescript(_SCHEMA)
            elif version != FORMAT_VERSION:
                raise sqlite3.DatabaseError(f"its version is {version}")
            with index:
                index.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                yield index
    except (sqlite3.Error, UnicodeDecodeError) as error:  # which quotes a damaged schema
        if any(word in getattr(error, "sqlite_errorname", "") for word in _TRANSIENT):
            raise OSError(str(error)) from None
        empty(folder)
        raise DamagedIndexError(f"its index was damaged: {error}") from None


def scrub(folder: Path) -> None:
    """Rewrites the index. Even `secure_delete` leaves copies of rows that a b-tree has moved."""
    try:
        with contextlib.closing(sqlite3.connect(folder / INDEX, timeout=_TIMEOUT_S)) as index:
            index.execute("PRAGMA temp_store = MEMORY")  # no copy goes to the temporary folder
            index.execute("VACUUM")
    except sqlite3.Error as error:
        raise OSError(str(error)) from None


def _checked_row(cursor: sqlite3.Cursor, row: tuple[Any, ...]) -> tuple[Any, ...]:
    """SQLite has no checksums, and a flipped bit may change a value's type."""
    for (column, *_), value in zip(cursor.description, row, strict=True):
        if not isinstance(value, _TYPES.get(column, int | float | None)):
            raise sqlite3.DatabaseError(f"{column} has the wrong type")
    return row


def empty(folder: Path) -> None:
    """It takes no lock and no free space, so it works whatever else has gone wrong."""
    index_files = (folder / f"{INDEX}{suffix}" for suffix in ("", "-journal", "-wal", "-shm"))
    for path in [*index_files, *files_in(folder)] if folder.is_dir() else []:
        path.unlink(missing_ok=True)


def _make_private(folder: Path) -> None:
    make_private_folder(folder)
    # Closing a file that exists would drop the locks that other threads hold on it.
    with contextlib.suppress(FileExistsError):
        (folder / INDEX).touch(0o600, exist_ok=False)
