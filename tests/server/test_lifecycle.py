"""Clients that leave, models that change, and the server's own start and end."""

import asyncio
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import anthropic
import openai
import psutil
import pytest

from localmla.server import exchange, pool, service
from localmla.sizes import MIB
from tests.server.support import (
    CHAT,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    Port,
    body_for,
    held,
    serving_tiny,
    until,
    who,
)
from tests.support.cli import environment, localmla_here
from tests.support.serving import serving

pytestmark = pytest.mark.xdist_group("port")
ENDLESS = {"max_tokens": 10**9, "logit_bias": {258: -100}}


@pytest.fixture(scope="module")
def fresh_port(tiny_original, tmp_path_factory):
    """No other test has filled its cache, so its free pages show what was computed."""
    with serving_tiny(tiny_original, tmp_path_factory.mktemp("served")) as port:
        yield port


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("prompt_tokens", [4, 16000], ids=["decode", "prefill"])
def test_a_client_that_leaves_stops_its_work(fresh_port, streams, prompt_tokens):
    port = fresh_port
    prompt = [streams, prompt_tokens % 7] * (prompt_tokens // 2)
    body = {"prompt": list(map(int, prompt)), "stream": streams, **ENDLESS}
    port.json(COMPLETIONS, body_for(COMPLETIONS))
    before = port.metrics()
    with port.sent(COMPLETIONS, body):
        until(lambda: port.sequences("running") == 1)
    until(lambda: port.sequences("running") == 0)
    after = port.metrics()
    finished, free = 'tokens_total{kind="completion"}', 'kv_pages{state="free"}'
    assert after[finished] == before[finished] and port.pages("used") == 0
    assert after[free] > before[free] / 2  # so most of it was never computed


@pytest.mark.parametrize(
    ("route", "sign"),
    [
        (CHAT, b": keep-alive"),
        (MESSAGES, b"event: ping"),
        (RESPONSES, b"event: response.in_progress"),
    ],
)
def test_keep_alives_flow_until_the_first_token(serve, monkeypatch, route, sign):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_S", 0.01)
    worker = held(port := serve())
    with port.sent(route, {**body_for(route), "stream": True}) as connection:
        lines = connection.getresponse()
        for _ in range(3):
            assert sign + b"\n" in lines
        worker.holds = False
        assert b'"one"' in lines.read()


def test_the_scores_of_a_prompt_are_not_timed_as_its_first_token(serve):
    worker = held(port := serve())
    before = port.metrics()[count := "first_token_seconds_count"]
    with port.sent(COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 0}) as connection:
        until(lambda: worker.open_asks)
        assert port.metrics()[count] == before
        worker.holds = False
        assert connection.getresponse().status == 200
    assert port.metrics()[count] == before + 1


def test_metrics_count_the_tokens_of_finished_replies(serve):
    port = serve()
    port.json(CHAT, {**body_for(CHAT), "n": 2})
    kinds = ("prompt", "cached", "completion", "drafted", "accepted")
    assert [port.metrics()[f'tokens_total{{kind="{kind}"}}'] for kind in kinds] == [2, 0, 2, 10, 6]


def test_choices_begin_in_order_whichever_is_accepted_first(serve):
    port = serve()
    [worker] = until(lambda: port.workers)
    generate = worker.generate

    async def last_first(request):
        await asyncio.sleep(0.05 * (2 - request.sampling["seed"]))
        async for update in generate(request):
            yield update

    worker.generate = last_first
    chunks = list(port.stream(CHAT, {**body_for(CHAT), "n": 3, "seed": 0}))
    assert [chunk["choices"][0]["index"] for chunk in chunks[:3]] == [0, 1, 2]


