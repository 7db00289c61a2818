"""Ollama's API, through its own package."""

import contextlib
import json
import math
import shutil
from datetime import UTC, datetime
from pathlib import Path

import ollama
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from localmla.server import exchange
from localmla.server.access import Access
from localmla.server.apis.ollama.request import Kept
from tests.server.support import CITY, HELLO, calling, held, until
from tests.support.cli import localmla_here

pytestmark = pytest.mark.xdist_group("port")


def get_weather(city: str, days: int | str | None = None) -> str:
    """The weather in a city."""


@pytest.mark.parametrize("streams", [False, True])
def test_a_chat_reasons_calls_a_tool_and_reads_its_result(port, streams):
    def chat(messages):
        reply = port.ollama.chat("tiny:latest", messages, tools=[get_weather], stream=streams)
        return list(reply) if streams else [reply]

    cities = {"city": "Oslo", "days": 2}, {"city": "東京"}
    port.says("<think>Hm.</think>Wait." + calling("get_weather", *cities))
    lines = chat(HELLO)
    calls = [call for line in lines for call in line.message.tool_calls or ()]
    assert [(c.function.name, c.function.arguments) for c in calls] == [
        ("get_weather", city) for city in cities
    ]
    assert "".join(line.message.thinking or "" for line in lines) == "Hm."
    assert "".join(line.message.content for line in lines) == "Wait."
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    last = lines[-1]
    assert (last.model, last.done_reason) == ("tiny:latest", "stop")
    assert last.prompt_eval_count > 5 and last.total_duration > last.load_duration > 0

    port.says("Sunny.")
    said = ollama.Message(role="assistant", thinking="Hm.", tool_calls=calls)
    chat([*HELLO, said, {"role": "tool", "tool_name": "get_weather", "content": "20 C"}])
    _, assistant, result = port.asked().messages
    assert assistant.reasoning == "Hm." and json.loads(assistant.calls[1].arguments) == cities[1]
    assert (result.role, result.name, result.content) == ("tool", "get_weather", "20 C")


def test_a_call_that_the_limit_cuts_short_is_left_out(port):
    port.says(calling("get_weather", {"city": "O" * 99}))
    reply = port.ollama.chat("tiny", HELLO, tools=[get_weather], options={"num_predict": 150})
    assert reply.done_reason == "length" and not reply.message.tool_calls


def test_options_think_format_and_logprobs_reach_the_model(port):
    port.says('{"city": "Oslo"}')
    options = ollama.Options(temperature=0.5, top_k=7, seed=3, stop=["!"], num_ctx=9, mirostat=0)
    reply = port.ollama.chat(
        "tiny", HELLO, format=CITY, think="high", options=options, logprobs=True, top_logprobs=2
    )
    asked = port.asked()
    assert (asked.schema, asked.effort, asked.stop) == (CITY, "high", ["!"])
    assert [asked.sampling[name] for name in ("temperature", "top_k", "seed")] == [0.5, 7, 3]
    assert (
        len(reply.logprobs) == reply.eval_count - 1 == 16
        and len(reply.logprobs[0].top_logprobs) == 2
    )
    port.ollama.generate("tiny", "Hi", system="Be brief.", format="json", think=False)
    asked = port.asked()
    assert [message.content for message in asked.messages] == ["Be brief.", "Hi"]
    assert asked.schema == {"type": "object"} and asked.thinks is False


def test_a_last_message_of_the_models_is_continued(port):
    port.says(" there")
    port.ollama.chat("tiny", [*HELLO, {"role": "assistant", "content": "Hi"}])
    assert port.asked().is_continued


@pytest.mark.parametrize("fields", [{"raw": True}, {"template": "{{ .Prompt }}"}])
def test_a_raw_prompt_gets_no_template(port, fields):
    port.says("cd")
    lines = list(port.ollama.generate("tiny", "ab", stream=True, **fields))
    assert "".join(line.response for line in lines) == "cd" and lines[-1].prompt_eval_count == 3


