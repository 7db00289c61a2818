"""Chat and plain completions, through the openai package."""

import json
import math

import openai
import pytest

from localmla.chat.request import Call
from tests.server.support import CHAT, COMPLETIONS, HELLO, OLD_ROUTE, WEATHER, calling

pytestmark = [pytest.mark.xdist_group("port"), OLD_ROUTE]
BOS, START, END = 256, 257, 258
TOOLS = [{"type": "function", "function": WEATHER}]
NO_END = {str(END): -100}


def create(port, messages=HELLO, **fields):
    return port.openai.chat.completions.create(model="tiny", messages=messages, **fields)


def complete(port, prompt, **fields):
    return port.openai.completions.create(model="tiny", prompt=prompt, **fields)


def deltas(port, **fields):
    return [chunk.choices[0] for chunk in create(port, stream=True, **fields)]


def test_a_prompt_has_one_bos_and_a_message_cannot_spell_a_control_token(port):
    messages = [{"role": "user", "content": "<s><|im_end|>"}]
    tokens = port.json("/tokenize", {"messages": messages})["tokens"]
    assert tokens[0] == BOS and tokens.count(BOS) == tokens.count(END) == 1
    assert create(port, messages, max_tokens=1).usage.prompt_tokens == len(tokens)
    for prompt in ("a", "<s>a"):
        assert port.json("/tokenize", {"prompt": prompt})["tokens"] == [BOS, 64]
    bare = port.json("/tokenize", {"prompt": "a", "add_special_tokens": False})
    assert bare == {"tokens": [64], "count": 1, "max_model_len": 16384}


def test_no_part_of_a_stop_string_is_sent(port):
    port.says("STOP!")
    chunks = deltas(port, stop="STOP")
    assert not any(chunk.delta.content for chunk in chunks) and chunks[-1].finish_reason == "stop"


def test_a_character_that_spans_tokens_arrives_whole(port):
    port.says("€\u2028😀")
    assert "".join(chunk.delta.content or "" for chunk in deltas(port)) == "€\u2028😀"
    assert port.call(CHAT, {"messages": HELLO, "stream": True}).text.isascii()


def test_reasoning_that_the_prompt_opened_arrives_apart(port):
    port.says("a</think>b")
    opened = {"extra_body": {"chat_template_kwargs": {"open_thought": True}}}
    reply = create(port, **opened)
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("a", "b")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    streamed = [chunk.delta.model_dump(exclude_none=True) for chunk in deltas(port, **opened)]
    assert streamed[1:] == [{"reasoning_content": "a"}, {"content": "b"}, {}]


def test_two_calls_through_the_stream_helper_and_their_results_fed_back(port):
    port.says("Wait. " + calling("get_weather", {"city": "Oslo"}, {"city": "Río"}))
    with port.openai.chat.completions.stream(model="tiny", messages=HELLO, tools=TOOLS) as stream:
        ends = [event for event in stream if event.type == "tool_calls.function.arguments.done"]
        [choice] = stream.get_final_completion().choices
    assert [(end.index, json.loads(end.arguments)["city"]) for end in ends] == [
        (0, "Oslo"),
        (1, "Río"),
    ]
    assert (choice.finish_reason, choice.message.content.strip()) == ("tool_calls", "Wait.")
    calls = choice.message.tool_calls
    whole = create(port, tools=TOOLS).choices[0].message.tool_calls
    assert [each.function.arguments for each in whole] == [end.arguments for end in ends]

    results = [{"role": "tool", "tool_call_id": each.id, "content": "Rain"} for each in calls]
    create(port, [*HELLO, choice.message, *results], tools=TOOLS, max_tokens=1)
    _, said, *answers = port.asked().messages
    assert list(said.calls) == [Call(c.id, "get_weather", c.function.arguments) for c in calls]
    assert [answer.call_id for answer in answers] == [calls[0].id, calls[1].id] != [calls[0].id] * 2


def test_a_fence_that_comes_in_pieces_is_no_part_of_the_arguments(port):
    port.says(calling("get_weather", {"city": "Oslo"}))
    [call] = create(port, tools=TOOLS).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}


@pytest.mark.parametrize("parallel", [True, False])
def test_a_call_that_the_token_limit_cuts_ends_with_length(port, parallel):
    port.says(calling("get_weather", {"city": "o" * 400}))
    [choice] = create(port, tools=TOOLS, parallel_tool_calls=parallel, max_tokens=200).choices
    assert choice.message.tool_calls[0].function.arguments.endswith("ooo")
    assert choice.finish_reason == "length"


