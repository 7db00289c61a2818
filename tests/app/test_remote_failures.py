"""Every request to a server ends, and says why. Nothing here leaves the loopback."""

import contextlib
import socket
import threading

import pytest

from localmla.errors import LocalmlaError
from localmla.reporting import Reporter
from localmla.tui.backends import remote
from localmla.tui.backends.remote import RemoteBackend
from localmla.tui.chats.chat import Chat, Message
from tests.app.window import window
from tests.support.fake_server import Server, chunk

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield unheard.getsockname()[1]


async def failure_of(url):
    chat = Chat()
    chat.add(Message("assistant"))
    with pytest.raises(LocalmlaError) as caught:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((backend := RemoteBackend(url)).close)
            await backend.load("their-model", Reporter())
            [update async for update in backend.reply(chat, {}, False)]
    return str(caught.value)


async def test_a_reply_that_stalls_gets_a_notice_and_then_ends_with_its_words_kept(monkeypatch):
    monkeypatch.setattr(remote, "_NOTICE_S", 0.05)
    monkeypatch.setattr(remote, "_SILENCE_S", 1.5)
    released = threading.Event()

    def stalling():
        yield chunk("Half a")
        released.wait(60)

    with Server(stalling()) as server:
        async with window(RemoteBackend(server.url), (120, 24), notifications=True) as w:
            await w.enter("Hi")
            await w.sees("Still waiting for")
            await w.sees("timed out after 1.5 s")
            assert "Half a" in w.text
        released.set()


async def test_a_server_that_accepts_and_never_answers(monkeypatch):
    monkeypatch.setattr(remote, "_ANSWER_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "timed out after 0.1 s" in await failure_of(f"127.0.0.1:{mute.getsockname()[1]}")


async def test_a_port_that_nobody_listens_on(closed_port):
    assert "the connection is refused" in await failure_of(f"127.0.0.1:{closed_port}")


async def test_https_to_a_server_that_has_none():
    with Server() as server:
        assert "Try http://" in await failure_of(server.url.replace("http", "https"))


async def test_a_host_that_does_not_exist(monkeypatch):
    def no_such_host(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)
    assert "name cannot be looked up" in await failure_of("models.invalid")


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        *((each, "the proxy in ALL_PROXY is running") for each in ("http", "socks", "socks5")),
        ("gopher", "ALL_PROXY names no proxy"),
    ],
)
async def test_a_proxy_that_fails_is_named(scheme, words, closed_port, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:secret@127.0.0.1:{closed_port}")
    message = await failure_of("models.invalid")
    assert words in message and "secret" not in message


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((503, "<html>"), "503 (Service Unavailable). Try again later."),
        ((429, '{"error": "Slow down."}', {"Retry-After": "280"}), "down. Try again in 280 s."),
        ((308, "", {"Location": "/v2"}), "redirects to /v2."),
        ((404, "[]"), "most end in /v1"),
        ((200, "data: {", {"Content-Type": "text/event-stream", "Content-Length": "99"}), "broke"),
    ],
)
async def test_an_answer_that_is_no_reply(reply, words):
    with Server(reply) as server:
        assert words in await failure_of(server.url)


async def test_a_reply_that_was_cut_for_looping_says_so():
    end = {"choices": [{"delta": {}, "finish_reason": "length", "looped": True}]}
    with Server([chunk("Glad, glad"), end]) as server:
        async with window(RemoteBackend(server.url)) as w:
            await w.say("Synonyms?")
            assert "it kept repeating itself" in w.text