def test_it_streams_unless_told_not_to_and_keeps_alive_with_empty_lines(serve, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_S", 0.01)
    worker = held(port := serve())
    with port.sent("/api/generate", {"model": "one", "prompt": "a"}) as connection:
        lines = connection.getresponse()
        assert lines.headers["content-type"] == "application/x-ndjson"
        assert json.loads(lines.readline())["response"] == ""
        worker.alive = False
        assert "It is gone" in json.loads(list(lines)[-1])["error"]


def test_a_model_is_described(port):
    [entry] = [each for each in port.ollama.list().models if each.model == "tiny:latest"]
    assert entry.size > 10**5 and entry.details.family == "deepseek_v2"
    shown = port.ollama.show("tiny")
    assert shown.capabilities == ["completion", "tools", "thinking"] and "<think>" in shown.template
    assert shown.modelinfo["deepseek_v2.context_length"] == 16384
    assert shown.parameters == "num_ctx 16384"
    assert port.json("/api/version")["version"] and port.call("/", method="HEAD").status == 200


def test_latest_means_the_bare_name_before_any_pattern(serve):
    port = serve("one", [("*", None), ("fast", "two")])
    assert [each.model for each in port.ollama.list().models] == [
        f"{name}:latest" for name in ("one", "broken", "two", "fast")
    ]
    names = ["two:latest", "FAST:Latest", "other:latest", ":latest"]
    assert [port.ollama.generate(n, "a").response for n in names] == ["two", "two", "one", "one"]


def test_an_empty_request_loads_and_keep_alive_says_for_how_long(serve, home):
    port = serve(None, holds=2)

    def minutes_left():
        now = datetime.now(UTC)
        return {m.name: round((m.expires_at - now).total_seconds() / 60) for m in ps().models}

    ps = port.ollama.ps
    assert port.ollama.generate("one").done_reason == "load"
    assert port.ollama.chat("two", keep_alive="1h30m").done_reason == "load"
    port.ollama.generate("two", "a")
    left = minutes_left()
    assert list(left) == ["two:latest", "one:latest"]
    assert left["two:latest"] == 90 and left["one:latest"] > 10**8
    assert (ps().models[0].context_length, ps().models[0].size) == (100, 1000)

    shutil.rmtree(home / "models" / "one")
    assert port.ollama.generate("one:latest", keep_alive=0).done_reason == "unload"
    assert list(minutes_left()) == ["two:latest"] and not port.workers[0].alive
    assert port.ollama.generate("two", "a", keep_alive="10ms").response == "two"
    until(lambda: not ps().models)
    assert port.ollama.chat("two", keep_alive=0).done_reason == "unload" and len(port.workers) == 2


def test_stop_unloads_what_ps_shows_though_the_name_means_another_model_too(serve, home):
    aliases = [(name, str(home / "models" / name / "int4")) for name in ("one", "two")]
    for _, folder in aliases:
        Path(folder, "config.json").write_text("{}")
    port = serve(None, [(f"my-{name}", folder) for name, folder in aliases], holds=2)
    assert [port.ollama.generate(name, "a").response for name in ("my-one", "my-two")] == [
        "one",
        "two",
    ]
    assert localmla_here("stop", "--port", port.port).out == "Unloaded int4.\n"
    assert not any(worker.alive for worker in port.workers)


def test_a_model_that_is_told_to_go_finishes_its_reply_first(serve):
    worker = held(port := serve())
    with port.sent("/api/generate", {"prompt": "a", "stream": False}) as connection:
        until(lambda: worker.open_asks)
        port.ollama.generate("one", keep_alive=0)
        worker.holds = False
        assert json.load(connection.getresponse())["response"] == "one"
    until(lambda: not worker.alive)


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [
        (300, 300),
        ("0", 0),
        ("0s", 0),
        ("1.5h", 5400),
        ("1m500ms", 60.5),
        ("300", 300),
        (-1, math.inf),
        ("-1m", math.inf),
        (1e300, math.inf),
    ],
)
def test_durations(sent, seconds):
    assert Kept(keep_alive=sent).keep_s == seconds


@settings(max_examples=200)
@given(st.text("019.+- hmsnµe", max_size=8) | st.floats() | st.integers() | st.booleans())
def test_any_keep_alive_is_a_time_or_is_refused(sent):
    with contextlib.suppress(ValidationError):
        assert Kept(keep_alive=sent).keep_s >= 0


@pytest.mark.parametrize(
    ("ask", "status", "words"),
    [
        (lambda client: client.chat("granite-moe-1b", HELLO), 404, "localmla pull"),
        (lambda client: client.show("nothing:latest"), 404, "not installed"),
        (lambda client: client.generate("one", "a", keep_alive="soon"), 400, "keep_alive"),
        (lambda client: client.generate("one", "a", images=[b"AA"]), 400, "images"),
        (lambda client: client.generate("one", "a", template="{{ .System }}"), 400, "`raw`"),
        (lambda client: client.generate("one", "a", raw=True, system="b"), 400, "`system`"),
        (lambda client: client.generate("one", "a", context=[1]), 400, "context"),
        (lambda client: client.chat("one", HELLO, options={"mirostat": 2}), 400, "mirostat"),
        (lambda client: client.embed("one", "a"), 400, "needs an embedder"),
        (lambda client: client.pull("granite-moe-1b"), 403, "localmla pull"),
        (lambda client: client.delete("one"), 403, "localmla rm"),
    ],
)
def test_a_refusal_has_ollamas_shape_and_changes_no_file(serve, home, ask, status, words):
    port, files = serve(), sorted(home.rglob("*"))
    with pytest.raises(ollama.ResponseError) as caught:
        ask(port.ollama)
    assert caught.value.status_code == status and words in caught.value.error
    assert isinstance(caught.value.error, str) and sorted(home.rglob("*")) == files


def test_the_rules_on_access_hold_for_every_route(serve):
    port = serve(access=Access("secret"))
    gets = ["/", *(f"/api/{name}" for name in ("tags", "ps", "version"))]
    posts = [f"/api/{name}" for name in ("chat", "generate", "show", "embed", "embeddings")]
    posts += ["/infill", "/detokenize", "/v1/embeddings", "/v1/rerank"]
    for path, body in (dict.fromkeys(gets) | dict.fromkeys(posts, b"{}")).items():
        assert port.call(path, body).status == 401
        foreign = {"Origin": "https://example.test", "Authorization": "Bearer secret"}
        assert port.call(path, body, foreign).status == 403
    assert port.ollama.generate("one", "a").response == "one"
