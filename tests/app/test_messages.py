"""A reply is edited or continued, and a message is deleted."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.errors import ModelError
from localmla.tui.backends.remote import RemoteBackend
from localmla.tui.chats.chat import Chat, Message
from localmla.tui.chats.history import History
from tests.app.test_deletion import files_with
from tests.app.window import stored, window
from tests.support.app_backend import Scripted
from tests.support.fake_server import Server, chunk

pytestmark = pytest.mark.anyio


def contents(messages):
    return [each.content for each in messages]


async def delete_chosen(w):
    await w.press("d")
    await w.sees("for good?")
    await w.press("ctrl+y")
    await w.rests()


async def test_an_edited_reply_is_a_branch_that_the_model_goes_on_from():
    backend = Scripted("Red.", " green.")
    async with window(backend) as w:
        await w.say("A colour?")
        await w.press("z", "shift+tab", "e")
        await w.sees("Editing the reply")
        await w.press("ctrl+u")
        await w.say("Perhaps")
        assert "Edited by you" in w.text and "2/2" in w.text and w.draft == "z"
        assert len(backend.asked) == 1
        await w.click("continue")
        await w.sees("Perhaps green.")
        await w.rests()
    assert backend.asked[1][0] == [("user", "A colour?"), ("assistant", "Perhaps")]
    with stored() as history:
        chat = history.latest()
    assert contents(chat.messages.values()) == ["A colour?", "Red.", "Perhaps green."]
    assert [each.is_edited for each in chat.branch()] == [False, True]


async def test_a_reply_goes_on_in_place_unless_it_has_been_answered():
    failure = [ModelError("It has crashed.")]
    backend = Scripted(["One", asyncio.Event()], failure, " two", "", "Yes.", " three")
    async with window(backend) as w:
        await w.enter("Count.")
        await w.sees("One")
        await w.press("escape")
        await w.sees("Stopped")
        await w.press("shift+tab", "g")
        await w.sees("It has crashed.")
        assert "Stopped" in w.text and w.session.history.latest().branch()[-1].ending == "stopped"
        await w.press("g")
        await w.sees("One two")
        await w.rests()
        await w.press("g")
        await w.sees("nothing to add")
        await w.press("escape")
        await w.say("Done?")
        await w.press("shift+tab", "up", "up", "g")
        await w.sees("One two three")
        await w.rests()
        saved = contents(w.session.history.latest().messages.values())
    assert saved == ["Count.", "One two", "Done?", "Yes.", "One two three"]


async def test_a_reply_that_filled_the_context_goes_on_without_the_oldest_turns():
    five = "one two three four five"
    backend = Scripted(five, five, " six", context=20)
    async with window(backend) as w:
        await w.say(five)
        await w.say(five)
        await w.press("shift+tab", "g")
        await w.sees("The reply has filled the context.")
        await w.press("ctrl+y")
        await w.sees("five six")
    assert backend.asked[-1][0] == [("user", five), ("assistant", five)]


@pytest.mark.parametrize("owner", ["localmla", "someone"])
async def test_only_a_server_that_can_is_asked_to_continue(owner):
    end = chunk(finish_reason="length")
    with Server([chunk("One"), end], [chunk(" two"), end], owner=owner) as server:
        async with window(RemoteBackend(server.url)) as w:
            await w.say("Count.")
            await w.click("continue")
            await w.sees("One two" if owner == "localmla" else "is not known to continue")
    asked = [each.get("continue_final_message") for each in server.requests]
    assert asked == ([None, True] if owner == "localmla" else [None])


async def test_a_deleted_message_leaves_no_copy_and_the_rest_goes_on(home):
    backend = Scripted("Noted.", "Blue.", "Green.")
    async with window(backend) as w:
        await w.say("Hedgehog is my password")
        await w.say("A colour?")
        await w.press("shift+tab", "home", "d")
        await w.sees("Delete the message “Hedgehog")
        await w.press("escape")
        assert files_with("Hedgehog", home)
        await delete_chosen(w)
        assert "Hedgehog" not in w.text and files_with("Hedgehog", home) == []
        await w.press("end")
        await delete_chosen(w)
        await w.press("r")
        await w.sees("Green.")
        await w.rests()
        assert backend.asked[-1][0] == [("assistant", "Noted."), ("user", "A colour?")]
        for _ in range(3):
            await delete_chosen(w)
        assert "Ask anything" in w.text and w.session.history.search() == []


async def test_another_window_does_not_bring_a_deleted_message_back(home):
    backend = Scripted("Hedgehog.")
    async with window(backend) as w:
        await w.say("An animal?")
        with stored() as other:
            chat = other.latest()
            other.delete_message(chat, chat.branch()[-1])
            other.wipe()
        await w.say("A plant?")
        assert "Hedgehog" not in w.text
    assert backend.asked[-1][0] == [("user", "An animal?\n\nA plant?")]
    assert files_with("Hedgehog", home) == []


@settings(max_examples=25)
@given(st.lists(st.integers(0, 99), min_size=2, max_size=10), st.integers(0, 99))
def test_any_deletion_is_stored_as_it_is_shown(tmp_path_factory, parents, pick):
    history, chat = History(tmp_path_factory.getbasetemp() / "pruned.sqlite"), Chat()
    for number, parent in enumerate(parents):
        message = Message(
            "assistant", str(number), parent=[None, *chat.messages][parent % (number + 1)]
        )
        message.skipped = parent % (len(chat.path_to(message.parent)) + 1)
        chat.add(message)
    history.save(chat)
    gone = list(chat.messages.values())[pick % len(parents)]

    def seen():
        """By each message, the earlier ones that it was written with."""
        paths = {m.id: chat.path_to(m.parent)[m.skipped :] for m in chat.messages.values()}
        return {k: [m for m in path if m is not gone] for k, path in paths.items() if k != gone.id}

    before = seen()
    history.delete_message(chat, gone)
    loaded = history.load(chat.id)
    history.close()
    assert seen() == before and chat.leaf in chat.messages
    assert (loaded.leaf, loaded.title) == (chat.leaf, chat.title) and chat.title != gone.content
    shapes = ([(m.id, m.parent, m.skipped) for m in c.messages.values()] for c in (loaded, chat))
    assert next(shapes) == next(shapes)