def test_a_switch_waits_for_running_work_and_starves_neither_model(serve):
    first = held(port := serve())
    with ThreadPoolExecutor(4) as clients:
        replies = [clients.submit(who, port, "one")]
        until(lambda: first.open_asks)
        for model in ("two", "one", "two"):
            replies.append(clients.submit(who, port, model))
            until(lambda: port.sequences("waiting") == len(replies) - 1)
        assert first.alive and first.open_asks == 1
        first.holds = False
    assert [reply.result() for reply in replies] == ["one", "two", "one", "two"]
    assert [worker.name for worker in port.workers] == ["one", "two", "one"]


def test_a_switch_that_nobody_waits_for_any_more_is_not_made(serve):
    first = held(port := serve())
    with port.sent(CHAT, body_for(CHAT)):
        until(lambda: first.open_asks)
        with port.sent("/tokenize", {"model": "two", "prompt": "a"}):
            until(lambda: port.sequences("waiting") == 1)
        until(lambda: port.sequences("waiting") == 0)
    first.holds = False
    assert who(port, "one") == "one" and port.workers == [first]


def test_an_idle_model_is_unloaded_and_comes_back(serve):
    port = serve(None, idle_unload_s=0.01)
    assert not port.workers and who(port, "two") == "two"
    until(lambda: not port.workers[0].alive)
    assert who(port, "two") == "two" and len(port.workers) == 2


def test_a_model_that_cannot_load_fails_only_its_own_requests(serve):
    port = serve()
    message = port.call(COMPLETIONS, {"model": "broken", "prompt": "a"}).refusal(500)
    assert message == "broken cannot be loaded. Its weights are missing."
    assert who(port, "") == "one"


def test_a_name_is_installed_or_an_alias_and_never_a_path_or_a_download(serve, home, tiny_chat):
    port = serve("two", [("claude-*", None), ("Fast", "one"), ("o*", None)])
    asked = ["claude-opus[1m]", "fast", "ONE:int4", "one", "other"]
    assert [who(port, name) for name in asked] == ["two", "one", "one", "one", "two"]
    files = sorted(home.rglob("*"))
    for name in (str(tiny_chat), "../models/one", "granite-moe-1b", "a/b", "two:w8a8", "\0"):
        assert "--alias" in port.call(CHAT, {**body_for(CHAT), "model": name}).refusal(404)
    assert sorted(home.rglob("*")) == files
    for client in (port.openai, port.anthropic):
        assert [model.id for model in client.models.list()] == ["two", "broken", "one", "Fast"]
        assert client.models.retrieve("one").id == "one"
    assert port.json("/v1/models/two")["max_model_len"] == 100


def test_a_full_queue_says_when_to_come_back(serve, monkeypatch):
    monkeypatch.setattr(pool, "MAX_OPEN_SEQUENCES", 4)
    worker = held(port := serve())
    with port.sent(CHAT, {**body_for(CHAT), "n": 4}):
        until(lambda: worker.open_asks == 4)
        reply = port.call(MESSAGES, body_for(MESSAGES))
        assert "queue is full" in reply.refusal(429) and int(reply.headers["retry-after"]) > 0
    until(lambda: worker.open_asks == 0)
    worker.holds = False
    assert who(port, "one") == "one"


@pytest.mark.parametrize(("cause", "words"), [("crash", "It is gone"), ("stop", "shutting down")])
def test_a_stream_that_fails_ends_in_its_apis_own_way(serve, monkeypatch, cause, words):
    monkeypatch.setattr(service, "GRACE_S", 0.01)
    worker = held(port := serve())
    asked = {"model": "one", "stream": True}
    chat = port.openai.chat.completions.create(messages=HELLO, **asked)
    response = port.openai.responses.create(input="Hello", **asked)
    message = port.anthropic.messages.create(messages=HELLO, max_tokens=9, **asked)
    port.stop() if cause == "stop" else setattr(worker, "alive", False)
    with pytest.raises(openai.APIError, match=words):
        list(chat)
    with pytest.raises(anthropic.APIStatusError, match=words):
        list(message)
    *_, last = response
    assert last.type == "response.failed" and words in last.response.error.message


