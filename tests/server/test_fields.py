"""A field that would change the reply is honoured or refused, by whichever server's name."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from localmla.server.apis.chat.request import ChatRequest
from localmla.server.apis.responses.request import ResponsesRequest
from tests.server.support import (
    CHAT,
    CITY,
    COMPLETIONS,
    HELLO,
    MESSAGES,
    RESPONSES,
    WEATHER,
    body_for,
)

pytestmark = pytest.mark.xdist_group("port")
DIALOGUES = [CHAT, RESPONSES, MESSAGES]
ROUTES = [*DIALOGUES, COMPLETIONS]
LIMITS = {RESPONSES: "max_output_tokens"}
A, B, END = 64, 65, 258  # token ids


def reply(port, route, **fields):
    whole = port.json(route, {**body_for(route), **fields})
    if route == RESPONSES:
        return whole["output"][-1]["content"][0]["text"]
    if route == MESSAGES:
        return whole["content"][-1]["text"]
    return whole["choices"][0].get("text") or whole["choices"][0]["message"]["content"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_limit_of_minus_one_is_none(port, route):
    port.says("More than sixteen tokens.")
    assert reply(port, route, **{LIMITS.get(route, "max_tokens"): -1}).endswith("tokens.")
    assert port.asked().max_tokens is None


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "name",
    ["n_predict", "num_predict", "max_new_tokens", "max_completion_tokens", "max_output_tokens"],
)
def test_a_limit_goes_by_any_name(port, route, name):
    port.says("abcdefghijk")
    assert reply(port, route, **{name: 3}) == "abc"


def test_no_limit_under_one_name_leaves_the_limit_under_another(port):
    port.says("abcdefghijk")
    assert reply(port, CHAT, n_predict=-1) == reply(port, CHAT, num_predict=-2) == "abcdefgh"


@pytest.mark.parametrize("route", ROUTES)
def test_a_seed_of_minus_one_is_random(port, route):
    fields = {"temperature": 4, "logit_bias": {A: 100, B: 100}}  # a coin for each token
    assert len({reply(port, route, seed=-1, **fields) for _ in range(5)}) > 1
    assert reply(port, route, seed=5, **fields) == reply(port, route, random_seed=5, **fields)


def test_without_do_sample_the_reply_is_greedy(port):
    assert reply(port, CHAT, do_sample=False, temperature=100) == reply(port, CHAT, temperature=0)


def test_every_choice_is_random_with_minus_one_and_none_with_another_seed(port):
    def choices(seed):
        fields = {"seed": seed, "n": 2, "temperature": 100, "logit_bias": {END: -100}}
        whole = port.json(COMPLETIONS, {**body_for(COMPLETIONS), **fields})
        return [choice["text"] for choice in whole["choices"]]

    assert choices(-1)[1] != choices(-1)[1] and choices(-2) == choices(-2)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "fields",
    [
        {"repeat_penalty": 100},
        {"repeat_penalty": 100, "repetition_penalty": 1, "repeat_last_n": -1},
        {"rep_pen": 100},
        {"options": {"repeat_penalty": 100, "num_ctx": 2048}},
        {"extra_body": {"repetition_penalty": 100}},
    ],
)
def test_a_repetition_penalty_goes_by_any_name(port, route, fields):
    plain = reply(port, route, logit_bias={END: -100})
    ours = reply(port, route, logit_bias={END: -100}, repetition_penalty=100)
    assert reply(port, route, logit_bias={END: -100}, **fields) == ours != plain


def test_a_window_of_zero_switches_the_penalties_off(port):
    fields = {"logit_bias": {A: 50}, "presence_penalty": 100}
    assert reply(port, CHAT, repeat_last_n=0, **fields) == "a" * 8 != reply(port, CHAT, **fields)


def test_biases_come_as_pairs_too(port):
    assert reply(port, CHAT, logit_bias=[[B, 100], [A, False]]) == "b" * 8
    assert port.asked().logit_bias == {B: 100, A: -100}


@pytest.mark.parametrize("route", DIALOGUES)
@pytest.mark.parametrize(
    ("fields", "thinks", "budget"),
    [
        ({"think": False}, False, None),
        ({"think": "high"}, True, None),
        ({"enable_thinking": True, "thinking_budget": 7}, True, 7),
        ({"enable_thinking": False, "reasoning_effort": "low"}, False, None),
        ({"reasoning_effort": "low", "thinking_token_budget": -1}, True, None),
        ({"reasoning": {"enabled": True, "max_tokens": 7}}, True, 7),
        ({"reasoning": {"effort": "none"}}, False, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 7}}, True, 7),
        ({"thinking": {"type": "disabled"}}, False, None),
    ],
)
def test_reasoning_is_set_by_any_name(port, route, fields, thinks, budget):
    port.json(route, {**body_for(route, limit=1), **fields})
    assert (port.asked().thinking, port.asked().reasoning_budget) == (thinks, budget)


@pytest.mark.parametrize(
    ("route", "fields", "effort"),
    [
        (CHAT, {"reasoning_effort": "xhigh"}, "xhigh"),
        (CHAT, {"think": "Low"}, "low"),
        (CHAT, {"reasoning_effort": "auto"}, None),
        (RESPONSES, {"reasoning": {"effort": "minimal"}}, "minimal"),
        (MESSAGES, {"output_config": {"effort": "max"}}, "max"),
    ],
)
def test_the_level_of_effort_is_carried_through(port, route, fields, effort):
    port.json(route, {**body_for(route, limit=1), **fields})
    assert port.asked().effort == effort


def test_anthropics_effort_switches_reasoning_on_unless_thinking_is_disabled(port):
    body = {**body_for(MESSAGES, limit=1), "output_config": {"effort": "high"}}
    port.json(MESSAGES, body)
    assert port.asked().thinking
    port.json(MESSAGES, {**body, "thinking": {"type": "disabled"}})
    assert not port.asked().thinking


@pytest.mark.parametrize("route", ROUTES)
def test_special_tokens_are_skipped_on_request(port, route):
    port.says("a<|im_start|>b")
    assert reply(port, route, skip_special_tokens=True) == "ab"
    assert reply(port, route, skip_special_tokens=False) == reply(port, route) == "a<|im_start|>b"


@pytest.mark.parametrize("route", DIALOGUES)
def test_hosted_tools_are_refused_if_there_are_no_others(port, route):
    """As in Claude Code's request for a web search, whose results the model would make up."""
    body = {**body_for(route), "tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    assert "web search" in port.call(route, body).refusal()
    port.json(route, {**body, "tool_choice": {"type": "none"} if route == MESSAGES else "none"})


def test_hosted_tools_are_passed_over_beside_tools_that_the_input_adds(port):
    added = {"type": "additional_tools", "tools": [{"type": "function", **WEATHER}]}
    fields = {"input": [added, *HELLO], "tools": [{"type": "web_search"}]}
    port.json(RESPONSES, {**body_for(RESPONSES), **fields})
    assert [tool.name for tool in port.asked().tools] == [WEATHER["name"]]


def test_the_answer_begins_when_the_budget_for_reasoning_is_spent(port):
    body = {**body_for(MESSAGES, limit=40), "chat_template_kwargs": {"open_thought": True}}
    body |= {"thinking": {"type": "enabled", "budget_tokens": 5}, "logit_bias": {A: 50}}
    thought, answer = port.json(MESSAGES, body)["content"]
    assert thought["thinking"].strip() == "a" * 5 and answer["text"].startswith("a")


def test_verbosity_and_a_tools_examples_reach_the_prompt(port):
    reply(port, CHAT, verbosity="low", messages=[{"role": "system", "content": "Hi."}, *HELLO])
    assert port.asked().messages[0].content == "Hi.\n\nKeep your answers short."
    reply(port, RESPONSES, text={"verbosity": "high"})
    assert port.asked().messages[0][:2] == ("system", "Answer in full detail.")
    tool = {"name": "f", "input_schema": CITY, "input_examples": [{"city": "Oslo"}]}
    port.json(MESSAGES, {**body_for(MESSAGES), "tools": [tool]})
    assert "Oslo" in port.asked().tools[0].description


@pytest.mark.parametrize("mark", ["prefix", "partial"])
def test_a_message_that_is_marked_as_begun_is_continued(port, mark):
    reply(port, CHAT, messages=[*HELLO, {"role": "assistant", "content": "a", mark: True}])
    assert port.asked().is_continued


# What llama.cpp's, Ollama's and vLLM's clients send by default, and what agents say of themselves.
ASKING_FOR_NOTHING = json.loads("""{
    "typical_p": 1.0, "tfs_z": 1, "mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1,
    "dry_multiplier": 0, "dry_base": 1.75, "xtc_probability": 0, "xtc_threshold": 0.1,
    "dynatemp_range": 0, "top_n_sigma": -1, "min_keep": 0, "n_probs": 0, "n_keep": 0,
    "repeat_penalty": 1, "repeat_last_n": 64, "n_predict": -1, "seed": -1, "logit_bias": [],
    "grammar": "", "lora": [], "stop": [], "reasoning_format": "auto", "cache_prompt": true,
    "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
    "n": 1, "best_of": 1, "echo": false, "ignore_eos": false, "skip_special_tokens": true,
    "length_penalty": 1.0, "keep_alive": "5m", "num_ctx": 8192, "think": false, "user": "a",
    "metadata": {"user_id": "a"}, "client_metadata": {"turn_id": "a"}, "service_tier": "auto",
    "store": false, "prompt_cache_key": "a", "context": {"app": "a"},
    "context_management": {"edits": []}, "prompt_cache_options": {"ttl": "30m"}
}""")


@pytest.mark.parametrize("route", ROUTES)
def test_values_that_ask_for_nothing_change_nothing(port, route):
    assert reply(port, route, **ASKING_FOR_NOTHING) == reply(port, route)


REFUSED_EVERYWHERE = json.loads("""{
    "typical_p": 0.9, "mirostat": 2, "dry_multiplier": 0.8, "xtc_probability": 0.5,
    "dynatemp_range": 0.5, "top_n_sigma": 1, "top_a": 0.2, "samplers": ["min_p", "top_k"],
    "n_probs": 3, "prompt_logprobs": 0, "return_token_ids": true, "lora": [{"id": 0}],
    "format": "json", "raw": true, "images": ["AA=="], "context": [1, 2], "cache_salt": "a",
    "web_search_options": {}, "thread": {"type": "continue", "previous_message_id": "a"},
    "compaction": {"type": "summarize"}, "include_reasoning": false, "best_of": 2,
    "previous_response_id": "a", "prompt_cache_options": {"prewarm": true},
    "sampling_params": {"temperature": 0}, "enable_search": true,
    "mcp_servers": [{"name": "a"}], "container": {"skills": [{}]}, "reasoning_budget": 0
}""")
REFUSED_ON = {
    CHAT: {"echo": True, "instructions": "a", "stop_sequences": ["a"], "prompt": "a"},
    COMPLETIONS: {"tools": [{}], "messages": HELLO, "system": "a", "reasoning_effort": "high"},
    RESPONSES: {"n": 2, "logprobs": True, "system": "a", "continue_final_message": True},
    MESSAGES: {"n": 2, "top_logprobs": 2, "parallel_tool_calls": False, "instructions": "a"},
}
REFUSED_ON[CHAT]["output_config"] = {"effort": "low"}
REFUSED_ON[COMPLETIONS]["thinking_budget"] = 5


@pytest.mark.parametrize("route", ROUTES)
def test_what_would_change_the_reply_and_is_not_honoured_is_refused_by_name(port, route):
    for name, value in (REFUSED_EVERYWHERE | REFUSED_ON[route]).items():
        for fields in ({name: value}, {"options": {name: value}}):
            assert name in port.call(route, {**body_for(route), **fields}).refusal()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "are one setting, and differ"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "no window. Set it to -1"),
        ({"temperature": 1, "options": {"temperature": 0}}, "temperature differs in `options`"),
        ({"logit_bias": [["Hello", 1]]}, "logit_bias"),
        ({"max_tokens": 0}, "-1 for no limit"),
        ({"n_predict": -2}, "n_predict"),
    ],
)
def test_settings_that_cannot_hold_together_are_refused(port, fields, words):
    assert words in port.call(CHAT, {**body_for(CHAT), **fields}).refusal()


