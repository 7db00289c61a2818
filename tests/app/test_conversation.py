"""Writing, reading, branching and failing, by keys and the mouse."""

import asyncio

import pytest

from localmla.chat.updates import Reasoning
from localmla.errors import ModelError
from tests.app.window import stored, window
from tests.support.app_backend import Scripted

pytestmark = pytest.mark.anyio


async def test_a_reply_streams_as_markdown_and_can_be_copied():
    gate = asyncio.Event()
    opening, code = "Use **this**:\n\n```python\n", "def f():\n\treturn 1"
    backend = Scripted([Reasoning("Let me see."), opening + code, gate, "\n```\nDone."])
    async with window(backend) as w:
        await w.enter("How?")
        await w.sees("return 1")
        assert "Use this:" in w.text and w.style_of("this").bold and "Done." not in w.text
        assert w.style_of("def").color != w.style_of("f()").color
        gate.set()
        await w.rests()
        assert "Let me see." not in w.text
        await w.press("shift+tab", "space", "1")
        assert "Let me see." in w.text and w.app.clipboard == code
        await w.press("up", "c")
        assert w.app.clipboard == "How?"
        await w.press("ctrl+g")
        assert w.app.clipboard == f"{opening}{code}\n```\nDone."
        await w.click("copy 1")
        await w.click("Reasoning")
        assert w.app.clipboard == code and "Let me see." not in w.text


async def test_the_composer_takes_lines_pastes_and_earlier_messages():
    backend = Scripted()
    async with window(backend) as w:
        await w.press("enter", "a", "ctrl+j", "b")
        await w.say("\r\nc\rd")
        assert backend.asked == [([("user", "a\nb\nc\nd")], {})] and w.draft == ""
        await w.paste("x" * 200_001)
        assert w.draft == ""
        await w.say("second")
        await w.press("x", "up")
        assert w.draft == "second"
        await w.press("up")
        assert w.draft == "a\nb\nc\nd"
        await w.press("down", "down")
        assert w.draft == "x"


async def test_keys_in_a_burst_keep_their_order_and_close_one_dialog():
    backend = Scripted()
    async with window(backend) as w:
        await w.press("ctrl+s")
        await w.rattle("x", "enter", "enter")
        await w.sees("system prompt")
        await w.rattle("a", "ctrl+j", "b", "enter", "c")
        await w.sees("Fine.")
        assert backend.asked[0][0] == [("system", "x"), ("user", "a\nb")] and w.draft == "c"
        await w.rattle("f2", "right")
        await w.until(lambda: w.session.chosen)
        assert w.style_of("Temperature").reverse
        await w.press("escape")
        assert not w.style_of("Temperature").reverse
        await w.rattle("shift+tab", "c")
        await w.until(lambda: w.app.clipboard == "Fine.")
        assert w.draft == "c"


async def test_escape_stops_a_reply_or_takes_back_one_that_has_not_begun():
    backend = Scripted(["Half a", asyncio.Event()], [asyncio.Event()])
    async with window(backend) as w:
        await w.enter("First")
        await w.sees("Half a")
        await w.enter("Second")  # too early
        assert w.draft == "Second" and len(backend.asked) == 1
        await w.press("escape")
        await w.sees("Stopped")
        assert not backend.is_writing
        await w.press("enter")
        await w.sees("Reading the prompt")
        assert "50%" in w.text
        await w.press("escape")
        await w.until(lambda: w.draft == "Second")
    with stored() as history:
        assert [each.content for each in history.latest().messages.values()] == ["First", "Half a"]


async def test_regenerating_and_editing_keep_the_old_branches():
    backend = Scripted("Red.", "Blue.", "Why not.", "Seven.")
    async with window(backend) as w:
        await w.say("A colour?")
        await w.press("ctrl+r")
        await w.rests()
        assert "Blue." in w.text and "2/2" in w.text and "Red." not in w.text
        await w.say("Why?")
        await w.press("z", "shift+tab", "home", "e")
        await w.until(lambda: w.draft == "A colour?")
        await w.press("ctrl+u")
        await w.say("A number?")
        assert backend.asked[-1][0] == [("user", "A number?")] and w.draft == "z"
        assert "Seven." in w.text and "Why not." not in w.text
        await w.press("shift+tab", "home", "left")
        await w.sees("Why not.")
        await w.click("◂")
        await w.sees("Red.")
        await w.press("e", "escape")
        await w.until(lambda: w.draft == "z")
    with stored() as history:
        chat = history.latest()
        assert len(chat.messages) == 7 and chat.branch()[-1].content == "Red."


