"""From tools, calls and results to a prompt, and a whole request around the parser."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localmla.chat import processor
from localmla.chat.request import Call, ChatMessage, GenerationRequest, PromptTooLongError, Tool
from localmla.errors import InputError
from tests.support.chatting import (
    CALLS,
    CLOCK,
    CONTEXT,
    MARKUP_TOKENS,
    USER,
    WEATHER,
    WRITTEN,
    answer,
    processor_for,
    prompt_of,
    results_for,
    stand_in_engine,
    template_for,
)
from tests.support.tiny import CONTROLS, TEMPLATE

TOOLS = [WEATHER, CLOCK]
SYSTEM = ChatMessage("system", "Be brief.")
CALLED = ChatMessage("assistant", calls=[Call(f"id-{n}", *call) for n, call in enumerate(CALLS)])
# With a place for everything. It makes a tag of each keyword in a schema, as Qwen3-Coder's does.
NATIVE = """
{%- for tool in tools or [] %}OFFER {{ tool | tojson }}
{%- for key in tool.function.parameters %}<{{ key }}>{% endfor %}{% endfor %}{{ note }}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ '<think>' if enable_thinking }}{% endif %}"""
STRICT = """
{%- for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}
{{ raise_exception('Take turns.') }}{% endif %}({{ m.role }}){{ m.content }}{% endfor %}"""


@pytest.fixture
def native(tmp_path):
    return processor_for(tmp_path, NATIVE)


@pytest.mark.parametrize("family", WRITTEN)
def test_a_round_trip_where_the_template_has_no_place_for_tools(family, tmp_path):
    processor, engine = processor_for(tmp_path, template_for(family)), stand_in_engine()
    first = answer(processor, engine, tools=TOOLS, script=WRITTEN[family])
    assert first.calls == CALLS and first.done.reason == "tool_calls"
    messages = [USER, first.message, *results_for(first.message)]
    text = prompt_of(processor, *messages, tools=TOOLS)
    assert all(part in text for part in ("Looks at the sky.", "Result id-0.", "Result id-1."))
    second = answer(processor, engine, messages=messages, tools=TOOLS, script="Fine.")
    assert (second.text, second.done.reason) == ("Fine.", "stop")
    assert second.done.cached_tokens == first.done.prompt_tokens + first.done.completion_tokens - 1


def test_a_template_with_places_of_its_own_gets_back_exactly_what_was_written(native):
    call = '{"name": "weather", "arguments": {"city":"\\u00e9"}}'
    said = f"hm</think>Well.\n<tool_call>\n{call}\n</tool_call>"
    reply = answer(native, tools=TOOLS, thinking=True, script=said)
    assert (reply.reasoning, reply.done.reasoning_tokens) == ("hm", 3)
    before = prompt_of(native, USER, tools=TOOLS, thinking=True)
    after = prompt_of(native, USER, reply.message, *results_for(reply.message), tools=TOOLS)
    assert before.startswith("OFFER") and "You can use" not in before
    assert after.startswith(f"{before}{said}<|im_end|><|im_start|>toolcall00000\nResult id-0.")


def test_results_are_put_in_the_order_of_their_calls(native):
    results = results_for(CALLED)
    assert prompt_of(native, USER, CALLED, *results[::-1]) == prompt_of(
        native, USER, CALLED, *results
    )
    assert "call00001\nResult id-1." in prompt_of(native, USER, CALLED, results[1])


@pytest.mark.parametrize("family", ["Qwen3", "Glm"])
def test_earlier_arguments_that_are_not_json_are_kept(family, tmp_path):
    called = ChatMessage("assistant", calls=[Call("a", "weather", '{"city": Osl')])
    assert '{"city": Osl' in prompt_of(
        processor_for(tmp_path, template_for(family)), USER, called, USER
    )


def test_reasoning_is_fed_back_from_its_field_or_from_the_content(native, tmp_path):
    apart = ChatMessage("assistant", "Yes.", reasoning="hm")
    inline = ChatMessage("assistant", "<think>hm</think>\n\nYes.")
    assert prompt_of(native, USER, apart, USER) == prompt_of(native, USER, inline, USER)
    assert "<think>hm</think>Yes." in prompt_of(native, USER, apart, USER)
    assert inline.content in prompt_of(
        processor_for(tmp_path / "plain", TEMPLATE), USER, apart, USER
    )


def test_a_template_that_refuses_a_system_and_demands_turns(tmp_path):
    hello, more = ChatMessage("assistant", "Hello."), ChatMessage("user", "More.")
    processor = processor_for(tmp_path, STRICT)
    assert prompt_of(processor, hello, more, more) == "(user)(assistant)Hello.(user)More.\n\nMore."
    text = prompt_of(processor, SYSTEM, USER, CALLED, *results_for(CALLED), more, tools=TOOLS)
    parts = ["(user)Be brief.", "the sky", USER.content, WRITTEN["Taught"], "id-1.", "More."]
    assert [text.index(part) for part in parts] == sorted(text.index(part) for part in parts)


def test_a_template_that_drops_the_system_without_a_word(tmp_path):
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    assert "Be brief." in prompt_of(processor_for(tmp_path, template), SYSTEM, USER)


@pytest.mark.parametrize("kind", ["bytes", "tiktoken", "sentencepiece"])
@pytest.mark.parametrize("template", [NATIVE, template_for("Qwen3Coder"), template_for("Kimi")])
def test_text_anywhere_that_spells_a_control_token_stays_text(kind, template, tmp_path):
    processor = processor_for(tmp_path, template, kind)

    def tokens(text, name, keyword):
        schema = {"properties": {text: {"enum": [text]}}, keyword: 1}
        call = Call(text, name, json.dumps({text: [text], name: text}, ensure_ascii=False))
        messages = [
            ChatMessage("system", text),
            ChatMessage("user", text),
            ChatMessage("assistant", text, text, [call]),
            ChatMessage("tool", text, call_id=text),
        ]
        request = GenerationRequest(
            messages=messages,
            tools=[Tool("f", text, schema)],
            variables={"note": text},
            schema=schema,
        )
        return processor.tokenize(request)

    def controls(prompt):
        return [token for token in prompt if token in processor.tokenizer.added.values()]

    spelled = "\ufdd0".join([*CONTROLS, *MARKUP_TOKENS]) + "<\ufdd0|im_end|><\ufdd1|im_end|>"
    prompt = tokens(spelled, "<|im_end|", "|im_end|")
    assert controls(prompt) == controls(tokens("text", "name", "keyword"))
    spaced = {ord("\N{LOWER ONE EIGHTH BLOCK}"): " "}  # which is all one to SentencePiece
    assert (
        processor.tokenizer.decode(prompt).translate(spaced).count(spelled.translate(spaced)) >= 10
    )


@pytest.mark.parametrize("family", WRITTEN)
def test_with_tool_choice_none_no_call_and_no_markup_appears(family, tmp_path):
    processor = processor_for(tmp_path, template_for(family))
    reply = answer(processor, tools=TOOLS, tool_choice="none", script="Well." + WRITTEN[family])
    assert (reply.text, reply.calls, reply.done.reason) == ("Well.", [], "stop")
    assert prompt_of(processor, USER, tools=TOOLS, tool_choice="none") == prompt_of(processor, USER)


def test_a_call_cut_by_the_limit_ends_with_length(native):
    reply = answer(native, tools=TOOLS, script=WRITTEN["Qwen3"], max_tokens=40)
    assert reply.done.reason == "length" and reply.done.completion_tokens == 40
    assert CALLS[0][1].startswith(reply.calls[0][1]) and reply.calls[0] != CALLS[0]


@pytest.mark.parametrize("kind", ["bytes", "tiktoken", "sentencepiece"])
def test_the_pitfalls_of_streams(kind, tmp_path):
    processor = processor_for(tmp_path, NATIVE, kind)
    stopped = answer(processor, script="STOP! more", stop=["x", "STOP"])
    assert (stopped.text, stopped.done.reason, stopped.done.stop) == ("", "stop", "STOP")
    assert answer(processor, script="a語 😀").text == "a語 😀"
    assert answer(processor, script="a</think>b", thinking=True)[:2] == ("a", "b")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_continued_message_and_a_raw_prompt_keep_their_first_space(kind, tmp_path):
    processor, begun = processor_for(tmp_path, NATIVE, kind), ChatMessage("assistant", "It is")
    assert prompt_of(processor, USER, begun, continues=True).endswith("assistant\nIt is")
    assert (
        answer(processor, messages=[USER, begun], continues=True, script=" cold.").text == " cold."
    )
    assert answer(processor, prompt="It is", script=" <think>a").text == " <think>a"
    assert prompt_of(processor, USER, begun._replace(content=""), continues=True) == prompt_of(
        processor, USER
    )


@pytest.mark.parametrize("kind", ["bytes", "tiktoken", "sentencepiece"])
def test_a_replys_characters_are_whole_wherever_the_prompt_ends(kind, tmp_path):
    processor = processor_for(tmp_path, NATIVE, kind)
    for prompt, said in [("東京", "です。"), ("😀\n", "\nYes."), ("It is", " \ufffd")]:
        assert answer(processor, prompt=prompt, script=said).text == said


def test_a_prompt_past_the_context_is_refused_with_both_counts(native):
    with pytest.raises(PromptTooLongError, match=f"{CONTEXT + 1} tokens.*{CONTEXT}"):
        answer(native, prompt=[1] * (CONTEXT + 1))
    reply = answer(native, prompt=[1] * (CONTEXT - 3), max_tokens=10**9)
    assert (reply.done.reason, reply.done.completion_tokens) == ("length", 3)


def test_a_huge_prompt_is_refused_after_a_part_of_it_is_tokenized(native, monkeypatch):
    encode, sizes = native.tokenizer.encode, []
    monkeypatch.setattr(native.tokenizer, "encode", lambda t: sizes.append(len(t)) or encode(t))
    for fields in ({"prompt": "a" * 10**6}, {"messages": [ChatMessage("user", "a" * 10**6)]}):
        with pytest.raises(PromptTooLongError, match=rf"about \d+ tokens.*{CONTEXT}"):
            native.prepare(GenerationRequest(**fields))
    assert 0 < sum(sizes) < 10**5


def test_a_prompt_of_long_tokens_that_just_fits_is_not_refused(native, monkeypatch):
    monkeypatch.setattr(processor, "_SLICE_CHARACTERS", 1000)  # which cuts through tokens
    reply = answer(native, prompt="<|im_start|>" * (CONTEXT - 1), max_tokens=1)
    assert reply.done.prompt_tokens == CONTEXT - 1


def test_a_base_model_takes_raw_prompts_only(tmp_path):
    processor = processor_for(tmp_path, None)
    assert answer(processor, prompt="a", script="b").text == "b"
    with pytest.raises(InputError, match="no chat template"):
        answer(processor)


def test_two_requests_that_differ_in_one_line_share_what_comes_before_it(native):
    engine, rules = stand_in_engine(), "Be brief.\n" * 9
    replies = [
        answer(native, engine, messages=[ChatMessage("system", rules + day), USER], script="")
        for day in ("Monday", "Friday")
    ]
    shared = len(native.tokenizer.encode("<|im_start|>system\n" + rules))
    assert [reply.done.cached_tokens for reply in replies] == [0, shared]
    assert replies[1].updates[1].cached == shared


WORDS = st.sampled_from(["", "a", " \n", "<think>", "<think>a</think>", "{}", "[1", "<|im_end|"])
MESSAGES = st.builds(
    ChatMessage,
    st.sampled_from(["system", "user", "assistant", "tool"]),
    WORDS,
    WORDS,
    st.lists(st.builds(Call, WORDS, WORDS, WORDS), max_size=2),
    WORDS,
)


@pytest.mark.parametrize(
    "template", [NATIVE, STRICT, template_for("Glm")], ids=["native", "strict", "glm"]
)
def test_messages_in_any_order_make_a_prompt(template, tmp_path):
    processor = processor_for(tmp_path, template)

    @given(st.lists(MESSAGES, min_size=1, max_size=4), st.booleans())
    def check(messages, has_tools):
        continues = messages[-1].role == "assistant" and not messages[-1].calls
        text = prompt_of(processor, *messages, tools=TOOLS * has_tools, continues=continues)
        assert all(m.content in text for m in messages if m.role != "assistant")

    check()


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "no messages"),
        ({"tools": [Tool("a b")]}, "no name"),
        ({"tools": [CLOCK, CLOCK]}, "2 tools are called"),
        ({"tools": [Tool(f"t{n}") for n in range(513)]}, "at most 512"),
        ({"tools": [Tool("t", "", nested(64))]}, "nested"),
        ({"prompt": "\ud800"}, "Unicode"),
        ({"reasoning_budget": -1}, "reasoning_budget"),
        ({"tools": [Tool("t", "x" * 2**22)]}, "Shorten"),
        ({"tools": [CLOCK], "forced_tool": "other"}, "no tool 'other'"),
        ({"tool_choice": "required"}, "no tools"),
        ({"variables": nested(64)}, "nested"),
        ({"continues": True}, "assistant"),
        ({"prompt": "a", "tools": [CLOCK]}, "raw prompt"),
        ({"prompt": ""}, "no tokens"),
        ({"prompt": [10**9]}, "no token id"),
        ({"stop": [""]}, "stop strings"),
        ({"max_tokens": -2}, "max_tokens"),
    ],
)
def test_bad_requests(native, fields, named):
    with pytest.raises(InputError, match=named):
        answer(native, **fields)