_NAMES = st.sampled_from(
    sorted({*ChatRequest.rules, *ChatRequest.model_fields, *ResponsesRequest.model_fields})
)
_VALUES = st.recursive(
    st.sampled_from([None, True, False, -2, -1, 0, 1, 0.5, 1e300, 2**70, "", "a", "none"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(ROUTES), _NAMES, _VALUES)
def test_any_value_of_any_field_gets_a_reply_or_a_refusal(port, route, name, value):
    port.says("a")
    assert port.call(route, {**body_for(route), name: value}).status in (200, 400, 404)


@pytest.mark.parametrize("route", ROUTES)
def test_a_reply_that_was_ended_in_a_loop_says_so(serve, route):
    port = serve()
    assert "looped" not in port.call(route, body_for(route)).text
    port.workers[0].ending = {"reason": "length", "looped": True}
    whole, chunks = port.json(route, body_for(route)), list(port.stream(route, body_for(route)))
    if route == RESPONSES:
        endings = [whole["incomplete_details"], chunks[-1]["response"]["incomplete_details"]]
    elif route == MESSAGES:
        endings = [whole, chunks[-2]["delta"]]
    else:
        endings = [whole["choices"][0], chunks[-1]["choices"][0]]
    assert all(ending["looped"] for ending in endings)


def test_a_real_loop_with_no_limit_is_ended(port):
    whole = port.json(CHAT, {"messages": HELLO, "logit_bias": {A: 100}})
    assert whole["choices"][0]["looped"] and whole["usage"]["completion_tokens"] < 5000
