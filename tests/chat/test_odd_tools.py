"""Tools with schemas as agents and MCP servers write them: under `auto`, none is refused."""

import json

import pytest

from localmla.chat.markups import choose_markup
from localmla.chat.request import Call, Tool
from tests.support.chatting import CLOCK, answer
from tests.support.constrained import END, WRITTEN, family_processor, template_for, wilful

TEXT = {"type": "string"}
SAFE = 2**53 - 1
# The schema of an argument, and a value that its author would call valid.
ARGUMENTS = {
    "zod's integer": ({"type": "integer", "minimum": -SAFE, "maximum": SAFE}, 30),
    "zod's record": (
        {"type": "object", "propertyNames": TEXT, "additionalProperties": {}},
        {"a": 1},
    ),
    "zod's optional": ({"anyOf": [{"not": {}}, {"type": "integer"}]}, 4),
    "zod's email": (
        {**TEXT, "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@.+$"},
        "a@b.org",
    ),
    "Rust's sizes": ({"type": ["integer", "null"], "format": "uint64", "minimum": 0.0}, 2**40),
    "a double's range": ({"type": "number", "minimum": -1.7976931348623157e308}, 0.5),
    "an int64's range": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 12),
    "draft 3": ({"type": "integer", "required": True}, 1),
    "draft 4": ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 2),
    "Gemini's types": ({"type": "ARRAY", "items": {"type": "INTEGER"}}, [1]),
    "Python's types": ({"type": "dict", "properties": None, "required": None}, {"a": 1}),
    "a bare type": ({"type": "array", "items": "integer"}, [1]),
    "a lost reference": ({"$ref": "#/components/schemas/Page"}, {"id": 1}),
    "a sibling's schema": ({"$ref": "#/properties/other"}, 3),
    "a nullable enum": ({**TEXT, "enum": ["a", "b", None], "nullable": True}, "b"),
    "bounds as text": ({"type": "integer", "minimum": "1", "maximum": None}, 5),
    "a named group": ({**TEXT, "pattern": r"^(?<year>\d{4})\/\p{L}+$"}, "2020/é"),
    "an unknown format": ({**TEXT, "format": "uri-reference", "maxLength": 2**31 - 1}, "../a"),
    "oneOf that overlaps": ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1),
    "any value": (True, [1, {"a": None}]),
    "no choices": ({"type": "integer", "enum": [], "anyOf": []}, None),
}


@pytest.mark.parametrize("family", WRITTEN)
def test_each_can_be_offered_and_called(family, tmp_path):
    processor, markup = family_processor(tmp_path, family), choose_markup(template_for(family))
    for case, (schema, value) in ARGUMENTS.items():
        properties = {"given": schema, "other": {"type": "integer"}, "-i": {"type": "boolean"}}
        parameters = {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "properties": properties,
        }
        tool = Tool("mcp__a-b__c.d", "", {**parameters, "additionalProperties": False})
        arguments = {"other": 1} if value is None else {"other": 1, "given": value}
        said = markup.write([Call("", tool.name, json.dumps(arguments, ensure_ascii=False))])
        [(_, written)] = answer(processor, wilful(processor, said + END), tools=[tool, CLOCK]).calls
        assert json.loads(written) == arguments, case


@pytest.mark.parametrize("family", WRITTEN)
def test_hiding_control_tokens_spares_those_of_the_markup(family, tmp_path):
    processor, markup = family_processor(tmp_path, family), choose_markup(template_for(family))
    said = "hm".join(markup.thought) + markup.write([Call("", CLOCK.name, "{}")] * 2) + END
    replies = [
        answer(processor, wilful(processor, said), tools=[CLOCK], hides_controls=hides)[:3]
        for hides in (True, False)
    ]
    assert replies[0] == replies[1] and len(replies[0][2]) == 2
