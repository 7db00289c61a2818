"""Schemas and calls, against a model that writes whatever it may: every reply is valid."""

import copy
import json
import socket

import jsonschema
import pytest

from localmla.chat import grammar, matcher
from localmla.chat.constraints import rules
from localmla.chat.markups import choose_markup
from localmla.chat.request import ANY_OBJECT, GenerationRequest, Tool
from localmla.errors import InputError
from tests.support.chatting import (
    CALLS,
    CLOCK,
    USER,
    WEATHER,
    answer,
    processor_for,
    prompt_of,
    stand_in_engine,
)
from tests.support.constrained import END, WRITTEN, admits, family_processor, template_for, wilful
from tests.support.tiny import CONTROLS, TEMPLATE

SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "unit": {"enum": ["1", "true", "deg C"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "tag": {"const": END},
        "place": {"$ref": "#/$defs/place"},
        "from": {"type": ["integer", "null"], "minimum": -5, "maximum": 5},
        "side": {"anyOf": [{"enum": ["none", "nul"]}, {"type": "null"}]},
    },
    "required": ["unit", "code", "place"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
PLAN = Tool("plan", "", SCHEMA)
THINKER = "{# <think> #}" + TEMPLATE + "{{ '<think>' if enable_thinking }}"
every_family = pytest.mark.parametrize("family", WRITTEN)
tokens_or_spelled = pytest.mark.parametrize("spelled", [False, True], ids=["tokens", "spelled"])


@pytest.fixture
def plain(tmp_path):
    return family_processor(tmp_path)


@pytest.mark.parametrize("kind", ["bytes", "tiktoken", "sentencepiece"])
@pytest.mark.parametrize("schema", [SCHEMA, ANY_OBJECT], ids=["schema", "any"])
def test_every_reply_validates(kind, schema, tmp_path):
    processor = family_processor(tmp_path, kind=kind)
    replies = [answer(processor, wilful(processor, seed=n), schema=schema) for n in range(6)]
    for reply in replies:
        assert reply.done.reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies}) > 3


@tokens_or_spelled
@every_family
def test_forced_calls_validate(family, spelled, tmp_path):
    processor = family_processor(tmp_path, family, spelled=spelled)
    tools = {"plan": PLAN, "count": Tool("count", "", wide(2))}
    for seed in range(4):
        forced = "plan" if seed % 2 else None
        fields = {"tools": list(tools.values()), "tool_choice": "required", "forced_tool": forced}
        reply = answer(processor, wilful(processor, seed=seed), **fields)
        assert (reply.text, reply.done.reason) == ("", "tool_calls")
        assert not forced or [name for name, _ in reply.calls] == [forced]
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), tools[name].parameters)


@tokens_or_spelled
@every_family
def test_under_auto_a_begun_call_validates_after_text_reasoning_or_a_call(
    family, spelled, tmp_path
):
    processor = family_processor(tmp_path, family, THINKER, spelled)
    markup = choose_markup(template_for(family))
    opener, closer = markup.thought
    thought = f"Is é {markup.opener} a call?"
    leads = [("1 < 2: ", None), (f"\n{opener}{thought}{closer}\n", None), (WRITTEN[family], None)]
    leads += [(thought + closer, True)] * (opener == "<think>")
    for seed, (lead, thinking) in enumerate(leads):
        engine = wilful(processor, lead + markup.opener + "?", seed)
        tools = {tool.name: tool for tool in (PLAN, WEATHER, CLOCK) if tool is PLAN or seed == 2}
        reply = answer(processor, engine, tools=[*tools.values()], thinking=thinking)
        assert reply.reasoning == (thought if thought in lead else "")
        assert len(reply.calls) > (2 if seed == 2 else 0) and reply.done.reason == "tool_calls"
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), tools[name].parameters)


@pytest.mark.parametrize("opener", ["<tool_call>", "<|tool_call|>"])
def test_either_of_granites_openers_begins_a_call(opener, tmp_path):
    processor = family_processor(tmp_path, "Granite")
    reply = answer(processor, wilful(processor, f'1 < 2: {opener}[{{"label"'), tools=[PLAN])
    assert reply.text.startswith("1 < 2: ") and reply.calls[0][0] == "plan"
    jsonschema.validate(json.loads(reply.calls[0][1]), SCHEMA)


