"""`--url`, against a server on loopback that is not ours."""

import functools

import pytest

from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.tui.backends.finding import find_server
from localmla.tui.backends.remote import RemoteBackend
from localmla.tui.chats.chat import Chat, Message
from tests.app.window import LARGE, window
from tests.support.app_backend import Scripted
from tests.support.fake_server import Server, chunk

pytestmark = pytest.mark.anyio
END = chunk(finish_reason="stop")


async def test_a_server_answers_and_what_it_cannot_supply_is_hidden():
    too_long = (400, '{"error": {"message": "No room.", "code": "context_length_exceeded"}}')
    first = [chunk(reasoning_content="Hm."), chunk("Hello\u2028"), chunk("there \ud83d"), END]
    with Server(first, too_long, [chunk("Shorter."), END]) as server:
        server.key = "secret"
        async with window(RemoteBackend(server.url.removesuffix("/v1"), "secret"), LARGE) as w:
            await w.press("f2", "1", "escape")
            await w.say("Hi")
            assert "there ?" in w.text and "Reasoning" in w.text and "First token" in w.text
            assert not any(each in w.text for each in ("Top-k", "RAM", "experts", "Reused"))
            await w.enter("More")
            await w.sees("No room.")
            await w.press("ctrl+y")
            await w.sees("Shorter.")
    request = server.requests[0]
    assert (request["model"], request["temperature"]) == ("their-model", 0.2)
    assert not request.keys() & {"logprobs", "top_k", "seed", "prompt_cache_key"}
    assert [len(each["messages"]) for each in server.requests] == [1, 3, 1]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ([chunk("Half")], "broke off"),
        ([{"error": {"message": "On fire."}}], "On fire."),
        ([{"choices": [{"delta": {"content": 7}}]}], "does not answer as"),
        ((200, "<html>"), "does not answer as"),
        ((502, "<html>"), "answered 502"),
        ((404, '{"error": "No such model."}'), "No such model."),
        ((401, "{}"), "--api-key"),
    ],
)
async def test_a_failing_server_is_explained(reply, words):
    chat = Chat()
    chat.add(Message("assistant"))
    with Server(reply) as server:
        backend = RemoteBackend(f"{server.url}/chat/completions")
        await backend.load("their-model", Reporter())
        with pytest.raises(LocalmlaError, match=words):
            [update async for update in backend.reply(chat, {}, False)]
        await backend.close()


@pytest.mark.parametrize("key", ["ctrl+y", "escape"])
async def test_a_running_server_of_ours_is_offered(key):
    own = Scripted()
    with Server([chunk("Shared."), END], owner="localmla") as server:
        finder = functools.partial(find_server, server.server_port, None)
        async with window(own, waits=False, find_server=finder) as w:
            await w.sees("A server is running")
            await w.press(key)
            await w.until(lambda: w.session.profile)
            await w.say("Hello")
            if key == "escape":
                assert own.loads == ["tiny-moe"] and not server.requests
            else:
                assert not own.loads and "Shared." in w.text
                assert server.requests[0]["prompt_cache_key"].endswith(w.session.chat.id)


async def test_another_program_on_the_port_is_not_offered():
    with Server() as server:
        assert await find_server(server.server_port, None) is None


async def test_a_loaded_embedder_of_ours_is_not_taken_for_the_chat_model():
    with Server(owner="localmla") as server:
        server.cards.append({"id": "mini:embedder", "owned_by": "localmla", "max_model_len": 256})
        async with window(RemoteBackend(server.url)) as w:
            assert w.session.model == "their-model"