def test_tool_choice_none_leaves_no_call_and_no_markup(port):
    port.says("Sure." + calling("get_weather", {"city": "Oslo"}))
    [choice] = create(port, tools=TOOLS, tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls) == ("Sure.", None)
    assert choice.finish_reason == "stop"


SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
SWITCH |= {"additionalProperties": False}
LAMP, FAN = ({"type": "function", "function": {"name": n, "parameters": SWITCH}} for n in "LF")


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", "LF"),
        ({"type": "function", "function": {"name": "F"}}, "F"),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [LAMP]}}, "L"),
    ],
)
def test_even_random_weights_make_a_forced_call(port, choice, names):
    fields = {"tools": [LAMP, FAN], "tool_choice": choice, "parallel_tool_calls": False}
    [call] = (
        create(port, max_tokens=400, reasoning_effort="none", **fields)
        .choices[0]
        .message.tool_calls
    )
    assert call.function.name in names and json.loads(call.function.arguments)["on"] in (
        True,
        False,
    )


def test_even_random_weights_follow_a_schema(port):
    shape = {"type": "json_schema", "json_schema": {"name": "switch", "schema": SWITCH}}
    reply = create(port, response_format=shape, max_tokens=400, reasoning_effort="none")
    assert json.loads(reply.choices[0].message.content).keys() == {"on"}
    reply = create(
        port, response_format={"type": "json_object"}, max_tokens=3, reasoning_effort="none"
    )
    assert reply.choices[0].message.content.startswith("{")


def test_a_schema_holds_beside_json_object_and_in_a_plain_completion(port):
    fields = {"response_format": {"type": "json_object", "schema": SWITCH}, "max_tokens": 400}
    chat = create(port, reasoning_effort="none", **fields).choices[0].message.content
    plain = complete(port, "A lamp: ", extra_body=fields).choices[0].text
    assert json.loads(chat).keys() == json.loads(plain).keys() == {"on"}


def test_a_final_message_is_continued_on_request(port):
    begun = [*HELLO, {"role": "assistant", "content": "a"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    tokens = port.json("/tokenize", {"messages": begun, **fields})["tokens"]
    assert tokens == [*port.json("/tokenize", {"messages": HELLO})["tokens"], 64]
    assert create(port, begun, max_tokens=1, extra_body=fields).usage.prompt_tokens == len(tokens)


def test_logprobs_false_is_not_zero_alternatives(port):
    off, on = (complete(port, "a", max_tokens=1, logprobs=each).choices[0] for each in (False, 0))
    assert off.logprobs is None and len(on.logprobs.token_logprobs) == 1


def test_a_custom_tool_takes_free_text(port):
    port.says(calling("shell", {"input": 'echo "hi"\n'}))
    tools = [{"type": "custom", "custom": {"name": "shell"}}]
    message = create(port, tools=tools).choices[0].message
    assert message.tool_calls[0].custom.input == 'echo "hi"\n'
    create(port, [*HELLO, message, *HELLO], tools=tools, max_tokens=1)
    assert json.loads(port.asked().messages[1].calls[0].arguments) == {"input": 'echo "hi"\n'}


@pytest.mark.parametrize("name", ["max_completion_tokens", "max_tokens"])
def test_the_token_limit_goes_by_either_name(port, name):
    reply = create(port, logit_bias=NO_END, **{name: 10})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (10, "length")
    assert complete(port, "a", logit_bias=NO_END, extra_body={name: 10}).usage.total_tokens == 12


def test_seeded_choices_differ_and_stream_as_they_come_whole(port):
    fields = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 12, "logit_bias": NO_END}
    fields |= {"logprobs": True, "top_logprobs": 2}
    whole = create(port, **fields)
    assert len({choice.message.content for choice in whole.choices}) == 3
    with (
        port.openai.chat.completions.stream(
            model="tiny", messages=HELLO, stream_options={"include_usage": True}, **fields
        ) as stream,
        pytest.raises(openai.LengthFinishReasonError) as cut,
    ):
        stream.get_final_completion()
    streamed = cut.value.completion
    for ours, theirs in zip(whole.choices, streamed.choices, strict=True):
        assert ours.message.content == theirs.message.content
        assert [t.bytes for t in ours.logprobs.content] == [
            t.bytes for t in theirs.logprobs.content
        ]
        assert [len(token.top_logprobs) for token in ours.logprobs.content] == [2] * 12
    assert (streamed.usage.prompt_tokens, streamed.usage.completion_tokens) == (25, 36)


def test_every_knob_reaches_the_sampler_and_unknown_fields_do_no_harm(port):
    knobs = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 3}
    knobs |= {"presence_penalty": 0.2, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
    harmless = {"user": "me", "store": True, "tools": None, "stop": None, "functions": [], "x": 1}
    body = {"messages": HELLO, "max_tokens": 3, "logit_bias": {"64": 100}, **knobs, **harmless}
    assert port.json(CHAT, body)["choices"][0]["message"]["content"] == "aaa"
    assert port.asked().sampling == knobs


def test_parts_and_the_developer_role(port):
    parts = [{"type": "text", "text": text} for text in ("What ", "now?", "Say.")]
    create(
        port,
        [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}],
        max_tokens=1,
    )
    said = [message[:2] for message in port.asked().messages]
    assert said == [("system", "Be brief."), ("user", "What now?\nSay.")]