def test_wrong_arguments_before_the_name_do_not_pick_another_tool(tmp_path):
    processor, clock = family_processor(tmp_path, "Granite"), Tool("clock", "", {"properties": {}})

    def passes(arguments, name, other):
        said = f'<tool_call>[{{"arguments": {arguments}, "name": "{name}"}}]'
        return admits(processor, said, tools=[WEATHER, other])

    assert not passes('{"place": "Oslo"}', "clock", clock) and passes("{}", "clock", clock)
    assert passes('{"city": "Oslo", "more": 1}', "weather", clock)
    assert passes('{"place": "Oslo"}', "store", Tool("store", "", {"type": "object"}))


def test_a_token_that_ends_a_marker_may_go_on_only_as_the_grammar_does(tmp_path):
    processor = processor_for(tmp_path, template_for("Granite", THINKER), controls=CONTROLS[:3])
    call = '[{"name": "clock.now"}]'
    [fits], [strays] = map(processor.tokenizer.encode, (">[", ">x"))
    opener, closer = map(processor.tokenizer.encode, ("<tool_call", "</think"))
    assert admits(processor, [*opener, fits, *processor.tokenizer.encode(call[1:])], tools=[CLOCK])
    assert not admits(processor, [*opener, strays], tools=[CLOCK])
    said = [*closer, fits, *processor.tokenizer.encode("]")]
    assert admits(processor, said, schema={"type": "array"}, thinking=True)
    assert not admits(processor, [*closer, strays], schema={"type": "array"}, thinking=True)


@pytest.mark.parametrize("fields", [{}, {"tool_choice": "required"}], ids=["auto", "required"])
def test_a_copy_of_a_matcher_goes_its_own_way(fields, tmp_path):
    processor = family_processor(tmp_path, "Qwen3", THINKER, spelled=True)
    tokens = processor.tokenizer.encode("<think>a</think>" + WRITTEN["Qwen3"])
    request = GenerationRequest(messages=[USER], tools=[WEATHER, CLOCK], **fields)
    copied, untouched = (processor.prepare(request).engine_request.grammar for _ in range(2))
    for at, token in enumerate(tokens):
        ahead = copy.copy(copied)
        for later in tokens[at : at + 12]:
            ahead.accept(later)
        assert repr(copied.allowed()) == repr(untouched.allowed())
        copied = copy.copy(copied)
        copied.accept(token)
        untouched.accept(token)


@pytest.mark.parametrize("controls", [CONTROLS, CONTROLS[:3]], ids=["tokens", "spelled"])
@pytest.mark.parametrize("opened", [True, None])
def test_the_schema_holds_after_the_reasoning(controls, opened, tmp_path):
    processor = processor_for(tmp_path, THINKER, controls=controls)
    thought = "Is 1 < 2, or é </thing> {"
    for seed, ending in enumerate(["</think>\n\n", "</think>x", END, "</</think>"]):
        said = ("" if opened else "\n<think>") + thought + ending
        reply = answer(processor, wilful(processor, said, seed), schema=SCHEMA, thinking=opened)
        assert reply.reasoning.startswith(thought) and reply.done.reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_a_model_that_may_reason_need_not_and_one_told_not_to_cannot(tmp_path):
    processor = family_processor(tmp_path, source=THINKER)
    assert admits(processor, '{"a": 1}', schema=ANY_OBJECT)
    assert admits(processor, '<think>a</think>{"a": 1}', schema=ANY_OBJECT)
    assert not admits(processor, '<think>a</think>{"a": 1}', schema=ANY_OBJECT, thinking=False)