async def test_a_system_prompt_and_a_file_go_with_the_message(tmp_path):
    (tmp_path / "notes.md").write_bytes(b"\xef\xbb\xbfone\r\n```\r\ntwo\r\n")
    backend = Scripted()
    async with window(backend) as w:
        await w.press("ctrl+s")
        await w.enter("Be brief.")
        await w.press("ctrl+f")
        await w.enter(f"{tmp_path}/not")
        await w.sees("Name a text file")
        await w.press("right", "enter")  # completes the name
        await w.sees("+ notes.md")
        await w.press("backspace")
        await w.loses("+ notes.md")
        await w.press("ctrl+f")
        await w.enter(f"'{tmp_path}/notes.md'")
        await w.say("Sum up.")
        assert "+ notes.md · 3 lines" in w.text and "system prompt" in w.lines[0]
        await w.press("ctrl+s")
        await w.enter(" Be kind.")
    with stored() as history:
        assert history.latest().system == "Be brief. Be kind."
    question = "notes.md:\n````\none\n```\ntwo\n````\n\nSum up."
    assert backend.asked[0][0] == [("system", "Be brief."), ("user", question)]


async def test_new_tokens_leave_a_reader_where_they_are():
    gate, last = asyncio.Event(), asyncio.Event()
    lines = [f"Line {n}.\n\n" for n in range(80)]
    async with window(Scripted([*lines[:40], gate, *lines[40:], last])) as w:
        await w.enter("Count.")
        await w.sees("Line 39.")
        await w.press("pageup")
        before = [line[:70].strip() for line in w.lines[:18]]
        assert "Line 39." not in w.text
        gate.set()
        last.set()
        await w.rests()
        assert [line[:70].strip() for line in w.lines[:18]] == before
        await w.press("ctrl+end")
        assert "Line 79." in w.text


async def test_text_is_never_read_as_markup_or_escape_codes():
    odd = "[/etc/hosts] [bold <b>x</b> \x1b[31mred &#27;[2J [@click=app.quit]q[/]"
    shown = r"[/etc/hosts] [bold <b>x</b> \x1b[31mred"
    async with window(Scripted(odd, [ModelError(odd)])) as w:
        await w.say(odd)
        assert w.text.count(shown) == 3  # the title, the question and the reply
        await w.say("More")
        assert w.text.count(shown) == 4
        for key in ("ctrl+t", "ctrl+o", "ctrl+d"):
            await w.press(key)
            await w.sees("[/etc/hosts] [bold")
            await w.pilot.pause()
            assert "\x1b" not in w.text


async def test_an_error_is_shown_the_draft_survives_and_a_dead_model_loads_again():
    backend = Scripted([ModelError("It has crashed.")], ["So far", ModelError("Out of memory.")])
    async with window(backend) as w:
        await w.say("My long question")
        assert "It has crashed." in w.text and w.draft == "My long question"
        with stored() as history:
            assert history.search() == []
        backend.alive = False
        await w.say("?")
        assert len(backend.loads) == 2 and "It has crashed." not in w.text
        assert all(each in w.text for each in ("So far", "Cut short by an error", "Out of memory."))


async def test_a_full_context_is_never_cut_silently():
    five = "one two three four five"
    backend = Scripted(five, five, five, five, context=20)
    async with window(backend) as w:
        await w.say(five)
        await w.say(five)
        assert "Cut short: the context is full" in w.text
        await w.enter("and more")
        await w.sees("That is 22 tokens, and the context holds 20.")
        await w.press("escape")
        await w.rests()
        assert w.draft == "and more" and len(backend.asked) == 2
        await w.press("enter")
        await w.sees("without the oldest turns?")
        await w.press("tab", "enter")
        await w.rests()
        assert backend.asked[-1][0] == [("user", five), ("assistant", five), ("user", "and more")]
        assert "no longer sees the 2 messages above" in w.text
        await w.say("again")
        assert len(backend.asked[-1][0]) == 5
        await w.enter(f"{five} " * 5)
        await w.sees("without the oldest turns?")
        await w.click("Go on")
        await w.sees("The message is too long.")
        assert w.draft.startswith(five)
