"""The prefix cache's folder and its command, with no model."""

import contextlib
import itertools
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.disk import index
from localmla.engine.cache.disk.entries import HEADER_BYTES, entries_of, file_name
from localmla.engine.cache.disk.settings import CacheSettings
from localmla.engine.cache.disk.store import LEFT_FREE_BYTES, Store, forget_chat
from tests.support.cli import localmla_here

MODEL, TOKEN_BYTES = b"m" * 32, 32
PAGE_BYTES = HEADER_BYTES + PAGE_TOKENS * TOKEN_BYTES


def rows_of(entry):
    return memoryview(entry.key * entry.size)


def save(store, tokens, chat=""):
    for entry in store.claim(list(entries_of(MODEL, tokens)), [], chat):
        if not store.add(entry, rows_of(entry), chat):
            return


def found(store, tokens, model=MODEL):
    """How many of them can be read back."""
    total = 0
    for entry, count in store.find(model, tokens, 0):
        if (rows := store.read(entry, entry.size * TOKEN_BYTES)) is None:
            break
        assert rows == rows_of(entry)
        total += count
    return total


def files(store):
    return {path.name: path.stat().st_size for path in store.folder.glob("*.page")}


def pages(*names):
    return [name for name in names for _ in range(PAGE_TOKENS)]


def shared_start(a, b):
    return len(list(itertools.takewhile(bool, map(int.__eq__, a, b))))


def limit(store, nbytes):
    CacheSettings(limit_bytes=nbytes).write(store.settings_file)


RUNS = st.lists(st.tuples(st.integers(1, 2), st.sampled_from([1, 30, 34, 64])), max_size=5)
TEXTS = RUNS.map(lambda runs: [token for token, count in runs for _ in range(count)])
SAVES = st.lists(st.tuples(TEXTS, st.sampled_from(["", "a", "b"])), min_size=1, max_size=6)


@contextlib.contextmanager
def fresh_store():
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, LOCALMLA_HOME=home):
        yield Store()


@settings(max_examples=25)
@given(SAVES, TEXTS)
def test_the_longest_start_is_found_and_a_deleted_chat_takes_only_its_own(saves, other):
    def check(kept):
        for wanted in [other, *(tokens for tokens, _ in saves)]:
            shared = [shared_start(wanted, tokens) for tokens, _ in kept]
            assert found(store, wanted) == max(shared, default=0)
        assert sum(files(store).values()) == store.usage().size_bytes

    with fresh_store() as store:
        for tokens, chat in saves:
            save(store, tokens, chat)
        check(saves)
        forget_chat("a")
        save(store, other, "a")  # one that was still on its way
        check([(tokens, chat) for tokens, chat in saves if chat != "a"])


@settings(max_examples=25)
@given(SAVES, st.integers(1, 6))
def test_the_limit_holds_and_eviction_leaves_nothing_out_of_reach(saves, room):
    with fresh_store() as store:
        limit(store, room * PAGE_BYTES)
        for tokens, chat in saves:
            save(store, tokens, chat)
            assert found(store, tokens) >= min(len(tokens), room * PAGE_TOKENS)
            assert sum(files(store).values()) == store.usage().size_bytes <= room * PAGE_BYTES
        reached = {file_name(m.entry.key) for t, _ in saves for m in store.find(MODEL, t, 0)}
        assert reached == set(files(store))


