"""What a newcomer tries, and the ways out when something fails."""

import asyncio
import functools

import pytest

from localmla.errors import ModelError
from localmla.tui.backends.backend import Offer
from localmla.tui.backends.finding import find_server
from localmla.tui.backends.remote import RemoteBackend
from tests.app.window import stored, window
from tests.support.app_backend import Scripted
from tests.support.fake_server import Server

pytestmark = pytest.mark.anyio


class Downloading(Scripted):
    """It gets a quarter of the way, and fails once the hub answers."""

    def __init__(self):
        super().__init__()
        self.models = [Offer("huge", size_bytes=10**10, download_bytes=6 * 10**10)]

    async def fetch(self, name, reporter, agrees):
        with reporter.task("Downloading", 6e10) as advance, reporter.task("Quantizing", 8):
            advance(1.5e10)
            await self.hub_answers.wait()
        raise ModelError(f"The download of {name} broke off.")


@pytest.mark.parametrize("waiting", ["", "Hello"])
async def test_a_download_shows_what_is_left_and_a_failed_one_leaves_no_model(waiting):
    backend = Downloading()
    async with window(backend, waits=False) as w:
        await w.sees("Choose a model")
        await w.press("enter")
        await w.sees("25% · 15.0 GB of 60.0 GB")
        w.session.activity.tasks[0].began_s -= 230
        await w.sees("12 min left  Quantizing")
        await w.enter(waiting)
        backend.hub_answers.set()
        await w.rests()
        assert "of huge broke off" in w.text and "No model" in w.lines[0] and w.draft == waiting
        await w.enter("Hello")
        await w.sees("Choose a model")


async def test_home_and_end_move_in_the_list_of_models():
    backend = Scripted()
    backend.models += [Offer(name, f"About {name}", 10**9) for name in ("middle", "last")]
    async with window(backend, model="middle") as w:
        await w.press("ctrl+l")
        await w.sees("About middle")
        await w.press("end")
        await w.sees("About last")
        await w.press("home")
        await w.sees("For tests")


async def test_the_own_model_is_offered_when_a_found_server_stops():
    own = Scripted()
    with Server(owner="localmla") as server:
        finder = functools.partial(find_server, server.server_port, None)
        async with window(own, waits=False, find_server=finder) as w:
            await w.sees("A server is running")
            await w.press("ctrl+y")
            await w.until(lambda: w.session.profile)
            await w.rests()
            server.__exit__()
            await w.press("ctrl+l")
            await w.sees("Load my own")
            await w.press("escape")
            await w.enter("Hello")
            await w.sees("Load my own")
            await w.press("ctrl+y")
            await w.rests()
            assert "tiny-moe" in w.lines[0] and server.url not in w.text and w.draft == "Hello"
            await w.press("enter")
            await w.sees("Fine.")


async def test_a_server_that_was_named_is_not_given_up():
    with Server() as server:
        async with window(RemoteBackend(server.url)) as w:
            server.__exit__()
            await w.press("ctrl+l")
            await w.rests()
            assert "No answer from" in w.text and "Load my own" not in w.text


async def test_a_few_words_with_a_slash_are_commands_and_the_rest_are_messages():
    backend = Scripted()
    async with window(backend) as w:
        for word in "/help", "/? ":
            await w.enter(word)
            await w.sees("Messages that you have sent")
            await w.press("escape")
        await w.say("/help me")
        await w.say("/clear")
        assert "Ask anything" in w.text and not w.draft
    assert [messages for messages, _ in backend.asked] == [[("user", "/help me")]]


@pytest.mark.parametrize("word", ["/bye", "/exit", "/quit"])
async def test_a_word_quits_in_mid_reply_and_is_not_kept(word):
    async with window(Scripted(["Writing", asyncio.Event()])) as w:
        await w.enter("Go")
        await w.sees("Writing")
        await w.enter(word)
        await w.until(lambda: w.app.return_code == 0)
    with stored() as history:
        assert not history.drafts() and history.latest().branch()[-1].ending == "stopped"


async def test_tab_completes_a_file_and_a_command_leaves_it_attached(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("Hello")
    monkeypatch.chdir(tmp_path)
    async with window(Scripted()) as w:
        await w.press("ctrl+f")
        await w.rattle(*"READ", "tab", "enter")
        await w.sees("+ README.md")
        await w.say("/clear")
        assert "+ README.md" in w.text and not w.session.chat.messages


async def test_habits_from_ollama_get_a_hint_and_stay_in_the_box():
    backend = Scripted()
    hints = {"/set system Be brief.": "Ctrl+S sets", "/load x": "Ctrl+L lists", '"""': "new line"}
    async with window(backend) as w:
        for text, hint in hints.items():
            await w.enter(text)
            await w.sees(hint)
            assert w.draft == text and not backend.asked
            await w.press("ctrl+u")
        for text in " /set x", "/setup.py fails":
            await w.say(text)
    assert [messages[-1][1] for messages, _ in backend.asked] == [" /set x", "/setup.py fails"]
