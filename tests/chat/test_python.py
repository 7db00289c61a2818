"""`Model.chat`: what is in a message is read or refused, and threads may share a model."""

import gc
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import localmla
from tests.chat.test_prompt import NATIVE
from tests.support.cli import localmla_here
from tests.support.tiny import change_json

HELLO = {"role": "user", "content": "Hello"}
CALL = {"id": "a", "type": "function", "function": {"name": "add", "arguments": {"x": 1}}}


@pytest.fixture
def model(tiny_chat):
    change_json(tiny_chat / "tokenizer_config.json", chat_template=NATIVE)
    with localmla.load(tiny_chat, device="cpu", threads=1, context=512) as model:
        yield model


def prompt_of(model, monkeypatch, *messages, **settings):
    """As the engine gets it."""
    requests, submit = [], model._engine.submit
    monkeypatch.setattr(model._engine, "submit", lambda r: requests.append(r) or submit(r))
    list(model.chat(messages, max_tokens=1, **settings))
    return model._processor.encoder.tokenizer.decode(requests[0].prompt)


def test_the_reasoning_effort_reaches_the_template_from_python_and_from_run(tiny_chat, monkeypatch):
    template = "{{ reasoning_effort }}{{ messages[0].content }}"
    change_json(tiny_chat / "tokenizer_config.json", chat_template=template)
    with localmla.load(tiny_chat, device="cpu", threads=1, context=512) as model:
        assert prompt_of(model, monkeypatch, HELLO, reasoning_effort=" Max") == "<s>highHello"
        with pytest.raises(localmla.InputError, match="Choose one of none, minimal, low"):
            model.chat([HELLO], reasoning_effort="hihg")
    flags = "--max-tokens", 1, "--threads", 1, "--json", "--reasoning-effort", "medium"
    ran = localmla_here("run", tiny_chat, "Hello", *flags)
    assert json.loads(ran.out)["prompt_tokens"] == 1 + len("mediumHello")


def tokens_in(events):
    return [event.token_id for event in events if isinstance(event, localmla.Token)]


@pytest.mark.parametrize("reasoning_key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}'], ids=["object", "text"])
def test_names_calls_results_and_reasoning_are_rendered(
    model, monkeypatch, reasoning_key, arguments
):
    call = {**CALL, "function": {"name": "add", "arguments": arguments}}
    prompt = prompt_of(
        model,
        monkeypatch,
        {**HELLO, "name": "Abe"},
        {"role": "assistant", "content": None, reasoning_key: "hm", "refusal": None}
        | {"tool_calls": [call, {**call, "id": "b"}], "annotations": []},
        {"role": "tool", "tool_call_id": "b", "content": "two \ud83d"},
        {"role": "tool", "tool_call_id": "a", "content": "one"},
    )
    written = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
    assert prompt.split("<|im_start|>")[1:] == [
        "user\nAbe: Hello<|im_end|>",
        f"assistant\n<think>hm</think>{written}\n{written}<|im_end|>",
        "toolcall00000\none<|im_end|>",
        "toolcall00001\ntwo \ufffd<|im_end|>",
        "assistant\n",
    ]


def test_what_cannot_be_honoured_is_refused_by_name(model):
    def assistant(**fields):
        return {"role": "assistant", "content": "", **fields}

    for message, named in [
        ({**HELLO, "images": ["a.png"]}, "images"),
        ({**HELLO, "nmae": "Abe"}, "Did you mean name"),
        ({**HELLO, "name": 7}, "name that is not text"),
        ({**HELLO, "tool_calls": [CALL]}, "user message, cannot have the key 'tool_calls'"),
        (assistant(content=[{"type": "image"}]), "content that is not text"),
        (assistant(reasoning="a", reasoning_content="b"), "Keep one"),
        (assistant(tool_calls="add"), "no list"),
        (assistant(tool_calls=[{"name": "add"}]), "call 1, has no function"),
        (assistant(tool_calls=[{"function": {"name": "add", "args": {}}}]), "'args'"),
        (assistant(tool_calls=[{"function": {"name": "add", "arguments": {1j}}}]), "JSON"),
    ]:
        with pytest.raises(localmla.InputError, match=f"Message 2.*{named}"):
            model.chat([HELLO, message])
    for name, value in [("max_tokens", 0), ("max_tokens", -2), ("tools", "a"), ("n_predict", 5)]:
        with pytest.raises(localmla.InputError, match=name):
            model.chat([HELLO], **{name: value})


def test_minus_one_is_a_random_seed_no_limit_and_no_top_k(model):
    def reply(**settings):
        return tokens_in(model.chat([HELLO], temperature=5, **{"max_tokens": 20, **settings}))

    assert len({tuple(reply(seed=-1)) for _ in range(3)}) > 1
    assert reply(seed=1, top_k=-1) == reply(seed=1, top_k=0)
    assert reply(seed=1, max_tokens=-1) == reply(seed=1, max_tokens=None)


def test_four_threads_each_get_their_own_reply_and_logits(model):
    def work(number):
        message = {"role": "user", "content": f"Thread {number}"}
        reply = tokens_in(model.chat([message], max_tokens=30, temperature=1, seed=number))
        return reply, model.logits(range(number, number + 40))

    alone = list(map(work, range(12)))
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(work, range(12)))
    assert [reply for reply, _ in together] == [reply for reply, _ in alone]
    assert all(torch.equal(a[1], b[1]) for a, b in zip(alone, together, strict=True))