def test_what_was_used_longest_ago_goes_first_and_from_its_end():
    limit(store := Store(), 6 * PAGE_BYTES)
    for tokens in (pages(1, 1, 1), pages(2, 2, 2), pages(1, 1, 1), pages(3, 3)):
        save(store, tokens)
    assert [found(store, pages(n, n, n)) // PAGE_TOKENS for n in (1, 2, 3)] == [3, 1, 2]


def test_a_growing_chat_leaves_no_old_ends_behind():
    store = Store()
    for count in (70, 100, 140):
        save(store, [1] * count, "a")
    assert store.usage().tokens == 140


def test_the_disk_is_never_filled(monkeypatch):
    def usage(_):
        return SimpleNamespace(free=LEFT_FREE_BYTES + 2 * PAGE_BYTES - sum(files(store).values()))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    save(store := Store(), pages(1, 2, 3))
    assert found(store, pages(1, 2, 3)) == 2 * PAGE_TOKENS


DAMAGES = {
    "a bit": lambda own, _: own[:-9] + bytes([own[-9] ^ 1]) + own[-8:],
    "cut": lambda own, _: own[:-1],
    "empty": lambda *_: b"",
    "longer": lambda own, _: own + b"\0",
    "later version": lambda own, _: own[:8] + b"\2" + own[9:],
    "another entry's": lambda _, other: other,
    "missing": None,
}


@pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_entry_is_dropped_with_those_after_it(damage):
    save(store := Store(), tokens := pages(1, 2, 3))
    first, second, _ = (store.folder / file_name(e.key) for e in entries_of(MODEL, tokens))
    if damage:
        second.write_bytes(damage(second.read_bytes(), first.read_bytes()))
    else:
        second.unlink()
    assert found(store, tokens) == PAGE_TOKENS and list(files(store)) == [first.name]
    save(store, tokens)
    assert found(store, tokens) == len(tokens)


@pytest.mark.parametrize("statement", [None, "PRAGMA user_version = 2", "DROP TABLE entries"])
def test_a_damaged_index_empties_the_folder(statement):
    save(store := Store(), pages(1, 2))
    if statement:
        with contextlib.closing(sqlite3.connect(store.folder / index.INDEX)) as database:
            database.execute(statement)
    else:
        (store.folder / index.INDEX).write_bytes(b"rubbish" * 999)
    assert found(store, pages(1, 2)) == 0 and not files(store)
    save(store, pages(1, 2))
    assert found(store, pages(1, 2)) == 2 * PAGE_TOKENS


def test_tokens_that_changed_in_the_index_are_not_believed():
    save(store := Store(), pages(1))
    with index.transaction(store.folder, True) as database:
        database.execute("UPDATE entries SET tokens = ?", [b"\2\0\0\0" * PAGE_TOKENS])
    assert found(store, pages(1)) == found(store, pages(2)) == 0
    with pytest.raises(index.DamagedIndexError):
        save(store, pages(1))
    save(store, pages(1))
    assert found(store, pages(1)) == PAGE_TOKENS


def test_the_folder_is_private_and_swept_and_another_users_is_not_used(monkeypatch):
    store = Store()
    store.folder.mkdir(0o755, parents=True)
    (stray := store.folder / file_name(b"x" * 32)).touch()
    save(store, pages(1))
    assert not stray.exists()
    assert not any(path.stat().st_mode & 0o077 for path in (store.folder, *store.folder.iterdir()))
    monkeypatch.setattr(os, "geteuid", lambda: store.folder.stat().st_uid + 1)
    with pytest.raises(PermissionError, match="another user"):
        found(store, pages(1))


def test_a_deleted_chats_tokens_are_in_no_file_even_if_the_index_is_locked(monkeypatch):
    monkeypatch.setattr(index, "_TIMEOUT_S", 0)
    store, secret = Store(), pages(0x5EC2E7)
    for locked in (False, True):
        save(store, secret, chat := f"chat {locked}")
        with index.transaction(store.folder, True) if locked else contextlib.nullcontext():
            assert files(store)
            forget_chat(chat)
        assert not files(store)
        assert not any(b"\xe7\xc2\x5e\0" in path.read_bytes() for path in store.folder.iterdir())


SHARER = """
import random, sys
from localmla.engine.cache.disk import entries, index
from localmla.engine.cache.disk.store import Store
index._TIMEOUT_S = 60
store, chance, model = Store(), random.Random(sys.argv[1]), b"m" * 32
sys.stdin.read()
for _ in range(25):
    tokens = [token for token in chance.choices([1, 2], k=4) for _ in range(50)]
    for entry, _ in store.find(model, tokens, 0):
        assert store.read(entry, 32 * entry.size) in (None, entry.key * entry.size)
    for entry in store.claim(list(entries.entries_of(model, tokens)), [], sys.argv[1]):
        store.add(entry, memoryview(entry.key * entry.size), sys.argv[1])
assert "torch" not in sys.modules
"""


def test_processes_share_the_folder():
    limit(store := Store(), 9 * PAGE_BYTES)
    sharers = [
        subprocess.Popen([sys.executable, "-c", SHARER, name], stdin=subprocess.PIPE)
        for name in "abc"
    ]
    for sharer in sharers:
        sharer.stdin.close()
    assert [sharer.wait() for sharer in sharers] == [0, 0, 0]
    assert 0 < sum(files(store).values()) == store.usage().size_bytes <= 9 * PAGE_BYTES
    texts = ([t for t in four for _ in range(50)] for four in itertools.product([1, 2], repeat=4))
    reached = {file_name(m.entry.key) for text in texts for m in store.find(MODEL, text, 0)}
    assert reached == set(files(store))


def cache(*arguments):
    return localmla_here("cache", *arguments, "--json").json()


def test_the_command_shows_limits_clears_and_switches(home):
    store = Store()
    empty = {"enabled": True, "limit_bytes": 10**10, "tokens": 0, "size_bytes": 0}
    assert cache() == cache("clear") == {**empty, "path": str(store.folder)}
    assert not home.exists()
    save(store, pages(1, 2, 3))
    assert "192 tokens: 0 MB of at most 10.0 GB" in localmla_here("cache").out
    assert cache("limit", "5kB")["tokens"] == found(store, pages(1, 2, 3)) == 128
    assert cache("clear")["tokens"] == 0 and not any(store.folder.iterdir())
    save(store, pages(1))
    assert "is off" in localmla_here("cache", "off").out
    save(store, pages(1))
    forget_chat("a")
    assert not files(store)
    assert cache("on")["limit_bytes"] == 5000
    save(store, pages(1))
    assert cache()["size_bytes"] == PAGE_BYTES


def test_the_command_refuses_mistakes_and_mends_its_settings():
    for arguments in (["purge"], ["limit"], ["off", "now"]):
        assert "clear, limit SIZE, off or on" in localmla_here("cache", *arguments).refusal()
    assert "not a size" in localmla_here("cache", "limit", "10").refusal()
    cache("off")
    for text in ("{", '{"version": 2, "enabled": true, "limit_bytes": 1}', "[]"):
        Store().settings_file.write_text(text)
        assert "`localmla cache on`" in localmla_here("cache").refusal()
        assert cache("on")["enabled"]


def test_no_stale_copy_of_a_deleted_chats_tokens_stays_in_the_index():
    """SQLite moves rows between its pages as the index grows, and leaves copies behind."""
    store, chance = Store(), random.Random(0)
    chats = {str(n): chance.choices(range(50000), k=chance.randrange(100, 1500)) for n in range(40)}
    for chat, tokens in chats.items():
        save(store, tokens, chat)
    for chat, tokens in chats.items():
        forget_chat(chat)
        stored = (store.folder / index.INDEX).read_bytes()
        runs = (e.tokens[n : n + 32] for e in entries_of(MODEL, tokens[:-64]) for n in (0, 96, 192))
        assert not any(run in stored for run in runs if len(run) == 32)


def test_only_our_own_files_are_swept_and_cleared():
    save(store := Store(), pages(1))
    theirs = [store.folder / name for name in ("notes.page", "index.sqlite.bak")]
    for path in theirs:
        path.write_text("mine")
    forget_chat("any")
    store.clear()
    assert sorted(store.folder.iterdir()) == sorted(theirs)


def test_a_snapshot_is_found_only_at_its_page_and_goes_with_its_chat():
    store, tokens = Store(), pages(1, 2, 3)
    chain = list(entries_of(MODEL, tokens))
    for entry in store.claim(chain[:2], [chain[1].snapshot], "chat"):
        assert store.add(
            entry, memoryview(b"state") if entry.is_snapshot else rows_of(entry), "chat"
        )
    save(store, tokens, "chat")  # the page after the snapshot must not replace it
    assert [match.end for match in store.find(MODEL, tokens, 0, needs_snapshot=True)] == [64, 128]
    assert not store.find(MODEL, tokens[:127], 0, needs_snapshot=True)
    assert found(store, pages(1, 2, 0)) == 128 and store.read(chain[1].snapshot, 5) == b"state"
    assert not store.claim(chain, [chain[1].snapshot], "chat")
    forget_chat("chat")
    assert not files(store)
