"""Commands are killed at random moments. They go on, and what was complete stays so."""

import contextlib
import http.client
import json
import signal
import threading
import time

import psutil
import pytest

from localmla.store.home import Slot
from tests.app.window import stored
from tests.faults.forked import SHARES_FORKS, Kill, forked
from tests.faults.making import WAYS, model_files, prepare
from tests.faults.support import NAME, ON_THE_CPU, QUESTION, RUN, content, listed, seeded
from tests.support.cli import environment, localmla_here
from tests.support.fake_server import Server, chunk
from tests.support.serving import serving
from tests.support.terminal import Terminal

pytestmark = SHARES_FORKS


def check_goes_on(arguments, out, files):
    """A result is whole or absent, and the same command makes it whole."""
    if not (out / "localmla.json").exists():
        assert localmla_here("verify", out).status == 1
        localmla_here(*arguments).json()
    assert model_files(out) == files
    assert localmla_here("verify", out).status == 0


@seeded(1)
@pytest.mark.parametrize("way", WAYS)
def test_making_a_model(way, random, calm, source, home):
    files, steps = calm(way)
    arguments, out = prepare(way, source, home)
    localmla_here("pull", source, "--name", f"{NAME}:older", "--scheme", "none", "--json").json()
    older = content(Slot(NAME, "older").folder)
    for _ in range(random.randint(1, 2)):
        result, _ = forked(*arguments, kill=Kill.at_random(random, len(steps)))
        assert "Traceback" not in result.err and f"{NAME}:older" in listed("installed")
    check_goes_on(arguments, out, files)
    if way == "pull and keep":
        localmla_here(*arguments).json()
        assert content(Slot(NAME).kept_source()) == content(source)
    if listed("unfinished"):  # it was killed as it tidied up
        localmla_here("rm", *listed("unfinished"), "--json").json()
    assert content(Slot(NAME, "older").folder) == older and model_files(out) == files


@pytest.mark.parametrize("signal", [signal.SIGKILL, signal.SIGINT])
def test_while_the_files_move_into_a_folder_that_was_there(signal, calm, source, home):
    files, steps = calm(way := "quantize into a folder")
    arguments, out = prepare(way, source, home)
    last_move = max(n for n, step in enumerate(steps) if step.startswith("os.rename"))
    forked(*arguments, kill=Kill(last_move - 2, signal=signal))
    assert model_files(out) and not (out / "localmla.json").exists()
    check_goes_on(arguments, out, files)
    assert content(out) == files


def test_a_stopped_quantize_says_where_its_work_lies(calm, source, home):
    arguments, out = prepare("quantize", source, home)
    result, _ = forked(*arguments, kill=Kill(len(calm("quantize").steps) // 2, 0, signal.SIGINT))
    partial = out.with_name(".out.partial")
    assert result.status == 130 and partial.is_dir() and f"{partial}." in result.err
    assert f"Going on with the work in {partial}" in localmla_here(*arguments).err


@seeded(1)
def test_removing_a_model(random, calm):
    localmla_here("pull", NAME, "--json").json()
    assert forked("rm", NAME, kill=Kill(random.randrange(10)))[0].status == -signal.SIGKILL
    assert listed("installed") + listed("unfinished") == [NAME]
    localmla_here("pull", NAME, "--json").json()
    assert content(Slot(NAME).folder) == calm("pull").files


@seeded(1)
def test_saving_a_prompts_pages(random):
    localmla_here("pull", NAME, "--json").json()
    result, steps = forked(*RUN)
    localmla_here("cache", "clear", "--json").json()
    forked(*RUN, kill=Kill.at_random(random, len(steps)))
    first, second = (localmla_here(*RUN).json() for _ in range(2))
    assert first["text"] == second["text"] == result.json()["text"] and second["cached_tokens"]


def is_gone(process):
    deadline_s = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline_s:
                process.kill()
                return False
            time.sleep(0.02)
    return True


def answer_of(port):
    question = {"role": "user", "content": QUESTION}
    body = json.dumps({"model": NAME, "messages": [question], "max_tokens": 4})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 120)) as connection:
        connection.request(
            "POST", "/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        return json.load(connection.getresponse())["choices"][0]["message"]["content"]


@seeded(1)
def test_serve(random):
    """While the model loads, or as it answers and saves. test_lifecycle.py kills the worker."""
    localmla_here("pull", NAME, "--json").json()
    expected = localmla_here(*RUN).json()["text"]
    localmla_here("cache", "clear", "--json").json()
    with serving(NAME, *ON_THE_CPU, variables=environment()) as server:
        if random.random() < 0.7:
            assert answer_of(server.port) == expected
        workers = psutil.Process(server.process.pid).children()
        killer = threading.Timer(random.uniform(0, 0.1), server.process.kill)
        killer.start()
        with contextlib.suppress(OSError, http.client.HTTPException):
            for _ in range(100):
                assert answer_of(server.port) == expected
        killer.join()
        assert all(map(is_gone, workers)) and "Traceback" not in server.log.read_text()
    assert localmla_here(*RUN).json()["text"] == expected
    assert localmla_here("verify", NAME).status == 0


@seeded(1)
def test_chat(random):
    """A reply that has ended is kept whole, and of one under way its start."""
    words = [f"word{n} " for n in range(400)]

    def slowly():
        for word in words:
            time.sleep(0.005)
            yield chunk(word)

    with Server([chunk("Precious"), chunk(finish_reason="stop")], slowly()) as server:
        with Terminal("--url", server.url) as first, stored() as history:
            first.wait_for("their-model")
            first.type("Hello\r")
            first.wait_for("Precious")
            for _ in range(1000):
                if history.latest().branch()[-1].ending:
                    break
                time.sleep(0.02)
            first.type("Go on\r")
            time.sleep(random.uniform(0, 1.2))
        with Terminal("--url", server.url, "--continue") as second:
            second.wait_for("their-model")
            assert second.quit() == 0
    with stored() as history:
        texts = [message.content for message in history.latest().branch()]
    assert texts[:3] in (["Hello", "Precious"], ["Hello", "Precious", "Go on"])
    assert "".join(words).startswith("".join(texts[3:]))
