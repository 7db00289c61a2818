"""Qwen3.5's tags, Harmony, Gemma 4, Inkling and DSML, on small templates and on published ones."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from localmla.chat.markups import choose_markup
from localmla.chat.reply import Outline, ReplyParser
from localmla.chat.request import Call, ChatMessage, Tool
from localmla.chat.updates import Arguments, Reasoning, Text
from tests.chat.test_grammar import PLAN, SCHEMA
from tests.chat.test_prompt import CALLED, SYSTEM, TOOLS
from tests.support.chatting import (
    CALLS,
    USER,
    WRITTEN,
    Reply,
    answer,
    processor_for,
    processor_of,
    prompt_of,
    results_for,
)
from tests.support.constrained import admits, wilful
from tests.support.dialects import (
    DSML,
    GEMMA,
    HARMONY,
    INKLING,
    NAMES,
    dialect_of,
    processor_with,
    rest_of,
)
from tests.support.tiny import change_json

NEXT_BLOCK = "<|end|><|start|>assistant"


@pytest.fixture(params=NAMES)
def dialect(request):
    return dialect_of(request.param)


@pytest.fixture
def processor(dialect, tmp_path):
    return processor_with(dialect, tmp_path)


def reply_to(processor, said, seed=0, **fields):
    """Of a model that writes this under the request's own grammar."""
    fields = {"thinking": True, "max_tokens": 2000, **fields}
    return answer(processor, wilful(processor, said, seed, fields.pop("closers", ())), **fields)


def in_order(text, *parts):
    for part in parts:
        _, found, text = text.partition(part)
        assert found, part
    return True


def test_a_tool_loop_with_reasoning(dialect, processor):
    said = dialect.thought.format("Look it up.") + dialect.call
    first = reply_to(processor, said, tools=TOOLS, hides_controls=True)
    assert (first.reasoning.strip(), first.text, first.calls) == ("Look it up.", "", CALLS[:1])
    assert first.done.reason == "tool_calls" and 11 <= first.done.reasoning_tokens < 30
    chat = [USER, first.message, *results_for(first.message)]
    before, after = (prompt_of(processor, *m, tools=TOOLS, thinking=True) for m in ([USER], chat))
    assert "Looks at the sky." in before and "You can use" not in before
    assert after.startswith(before + dialect.thought.format("Look it up.").rstrip())
    assert in_order(after.removeprefix(before), "weather", "Oslo", "Result id-0.")

    said = rest_of(dialect.thought.format("So."), after) + dialect.answer.format("It is cold.")
    second = reply_to(processor, said, messages=chat, tools=TOOLS, hides_controls=True)
    assert (second.reasoning.strip(), second.text, second.calls) == ("So.", "It is cold.", [])
    later = prompt_of(processor, *chat, second.message, USER, tools=TOOLS, thinking=True)
    assert in_order(later, "Oslo", "Result id-0.", "It is cold.", USER.content)


def test_whatever_a_client_sends_has_a_place(dialect, processor):
    """Two calls beside text and reasoning, a late system message, and odd defaults in a schema."""
    odd = {"n": {"enum": [1, 2], "default": 1}, "x": {"oneOf": [{}], "default": None}, "y": True}
    tools = [*TOOLS, Tool("odd", "", {"type": "object", "properties": odd})]
    called = CALLED._replace(content="I will look.", reasoning="Both.")
    chat = [SYSTEM, USER, ChatMessage("system", "Be kind."), called, *results_for(called)]
    text = prompt_of(processor, *chat, tools=tools, thinking=True)
    assert in_order(text, "Be brief.", "Be kind.", "Both.", "I will look.", "Oslo", "Result id-0.")
    assert in_order(text, "Oslo", "clock.now", "Result id-1.") and "You can use" not in text
    assert not text.endswith("<turn|>\n") and '"Result' not in text


