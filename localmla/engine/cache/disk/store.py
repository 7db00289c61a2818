"""The entries on disk, as a tree that any number of threads and processes share."""

import contextlib
import itertools
import shutil
import time
from collections.abc import Iterable, Sequence
from sqlite3 import Connection
from typing import NamedTuple

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.disk import entries
from localmla.engine.cache.disk.entries import Entry, entries_of
from localmla.engine.cache.disk.index import INDEX, DamagedIndexError, empty, scrub, transaction
from localmla.engine.cache.disk.settings import CacheSettings, settings_file
from localmla.errors import LocalmlaError, ResourceError
from localmla.files import home
from localmla.sizes import GIB

LEFT_FREE_BYTES = GIB  # of the disk, whatever the limit is
_TOMBSTONE_S = 600  # for so long, a deleted chat's pages may still be on their way to the disk

# The tokens that share most with these are next to them in order.
_NEIGHBOURS = (
    "SELECT tokens FROM entries WHERE parent = ? AND tokens >= ? ORDER BY tokens LIMIT 1",
    "SELECT tokens FROM entries WHERE parent = ? AND tokens < ? ORDER BY tokens DESC LIMIT 1",
)
_BRANCH = """
WITH RECURSIVE branch (key) AS (
    SELECT ? UNION SELECT entries.key FROM entries JOIN branch ON parent = branch.key
) SELECT key FROM branch
"""
_ONLY_OURS = "NOT EXISTS (SELECT 1 FROM users WHERE users.key = entries.key AND chat != :chat)"
_OUTGROWN = f"""
SELECT key FROM entries WHERE parent = :parent AND tokens = substr(:tokens, 1, length(tokens))
AND length(tokens) > 0 AND {_ONLY_OURS}
"""


class Match(NamedTuple):
    entry: Entry
    shared: int  # how many of its first tokens are those wanted

    @property
    def end(self) -> int:
        """The length of the prefix that it completes."""
        return self.entry.depth * PAGE_TOKENS + self.shared


class Usage(NamedTuple):
    tokens: int = 0
    size_bytes: int = 0


