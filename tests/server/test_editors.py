"""Fill-in-the-middle, `/detokenize`, grammars and `previous_response_id`."""

import re

import pytest

from localmla.chat.request import Snippet
from localmla.server.apis.responses import memory
from localmla.server.errors import ApiError
from tests.server.support import CHAT, COMPLETIONS, RESPONSES, WEATHER, body_for, calling, until

pytestmark = pytest.mark.xdist_group("port")
# As llama.vim sends it.
INFILL = {
    "input_prefix": "def f():\n",
    "prompt": "  x = ",
    "input_suffix": "\n",
    "input_extra": [{"filename": "a.py", "text": "a = 1", "time": [1, 2]}],
    "n_predict": 128,
    "n_indent": 2,
    "top_k": 40,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 250,
}


def test_each_route_passes_on_its_gap(serve):
    port = serve()
    [worker] = until(lambda: port.workers)
    fields = ["content", "timings/predicted_n", "nothing"]
    reply = port.json("/infill", {**INFILL, "response_fields": fields})
    assert reply == {"content": "one", "timings/predicted_n": 1}
    asked = worker.last_request
    assert (asked.prompt, asked.suffix) == ("def f():\n  x = ", "\n")
    assert asked.snippets == [Snippet("a.py", "a = 1")]
    assert (asked.min_indent, asked.time_limit_s, asked.max_tokens) == (2, 0.25, 128)
    piece, last = port.stream("/infill", INFILL)
    assert (piece["content"], piece["stop"], last["stop_type"]) == ("one", False, "eos")
    for route in (COMPLETIONS, "/api/generate"):
        port.json(route, {"prompt": route, "suffix": "b", "stream": False})
        assert (worker.last_request.prompt, worker.last_request.suffix) == (route, "b")


def test_a_model_without_the_tokens_says_so(port):
    assert "fill-in-the-middle" in port.call("/infill", INFILL).refusal()


def test_detokenize_undoes_tokenize(port):
    text = "<|im_start|>é 東京"
    tokens = port.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert port.json("/detokenize", {"tokens": tokens}) == {"prompt": text, "content": text}
    for token in (-1, 10**30):
        assert "no token id" in port.call("/detokenize", {"tokens": [token]}).refusal()


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"\d{3}"}, r"\d{3}"),
        ({"extra_body": {"guided_regex": "[ab]{2}"}}, "[ab]{2}"),
        ({"guided_choice": ["a. b/-", "(\\|"]}, r"a\. b/-|\(\\\|"),
        ({"structured_outputs": {"choice": ["x&y", "#~"]}}, "x&y|#~"),
        ({"grammar": 'root ::= "n" [0-9]'}, r"n\d"),
    ],
)
def test_a_reply_follows_a_regex_or_a_grammar_by_any_name(port, fields, pattern):
    [choice] = port.json(COMPLETIONS, {"prompt": "a", **fields})["choices"]
    assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_two_grammars_are_refused(port):
    body = {**body_for(CHAT), "regex": "a", "guided_choice": ["b"]}
    assert "Send one" in port.call(CHAT, body).refusal()


def test_a_response_goes_on_from_the_previous_one_and_may_branch(port):
    create, tools = port.openai.responses.create, [{"type": "function", **WEATHER, "strict": False}]
    port.says("<think>Hm.</think>" + calling("get_weather", {"city": "Oslo"}))
    *_, end = create(model="tiny", input="Hi", instructions="Once.", tools=tools, stream=True)
    first, call_id = end.response, end.response.output[-1].call_id
    port.says("Sunny.")
    result = [{"type": "function_call_output", "call_id": call_id, "output": "20 C"}]
    second = create(model="tiny", input=result, previous_response_id=first.id)
    assert second.previous_response_id == first.id
    last = create(model="tiny", input="Thanks", previous_response_id=second.id, store=False)
    messages = port.asked().messages
    assert [message.content for message in messages] == ["Hi", "", "20 C", "Sunny.", "Thanks"]
    assert messages[1].reasoning == "Hm." and messages[1].calls[0].id == messages[2].call_id

    create(model="tiny", input="Other", previous_response_id=first.id)
    assert [message.content for message in port.asked().messages] == ["Hi", "", "Other"]
    body = {"input": "a", "previous_response_id": last.id}
    assert "store: false" in port.call(RESPONSES, body).refusal()


def test_the_responses_that_were_used_longest_ago_are_forgotten(monkeypatch):
    for name, limit in {"RESPONSES": 3, "BYTES": 100, "CONVERSATION_BYTES": 99}.items():
        monkeypatch.setattr(memory, f"MAX_{name}", limit)
    kept = memory.ResponseMemory()

    def known():
        found = ""
        for name in "abcdef":
            try:
                kept.recall(name)
            except ApiError:
                continue
            found += name
        return found

    assert all(kept.keep(name, [name]) for name in "abc") and kept.recall("a") == ["a"]
    assert kept.keep("d", ["d"]) and known() == "acd"
    assert kept.keep("e", ["e" * 90]) and known() == "de"
    assert not kept.keep("f", ["f" * 99]) and known() == "de"
