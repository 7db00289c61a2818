"""What is stored, and the screen that shows it."""

import contextlib
import json
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.errors import InputError, ResourceError
from localmla.tui.chats import attachments
from localmla.tui.chats.attachments import Attachment, read_attachment
from localmla.tui.chats.chat import Chat, Message
from localmla.tui.chats.history import FILE_NAME, History
from tests.app.window import restore_first_history, stored, window
from tests.support.app_backend import Scripted


def test_schema_1_keeps_opening():
    restore_first_history()
    with stored() as history:
        chat = history.latest()
        assert history.knobs("tiny-moe") == {"temperature": 0.2, "max_tokens": 512}
        assert history.preference("theme") == "light"
    question, reply, _, last = chat.branch()
    assert (chat.title, chat.system, len(chat.messages)) == ("Shopping list", "Be brief.", 5)
    assert question.attachments == (Attachment("list.txt", "eggs\nflour"),)
    assert (reply.content, reply.reasoning) == ("Milk.", "Pancakes need milk.")
    assert (last.ending, last.skipped, last.details["decode_tps"]) == ("length", 2, 50)


@pytest.mark.parametrize(
    ("words", "count"), [("", 2), ("überfahrt BREIT", 1), ("STRASSE", 1), ("%", 0), ("sugar", 1)]
)
def test_search_ignores_case_and_has_no_wildcards(words, count):
    restore_first_history()
    with stored() as history:
        assert len(history.search(words)) == count


def test_a_later_or_damaged_file_is_refused_and_left_alone(home):
    restore_first_history()
    with contextlib.closing(sqlite3.connect(path := home / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")
    for content, advice in (path.read_bytes(), "Upgrade"), (b"no database" * 99, "Move it away"):
        path.write_bytes(content)
        with pytest.raises(ResourceError, match=advice):
            History(path)
        assert path.read_bytes() == content


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 99), st.text(), st.booleans()), min_size=1, max_size=12))
def test_any_tree_comes_back_as_it_was_saved(tmp_path_factory, steps):
    with contextlib.closing(History(tmp_path_factory.getbasetemp() / "trees.sqlite")) as history:
        chat = Chat("A title")
        for pick, text, has_file in steps:
            parents, files = [None, *chat.messages], (Attachment("a", text),) * has_file
            chat.add(Message("user", text, files, parent=parents[pick % len(parents)]))
            history.save(chat)
        loaded = history.load(chat.id)
    for found, saved in zip(loaded.messages.values(), chat.messages.values(), strict=True):
        assert vars(found) | {"scores": saved.scores} == vars(saved)
    assert (loaded.leaf, loaded.title) == (chat.leaf, chat.title)


def test_two_windows_lose_nothing_of_each_other():
    restore_first_history()
    with stored() as one, stored() as other:
        mine, theirs = one.latest(), other.latest()
        other.rename(theirs.id, "Theirs")
        other.set_system(theirs.id, "Be long.")
        for history, chat, text in (other, theirs, "b"), (one, mine, "a"):
            chat.add(Message("user", text, parent=chat.leaf))
            history.save(chat)
        both = other.latest()
        assert (both.title, both.system) == ("Theirs", "Be long.")
        assert both.messages.keys() == {*mine.messages, *theirs.messages}


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"caf\xe9", "UTF-8"),
        ("a".encode("utf-16"), "UTF-8"),
        (b" \n", "empty"),
        (b"x" * 11, "over"),
    ],
)
def test_a_file_that_cannot_be_attached_says_why(tmp_path, monkeypatch, content, advice):
    monkeypatch.setattr(attachments, "MAX_BYTES", 10)
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=advice):
        read_attachment(tmp_path / "file")


@pytest.mark.anyio
async def test_chats_are_searched_resumed_renamed_exported_and_deleted(tmp_path, monkeypatch):
    restore_first_history()
    monkeypatch.chdir(tmp_path)
    backend = Scripted()
    async with window(backend, resume=True) as w:
        assert "Half a litre" in w.text and "Cut at the reply length" in w.text
        await w.press("ctrl+n", "ctrl+o")
        await w.sees("2 chats")
        await w.press("ctrl+e", "enter", "ctrl+e", "enter")
        await w.sees("shopping-list.md exists")
        await w.press("ctrl+u")
        await w.enter("all.JSON")
        await w.paste("zehn")
        await w.sees("1 chat")
        await w.press("ctrl+r")
        await w.enter("Roads")
        await w.sees("Roads")
        await w.press("enter")
        await w.sees("Cut short: its window was closed")
        await w.say("Und?")
        assert len(backend.asked[0][0]) == 3 and "Roads" in w.lines[0]
        await w.press("ctrl+o")
        await w.sees("2 chats")
        await w.press("ctrl+d")
        await w.sees("Delete “Roads”")
        await w.press("ctrl+y")
        await w.sees("1 chat")
        await w.press("escape")
        await w.sees("Ask anything")
    markdown = (tmp_path / "shopping-list.md").read_text()
    assert "> Pancakes need milk.\n\nMilk." in markdown and "Sugar" not in markdown
    document = json.loads((tmp_path / "all.JSON").read_text())
    assert (len(document["messages"]), len(document["branch"])) == (5, 4)
    assert document["messages"][0]["attachments"] == [
        {"name": "list.txt", "content": "eggs\nflour"}
    ]


@pytest.mark.anyio
async def test_a_history_that_cannot_be_written_ends_no_chat():
    async with window(Scripted("One.", "Two.")) as w:
        w.session.history._connection.execute("PRAGMA query_only = ON")
        await w.say("First")
        assert "One." in w.text and "The history" in w.text
        w.session.history._connection.execute("PRAGMA query_only = OFF")
        await w.say("Second")
        assert len(w.session.history.latest().messages) == 4