class Store:
    """A user of an entry is a user of its ancestors too, so deleting never leaves an orphan.

    A user is a chat's id, or "" for everything else.
    """

    def __init__(self) -> None:
        self.folder = home() / "cache" / f"prefixes-{entries.FORMAT_VERSION}"
        self.settings_file = settings_file()
        self._swept = False

    @property
    def settings(self) -> CacheSettings:
        """Read each time, so that a running server obeys `localmla cache`."""
        return CacheSettings.read(self.settings_file)

    def find(
        self, model: bytes, tokens: Sequence[int], known: int, needs_snapshot: bool = False
    ) -> list[Match]:
        """The pages that hold a longer prefix of the tokens than the `known` first ones.

        With `needs_snapshot`, they end at the last one that has a snapshot.
        """
        if not self._exists() or not self.settings.enabled:
            return []
        matches = []
        with contextlib.suppress(DamagedIndexError), transaction(self.folder, False) as index:
            for wanted in itertools.islice(entries_of(model, tokens), known // PAGE_TOKENS, None):
                match = _nearest(index, wanted)
                if match and match.shared and match.end > known:
                    matches.append(match)
                if not match or match.shared < PAGE_TOKENS:
                    break
            while needs_snapshot and matches and not _has_snapshot(index, matches[-1]):
                matches.pop()
        return matches

    def read(self, entry: Entry, nbytes: int) -> memoryview | None:
        """None for a damaged entry, which is deleted with all that follow it."""
        rows = entries.read_rows(self.folder, entry, nbytes)
        if rows is None and self._exists():
            with transaction(self.folder, True) as index:
                self._delete(index, index.execute(_BRANCH, [entry.key]))
        return rows

    def claim(
        self, pages: Sequence[Entry], snapshots: Sequence[Entry], chat: str, reach: int = 0
    ) -> list[Entry]:
        """Notes a use of a sequence's entries, and returns those that are still to be added.

        A snapshot is not needed if there is one at most `reach` pages before it.
        """
        if not self.settings.enabled:
            return []
        with transaction(self.folder, True) as index:
            if not self._swept:
                self._sweep(index)
            if _was_deleted(index, chat):
                return []
            used = _next_use(index)
            missing = list(itertools.dropwhile(lambda page: _use(index, page, chat, used), pages))
            added: list[Entry] = []
            for entry in snapshots:
                near = pages[max(0, entry.depth - 1 - reach) : entry.depth]
                earlier = (page.snapshot for page in reversed(near))
                if not any(each in added or _use(index, each, chat, used) for each in earlier):
                    added.append(entry)
            return missing + added

    def add(self, entry: Entry, rows: memoryview, chat: str) -> bool:
        """After its parent. False if that has gone, or there is no room."""
        nbytes = entries.HEADER_BYTES + len(rows)
        if not self._exists():
            return False
        with transaction(self.folder, True) as index:
            parent = index.execute("SELECT used FROM entries WHERE key = ?", [entry.parent])
            used = next(parent, [None])[0] if entry.depth else _next_use(index)
            if used is None or _was_deleted(index, chat) or not self.settings.enabled:
                return False
            if _use(index, entry, chat, used):
                return True
            self._delete(index, index.execute(_OUTGROWN, {**entry._asdict(), "chat": chat}))
            if not self._make_room(index, nbytes, used):
                return False
            index.execute(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", [entry.key, *entry, nbytes, used]
            )
            _use(index, entry, chat, used)
            entries.write_rows(self.folder, entry, rows)
        return True

    def forget(self, chat: str) -> None:
        with transaction(self.folder, True) as index:
            now = time.time()
            index.execute("DELETE FROM deleted_chats WHERE time < ?", [now - _TOMBSTONE_S])
            index.execute("REPLACE INTO deleted_chats VALUES (?, ?)", [chat, now])
            unshared = index.execute(f"SELECT key FROM entries WHERE {_ONLY_OURS}", {"chat": chat})
            self._delete(index, unshared)
            index.execute("DELETE FROM users WHERE chat = ?", [chat])
            self._sweep(index)
        scrub(self.folder)

    def trim(self) -> None:
        """Deletes the oldest entries, down to the limit in the settings."""
        if self._exists():
            with contextlib.suppress(DamagedIndexError), transaction(self.folder, True) as index:
                self._make_room(index, 0, _next_use(index))

    def clear(self) -> None:
        if self._exists():  # with the lock, so that no save under way leaves a page behind
            with contextlib.suppress(OSError), transaction(self.folder, True) as index:
                index.execute("DELETE FROM entries")
        empty(self.folder)

    def usage(self) -> Usage:
        if self._exists():
            with contextlib.suppress(DamagedIndexError), transaction(self.folder, False) as index:
                query = "SELECT total(length(tokens)), total(bytes) FROM entries"
                token_bytes, nbytes = map(int, index.execute(query).fetchone())
                return Usage(token_bytes // entries.TOKEN_BYTES, nbytes)
        return Usage()

    def _exists(self) -> bool:
        return (self.folder / INDEX).exists()

    def _make_room(self, index: Connection, nbytes: int, used: int) -> bool:
        """From entries last used before `used`, oldest first, and each sequence from its end."""
        [stored] = index.execute("SELECT total(bytes) FROM entries").fetchone()
        spare = shutil.disk_usage(self.folder).free - LEFT_FREE_BYTES
        excess, doomed = nbytes - min(self.settings.limit_bytes - stored, spare), []
        query = "SELECT key, bytes FROM entries WHERE used < ? ORDER BY used, depth DESC"
        with contextlib.closing(index.execute(query, [used])) as oldest:
            while excess > 0 and (row := oldest.fetchone()):
                doomed.append(row)
                excess -= row[1]
        self._delete(index, doomed)
        return bool(excess <= 0)

    def _delete(self, index: Connection, rows: Iterable[Sequence[bytes]]) -> None:
        """The files go first, since on a full disk the index cannot change until they have."""
        keys = [row[0] for row in rows]
        for key in keys:
            (self.folder / entries.file_name(key)).unlink(missing_ok=True)
        index.executemany("DELETE FROM entries WHERE key = ?", zip(keys))

    def _sweep(self, index: Connection) -> None:
        """Deletes the files of processes that were killed before they had listed them."""
        listed = {entries.file_name(key) for [key] in index.execute("SELECT key FROM entries")}
        for path in entries.files_in(self.folder):
            if path.name not in listed:
                path.unlink(missing_ok=True)
        self._swept = True


def forget_chat(chat: str) -> None:
    """Deletes what only this chat used. If that cannot be told, everything goes."""
    store = Store()
    try:
        try:
            if store.folder.exists() or store.settings.enabled:
                store.forget(chat)
        except (OSError, LocalmlaError):
            store.clear()
    except OSError as error:
        raise ResourceError(
            f"This chat's pages in {store.folder} cannot be deleted: {error.strerror}. Check the "
            "folder's permissions, and run `localmla cache clear`."
        ) from None


def _nearest(index: Connection, wanted: Entry) -> Match | None:
    found = (row for query in _NEIGHBOURS for row in index.execute(query, wanted[:2]))
    near = (wanted._replace(tokens=tokens) for [tokens] in found)
    matches = (Match(entry, entry.shared_with(wanted)) for entry in near)
    return max(matches, key=lambda match: match.shared, default=None)


def _has_snapshot(index: Connection, match: Match) -> bool:
    found = index.execute("SELECT 1 FROM entries WHERE key = ?", [match.entry.snapshot.key])
    return match.shared == PAGE_TOKENS and found.fetchone() is not None


def _use(index: Connection, entry: Entry, chat: str, used: int) -> bool:
    """False if there is no such entry. One whose row is damaged is found out when it is added."""
    statement = "UPDATE entries SET used = max(used, ?) WHERE key = ? AND parent = ? AND tokens = ?"
    changed = index.execute(statement, [used, entry.key, entry.parent, entry.tokens])
    if changed.rowcount:
        index.execute("INSERT OR IGNORE INTO users VALUES (?, ?)", [entry.key, chat])
    return bool(changed.rowcount)


def _next_use(index: Connection) -> int:
    return int(index.execute("SELECT max(used) FROM entries").fetchone()[0] or 0) + 1


def _was_deleted(index: Connection, chat: str) -> bool:
    query = "SELECT 1 FROM deleted_chats WHERE chat = ? AND time >= ?"
    return index.execute(query, [chat, time.time() - _TOMBSTONE_S]).fetchone() is not None
