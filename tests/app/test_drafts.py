"""Nothing that was typed is lost."""

import asyncio

import pytest

from localmla.errors import ModelError
from localmla.tui.chats.attachments import Attachment
from localmla.tui.chats.chat import Draft
from localmla.tui.chats.drafts import Drafts
from tests.app.window import stored, window
from tests.support.app_backend import Scripted

pytestmark = pytest.mark.anyio


async def test_a_kill_would_lose_at_most_a_second():
    """The sleep and the saves are timers of one loop, which keeps their order under any load."""
    gate = asyncio.Event()
    async with window(Scripted(["One", gate, " two", asyncio.Event()])) as w:
        await w.enter("Count.")
        for reply, draft in ("One", "a"), ("One two", "aa"):
            await w.sees(reply)
            await w.press("a")
            await asyncio.sleep(1)
            with stored() as other:
                assert other.latest().branch()[-1].content == reply
                assert list(other.drafts().values()) == [Draft(draft)]
            gate.set()


async def test_escape_after_a_failed_edit_keeps_the_words():
    async with window(Scripted("Red.", [ModelError("It has crashed.")])) as w:
        await w.say("A colour?")
        await w.press("z", "shift+tab", "up", "e")
        await w.say(" Or two?")
        await w.press("escape")
        assert "It has crashed." not in w.text and "Editing" in w.text
        await w.press("escape")
        assert "Editing" not in w.text and w.draft == "A colour? Or two?\n\nz"


async def test_a_draft_that_is_out_of_view_outlives_a_send_and_a_quit():
    backend = Scripted()
    async with window(backend) as w:
        await w.say("Old")
        await w.press("x", "up", "enter")
        await w.rests()
        assert backend.asked[-1][0][-1] == ("user", "Old") and w.draft == "x"
        await w.press("up", "ctrl+q")
    async with window(backend) as w:
        assert w.draft == "x"
        await w.say("y")
    with stored() as history:
        assert history.drafts() == {}


async def test_a_window_takes_the_drafts_of_those_that_have_gone():
    with stored() as history:
        windows = {text: Drafts(history) for text in ("First", "Still open", "Second")}
        for text, drafts in windows.items():
            drafts.keep(Draft(text, (Attachment(f"{text}.txt", "Words"),)))
        windows["First"].close()
        windows["Second"].close()
        async with window(Scripted()) as w:
            assert w.draft == "First\n\nSecond" and "+ First.txt  + Second.txt" in w.text
        assert [each.text for each in history.drafts().values()] == ["Still open", w.draft]
        windows["Still open"].close()