def test_a_model_that_writes_whatever_it_may_keeps_to_the_schema(dialect, processor):
    thought, closers = dialect.thought.format("Hm."), [*dialect.tokens, ":", ","]
    for seed in range(4):
        said = thought if seed % 2 or dialect.thought.startswith("{}") else ""
        forced = reply_to(processor, said, seed, closers=closers, tools=[PLAN], forced_tool="plan")
        [(name, arguments)] = forced.calls
        assert (name, forced.text, forced.done.reason) == ("plan", "", "tool_calls")
        jsonschema.validate(json.loads(arguments), SCHEMA)
        shaped = reply_to(processor, said, seed, closers=closers, schema=SCHEMA)
        jsonschema.validate(json.loads(shaped.text), SCHEMA)


def test_a_call_that_the_model_begins_is_held_to_the_tools(dialect, processor):
    said, fields = dialect.thought.format("Hm.") + dialect.call, {"tools": TOOLS, "thinking": True}
    said = said[: said.rindex("<")]
    assert admits(processor, said, **fields)
    assert not admits(processor, said.replace("weather", "whether"), **fields)
    assert not admits(processor, said.replace("2", "two"), **fields)


def test_reasoning_ends_at_its_budget(dialect, processor):
    reply = reply_to(processor, dialect.thought.format("x" * 50), reasoning_budget=9, schema=SCHEMA)
    assert reply.reasoning in ("x" * 8, "x" * 9)
    jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_a_message_is_continued(dialect, processor):
    chat = [USER, ChatMessage("assistant", "It is")]
    assert prompt_of(processor, *chat, continues=True).endswith("It is")
    said = " cold." + dialect.answer.partition("{}")[2]
    assert reply_to(processor, said, messages=chat, continues=True, tools=TOOLS).text == " cold."


