"""The real thing: the command on a terminal, a pull's process and a worker's."""

import re
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from localmla.engine.cache.disk.store import Store
from localmla.engine.options import Options
from localmla.store.catalogue import Listing
from localmla.tui.backends import local
from localmla.tui.chats.chat import Chat, Draft, Message
from localmla.worker import Worker
from tests.app.window import LARGE, stored, window
from tests.support import holding
from tests.support.cli import localmla_here
from tests.support.fake_server import Server, chunk
from tests.support.hub import REPOSITORY, Hub
from tests.support.terminal import Terminal


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ((), "localmla run"),
        (("granite-moe",), "Did you mean granite-moe-1b?"),
        (("--url", "ftp://127.0.0.1"), "Write it like"),
        (("--url", "127.0.0.1", "--vram", "8g"), "the server decides"),
        (("--speculate", "always"), "lookup"),
    ],
)
def test_refusals(arguments, advice):
    assert advice in localmla_here("chat", *arguments).refusal()


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


def test_what_was_saved_outlives_a_kill_and_no_color_sends_none():
    """How soon it is saved is checked in test_drafts.py."""
    killed = threading.Event()

    def stalling():
        yield chunk("Precious \x1b]0;title\x07words")
        killed.wait()

    with Server(stalling()) as server:
        with Terminal("--url", server.url) as first, stored() as history:
            first.wait_for("their-model")
            first.type("Hello\r")
            first.wait_for("Precious")
            first.type("unsent")
            wait_until(lambda: history.latest().branch()[-1].content)
            wait_until(lambda: Draft("unsent") in history.drafts().values())
        killed.set()
        with Terminal("--url", server.url, "--continue", NO_COLOR="1") as second:
            second.wait_for(r"Precious \x1b]0;title\x07words")
            second.wait_for("unsent")
            second.type(" thoughts")
            second.wait_for("thoughts")
            second.process.send_signal(signal.SIGHUP)
            assert second.process.wait(30) == -signal.SIGHUP
    with stored() as history:
        assert [draft.text for draft in history.drafts().values()] == ["unsent thoughts"]
    coloured, plain = (b"".join(data for _, data in each.output) for each in (first, second))
    colour = re.compile(rb"\x1b\[[\d;]*[34]8;[\d;]+m")
    assert colour.search(coloured) and not colour.search(plain)
    assert b"\x1b]0;title" not in coloured + plain


def test_the_window_imports_no_torch_and_takes_its_model_with_it(tiny_original):
    """That is the model of the chat that it goes on with, and it is a folder."""
    chat = Chat()
    for message in Message("user", "Hello"), Message("assistant", model=str(tiny_original)):
        message.parent = chat.leaf
        chat.add(message)
    with stored() as history:
        history.save(chat)
    with Terminal("--continue", "--device", "cpu", "--threads", 1) as terminal:
        terminal.wait_for(" experts")
        [worker] = psutil.Process(terminal.process.pid).children()
        maps = [Path(f"/proc/{each.pid}/maps").read_text() for each in (terminal.process, worker)]
        assert ["libtorch" in each for each in maps] == [False, True]
        terminal.process.terminate()
        assert terminal.process.wait(30) == 0 and not worker.is_running()


def test_run_with_no_prompt_opens_the_chat_with_its_flags(tiny_original):
    flags = "--max-tokens", 3, "--temperature", 0.25, "--seed", -1, "--system", "Be brief."
    with Terminal(tiny_original, *flags, "--threads", 1, name="run") as terminal:
        terminal.wait_for("0.25")
        terminal.type("Hello\r")
        terminal.wait_for("Cut at the reply length")
        assert terminal.quit() == 0
    with stored() as history:
        chat = history.latest()
        assert history.knobs(chat.branch()[-1].model) == {}
    assert chat.system == "Be brief."
    assert chat.branch()[-1].details["knobs"] == {"temperature": 0.25, "max_tokens": 3}


@pytest.mark.anyio
async def test_a_first_run_pulls_chats_retunes_and_deletes(tiny_original, tmp_path, monkeypatch):
    listing = Listing(REPOSITORY, REPOSITORY, "Tiny", 0.001, 0.001)
    monkeypatch.setattr(local, "catalogue", lambda: {REPOSITORY: listing})
    monkeypatch.setattr(Worker, "command", holding.COMMAND)
    backend = local.LocalBackend(Options("cpu", 1, speculate="off"))  # a token at a time
    seen = threading.Event()
    with Hub(tiny_original, tmp_path / "cache") as hub:
        hub.watch = lambda name, position: not seen.wait(60)
        for name, value in hub.variables.items():
            monkeypatch.setenv(name, value)
        async with window(backend, LARGE, waits=False) as w:
            await w.sees(f"★ {REPOSITORY}")
            await w.press("enter")
            await w.sees("Downloading")
            seen.set()
            await w.until(lambda: not w.session.is_loading, timeout_s=180)
            assert w.session.profile, w.text
            await w.press("f2", "up", "right", "escape")  # the shortest reply
            await w.say("Hello")
            first = w.session.chat.branch()[-1]
            assert (first.ending, len(first.scores), len(first.scores[0].top)) == ("length", 16, 5)
            assert "experts" in w.text and "RAM" in w.text and "Thinking" not in w.text

            w.session.choose({"frequency_penalty": -2})  # it will say one token for ever
            await w.press("f2", "ctrl+r")
            await w.until(lambda: w.session.turn)
            second = w.session.turn.reply
            await w.until(lambda: len(second.scores) == holding.HELD_AT_TOKENS)
            assert w.session.turn and second.ending is None
            await w.press("right")  # a length of 16, which is past
            await w.rests()
            assert (second.ending, len(second.scores)) == ("length", holding.HELD_AT_TOKENS + 1)
            assert w.session.meter.reused_tokens > 0

            await w.press("escape")
            await w.say("Long enough to be kept on disk. " * 20)
            await w.until(lambda: Store().usage().tokens)
            await w.press("ctrl+o")
            await w.sees("1 chat")
            await w.press("ctrl+d")
            await w.sees("for good?")
            await w.press("ctrl+y")
            await w.sees("0 chats")
            assert not Store().usage().tokens
