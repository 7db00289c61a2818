"""Once a deletion has returned, no file holds a word of that chat, and nothing brings it back."""

import asyncio
import contextlib
import random
import sqlite3
import subprocess

import pytest

from localmla.errors import ResourceError
from localmla.tui.chats import history as history_module
from localmla.tui.chats.attachments import Attachment
from localmla.tui.chats.chat import Chat, Draft, Message
from tests.app.window import stored, window
from tests.support.app_backend import Scripted


def files_with(words, home):
    """Read by another process, since closing a file here would drop SQLite's locks on it."""
    found = subprocess.run(["grep", "-rlaF", words, home], capture_output=True, text=True)
    assert found.returncode < 2, found.stderr
    return found.stdout.split()


def saved_chat(history, text):
    chat = Chat()
    chat.add(Message("user", text))
    history.save(chat)
    return chat


async def delete_latest(w):
    await w.press("ctrl+o")
    await w.sees("1 chat")
    await w.press("ctrl+d")
    await w.sees("Delete “")
    await w.press("ctrl+y")
    await w.sees("0 chats")


@pytest.mark.parametrize("seed", range(2))
def test_no_file_keeps_a_chat_however_its_rows_have_moved(seed, home):
    rng = random.Random(seed)
    with stored() as history, stored() as other_window:
        chats = {f"secret-{n:02}.": Chat(system=f"secret-{n:02}.") for n in range(30)}
        for _ in range(200):
            secret, chat = rng.choice(list(chats.items()))
            files = (Attachment(secret, secret * rng.choice([1, 30, 900])),) * rng.randrange(2)
            history.set_draft("window", Draft(secret, files))
            chat.add(message := Message("user", secret, files, parent=chat.leaf))
            for _ in range(3):  # as a reply grows
                message.content += secret * rng.randrange(40)
                history.save(chat, [message])
        history.set_draft("window", Draft())
        for secret, chat in chats.items():
            if chat.messages:
                assert files_with(secret, home)
                assert len(other_window.load(chat.id).messages) == len(chat.messages)
                history.delete(chat.id)
                assert files_with(secret, home) == []


def test_a_deletion_that_a_reader_holds_up_says_so_and_is_finished_later(home, monkeypatch):
    monkeypatch.setattr(history_module, "_PATIENCE_S", 0.05)
    with stored() as history, contextlib.closing(sqlite3.connect(history.path)) as reader:
        chat = saved_chat(history, "Hedgehog")
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM messages").fetchall()
        with pytest.raises(ResourceError, match="another program is reading"):
            history.delete(chat.id)
        assert history.load(chat.id) is None and files_with("Hedgehog", home)
        reader.rollback()
        with stored():
            assert files_with("Hedgehog", home) == []


@pytest.mark.anyio
async def test_old_branches_and_an_unsent_edit_go_with_their_chat(home):
    async with window(Scripted("Hedgehog one.", "Hedgehog two.")) as w:
        await w.say("Hedgehog?")
        await w.press("ctrl+r")
        await w.rests()
        await w.paste("Unrelated")
        await w.press("shift+tab", "up", "e", "!")
        await w.until(lambda: "Hedgehog?!" in str(w.session.history.drafts()))
        await delete_latest(w)
        assert files_with("Hedgehog", home) == []
        await w.press("escape", "up")
        assert w.draft == "Unrelated"
    assert files_with("Hedgehog", home) == [] and files_with("Unrelated", home)


@pytest.mark.anyio
async def test_the_up_key_forgets_a_deleted_chat():
    async with window(Scripted()) as w:
        await w.say("Hedgehog?")
        await w.press("up", "down")
        await delete_latest(w)
        await w.press("escape", "up")
        assert w.draft == ""


@pytest.mark.anyio
@pytest.mark.parametrize("first_words", ["", "Hedgehogs"])
async def test_a_reply_under_way_in_another_window_does_not_bring_it_back(home, first_words):
    backend = Scripted([first_words, more := asyncio.Event(), " are spiny."])
    async with window(backend) as w:
        await w.enter("Hedgehog?")
        await w.until(lambda: backend.is_writing)
        with stored() as other_window:
            other_window.delete(w.session.chat.id)
        more.set() if first_words else await w.press("escape")
        await w.sees("deleted in another window")
        await w.rests()
        assert "Hedgehog" not in w.text
    assert files_with("Hedgehog", home) == []


@pytest.mark.anyio
async def test_a_message_to_a_chat_that_has_gone_comes_back_unsent(home):
    backend = Scripted()
    async with window(backend) as w:
        await w.say("Hedgehog?")
        with stored() as other_window:
            other_window.delete(w.session.chat.id)
        await w.say("And badgers?")
        assert "deleted in another window" in w.text and w.draft == "And badgers?"
        await w.press("enter")
        await w.rests()
        assert backend.asked[1][0] == [("user", "And badgers?")]
    assert files_with("Hedgehog", home) == []


@pytest.mark.anyio
async def test_an_edit_that_is_open_in_another_window_is_not_saved_again(home):
    async with window(Scripted()) as w:
        await w.say("Hedgehog?")
        await w.press("shift+tab", "up", "e", "!")
        await w.until(lambda: w.session.history.drafts())
        with stored() as other_window:
            other_window.delete(w.session.chat.id)
        assert files_with("Hedgehog", home) == []
        await w.press("!")
    assert files_with("Hedgehog", home) == []