def test_two_models_answer_at_once(model, tiny_chat):
    def reply(speaker):
        return tokens_in(speaker.chat([HELLO], max_tokens=100))

    with localmla.load(tiny_chat, device="cpu", threads=1, context=512) as other:
        with ThreadPoolExecutor(2) as threads:
            replies = list(threads.map(reply, [model, other] * 3))
        assert replies == [reply(model)] * 6


def test_one_threads_error_reaches_no_other(model):
    def work(number):
        try:
            return len(model.logits([1, 2, 10**6] if number % 2 else [1, 2]))
        except localmla.InputError:
            return "refused"

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(40))) == [2, "refused"] * 20


def at_step(model, monkeypatch, number, action):
    """Runs the action inside the engine's step of that number. Returns the list of steps."""
    steps, step = [], model._engine.step

    def counted():
        steps.append(None)
        if len(steps) == number:
            action()
        step()

    monkeypatch.setattr(model._engine, "step", counted)
    return steps


def test_close_from_another_thread_waits_for_the_step_and_ends_every_reply(model, monkeypatch):
    in_step, go_on = threading.Event(), threading.Event()
    at_step(model, monkeypatch, 3, lambda: in_step.set() or go_on.wait(60))
    with ThreadPoolExecutor(4) as threads:
        replies = [threads.submit(list, model.chat([HELLO], max_tokens=400)) for _ in range(3)]
        assert in_step.wait(60)
        closing = threads.submit(model.close)
        with pytest.raises(TimeoutError):
            closing.result(0.1)
        go_on.set()
        closing.result(60)
        assert all("closed" in str(reply.exception(60)) for reply in replies)
    with pytest.raises(localmla.LocalmlaError, match="closed"):
        next(model.chat([HELLO]))


def test_close_from_a_signal_handler_in_the_middle_of_a_step(model, monkeypatch):
    before = signal.signal(signal.SIGUSR1, lambda *_: model.close())
    steps = at_step(model, monkeypatch, 3, lambda: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(localmla.LocalmlaError, match="closed"):
            list(model.chat([HELLO], max_tokens=400))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(steps) == 3


def test_a_reply_collected_in_the_middle_of_a_step_stops_after_it(model, monkeypatch):
    expected = tokens_in(model.chat([HELLO], max_tokens=5))
    dropped = [model.chat([HELLO], max_tokens=400)]
    next(dropped[0])
    steps = at_step(model, monkeypatch, 2, lambda: dropped.clear() or gc.collect())
    assert tokens_in(model.chat([HELLO], max_tokens=5)) == expected and len(steps) < 15


def test_a_reply_left_open_keeps_its_events_and_still_obeys_its_stop_string(model, monkeypatch):
    whole = "".join(event.text for event in model.chat([HELLO], max_tokens=10))
    stop = next(character for character in whole[3:] if character.isascii())
    steps = at_step(model, monkeypatch, 0, None)
    left_open = model.chat([HELLO], stop=stop)
    first = next(left_open)
    assert len(model.logits([1, 2])) == 2 and len(steps) < 20
    assert first.text + "".join(event.text for event in left_open) == whole.partition(stop)[0]


def test_ctrl_c_ends_one_reply_and_the_model_goes_on(model, monkeypatch):
    expected = tokens_in(model.chat([HELLO], max_tokens=5))
    at_step(model, monkeypatch, 3, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        list(model.chat([HELLO], max_tokens=400))
    assert tokens_in(model.chat([HELLO], max_tokens=5)) == expected
