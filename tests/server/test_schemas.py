"""Schemas as clients send them, through the openai package."""

import json
from pathlib import Path

import openai
import pydantic
import pytest

from tests.server.support import CHAT, HELLO, MESSAGES, OLD_ROUTE, RESPONSES, body_for, calling

pytestmark = [pytest.mark.xdist_group("port"), OLD_ROUTE]
ASKED = {"model": "tiny", "messages": HELLO, "reasoning_effort": "none"}


class Report(pydantic.BaseModel):
    file: Path
    tags: set[str]


def shaped_as(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "shape", "schema": schema, **more}}


def test_a_pydantic_model_with_a_path_and_a_set_is_parsed(port):
    port.says('{"file": "a/b", "tags": ["x", "y"]}')
    reply = port.openai.chat.completions.parse(response_format=Report, **ASKED)
    assert reply.choices[0].message.parsed == Report(file="a/b", tags={"x", "y"})


def test_a_reply_that_breaks_a_rule_is_an_error_that_names_the_field(port):
    port.says('{"file": "a/b", "tags": ["x", "x"]}')
    with pytest.raises(openai.BadRequestError, match=r"\$\.tags"):
        port.openai.chat.completions.parse(response_format=Report, **ASKED)
    shape = shaped_as(Report.model_json_schema())
    with pytest.raises(openai.APIError, match=r"\$\.tags"):
        list(port.openai.chat.completions.create(response_format=shape, stream=True, **ASKED))


def offering(route, **more):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    function = {"name": "tag", "parameters": schema, **more}
    tool = {
        CHAT: {"type": "function", "function": function},
        RESPONSES: {"type": "function", **function},
        MESSAGES: {"name": "tag", "input_schema": schema, **more},
    }[route]
    return {**body_for(route, limit=300), "tools": [tool]}


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_chosen_call_that_breaks_a_rule_reaches_the_agent_unless_it_is_strict(port, route):
    """A greedy model would repeat the call after an error, so the turn could never succeed."""
    port.says(calling("tag", {"tags": ["x", "x"]}))
    whole, chunks = port.json(route, offering(route)), list(port.stream(route, offering(route)))
    if route == RESPONSES:
        endings, arguments = [whole, chunks[-1]["response"]], whole["output"][0]["arguments"]
    elif route == MESSAGES:
        endings, arguments = [whole, chunks[-2]["delta"]], json.dumps(whole["content"][0]["input"])
    else:
        endings = [whole["choices"][0], chunks[-1]["choices"][0]]
        arguments = endings[0]["message"]["tool_calls"][0]["function"]["arguments"]
    assert arguments == '{"tags": ["x", "x"]}'
    assert all("$.tags" in ending["schema_violations"][0] for ending in endings)
    assert "$.tags" in port.call(route, offering(route, strict=True)).refusal()
    port.says(calling("tag", {"tags": ["x", "y"]}))
    assert "schema_violations" not in port.call(route, offering(route)).text


def test_500_optional_properties_are_held_to_the_end(port):
    properties = {f"p{n}": {"const": n} for n in range(500)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    fields = {"response_format": shaped_as({**schema, "minProperties": 1, "maxProperties": 3})}
    reply = port.openai.completions.create(
        model="tiny", prompt="a", max_tokens=900, extra_body=fields
    )
    written = json.loads(reply.choices[0].text)
    assert written and all(key == f"p{value}" for key, value in written.items())


def test_a_formats_description_reaches_the_model(port):
    port.says("{}")
    shape = shaped_as({"type": "object", "description": "Its own."}, description="A lamp.")
    port.openai.chat.completions.create(response_format=shape, **ASKED)
    assert port.asked().schema["description"] == "A lamp.\nIts own."
