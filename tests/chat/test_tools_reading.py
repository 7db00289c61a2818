"""From what a model writes to calls, in every family's markup."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.chat import scanner
from localmla.chat.generation import merged
from localmla.chat.markups import choose_markup
from localmla.chat.reply import Outline, ReplyParser
from localmla.chat.request import Call, Tool
from localmla.chat.updates import Arguments
from tests.support.chatting import CALLS, CLOCK, WEATHER, Reply
from tests.support.constrained import WRITTEN, template_for

MARKUPS = {family: choose_markup(template_for(family)) for family in WRITTEN}
every_family = pytest.mark.parametrize("family", [name for name in WRITTEN if name != "Taught"])


def read(family, chunks, tools=(WEATHER, CLOCK), **outline):
    """A string is read a character at a time."""
    outline = {"markup": MARKUPS[family], "calls": "many", "tools": tools, **outline}
    parser = ReplyParser(Outline(**outline))
    pieces = [piece for chunk in chunks for piece in parser.add(chunk)]
    return Reply.of(pieces + parser.add("", last=True))


@pytest.mark.parametrize("family", WRITTEN)
def test_each_markup_is_recognized_read_and_written(family):
    markup = MARKUPS[family]
    assert type(markup).__name__ == family.partition("-")[0]
    said = "why".join(markup.thought) + "\nLet me see." + WRITTEN[family] + "\nDone."
    assert read(family, said)[:3] == ("why", "Let me see.Done.", CALLS)
    assert markup.write([Call("", *call) for call in CALLS]) == WRITTEN[family]


@pytest.mark.parametrize("family", sorted(WRITTEN.keys() - {"MiniCpm3"}))
def test_arguments_are_passed_on_while_they_are_written(family):
    parser = ReplyParser(Outline(markup=MARKUPS[family], calls="many", tools=[WEATHER]))
    pieces = parser.add(WRITTEN[family].partition("lo")[0])
    assert Reply.of(pieces).calls == [("weather", '{"city": "Os')]


def test_a_fence_and_its_word_as_separate_tokens_leave_clean_json():
    before, _, after = WRITTEN["DeepSeekR1"].partition("```json")
    assert read("DeepSeekR1", [before, "```", "json", after])[1:3] == ("", CALLS)


@every_family
def test_without_parallel_calls_the_first_ends_the_reply(family):
    assert read(family, WRITTEN[family] + "more", calls="one")[1:3] == ("", CALLS[:1])


@every_family
def test_without_tools_markup_is_text(family):
    assert read(family, WRITTEN[family], calls="text")[1:3] == (WRITTEN[family], [])


@every_family
def test_stop_strings_end_the_text_and_leave_calls_alone(family):
    reply = read(family, f"Os{WRITTEN[family]}to Oslo", stops=["Oslo"])
    assert reply[1:3] == ("Osto ", CALLS)


@every_family
@pytest.mark.parametrize("rest", ["", " is how a call starts.", "\n{]", '[{"name": 5}]', "\n\n<"])
def test_broken_markup_comes_back_as_text(family, rest):
    said = f"So:\n{MARKUPS[family].opener}{rest}"
    assert read(family, said)[1:3] == (said, [])


@every_family
def test_a_call_after_broken_markup_is_still_read(family):
    broken = MARKUPS[family].opener + "?"
    assert read(family, broken + WRITTEN[family])[1:3] == (broken, CALLS)


@every_family
def test_a_reply_cut_anywhere_loses_no_value_and_passes_no_part_off_as_whole(family):
    for end in range(len(said := WRITTEN[family])):
        reply = read(family, [said[:end]])
        assert reply.calls or reply.text == said[:end]
        if said[:end].endswith("Osl"):
            assert "Osl" in reply.text or reply.calls == [("weather", '{"city": "Osl')]


@pytest.mark.parametrize(
    ("family", "said", "calls"),
    [
        ("Granite", '<|tool_call|>[{"arguments": {"a": [1]}, "name": "f"}]', ['{"a": [1]}']),
        ("Granite", '<tool_call> {"name": "f"}', ["{}"]),
        ("Mistral", '[TOOL_CALLS] [{"name":"f","arguments":{"a":1},"id":"x"}]', ['{"a":1}']),
        ("Qwen3", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', ['{"a": 1}']),
        ("Qwen3", '<tool_call>{"name": "f", "parameters": {"a": 1}</tool_call>', ['{"a": 1}']),
        ("Qwen3", '<tool_call>{"name": "f", "arguments": {"a": </tool_call>', ['{"a": ']),
        ("Glm", "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n", ['{"a": 1}']),
        (
            "MiniCpm3",
            "<|tool_call_start|>f(a='''it's''', b=(None, true), from={'c': -1.5})<|tool_call_end|>",
            ['{"a": "it\'s", "b": [null, true], "from": {"c": -1.5}}'],
        ),
    ],
)
def test_the_liberties_that_models_take(family, said, calls):
    reply = read(family, said)
    assert not reply.text.strip() and reply.calls == [("f", arguments) for arguments in calls]


@pytest.mark.parametrize(
    "value", ["open({path!r}, 'w')", "[open({path!r}, 'w')]", "9**9**9", "{{1}}"]
)
def test_python_is_never_run(value, tmp_path):
    said = f"<|tool_call_start|>\n```python\nf(a={value.format(path=str(tmp_path / 'x'))})\n```"
    assert read("MiniCpm3", said)[1:3] == (said, []) and not (tmp_path / "x").exists()


@pytest.mark.parametrize("family", ["Glm", "Qwen3Coder", "MiniMax"])
@pytest.mark.parametrize(
    ("schema", "bare", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, ' "a"\n\\ ', ' "a"\n\\ '),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "null"]}, "null", None),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/$defs/size/anyOf/1"}, "12", 12),
        ({"$ref": "#/$defs/size/anyOf/2"}, "12", 12),
        ({"$ref": "#/$defs/a~1b%20c"}, "12", 12),
        ({}, '{"b": [1]}', {"b": [1]}),
        ({}, "NaN", "NaN"),
    ],
)
def test_the_schema_says_what_a_bare_value_is(family, schema, bare, value):
    text, number = {"type": "string"}, {"type": "integer"}
    parts = {"code": text, "size": {"anyOf": [text, number]}, "a/b c": number}
    tool = Tool("f", "", {"properties": {"a": schema}, "$defs": parts})
    said = MARKUPS[family].write([Call("", "f", json.dumps({"a": bare}))])
    assert json.loads(read(family, said, [tool]).calls[0][1]) == {"a": value}


def test_minimax_reasoning_lacks_the_line_end_that_its_template_adds():
    assert read("MiniMax", "a\n\n</think>\n\nb", start="reasoning")[:2] == ("a\n", "b")


def test_granite_marks_the_answer_that_follows_its_reasoning():
    assert read("Granite", "<think>a</think><response>b</response>")[:2] == ("a", "b")


def test_markup_inside_a_json_answer_is_text():
    said = json.dumps({"example": WRITTEN["Glm"]})
    assert read("Glm", said, schema={})[1:3] == (said, [])


TEXTS = st.text("ab\"'\\\n {}[](),`<é😀", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@every_family
@settings(max_examples=20)
@given(TEXTS, st.lists(VALUES, max_size=2))
def test_any_arguments_survive_writing_and_reading(family, text, values):
    arguments = {"city": text, "more": values}
    said = MARKUPS[family].write([Call("", "weather", json.dumps(arguments))] * 2)
    reply = read(family, said)
    assert not reply.text and [json.loads(call[1]) for call in reply.calls] == [arguments] * 2


@every_family
@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.sampled_from(["many", "one", "none"]))
def test_how_damaged_markup_is_cut_up_changes_nothing(family, random, calls):
    said = "hm".join(MARKUPS[family].thought) + "a\n" + WRITTEN[family] * 2
    for _ in range(random.randrange(4)):
        at, other = random.randrange(len(said)), random.randrange(len(said))
        patch = random.choice(["", '"', "\\", said[other : other + random.randrange(30)]])
        said = said[:at] + patch + said[at + random.randrange(9) :]
    cuts = sorted(random.choices(range(len(said)), k=20))
    chunks = [said[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    replies = (
        read(family, each, calls=calls, stops=["}x", "l>"]) for each in (said, [said], chunks)
    )
    first, *others = (list(merged(reply.updates)) for reply in replies)
    assert others == [first, first]


@every_family
@pytest.mark.parametrize("filler", ["a", " ", "[", '"', "<"])
def test_no_text_is_looked_at_again_and_again(family, filler, monkeypatch):
    """The scanner never goes back, so its work is what it still holds after each piece."""
    held, feed = [], scanner.Scanner.feed

    def measured(self, text, last):
        feed(self, text, last)
        held.append(len(self._text))

    monkeypatch.setattr(scanner.Scanner, "feed", measured)
    for place in ("weather", "Oslo", "2"):
        before, _, after = WRITTEN[family].partition(place)
        reply = read(family, [before, *[filler * 10] * 150, after])
        said = reply.text + "".join(u.text for u in reply.updates if isinstance(u, Arguments))
        assert filler == " " or said.count(filler) >= 1500
        assert max(held[-152:-2]) < 60