def test_four_long_counts_at_once_take_little_of_the_servers_memory(tiny_chat):
    """The worker's share has a test of its own."""
    body = {"messages": [{"role": "user", "content": "Count this. " * 175_000}]}
    with serving(tiny_chat, "--device", "cpu", "--threads", 1, variables=environment()) as server:
        port, process = Port(server.port), psutil.Process(server.process.pid)
        port.json(f"{MESSAGES}/count_tokens", {"messages": HELLO})
        sizes = [process.memory_info().rss]
        with ThreadPoolExecutor(4) as clients:
            calls = [clients.submit(port.json, f"{MESSAGES}/count_tokens", body) for _ in range(4)]
            while wait(calls, timeout=0.01).not_done:
                sizes.append(process.memory_info().rss)
        assert all(call.result()["input_tokens"] > 175_000 for call in calls)
        assert max(sizes) - sizes[0] < 80 * MIB
        until(lambda: process.memory_info().rss - sizes[0] < 25 * MIB)


def test_the_command_outlives_its_worker_and_finishes_a_stream_on_sigterm(tiny_chat):
    settings = ("--device", "cpu", "--threads", 1, "--context", 4096, "--idle-unload", "1h")
    with serving(tiny_chat, *settings, variables=environment()) as server:
        port, parent = Port(server.port), psutil.Process(server.process.pid)
        assert not any("torch" in part.path for part in parent.memory_maps())
        chunks = port.stream(COMPLETIONS, {"prompt": "A private matter", **ENDLESS})
        next(chunks)
        parent.children()[0].kill()
        assert "killed" in list(chunks)[-1]["error"]["message"]

        chunks = port.stream(
            COMPLETIONS, {"prompt": "A private matter", **ENDLESS, "max_tokens": 60}
        )
        next(chunks)
        [worker] = parent.children()
        parent.send_signal(signal.SIGTERM)
        assert list(chunks)[-1]["choices"][0]["finish_reason"] == "length"
        assert server.process.wait(60) == 0 and not worker.is_running()
        log = server.log.read_text()
    assert re.search("completions 500 .* killed", log)
    assert "POST /v1/completions 200" in log and "private" not in log and "Traceback" not in log


@pytest.mark.parametrize("stall", ["sending", "reading"])
def test_a_stalled_client_is_cut_off_at_the_end_with_no_traceback(
    serve, monkeypatch, caplog, stall
):
    monkeypatch.setattr(service, "GRACE_S", 0.01)
    monkeypatch.setattr(service, "FAREWELL_S", 0.01)
    worker = held(port := serve())
    worker.name = "x" * 2**24  # more than the sockets hold
    body = {"prompt": "a", "stream": True} if stall == "reading" else b"{"
    headers = {} if stall == "reading" else {"Content-Length": "99"}
    with port.sent(COMPLETIONS, body, headers):
        until(lambda: port.json("/health") and (worker.open_asks or stall == "sending"))
        worker.holds = False
        port.stop()
        until(lambda: not port.thread.is_alive())
    assert "Traceback" not in caplog.text


def test_a_port_in_use_is_reported_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        number = taken.getsockname()[1]
        assert (
            f"Port {number} is in use"
            in localmla_here("serve", "nothing", "--port", number).refusal()
        )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--api-key"),
        (["--api-key", ""], "API key"),
        (["--idle-unload", "soon"], "10m"),
        (["--alias", "gpt-4o"], "NAME=MODEL"),
        (["--alias", "gpt-4o=granite-moe-1b"], "not installed"),
        (["--allow-origin", "example.test"], "https://"),
        (["--context", "0"], "context"),
        (["--speculate", "wildly"], "lookup"),
    ],
)
def test_a_mistaken_flag_is_refused(flags, words, monkeypatch):
    monkeypatch.delenv("LOCALMLA_API_KEY", raising=False)
    assert words in localmla_here("serve", "--port", 0, *flags).refusal()
