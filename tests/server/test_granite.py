"""The real model behind the real command."""

import json
from typing import Literal

import pydantic
import pytest

from tests.server.support import CITY, OLD_ROUTE, WEATHER, Port
from tests.support.cli import environment
from tests.support.serving import serving

pytestmark = [pytest.mark.granite, OLD_ROUTE]
MODEL = "granite-moe-1b"


def asking(question):
    return [{"role": "user", "content": question}]


CAPITAL = asking("What is the capital of France? Answer in a few words.")
RAIN = asking("What is the weather in Oslo?")
FORECAST = "It is 17 degrees."


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Asia", "Europe"]


@pytest.fixture(scope="module")
def port(granite_home):
    variables = environment(granite_home[0])
    with serving(MODEL, "--threads", 1, "--context", 4096, variables=variables) as server:
        yield Port(server.port)


def test_every_api_gives_the_same_answer_streamed_and_not(port):
    chat, responses, messages = port.openai.chat, port.openai.responses, port.anthropic.messages
    whole = chat.completions.create(model=MODEL, messages=CAPITAL).choices[0].message.content
    assert "Paris" in whole
    with chat.completions.stream(model=MODEL, messages=CAPITAL) as stream:
        assert stream.get_final_completion().choices[0].message.content == whole
    with responses.stream(model=MODEL, input=CAPITAL) as stream:
        assert stream.get_final_response().output_text == whole
    with messages.stream(model=MODEL, messages=CAPITAL, max_tokens=50) as stream:
        assert stream.get_final_text() == whole
    tokens = port.json("/tokenize", {"messages": CAPITAL})["tokens"]
    assert messages.count_tokens(model=MODEL, messages=CAPITAL).input_tokens == len(tokens)
    completion = port.openai.completions.create(model=MODEL, prompt=tokens, max_tokens=50)
    assert completion.choices[0].text == whole


def test_each_package_parses_a_structured_reply(port):
    asked = {"model": MODEL, "messages": CAPITAL, "max_tokens": 60}
    chat = port.openai.chat.completions.parse(response_format=Capital, **asked)
    response = port.openai.responses.parse(model=MODEL, input=CAPITAL, text_format=Capital)
    message = port.anthropic.messages.parse(output_format=Capital, **asked)
    for parsed in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output):
        assert parsed == Capital(city="Paris", continent="Europe")


def test_a_tool_round_trip_in_chat(port):
    asked = {"model": MODEL, "tools": [{"type": "function", "function": WEATHER}], "max_tokens": 60}
    said = port.openai.chat.completions.create(messages=RAIN, **asked).choices[0].message
    [call] = said.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    result = {"role": "tool", "tool_call_id": call.id, "content": FORECAST}
    reply = port.openai.chat.completions.create(messages=[*RAIN, said, result], **asked)
    assert "17" in reply.choices[0].message.content


def test_a_tool_round_trip_in_responses(port):
    tools = [{"type": "function", "strict": True, **WEATHER}]
    asked = {"model": MODEL, "tools": tools, "max_output_tokens": 60}
    [call] = port.openai.responses.create(input=RAIN, tool_choice="required", **asked).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FORECAST}
    assert "17" in port.openai.responses.create(input=[*RAIN, call, result], **asked).output_text


def test_a_tool_round_trip_in_messages(port):
    tool = {"name": WEATHER["name"], "description": WEATHER["description"], "input_schema": CITY}
    asked = {"model": MODEL, "tools": [tool], "max_tokens": 60}
    forced = {"type": "tool", "name": tool["name"]}
    [call] = port.anthropic.messages.create(messages=RAIN, tool_choice=forced, **asked).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FORECAST}
    later = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert "17" in port.anthropic.messages.create(messages=RAIN + later, **asked).content[0].text