@pytest.mark.parametrize(
    ("name", "shown", "levels"),
    [
        ("qwen", "Effort: {}", "low low low medium xhigh xhigh xhigh"),
        ("harmony", "Effort: {}", "low low low medium high high high"),
        ("gpt-oss", "Reasoning: {}", "low low low medium high high high"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(name, shown, levels, tmp_path):
    processor = processor_with(dialect_of(name), tmp_path)
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    for effort, level in zip(efforts, levels.split(), strict=True):
        assert shown.format(level) in prompt_of(processor, USER, effort=effort)
        as_variable = prompt_of(processor, USER, variables={"reasoning_effort": effort})
        assert shown.format(level) in as_variable
    assert shown.format("low") in prompt_of(processor, USER, thinking=False)
    assert processor.has_effort_dial and processor.has_thinking_switch == (name == "qwen")


@pytest.mark.parametrize(
    ("name", "shown", "levels"),
    [
        ("inkling", "Effort: {}", "none minimal max none"),
        ("inkling-2", "level: {}<", "0 0.1 0.99 0"),
    ],
)
def test_the_efforts_of_inkling(name, shown, levels, tmp_path):
    processor = processor_with(dialect_of(name), tmp_path)
    asked = [{"effort": each} for each in ("none", "minimal", "xhigh")]
    asked.append({"effort": "high", "thinking": False})
    for fields, level in zip(asked, levels.split(), strict=True):
        assert shown.format(level) in prompt_of(processor, USER, **fields)


def test_inkling_makes_several_calls_after_its_text_with_or_without_their_names(tmp_path):
    clock = '<|content_invoke_tool_json|>{"name":"clock.now","args":{}}'
    blocks = "<|content_text|>Wait.", clock, INKLING.call
    said = "<|end_message|><|message_model|>".join(blocks)
    reply = reply_to(processor_with(INKLING, tmp_path), said, tools=TOOLS)
    assert reply[:3] == ("", "Wait.", CALLS[::-1])
    assert Reply.of(read(INKLING, "No header.", 1)).text == "No header."


def test_inklings_template_is_told_whose_result_it_is(tmp_path):
    source = INKLING.template + "{{ messages | map(attribute='name') | select | join(' ') }}"
    processor = processor_with(INKLING._replace(template=source), tmp_path)
    assert "weather clock.now" in prompt_of(processor, USER, CALLED, *results_for(CALLED))


def test_nemotron_has_a_switch_for_a_lesser_effort(tmp_path):
    processor = processor_for(
        tmp_path, "{{ 'Briefly: ' if medium_effort }}{{ messages[0].content }}"
    )
    prompts = [prompt_of(processor, USER, effort=each) for each in ("low", "medium", "high", None)]
    assert [text.startswith("Briefly") for text in prompts] == [True, True, False, False]
    assert processor.has_effort_dial


def test_the_efforts_of_qwen_3_8(tmp_path):
    processor = processor_with(dialect_of("qwen3.8"), tmp_path)
    assert "set to xhigh" in prompt_of(processor, USER, effort="high")
    assert "set to low" in prompt_of(processor, USER, effort="low")
    assert prompt_of(processor, USER, effort="minimal").endswith("</think>\n\n")


@pytest.mark.parametrize("name", ["gemma", "gemma-4", "qwen3.5", "nemotron"])
def test_an_effort_works_the_switch_of_a_template_without_a_dial(name, tmp_path):
    processor = processor_with(dialect_of(name), tmp_path)
    on, off = (prompt_of(processor, USER, thinking=each) for each in (True, False))
    assert [prompt_of(processor, USER, effort=each) for each in ("high", "none")] == [on, off]
    assert processor.has_thinking_switch and not processor.has_effort_dial


def read(dialect, text, size, calls="many"):
    parser = ReplyParser(Outline(markup=choose_markup(dialect.template), calls=calls))
    pieces = [each for at in range(0, len(text), size) for each in parser.add(text[at : at + size])]
    return pieces + parser.add("", last=True)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    "header",
    [
        " to=functions.f<|channel|>commentary json",
        " to=functions.f<|channel|>commentary",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>analysis to=functions.f code",
    ],
)
def test_harmony_has_several_headers_for_a_call(header, size, tmp_path):
    thoughts = [f"<|channel|>analysis<|message|>{text}" for text in ("One.", "Two.")]
    remark, call = "<|channel|>commentary<|message|>Wait.", header + '<|message|>{"a":"<|end|"}'
    said = NEXT_BLOCK.join([*thoughts, remark, call])
    reply = Reply.of(read(HARMONY, said, size))
    assert reply[:3] == ("One.\n\nTwo.", "Wait.", [("f", '{"a":"<|end|"}')])
    assert admits(processor_with(HARMONY, tmp_path), said, tools=[Tool("f")])


@pytest.mark.parametrize(
    ("said", "pieces"),
    [
        ("<|channel|>final<|message|>Write <|end|> there.<|end|>", [Text("Write <|end|> there.")]),
        ("No header.", [Text("No header.")]),
        ("<|channel|>analysis to=python code<|message|>1 + 1", [Reasoning("1 + 1")]),
        ("<|channel|>fin", []),
    ],
)
def test_harmony_without_tools(said, pieces):
    assert Reply.of(read(HARMONY, said, 1, "text"))[:3] == Reply.of(pieces)[:3]


_TEXTS = st.text('ab :,{}[]"\\\n<|é', max_size=6)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.floats(-9, 9) | _TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXTS, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return processor_with(GEMMA, tmp_path_factory.mktemp("gemma"))


@given(st.dictionaries(_TEXTS, _VALUES, max_size=3), st.integers(1, 9))
def test_gemma_reads_and_admits_whatever_it_writes(gemma, arguments, size):
    said = choose_markup(GEMMA.template).write([Call("", "f", json.dumps(arguments))] * 2)
    calls = Reply.of(read(GEMMA, "Well." + said, size)).calls
    assert [(name, json.loads(text)) for name, text in calls] == [("f", arguments)] * 2
    assert admits(gemma, said, tools=[Tool("f")], tool_choice="required")


@pytest.mark.parametrize("name", ["gemma", "gemma-4", "gemma-first", "gemma-4-first"])
def test_gemma_ends_its_turn_when_the_user_speaks_after_a_result(name, tmp_path):
    processor = processor_with(dialect_of(name), tmp_path)
    text = prompt_of(processor, USER, CALLED, *results_for(CALLED), USER, tools=TOOLS)
    assert "<tool_response|><turn|>\n<|turn>user" in text


@pytest.mark.parametrize("name", ["gemma-first", "gemma-4-first"])
def test_the_first_template_of_gemma_gets_results_in_its_own_form(name, tmp_path):
    processor, called = processor_with(dialect_of(name), tmp_path), CALLED._replace(content="Wait.")
    chat = [USER, called, *results_for(called)]
    text = prompt_of(processor, *chat, tools=TOOLS, thinking=True)
    assert in_order(text, "Wait.", "call:weather", "<tool_call|><|tool_response>response:weather")
    assert text.endswith('response:clock.now{value:<|"|>Result id-1.<|"|>}<tool_response|>')
    chat += [ChatMessage("assistant", "Cold."), ChatMessage("tool", "Stray.")]
    later = prompt_of(processor, *chat, tools=TOOLS, thinking=True)
    assert later.startswith(text + "Cold.<turn|>\n<|turn>user\nStray.")


def test_gemma_writes_null_as_python_does_and_a_cut_call_stays_cut():
    pieces = read(GEMMA, '<|tool_call>call:f{a:None,b:<|"|>unfini', 1000)
    arguments = "".join(piece.text for piece in pieces if isinstance(piece, Arguments))
    assert arguments == '{"a": null, "b": "unfini'


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_finished_turn_keeps_its_calls_and_the_text_before_them(processor, is_answered):
    called = CALLED._replace(content="I will look.")
    rest = [*results_for(called), ChatMessage("assistant", "It is cold.")] if is_answered else []
    text = prompt_of(processor, USER, called, *rest, USER, tools=TOOLS, thinking=True)
    assert "I will look." in text and in_order(text, "Oslo", "clock.now", USER.content)


@pytest.mark.parametrize(("name", "family"), [("v3.2", "deepseek_v32"), ("v4", "deepseek_v4")])
def test_deepseek_gets_our_template_which_lays_a_chat_out_as_llama_cpps(name, family, tmp_path):
    """But for the words that introduce the tools, and V3.2's opener where it must not reason."""
    dialect = dialect_of(f"deepseek-{name}")
    processor_with(dialect._replace(template=""), folder := tmp_path / "own")
    change_json(folder / "tokenizer_config.json", chat_template=None)
    change_json(folder / "config.json", model_type=family)
    ours = processor_of(folder)
    assert prompt_of(ours, USER, thinking=True).endswith(
        f"{USER.content}{dialect.tokens[2]}<think>"
    )
    theirs = processor_with(dialect_of(f"deepseek-{name}-gguf"), tmp_path / "theirs")
    called, said = (
        CALLED._replace(content="Wait.", reasoning="Both."),
        ChatMessage("assistant", "No."),
    )
    chat = [SYSTEM, USER, called, *results_for(called), said._replace(reasoning="Hm."), USER]
    for end, thinking in itertools.product((2, 5, 7), (False, True)):
        own, other = (prompt_of(each, *chat[:end], thinking=thinking) for each in (ours, theirs))
        assert own == (other if thinking else other.replace("<think></think>", "</think>"))


def test_dsml_says_which_values_are_strings():
    said = WRITTEN["Dsml"].replace('"false">2', '"true">2').replace('"true">Oslo', '"false">[1]')
    assert Reply.of(read(DSML, said, 1)).calls[0] == ("weather", '{"city": [1], "days": "2"}')
