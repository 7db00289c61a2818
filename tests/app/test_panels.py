"""Knobs, figures, the expert map and the chances of tokens."""

import asyncio

import pytest

from localmla.tui.backends.backend import Offer
from localmla.tui.chats.knobs import PRESETS, effort_of
from localmla.tui.drawing.look import DARK
from tests.app.window import LARGE, stored, window
from tests.support.app_backend import Scripted

pytestmark = pytest.mark.anyio


async def test_knobs_turn_in_mid_reply_by_keys_and_the_mouse():
    backend = Scripted(["Writing", asyncio.Event()])
    async with window(backend) as w:
        await w.enter("Go")
        await w.sees("Writing")
        await w.press("f2", "right", "down", "down", "left")
        assert backend.retuned == [{"temperature": 0.65}, {"temperature": 0.65, "top_k": 10}]
        await w.press("enter")
        await w.enter("1.5")
        await w.sees("Top-k takes a whole number")
        await w.press("ctrl+u")
        await w.enter("7")
        await w.click("Temperature", right=24)  # the far end of its slider
        await w.click("Thinking", right=13)
        assert backend.retuned[-1] == {"temperature": 2, "top_k": 7, "thinking": 0}
        await w.click("Precise")
        assert backend.retuned[-1] == {**PRESETS["Precise"], "thinking": 0}
        await w.press("backspace")
        assert backend.retuned[-1] == PRESETS["Precise"]
        await w.press("down", "right", "right")
        assert effort_of(backend.retuned[-1]) == "medium" and "medium" in w.text
        await w.press("0")
        assert backend.retuned[-1] == {} and "0.60" in w.text
        await w.press("escape", "x")
        assert backend.is_writing and w.draft == "x"
        await w.press("escape")
        await w.sees("Stopped")


async def test_models_are_switched_and_each_keeps_its_knobs():
    backend = Scripted()
    backend.models.append(Offer("other", size_bytes=10**9))
    async with window(backend, model="tiny-moe") as w:
        await w.press("f2", "3", "f2", "ctrl+l")
        await w.sees("Choose a model")
        await w.press("down", "enter")
        await w.rests()
        await w.say("Hello")
        assert backend.asked[-1][1] == {} and "other" in w.lines[0]
    async with window(backend) as w:
        assert w.session.model == "other"
    async with window(backend, model="tiny-moe") as w:
        assert w.session.chosen == PRESETS["Creative"]


async def test_typing_agrees_to_no_download_and_declining_keeps_the_model():
    backend = Scripted()
    backend.models.append(Offer("huge", size_bytes=10**11, download_bytes=10**11))
    async with window(backend) as w:
        await w.press("ctrl+l")
        await w.sees("Choose a model")
        await w.press("down", "enter", "w")
        backend.hub_answers.set()
        await w.sees("huge is large.")
        await w.press("h", "y", "y", "backspace", "enter")
        assert "huge is large." in w.text and w.draft == "why"
        await w.press("escape")
        await w.sees("Nothing was downloaded.")
        await w.say("?")
        assert backend.loads == ["tiny-moe"] and "Fine." in w.text and "tiny-moe" in w.lines[0]

        await w.press("ctrl+l")
        await w.sees("Choose a model")
        await w.press("down", "enter")
        await w.sees("huge is large.")
        await w.press("ctrl+y")
        await w.until(lambda: backend.loads == ["tiny-moe", "huge"])


async def test_a_quit_is_not_held_up_by_a_question():
    backend = Scripted()
    backend.hub_answers.set()
    async with window(backend, waits=False, model="huge") as w:
        await w.sees("huge is large.")
        await w.press("x", "ctrl+q")
    with stored() as history:
        assert [draft.text for draft in history.drafts().values()] == ["x"] and not backend.loads


async def test_the_window_works_while_the_model_loads():
    backend, gate = Scripted("At last."), asyncio.Event()
    backend.load_steps = [gate]
    async with window(backend, waits=False) as w:
        await w.sees("25%")
        await w.enter("Hello")
        await w.sees("You")
        assert not backend.asked
        gate.set()
        await w.sees("At last.")


async def test_figures_and_experts_follow_a_running_reply():
    async with window(Scripted(["word " * 30, asyncio.Event()]), LARGE) as w:
        x, y = w.where("24 layers")
        corner, far = (x - 1, y + 2), (x + 28, y + 2)
        cold = w.app.screen.get_style_at(*corner).color
        await w.enter("one two three four")
        await w.sees("50% hits")
        assert all(each in w.text for each in ("50.0 tok/s", "35/4.1k", "2 of 4", "0.02 s"))
        vram, ram = (w.app.screen.get_style_at(*at).color for at in (corner, far))
        assert vram.triplet.green > max(vram.triplet.red, cold.triplet.green)
        assert ram.triplet.red > ram.triplet.green


async def test_draft_tokens_are_shown_for_a_reply_that_had_some():
    backend = Scripted()
    async with window(backend) as w:
        await w.press("f3")
        await w.say("Hello")
        assert "Drafts" not in w.text
        backend.drafts = 6, 8
        await w.say("Again")
        await w.sees("Drafts       75% of 8 kept")
        await w.sees("RAM          3.0 GiB")


@pytest.mark.parametrize("shape", [(58, 256), None])
async def test_the_map_fits_a_small_screen_and_a_dense_model_has_none(shape):
    async with window(Scripted(shape=shape)) as w:
        await w.press("f3")
        await w.say("Hello")
        assert "Decode" in w.text
        assert ("256 experts" in w.text and "hits" in w.text) if shape else "▀" not in w.text


async def test_a_tiny_window_breaks_nothing():
    async with window(Scripted("Aa bb")) as w:
        await w.say("Hello")
        await w.press("f2", "ctrl+t")
        await w.pilot.resize_terminal(20, 6)
        await w.pilot.resize_terminal(*LARGE)
        await w.sees("Aa bb")


async def test_tokens_are_coloured_and_show_their_alternatives():
    async with window(Scripted("Aa bb cc dd ee")) as w:
        await w.say("Hello")
        plain = w.style_of("ee").bgcolor
        await w.press("ctrl+t")
        assert w.style_of("Aa").bgcolor == plain
        await w.click("dd ee", right=3)
        await w.sees("' ee' 40%  ' other'")
        await w.press("shift+tab", "comma", "comma")
        await w.sees("' cc' 70%")
        x, y = w.where("dd ee")
        assert f"on {w.app.screen.get_style_at(x + 3, y).bgcolor.name}" == DARK.doubts[2]
        await w.press("ctrl+n")
        await w.sees("Ask anything")
        assert "' cc' 70%" not in w.text


async def test_the_palette_changes_the_theme_for_good():
    async with window(Scripted()) as w:
        dark = w.style_of("Ask anything").bgcolor
        await w.command("Light theme")
        await w.until(lambda: "Ask anything" in w.text and w.style_of("Ask").bgcolor != dark)
    async with window(Scripted()) as w:
        assert w.app.theme == "light"


async def test_without_colour_the_map_and_the_tokens_still_tell(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    async with window(Scripted("Aa bb cc dd zz")) as w:
        await w.press("f3", "ctrl+t")
        await w.say("Hello")
        assert "█ VRAM" in w.text and "# RAM" in w.text and "▀" not in w.text
        assert w.style_of("zz").underline and not w.style_of("Aa").underline
        await w.press("ctrl+l")
        await w.sees("installed")
        assert w.style_of("installed").reverse
        await w.press("escape", "ctrl+o")
        await w.sees("2 messages")
        assert w.style_of("2 messages").underline