def test_with_tools_and_a_schema_a_reply_is_either(tmp_path):
    processor = family_processor(tmp_path, "Qwen3")
    fields = {"tools": [WEATHER, CLOCK], "schema": {"type": "object", "required": ["a"]}}
    assert answer(processor, wilful(processor, WRITTEN["Qwen3"] + END), **fields).calls == CALLS
    assert answer(processor, wilful(processor, '{"a": 1}' + END), **fields).text == '{"a": 1}'
    assert not admits(processor, "Hello.", **fields)


def test_a_model_that_loves_white_space_still_finishes(plain):
    def choose(allowed):
        return max(allowed, key=lambda token: (plain.tokenizer.piece(token).isspace(), token))

    schema = {**SCHEMA["$defs"]["place"], "x-guidance": {"whitespace_pattern": r"\s+"}}
    reply = answer(plain, stand_in_engine(choose), schema={**schema, "minItems": 2}, max_tokens=300)
    assert reply.done.reason == "stop" and len(json.loads(reply.text)) == 2


def test_a_model_that_invents_properties_is_brought_to_the_required_one(plain):
    invented = "".join(f'"k{n}": 0, ' for n in range(50))
    reply = answer(plain, wilful(plain, "{" + invented), schema={"required": ["name"]})
    assert list(json.loads(reply.text)).index("name") == 8


def test_a_name_out_of_turn_cannot_be_misspelled_into_another(plain):
    schema = {"required": ["name", "age"]}
    assert not admits(plain, '{"age_": 3, "name": "Bo", "age": 3}', schema=schema)
    assert admits(plain, '{"id": 1, "name": "Bo", "age": 3, "age_unit": "y"}', schema=schema)


def test_a_model_that_copies_the_schema_is_brought_to_the_data(plain):
    for key in ("$ref", "properties"):
        assert not admits(plain, f'{{"{key}": 1, "name": "Bo"}}', schema={"required": ["name"]})


def test_the_model_is_shown_the_schema_and_a_raw_prompt_follows_one_too(plain):
    assert '"deg C"' in prompt_of(plain, USER, schema=SCHEMA)
    reply = answer(plain, wilful(plain), prompt="a", schema=SCHEMA)
    jsonschema.validate(json.loads(reply.text), SCHEMA)


def wide(count, **more):
    names = (f"field_{n}" for n in range(count))
    properties = {name: {"type": "integer"} for name in names}
    return {"type": "object", "properties": properties, "additionalProperties": False, **more}


@pytest.mark.parametrize("count", [500, 1000])
def test_hundreds_of_optional_properties_work_in_any_order(count, plain):
    said = json.dumps({f"field_{n}": n for n in (499, 3, 250, 0, 77)})
    assert admits(plain, said, prompt="a", schema=wide(count))
    assert not admits(plain, said.replace("77}", '"x"}'), prompt="a", schema=wide(count))
    assert not admits(plain, said.replace("field_77", "field_3"), prompt="a", schema=wide(count))


@pytest.mark.parametrize("family", ["Qwen3", "Glm"])
def test_more_required_arguments_than_flags_are_all_required(family, tmp_path):
    processor, names = family_processor(tmp_path, family), list(wide(50)["properties"])
    tool = Tool("f", "", wide(50, required=names))
    [(_, arguments)] = answer(processor, wilful(processor), tools=[tool], forced_tool="f").calls
    assert sorted(json.loads(arguments)) == sorted(names)


def test_a_limit_of_llguidance_in_mid_reply_is_no_error(tmp_path, monkeypatch):
    monkeypatch.setitem(matcher._LIMITS, "max_items_in_row", 40)
    processor, schema = (
        family_processor(tmp_path),
        {"properties": {"a": wide(60)}, "type": "object"},
    )
    said = '{"a": {"field_9": 1}}'
    assert answer(processor, wilful(processor, said + END), schema=schema).text == said
    with pytest.raises(InputError, match=r"\$\.a\.field_9: 'x' is not of type"):
        answer(processor, wilful(processor, said.replace("1", '"x"') + END), schema=schema)


