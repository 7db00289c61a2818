"""Responses and Messages, through their packages, and as Codex and Claude Code use them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localmla.chat.request import ChatMessage
from localmla.server.apis.history.conversation import conversation
from tests.server.support import CITY, HELLO, MESSAGES, RESPONSES, WEATHER, calling
from tests.support.agent_requests import QUESTION, RESULT, claude_code, codex, instructions

pytestmark = pytest.mark.xdist_group("port")
THOUGHT = "<think>Look it up.</think>"
DONE = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks."}]


def without_ids(items):
    """Both packages' stream helpers add fields of their own."""
    made_up = {"id", "call_id", "signature", "parsed_arguments", "parsed_output"}
    nested = {"content": {"__all__": {"parsed"}}}
    return [item.model_dump(exclude=dict.fromkeys(made_up, True) | nested) for item in items]


def test_a_message_streams_as_it_comes_whole(port):
    port.says(f"{THOUGHT}One moment." + calling("get_weather", {"city": "Río"}))
    tools = [{"name": "get_weather", "input_schema": CITY}]
    request = {"model": "tiny", "messages": HELLO, "tools": tools, "thinking": {"type": "adaptive"}}
    whole = port.anthropic.messages.create(max_tokens=400, **request)
    with port.anthropic.messages.stream(max_tokens=400, **request) as stream:
        assert "".join(stream.text_stream) == "One moment."
        streamed = stream.get_final_message()
    assert without_ids(streamed.content) == without_ids(whole.content)
    thinking, _, call = streamed.content
    assert (thinking.thinking, call.input) == (
        "Look it up.",
        {"city": "Río"},
    ) and thinking.signature
    assert streamed.stop_reason == whole.stop_reason == "tool_use"
    counted = port.anthropic.messages.count_tokens(**request).input_tokens
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (1, counted - 1)


def test_a_message_says_why_it_ended_and_can_be_begun_for_the_model(port):
    port.says("one, two")
    messages = [*HELLO, {"role": "assistant", "content": "Counting:"}]
    request = {"model": "tiny", "messages": messages, "stop_sequences": [","]}
    stopped = port.anthropic.messages.create(max_tokens=50, **request)
    assert (stopped.content[0].text, stopped.stop_sequence) == ("one", ",")
    assert stopped.stop_reason == "stop_sequence" and port.asked().continues
    assert port.anthropic.messages.create(max_tokens=2, **request).stop_reason == "max_tokens"


def test_a_response_streams_as_it_comes_whole(port):
    port.says(f"{THOUGHT}One moment." + calling("get_weather", {"city": "Río"}))
    tools = [{"type": "function", "strict": False, **WEATHER}]
    request = {"model": "tiny", "input": "Hello", "tools": tools}
    whole = port.openai.responses.create(**request)
    with port.openai.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert without_ids(streamed.output) == without_ids(whole.output)
    reasoning, _, call = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Look it up.", "One moment.")
    pieces = [e.delta for e in events if e.type == "response.function_call_arguments.delta"]
    assert "".join(pieces) == call.arguments and json.loads(call.arguments) == {"city": "Río"}


def test_a_response_that_is_cut_is_incomplete_and_has_logprobs_on_request(port):
    port.says("Many words")
    request = {"model": "tiny", "input": HELLO, "max_output_tokens": 4, "top_logprobs": 2}
    *_, last = port.openai.responses.create(stream=True, **request)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    scores = last.response.output[0].content[0].logprobs
    assert [(score.token, len(score.top_logprobs)) for score in scores] == [(c, 2) for c in "Many"]


def test_claude_codes_second_turn_reuses_its_first(port):
    port.says(THOUGHT + calling("Read", {"path": "notes.txt"}))
    first = port.json(MESSAGES, claude_code(5))
    assert (first["model"], first["stop_reason"]) == ("tiny", "tool_use")
    port.says("Tuesday.")
    second = port.json(MESSAGES + "?beta=true", claude_code(5, first["content"]))
    sent = first["usage"]["input_tokens"] + first["usage"]["cache_read_input_tokens"]
    assert second["usage"]["cache_read_input_tokens"] >= sent
    assert (second["content"][0]["text"], second["stop_reason"]) == ("Tuesday.", "end_turn")
    system, user, said, result, _ = port.asked().messages
    assert system.content == instructions(5) and user.content.startswith(QUESTION)
    assert (said.reasoning, said.calls[0].name) == ("Look it up.", "Read")
    assert (result.content, result.call_id) == (RESULT, first["content"][1]["id"])
    assert [tool.name for tool in port.asked().tools] == ["Read"]


def test_codexs_second_turn_reuses_its_first(port):
    patch = '*** Patch\n+print("é")\n'
    port.says(THOUGHT + calling("apply_patch", {"input": patch}))
    events = list(port.openai.responses.create(stream=True, **codex(5)))
    done = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
    reasoning, call = done
    assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "apply_patch", patch)

    port.says(calling("wiki__search", {"path": "launch"}))
    sealed = {key: reasoning[key] for key in ("type", "summary", "encrypted_content")}
    second = port.json(RESPONSES, codex(5, [sealed, call]))
    reused = second["usage"]["input_tokens_details"]["cached_tokens"]
    assert reused >= events[-1].response.usage.input_tokens
    assert [(item["namespace"], item["name"]) for item in second["output"]] == [("wiki", "search")]
    _, _, said, result = port.asked().messages
    assert (said.reasoning, json.loads(said.calls[0].arguments)) == (
        "Look it up.",
        {"input": patch},
    )
    assert (result.content, result.call_id) == (RESULT, call["call_id"])
    assert [t.name for t in port.asked().tools] == ["read_file", "apply_patch", "wiki__search"]


def test_what_hosted_tools_did_earlier_is_passed_over(port):
    kinds = ("code_interpreter_call", "image_generation_call", "mcp_list_tools", "mcp_call")
    items = [*HELLO, *({"type": kind, "id": "1"} for kind in kinds), *DONE]
    port.json(RESPONSES, {"input": items, "max_output_tokens": 1})
    expected = [("user", "Hello"), ("assistant", "Done."), ("user", "Thanks.")]
    assert [message[:2] for message in port.asked().messages] == expected

    kinds = ("server_tool_use", "code_execution_tool_result", "mcp_tool_use", "mcp_tool_result")
    hosted = {"role": "assistant", "content": [{"type": kind} for kind in kinds]}
    port.json(MESSAGES, {"messages": [*HELLO, hosted, *DONE], "max_tokens": 1})
    assert [message[:2] for message in port.asked().messages] == expected


def test_a_response_is_offered_only_the_tools_that_are_allowed(port):
    allowed = [{"type": "web_search"}, {"type": "custom", "name": "apply_patch"}]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": allowed}
    port.json(RESPONSES, {**codex(0), "tool_choice": choice, "max_output_tokens": 1})
    assert [tool.name for tool in port.asked().tools] == ["apply_patch"]


_MESSAGES = st.builds(
    ChatMessage,
    st.sampled_from(["system", "user", "assistant", "tool"]),
    st.text("ab ", max_size=3),
)


@given(st.lists(_MESSAGES, max_size=8), st.lists(_MESSAGES, max_size=3))
def test_more_messages_never_change_what_came_before_and_no_word_is_lost(earlier, later):
    before, after = conversation(earlier), conversation(earlier + later)
    assert all(message.role != "system" for message in after[1:])
    if before:
        assert after[: len(before) - 1] == before[:-1]
        assert after[len(before) - 1].content.startswith(before[-1].content)
    said, kept = ("".join(m.content for m in each) for each in (earlier + later, after))
    assert kept.replace("\n", "") == said
