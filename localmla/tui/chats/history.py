"""Chats, knobs and preferences, in one SQLite file that several windows may have open."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

from localmla.errors import ResourceError
from localmla.tui.chats.attachments import Attachment
from localmla.tui.chats.chat import Chat, Draft, Edit, Message, joined
from localmla.tui.chats.knobs import Values
from localmla.tui.chats.search import Summary, search

FILE_NAME = "chats.sqlite"
SCHEMA_VERSION = 1
_PATIENCE_S = 2  # with another window's write, which takes milliseconds
_WIPE_IS_DUE = "wipe is due"  # a preference, from a deletion until the files are clean

# Times are Unix seconds. The order of messages is that of their rows' numbers.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS chats (
    id TEXT PRIMARY KEY,
    title TEXT NOT NULL,
    system TEXT NOT NULL,
    leaf TEXT,
    created REAL NOT NULL,
    updated REAL NOT NULL
);
CREATE TABLE IF NOT EXISTS messages (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    chat TEXT NOT NULL REFERENCES chats ON DELETE CASCADE,
    parent TEXT,
    role TEXT NOT NULL,
    content TEXT NOT NULL,
    reasoning TEXT NOT NULL,
    model TEXT NOT NULL,
    ending TEXT,
    skipped INTEGER NOT NULL,
    details TEXT NOT NULL,
    created REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS messages_of_chat ON messages (chat);
CREATE TABLE IF NOT EXISTS attachments (
    message TEXT NOT NULL REFERENCES messages (id) ON DELETE CASCADE,
    position INTEGER NOT NULL,
    name TEXT NOT NULL,
    content TEXT NOT NULL,
    PRIMARY KEY (message, position)
);
CREATE TABLE IF NOT EXISTS knobs (model TEXT PRIMARY KEY, chosen TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS preferences (name TEXT PRIMARY KEY, value TEXT NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_FIELDS = ("id", "parent", "role", "content", "reasoning", "model", "ending", "skipped", "created")
_TEXTS = "id title system role content reasoning model details name message chosen value"
_TYPES = dict.fromkeys(_TEXTS.split(), str) | {"skipped": int, "created": Real, "updated": Real}
_SAVE_CHAT = """
INSERT INTO chats VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
SET leaf = excluded.leaf, updated = excluded.updated
"""
_SAVE_MESSAGE = f"""
INSERT INTO messages (chat, details, {", ".join(_FIELDS)}) VALUES (?, ?{", ?" * len(_FIELDS)})
ON CONFLICT (id) DO UPDATE SET content = excluded.content, reasoning = excluded.reasoning,
model = excluded.model, ending = excluded.ending, skipped = excluded.skipped,
details = excluded.details
"""
_DELETE_ORPHANED_EDITS = """
DELETE FROM preferences WHERE name GLOB 'draft * *'
AND substr(name, 7 + instr(substr(name, 7), ' ')) NOT IN (SELECT id FROM messages)
"""
_COUNT_ONE_LESS_SKIPPED = """
WITH RECURSIVE below (id) AS (
    SELECT :id UNION SELECT messages.id FROM below JOIN messages ON parent = below.id
    WHERE chat = :chat
) UPDATE messages SET skipped = skipped - 1 WHERE id IN below AND skipped > :depth
"""


class History:
    """For one thread, but for `search`, `delete` and `wipe`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(0o600)  # SQLite gives its other files the same mode
        with self._explained():
            self._connection = database = self._connect()
            [version] = database.execute("PRAGMA user_version").fetchone()
            if version > SCHEMA_VERSION:
                raise ResourceError(f"{path} was written by a later localmla. Upgrade this one.")
            # With a log, a reader never waits, and a commit outlives a kill without an fsync.
            for setting in ("journal_mode = WAL", "synchronous = NORMAL"):
                database.execute(f"PRAGMA {setting}")
            if version < SCHEMA_VERSION:
                database.executescript(_SCHEMA)
        if self.preference(_WIPE_IS_DUE):
            with contextlib.suppress(ResourceError):  # it stays due
                self._wipe(database)

    def close(self) -> None:
        self._connection.close()

    def save(self, chat: Chat, changed: Iterable[Message] = ()) -> None:
        """Also writes the messages that an earlier save failed to.

        Another window may have changed the title or the system prompt, so those are left alone.
        If it has deleted the chat, nothing is written, and the chat is marked as deleted. Messages
        that it has deleted leave this chat too.
        """
        with self._writing() as database:
            if chat.is_stored and not self._rows("SELECT 1 FROM chats WHERE id = ?", chat.id):
                chat.is_deleted = True
                return
            rows = database.execute("SELECT id FROM messages WHERE chat = ?", [chat.id])
            held = {key for [key] in rows}
            for gone in [m for m in chat.messages.values() if m.is_stored and m.id not in held]:
                chat.remove(gone)
            chat_row = (chat.id, chat.title, chat.system, chat.leaf, chat.created, time.time())
            database.execute(_SAVE_CHAT, chat_row)
            settled = held - {message.id for message in changed}
            for message in [each for each in chat.messages.values() if each.id not in settled]:
                fields = [getattr(message, name) for name in _FIELDS]
                database.execute(_SAVE_MESSAGE, [chat.id, json.dumps(message.details), *fields])
                database.executemany(
                    "INSERT OR IGNORE INTO attachments VALUES (?, ?, ?, ?)",
                    [(message.id, n, *each) for n, each in enumerate(message.attachments)],
                )
        chat.is_stored = True
        for message in chat.messages.values():
            message.is_stored = True

    def forget(self, chat: Chat, messages: Iterable[Message]) -> None:
        """Messages that were taken back, unless another window has gone on from them."""
        with self._writing() as database:
            for message in reversed(list(messages)):
                database.execute(
                    "DELETE FROM messages WHERE id = :id AND NOT EXISTS "
                    "(SELECT 1 FROM messages WHERE chat = :chat AND parent = :id)",
                    {"id": message.id, "chat": chat.id},
                )
            database.execute("UPDATE chats SET leaf = ? WHERE id = ?", [chat.leaf, chat.id])
            database.execute(
                "DELETE FROM chats WHERE id = :id AND NOT EXISTS "
                "(SELECT 1 FROM messages WHERE chat = :id)",
                {"id": chat.id},
            )

    def load(self, key: str) -> Chat | None:
        with self._explained(), self._connection as database:
            database.execute("BEGIN")  # all three as of one moment
            chat_rows = self._rows(
                "SELECT title, system, leaf, id, created FROM chats WHERE id = ?", key
            )
            rows = self._rows(
                f"SELECT details, {', '.join(_FIELDS)} FROM messages WHERE chat = ? "
                "ORDER BY number",
                key,
            )
            files = self._rows(
                "SELECT message, name, attachments.content FROM attachments "
                "JOIN messages ON id = message WHERE chat = ? ORDER BY position",
                key,
            )
        if not chat_rows:
            return None
        chat = Chat(*chat_rows[0])
        chat.is_stored = True
        with self._explained(ValueError, LookupError):
            for details, *fields in rows:
                message = Message(**dict(zip(_FIELDS, fields, strict=True)))
                message.details, message.is_stored = json.loads(details), True
                chat.messages[message.id] = message
            for owner, name, content in files:
                chat.messages[owner].attachments += (Attachment(name, content),)
        for message in chat.messages.values():
            if message.parent not in chat.messages:  # of a damaged chat, the rest is still shown
                message.parent = None
        if chat.leaf not in chat.messages:
            chat.leaf = next(reversed(chat.messages), None)
        return chat

    def latest(self) -> Chat | None:
        rows = self._rows("SELECT id FROM chats ORDER BY updated DESC LIMIT 1")
        return self.load(rows[0][0]) if rows else None

    def search(self, words: str = "") -> list[Summary]:
        with self._explained(), contextlib.closing(self._connect()) as database:
            return search(database, words)

    def rename(self, key: str, title: str) -> None:
        self._write("UPDATE chats SET title = ? WHERE id = ?", title, key)

    def set_system(self, key: str, system: str) -> None:
        self._write("UPDATE chats SET system = ? WHERE id = ?", system, key)

    def delete(self, key: str) -> None:
        """Once it returns, none of the history's files holds a copy of the chat."""
        with self._explained(), contextlib.closing(self._connect()) as database:
            with database:
                database.execute("DELETE FROM chats WHERE id = ?", [key])
                database.execute(_DELETE_ORPHANED_EDITS)
                database.execute("REPLACE INTO preferences VALUES (?, 'yes')", [_WIPE_IS_DUE])
            self._wipe(database)

    def delete_message(self, chat: Chat, message: Message) -> None:
        """Does to the rows what `Chat.remove` does, also to those that other windows have added.

        The files keep copies until `wipe`.
        """
        names = {"id": message.id, "chat": chat.id, "parent": message.parent}
        depth = len(chat.path_to(message.parent))
        with self._writing() as database:
            database.execute(_COUNT_ONE_LESS_SKIPPED, {**names, "depth": depth})
            database.execute(
                "UPDATE messages SET parent = :parent WHERE chat = :chat AND parent = :id", names
            )
            database.execute("DELETE FROM messages WHERE id = :id", names)
            database.execute(
                "UPDATE chats SET title = '' WHERE id = ? AND title = ?", [chat.id, message.title]
            )
            database.execute(_DELETE_ORPHANED_EDITS)
            database.execute("REPLACE INTO preferences VALUES (?, 'yes')", [_WIPE_IS_DUE])
        chat.remove(message)
        self._write(
            "UPDATE chats SET leaf = ?, title = coalesce(nullif(title, ''), ?) WHERE id = ?",
            *(chat.leaf, chat.title, chat.id),
        )

    def wipe(self) -> None:
        with self._explained(), contextlib.closing(self._connect()) as database:
            self._wipe(database)

    def questions(self, count: int) -> list[str]:
        """The latest that were sent in any chat, newest first."""
        query = "SELECT content FROM messages WHERE role = 'user' ORDER BY number DESC LIMIT ?"
        return list(dict.fromkeys(text for [text] in self._rows(query, count) if text))

    def knobs(self, model: str) -> Values:
        rows = self._rows("SELECT chosen FROM knobs WHERE model = ?", model)
        with self._explained(ValueError):
            return json.loads(rows[0][0]) if rows else {}

    def set_knobs(self, model: str, chosen: Values) -> None:
        self._write("REPLACE INTO knobs VALUES (?, ?)", model, json.dumps(chosen))

    def preference(self, name: str) -> str | None:
        rows = self._rows("SELECT value FROM preferences WHERE name = ?", name)
        return rows[0][0] if rows else None

    def prefer(self, name: str, value: str) -> None:
        self._write("REPLACE INTO preferences VALUES (?, ?)", name, value)

    def drafts(self) -> dict[str, Draft]:
        """By window, oldest first."""
        rows = self._rows(
            "SELECT name, value FROM preferences WHERE name GLOB ? ORDER BY rowid", "draft *"
        )
        found: dict[str, Draft] = {}
        with self._explained(ValueError, LookupError, TypeError):
            for name, value in rows:
                text, files = json.loads(value)
                draft = Draft(text, tuple(Attachment(*each) for each in files))
                window = name.split()[1]
                found[window] = joined(found.get(window, Draft()), draft)
        return found

    def set_draft(self, window: str, draft: Draft, edit: Edit | None = None) -> None:
        """An edit is kept apart, and only for as long as its message is."""
        name = f"draft {window}"
        with self._writing() as database:
            database.execute(
                "DELETE FROM preferences WHERE name = ? OR name GLOB ?", [name, f"{name} *"]
            )
            rows = [(name, draft)]
            if edit and self._rows("SELECT 1 FROM messages WHERE id = ?", edit.message_id):
                rows.insert(0, (f"{name} {edit.message_id}", edit.draft))
            database.executemany(
                "INSERT INTO preferences VALUES (?, ?)",
                [(name, json.dumps(draft)) for name, draft in rows if any(draft)],
            )

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=_PATIENCE_S)
        database.row_factory = _checked_row
        for setting in ("foreign_keys = ON", "secure_delete = ON"):
            database.execute(f"PRAGMA {setting}")
        return database

    def _wipe(self, database: sqlite3.Connection) -> None:
        """Takes what has been deleted out of the file and its log.

        `secure_delete` is not enough: a row that has moved between pages leaves a copy behind, and
        the log keeps every version of a page.
        """
        try:
            database.execute("VACUUM")
            [is_blocked, *_] = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            if not is_blocked:
                with database:
                    database.execute("DELETE FROM preferences WHERE name = ?", [_WIPE_IS_DUE])
                return
            cause = "another program is reading it"
        except sqlite3.DatabaseError as error:
            cause = str(error)
        raise ResourceError(
            f"It is deleted, but copies of it are still in {self.path}: {cause}. Mend "
            "that, and they go when `localmla chat` next starts."
        )

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(query, values).fetchall()

    def _write(self, statement: str, *values: object) -> None:
        with self._writing() as database:
            database.execute(statement, values)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._explained(), self._connection as database:
            database.execute("BEGIN IMMEDIATE")
            yield database

    @contextlib.contextmanager
    def _explained(self, *signs_of_damage: type[Exception]) -> Iterator[None]:
        causes: tuple[type[Exception], ...]
        causes = (sqlite3.DatabaseError, UnicodeDecodeError, *signs_of_damage)
        try:
            yield
        except causes as error:
            # With no code of its own, it is a column that has gone or a text that is not UTF-8.
            has_code = getattr(error, "sqlite_errorcode", None) not in (None, sqlite3.SQLITE_ERROR)
            if isinstance(error, sqlite3.OperationalError) and has_code:
                fix = "Check the disk, the file's permissions, and what else has it open."
            else:
                fix = "Move it away to start a new one."
            raise ResourceError(f"The history, {self.path}: {error}. {fix}") from None


def _checked_row(cursor: sqlite3.Cursor, row: tuple[Any, ...]) -> tuple[Any, ...]:
    """SQLite has no checksums, and a flipped bit may change a value's type."""
    for (column, *_), value in zip(cursor.description, row, strict=True):
        if not isinstance(value, _TYPES.get(column, object)):
            raise sqlite3.DatabaseError(f"a value of {column} is damaged")
    return row