def test_tools_too_large_for_one_grammar_are_checked_afterwards(plain, monkeypatch):
    monkeypatch.setattr(rules, "MAX_GRAMMAR_CHARACTERS", 8000)
    tools = [Tool("f", "", wide(100)), WEATHER]
    said = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>' + END
    assert answer(plain, wilful(plain, said), tools=tools).calls == [
        ("weather", '{"city": "Oslo"}')
    ]
    wrong = answer(plain, wilful(plain, said.replace('"Oslo"', "5")), tools=tools)
    assert "call of weather breaks the schema at $.city" in wrong.done.schema_violations[0]


def test_tools_that_take_too_long_together_are_only_checked(plain, monkeypatch):
    said = '<tool_call>\n{"name": "weather", "arguments": {"city": 7}}\n</tool_call>'
    assert not admits(plain, said, tools=[WEATHER, CLOCK])
    monkeypatch.setattr(grammar, "_MAX_TOOLS_S", -1)
    reply = answer(plain, wilful(plain, said + END), tools=[WEATHER, CLOCK])
    assert "$.city" in reply.done.schema_violations[0]
    assert not admits(plain, said, tools=[WEATHER, CLOCK], forced_tool="weather")


def intricate(depth):
    """Each level doubles the combinations of parts that apply to one value."""
    parts = {
        f"{n}": {"properties": {key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}}
        for n in range(depth)
    }
    parts["0"]["properties"] = {"a": {"allOf": [{"$ref": "#/$defs/0"}, {"$ref": "#/$defs/1"}]}}
    parts["0"]["properties"]["b"] = {"$ref": "#/$defs/0"}
    return {"$ref": "#/$defs/0", "$defs": {**parts, f"{depth}": {"type": "object"}}}


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "integer", "minimum": 3, "maximum": 2}, "nothing satisfies"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "nothing"),
        ({"$ref": "#"}, "# is defined as itself"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"properties": {"age": {"type": "int"}}}, "#/properties/age/type cannot be"),
        ({"properties": {"id": {"pattern": "("}}}, "#/properties/id/pattern"),
        ({"pattern": "(?=a)((a{999}){999}){999}"}, "#/pattern"),
        ({"const": float("nan")}, "not JSON"),
        ({"description": "x" * 2**17}, "over 131072 characters"),
        (json.loads('{"items": ' * 64 + "{}" + "}" * 64), "over 64 levels"),
        ({"required": list(map(str, range(1001)))}, "over 1000 properties"),
        ({"anyOf": [{"$ref": f"#/{n}"} for n in range(1001)]}, "over 1000 parts"),
        ({"pattern": "a?" * 5000}, "over 8192 characters"),
        (intricate(30), "too intricate"),
        ([], "as an object"),
    ],
)
def test_a_schema_that_is_unsound_or_past_a_limit_is_refused(schema, named, plain):
    with pytest.raises(InputError, match=named):
        plain.prepare(GenerationRequest(prompt="a", schema=schema))


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        ({"required": ["a<b"]}, "a<b"),
        ({"required": 1}, "#/required"),
        ({"type": "array"}, "object"),
    ],
)
def test_an_unsound_tool_is_refused_by_name_and_only_if_it_must_be_called(
    parameters, named, tmp_path
):
    processor, odd = family_processor(tmp_path, "Glm"), Tool("odd", "", parameters)
    for choice in ("auto", "required"):
        assert admits(processor, WRITTEN["Glm"], tools=[odd, WEATHER, CLOCK], tool_choice=choice)
    with pytest.raises(InputError, match=f"the tool odd cannot be enforced: .*{named}"):
        answer(processor, tools=[odd, WEATHER], forced_tool="odd")


def test_no_reference_is_fetched(plain):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        remote = {"$schema": address, "$id": address, "properties": {"a": {"$ref": address + "x"}}}
        for fields in ({"schema": remote}, {"tools": [Tool("f", "", remote)], "forced_tool": "f"}):
            with pytest.raises(InputError, match=r"#/properties/a/\$ref .* never fetched"):
                answer(plain, **fields)
        said = '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>' + END
        reply = answer(plain, wilful(plain, said), tools=[Tool("f", "", remote)])
        assert reply.calls == [("f", '{"a": 1}')]
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
