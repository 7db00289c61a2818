"""Codex and opencode themselves, against the real port, worker and engine.

A script supplies what the tiny model writes. The tests run only on request:

    npm install --global @openai/codex opencode-ai
    LOCALMLA_TEST_AGENTS=1 scripts/test tests/e2e
"""

import functools
import os
import re
import shutil
import struct
import zlib

import pytest

from tests.e2e.agents import Codex, Opencode
from tests.server.support import calling, serving_tiny
from tests.support.scripted import ScriptedWorker

pytestmark = [
    pytest.mark.xdist_group("agents"),
    pytest.mark.skipif(
        not os.environ.get("LOCALMLA_TEST_AGENTS"), reason="set LOCALMLA_TEST_AGENTS=1 to run"
    ),
]
CONTEXT = 28_000  # the tiny model has a token for each byte, and the agents' tools take 22,000
NOTE = "[An image was here"
AGENTS = {
    "codex": Codex,
    "opencode-chat": Opencode,
    "opencode-responses": functools.partial(Opencode, package="@ai-sdk/openai"),
    "opencode-messages": functools.partial(Opencode, package="@ai-sdk/anthropic"),
}


@pytest.fixture(scope="module")
def port(tiny_original, tmp_path_factory):
    with serving_tiny(tiny_original, tmp_path_factory.mktemp("served"), CONTEXT) as port:
        yield port


@pytest.fixture(scope="module", params=AGENTS)
def make_agent(request):
    if not shutil.which(program := request.param.partition("-")[0]):
        pytest.skip(f"`{program}` is not on the PATH")
    return AGENTS[request.param]


@pytest.fixture
def agent(make_agent, port, tmp_path_factory):
    """Its folder is named in the prompt. With the same one each time, the prefix is reused."""
    (folder := tmp_path_factory.getbasetemp() / "agent").mkdir()
    (folder / "dot.png").write_bytes(red_dot())
    yield make_agent(port.url, folder)
    shutil.rmtree(folder)


@pytest.fixture
def model_says(monkeypatch):
    """Takes the model's next replies, and returns the list in which its requests will be."""

    def says(*replies):
        requests = []

        def script(request):
            requests.append(request)
            return replies[min(len(requests), len(replies)) - 1]

        monkeypatch.setattr(ScriptedWorker, "script", script)
        return requests

    return says


def red_dot():
    def chunk(kind, data):
        checksum = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + checksum

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"\0\xff\0\0"))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def text_of(messages):
    return "\n".join(message.content for message in messages)


def test_a_conversation_goes_on_after_a_tool_has_returned_an_image(agent, model_says):
    tool, parameter = agent.image_tool
    requests = model_says(
        calling(tool, {parameter: str(agent.folder / "dot.png")}), "I see no image."
    )
    assert agent.say("Look at dot.png.") == "I see no image."
    first, second = requests
    said, result, *rest = second.messages[len(first.messages) :]
    assert (said.calls[0].name, result.call_id) == (tool, said.calls[0].id)
    assert NOTE in text_of([result, *rest])

    requests = model_says("Still here.")
    assert agent.say("Are you there?") == "Still here."
    assert NOTE in text_of(requests[0].messages) and "I see no image." in text_of(
        requests[0].messages
    )


def test_a_conversation_goes_on_after_the_users_image_was_refused(agent, model_says):
    requests = model_says("Fine.")
    assert "reads only text" in agent.say("What is this?", agent.folder / "dot.png")
    assert agent.say("Never mind.") == "Fine."
    [request] = requests
    assert NOTE in request.messages[-1].content and "Never mind." in request.messages[-1].content


def test_a_conversation_that_outgrows_the_context_is_compacted(agent, model_says, port):
    """Neither program is told the context, so only the server's answer can make it compact."""
    long_answer = " ".join(map(str, range(1000, 1600)))
    model_says(long_answer)
    before = port.metrics().get(read := 'tokens_total{kind="prompt"}', 0)
    assert agent.say("Count.") == long_answer
    room = CONTEXT - int(port.metrics()[read] - before) - len(long_answer)

    requests = model_says("The user had me count.")
    assert agent.say("Go on." + "." * (room + 100)) == "The user had me count."
    overlong, *_, compacted = (text_of(request.messages) for request in requests)
    assert long_answer in overlong and long_answer not in compacted
    assert "The user had me count." in compacted


def test_a_message_that_no_summary_can_make_room_for_ends_its_turn(agent, model_says):
    model_says("A summary.")
    assert re.search("ran out of room|too large|too long", agent.say("." * CONTEXT))