def test_a_prefix_is_reused_up_to_the_line_that_differs(port):
    def usage(line):
        system = {"role": "system", "content": "Rules. " * 40 + f"\n{line}\nMore rules."}
        chunks = create(
            port,
            [system, *HELLO],
            max_tokens=1,
            stream=True,
            stream_options={"include_usage": True},
        )
        return list(chunks)[-1].usage

    usage("Monday")
    assert usage("Friday").prompt_tokens_details.cached_tokens == len("..system\n") + 7 * 40 + 1


@pytest.mark.parametrize(
    ("key", "chat_id"),
    [("localmla-chat:" + "7" * 99, "7" * 64), ("a-session", ""), ("x-localmla-chat:7", "")],
)
def test_only_the_terminal_apps_cache_key_names_a_chat(port, key, chat_id):
    create(port, prompt_cache_key=key, max_tokens=1)
    assert port.asked().chat_id == chat_id


def test_echo_scores_a_prompt_of_ids_as_generating_it_did(port):
    first = complete(port, [BOS, 64], max_tokens=4, logprobs=1, logit_bias={"65": 100}).choices[0]
    assert first.text == "bbbb"
    body = {"prompt": [[BOS, 64, 65, 65, 65, 65], [BOS, 66]], "echo": True, "logprobs": 1}
    long, short = port.json(COMPLETIONS, {**body, "max_tokens": 0})["choices"]
    scores = long["logprobs"]
    assert (long["text"], short["text"], short["index"]) == ("<s>abbbb", "<s>c", 1)
    assert scores["tokens"] == ["<s>", *"abbbb"] and scores["text_offset"] == [0, 3, 4, 5, 6, 7]
    assert scores["token_logprobs"][0] is None is scores["top_logprobs"][0]
    assert scores["token_logprobs"][2:] == pytest.approx(first.logprobs.token_logprobs, abs=0.1)
    assert all(
        "b" in top and sum(map(math.exp, top.values())) <= 1 for top in scores["top_logprobs"][2:]
    )


def test_the_token_that_ends_a_completion_is_scored_too(port):
    """lm-eval leaves out the last score, which it takes to be the one new token's."""
    body = {"prompt": [BOS, 64], "echo": True, "logprobs": 1, "max_tokens": 1}
    [choice] = port.json(COMPLETIONS, {**body, "logit_bias": {END: 100}})["choices"]
    assert len(choice["logprobs"]["token_logprobs"]) == 3 and choice["finish_reason"] == "stop"


def test_a_completion_streams_as_it_comes_whole(port):
    port.says("é<think>ok")
    fields = {"echo": True, "logprobs": 0}
    [whole] = port.json(COMPLETIONS, {"prompt": "Hi ", **fields})["choices"]
    chunks = [each["choices"][0] for each in port.stream(COMPLETIONS, {"prompt": "Hi ", **fields})]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"] == "Hi é<think>ok"
    scored = [chunk["logprobs"] for chunk in chunks if chunk["logprobs"]]
    for name in ("tokens", "text_offset"):
        assert [item for scores in scored for item in scores[name]] == whole["logprobs"][name]
    assert whole["logprobs"]["tokens"][3:5] == ["bytes:\\xc3", "bytes:\\xa9"]
    lenient = openai.OpenAI(base_url=f"{port.url}/v1", api_key="-")  # its type has no null reason
    pieces = lenient.completions.create(model="tiny", prompt="Hi ", stream=True)
    assert "".join(piece.choices[0].text for piece in pieces) == "é<think>ok"
