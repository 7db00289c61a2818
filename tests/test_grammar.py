"""Schemas and forced calls, against a model that writes whatever it may."""

import json
import random
import socket

import jsonschema
import pytest

from localmla.chat.ask import ANY_OBJECT, Tool
from localmla.errors import InputError
from tests.support.chatting import (
    CALLS,
    CLOCK,
    USER,
    WEATHER,
    WRITTEN,
    answer,
    asker_for,
    prompt_of,
    stand_in_engine,
    template_for,
)
from tests.support.tiny import CONTROLS, TEMPLATE

SCHEMA = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "unit": {"enum": ["1", "true", "deg C"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "tag": {"const": "<|im_end|>"},
        "place": {"$ref": "#/$defs/place"},
        "from": {"type": ["integer", "null"], "minimum": -5, "maximum": 5},
    },
    "required": ["unit", "code", "place"],
    "additionalProperties": False,
    "$defs": {"place": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
PLAN = Tool("plan", "", SCHEMA)
THINKER = "{# <think> #}" + TEMPLATE + "{{ '<think>' if enable_thinking }}"
CLOSERS = ['"', "}", "]", "</parameter>", "</arg_value>", "</think>", "<|im_end|>", "<think>"]


def wilful(asker, said="", seed=0):
    """A model that writes `said` as far as it may, and else anything, with many closers."""
    chance, queue = random.Random(seed), asker.tokenizer.encode(said)

    def choose(allowed):
        if not queue and chance.random() < 0.5:
            queue.extend(asker.tokenizer.encode(chance.choice(CLOSERS)))
        if queue and queue[0] in allowed:
            return queue.pop(0)
        queue.clear()
        return chance.choice(allowed)

    return stand_in_engine(choose)


@pytest.mark.parametrize("kind", ["bytes", "tiktoken", "sentencepiece"])
@pytest.mark.parametrize("schema", [SCHEMA, ANY_OBJECT], ids=["schema", "any"])
def test_every_reply_validates(kind, schema, tmp_path):
    asker = asker_for(tmp_path, TEMPLATE, kind)
    replies = [answer(asker, wilful(asker, seed=seed), schema=schema) for seed in range(12)]
    for reply in replies:
        assert reply.done.reason == "stop"
        jsonschema.validate(json.loads(reply.text), schema)
    assert len({reply.text for reply in replies}) > 3


@pytest.mark.parametrize("controls", ["tokens", "spelled"])
@pytest.mark.parametrize("family", WRITTEN)
def test_forced_calls_validate(family, controls, tmp_path):
    options = {"controls": CONTROLS} if controls == "spelled" else {}
    asker = asker_for(tmp_path, template_for(family), **options)
    tools = {"plan": PLAN, "weather": WEATHER}
    for seed in range(8):
        forced = "plan" if seed % 2 else None
        fields = {"tools": list(tools.values()), "tool_choice": "required", "forced_tool": forced}
        reply = answer(asker, wilful(asker, seed=seed), **fields)
        assert (reply.text, reply.done.reason) == ("", "tool_calls")
        assert not forced or [name for name, _ in reply.calls] == [forced]
        for name, arguments in reply.calls:
            jsonschema.validate(json.loads(arguments), tools[name].parameters)


@pytest.mark.parametrize("family", WRITTEN)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_grammar_lets_the_familys_own_calls_through(family, choice, tmp_path):
    asker = asker_for(tmp_path, template_for(family))
    engine = wilful(asker, WRITTEN[family] + "<|im_end|>")
    assert answer(asker, engine, tools=[WEATHER, CLOCK], tool_choice=choice).calls == CALLS


@pytest.mark.parametrize("controls", [CONTROLS, CONTROLS[:3]], ids=["tokens", "spelled"])
@pytest.mark.parametrize("opened", [True, None])
def test_the_schema_holds_after_the_reasoning(controls, opened, tmp_path):
    asker = asker_for(tmp_path, THINKER, controls=controls)
    thought = "Is 1 < 2, or é </thing> {"
    for seed, ending in enumerate(["</think>\n\n", "</think>x", "<|im_end|>", "</</think>"]):
        said = ("" if opened else "<think>") + thought + ending
        reply = answer(asker, wilful(asker, said, seed), schema=SCHEMA, thinking=opened)
        assert reply.reasoning.startswith(thought) and reply.done.reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_a_model_that_may_reason_need_not_and_one_told_not_to_cannot(tmp_path):
    asker = asker_for(tmp_path, THINKER)
    assert answer(asker, wilful(asker, '{"a": 1}'), schema=ANY_OBJECT)[:2] == ("", '{"a": 1}')
    assert not answer(asker, wilful(asker, "<think>a"), schema=ANY_OBJECT, thinking=False).reasoning


def test_with_tools_and_a_schema_a_reply_is_either(tmp_path):
    asker = asker_for(tmp_path, template_for("Qwen3"))
    fields = {"tools": [WEATHER, CLOCK], "schema": ANY_OBJECT}
    assert answer(asker, wilful(asker, WRITTEN["Qwen3"] + "<|im_end|>"), **fields).calls == CALLS
    assert answer(asker, wilful(asker, '{"a": 1}'), **fields).text == '{"a": 1}'


@pytest.mark.parametrize("controls", [CONTROLS, [*CONTROLS, "<|tool_call|>"]])
@pytest.mark.parametrize("opener", ["<tool_call>", "<|tool_call|>"])
@pytest.mark.parametrize("parameters", [SCHEMA, {"not": {"required": ["a"]}}])
def test_a_call_that_granite_begins_is_a_sound_one(controls, opener, parameters, tmp_path):
    asker = asker_for(tmp_path, template_for("Granite"), controls=controls)
    tools = [Tool("plan", "", parameters)]
    reply = answer(asker, wilful(asker, f'1 < 2: {opener}[{{"label"'), tools=tools)
    assert reply.text == "1 < 2: " and reply.calls[0][0] == "plan"
    jsonschema.validate(json.loads(reply.calls[0][1]), parameters)
    assert answer(asker, wilful(asker, "é <tool<|im_end|>"), tools=tools).text == "é <tool"


def test_one_tool_that_cannot_be_enforced_does_not_free_the_others(tmp_path):
    asker = asker_for(tmp_path, template_for("Granite"))
    tools = [Tool("odd", "", {"propertyNames": {"type": "string"}}), PLAN]
    engine = wilful(asker, '<tool_call>[{"name": "plan", "arguments": {}}]')
    [(_, arguments)] = answer(asker, engine, tools=tools, parallel_calls=False).calls
    jsonschema.validate(json.loads(arguments), SCHEMA)


def test_a_model_that_loves_white_space_still_finishes(tmp_path):
    asker = asker_for(tmp_path, TEMPLATE)

    def choose(allowed):
        return max(allowed, key=lambda token: (asker.tokenizer.piece(token).isspace(), token))

    schema = {**SCHEMA["$defs"]["place"], "x-guidance": {"whitespace_pattern": r"\s+"}}
    reply = answer(asker, stand_in_engine(choose), schema={**schema, "minItems": 2}, max_tokens=30)
    assert reply.done.reason == "stop" and len(json.loads(reply.text)) == 2


def test_the_model_is_shown_the_schema_and_a_raw_prompt_follows_one_too(tmp_path):
    asker = asker_for(tmp_path, TEMPLATE)
    assert '"deg C"' in prompt_of(asker, USER, schema=SCHEMA)
    jsonschema.validate(
        json.loads(answer(asker, wilful(asker), prompt="a", schema=SCHEMA).text), SCHEMA
    )


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#"}, "nothing satisfies"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": 5}, "type"),
        ({"const": float("nan")}, "not JSON"),
        ({"description": "x" * 2**17}, "over 131072 characters"),
        (json.loads('{"items": ' * 64 + "{}" + "}" * 64), "over 64 levels"),
        ({"required": list(map(str, range(1001)))}, "over 1000 properties"),
        ({"anyOf": [{"$ref": f"#/{n}"} for n in range(1001)]}, "over 1000 parts"),
        ({"pattern": "a?" * 5000}, "over 8192 characters"),
        ([], "as an object"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, named, tmp_path):
    with pytest.raises(InputError, match=named):
        answer(asker_for(tmp_path, TEMPLATE), schema=schema)


@pytest.mark.parametrize(
    "parameters", [{"minProperties": 1}, {"required": ["a<b"]}, {"required": 1}]
)
def test_what_a_markup_has_no_place_for_is_refused_only_when_it_is_forced(parameters, tmp_path):
    asker, tools = asker_for(tmp_path, template_for("Glm")), [Tool("f", "", parameters)]
    assert answer(asker, tools=tools, script="Fine.").text == "Fine."
    with pytest.raises(InputError, match="cannot be enforced"):
        answer(asker, tools=tools, forced_tool="f")


def test_no_reference_is_fetched(tmp_path):
    asker = asker_for(tmp_path, TEMPLATE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for schema in ({"items": {"$ref": address}}, {"$schema": address}):
            for fields in (
                {"schema": schema},
                {"tools": [Tool("f", "", schema)], "forced_tool": "f"},
            ):
                with pytest.raises(InputError, match="fetch"):
                    answer(asker, **fields)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
