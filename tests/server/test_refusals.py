"""Bad requests, limits and callers that are not welcome."""

import codecs
import json
import re

import anthropic
import openai
import pytest

from localmla.server.access import Access
from localmla.server.body import MAX_BODY_BYTES, MAX_SENT_BYTES
from tests.server.support import CHAT, CITY, COMPLETIONS, HELLO, MESSAGES, RESPONSES, body_for

pytestmark = pytest.mark.xdist_group("port")
ROUTES = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]


def showing(kind):
    return [{"role": "user", "content": [{"type": kind}]}]


def schema(document):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": document}}


@pytest.mark.parametrize(
    ("route", "fields", "words"),
    [
        (
            CHAT,
            {"messages": showing("image_url")},
            "messages.0.content.0 is of the kind 'image_url'",
        ),
        (MESSAGES, {"messages": showing("image")}, "'image', which is not supported"),
        (RESPONSES, {"input": showing("input_image")}, "'input_image', which is not supported"),
        (CHAT, {"messages": showing("text")}, "messages.0.content.0.text is required"),
        (CHAT, {"messages": [{"role": "user", "text": "Hi"}]}, "needs a `content`"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"functions": [{"name": "f"}]}, "Use `tools`"),
        (CHAT, {"tools": [{"type": "function", "name": "f"}]}, "under `function`"),
        (CHAT, {"tool_choice": {"type": "function"}}, "under `function`"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "no tool 'f'"),
        (CHAT, {"function_call": "none"}, "function_call: This is not supported. Use `tool_"),
        (CHAT, {"guided_json": {"type": "object"}}, "guided_json: This is not supported"),
        (
            COMPLETIONS,
            {"structured_outputs": {"json": {"a": 1}}},
            "structured_outputs.json: This is not",
        ),
        (COMPLETIONS, {"ignore_eos": True}, "ignore_eos: This is not supported"),
        (COMPLETIONS, {"add_special_tokens": False}, "Send token ids"),
        (CHAT, {"add_generation_prompt": False}, "continue_final_message"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "Set one of"),
        (CHAT, {"continue_final_message": True}, "Only an assistant's text"),
        (CHAT, {"chat_template_kwargs": {"add_generation_prompt": False}}, "cannot be set here"),
        (CHAT, {"response_format": {"type": "text", "schema": CITY}}, "the type `json_schema`"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": CITY}}, "under `schema`"),
        (RESPONSES, {"text": {"format": schema(CITY)}}, "text.format.json_schema: This is not"),
        (RESPONSES, {"response_format": schema(CITY)}, "Use `text.format`"),
        (RESPONSES, {"tools": [{"type": "web_search"}, {"type": "function"}]}, "tools.1.name is"),
        (MESSAGES, {"stop": ["a"]}, "Use `stop_sequences`"),
        (MESSAGES, {"stop_sequences": ["a"] * 65}, "64 stop strings"),
        (CHAT, {"n": 17}, "16"),
        (CHAT, {"stop": ["a"] * 65}, "64"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"logit_bias": {"999": 1}}, "999"),
        (CHAT, {"response_format": schema({"type": "strung"})}, "strung"),
        (CHAT, {"response_format": schema({"description": "x" * 2**17})}, "131"),
        (COMPLETIONS, {"prompt": [5, 999]}, "999"),
        (COMPLETIONS, {"prompt": []}, "no tokens"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "128"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "is not found"),
        (RESPONSES, {"background": True}, "background"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is required"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_stream_starts(port, route, fields, words):
    assert words in port.call(route, {**body_for(route), "stream": True, **fields}).refusal()


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]},
            "messages.0.content.0.text",
        ),
        ({"tools": [{"type": "function", "function": "f"}]}, "tools.0.function"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.0.function.name"),
        ({"tool_choice": {"type": "function", "function": "f"}}, "tool_choice.function"),
        ({"tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
        ({"response_format": schema(5)}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
def test_an_error_names_the_field_that_is_wrong(port, fields, param):
    error = json.loads(port.call(CHAT, {**body_for(CHAT), **fields}).text)["error"]
    assert error["param"] == param and error["message"].startswith(param)


@pytest.mark.parametrize("route", ROUTES)
def test_a_prompt_that_is_too_long_is_refused_with_both_counts(port, route):
    count = 20001 if route == COMPLETIONS else 20020
    body = {**body_for(route, "a" * 20000), "stream": route != RESPONSES}
    message = port.call(route, body).refusal()
    assert f"prompt is too long: {count} tokens > 16384 maximum" in message


def test_a_streamed_response_that_is_too_long_fails_with_the_code_that_agents_know(port):
    *_, last = port.stream(RESPONSES, {"input": "a" * 20000})
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="20020 tokens > 16384"):
        list(port.openai.responses.create(model="tiny", input="a" * 20000, stream=True))


def test_a_codex_turn_that_is_too_long_is_interrupted_once_so_that_it_compacts(port):
    def ending(length, kind="turn"):
        turn = json.dumps({"turn_id": "1", "request_kind": kind})
        body = body_for(RESPONSES, "a" * length, 1)
        *_, last = port.stream(
            RESPONSES, body | {"client_metadata": {"x-codex-turn-metadata": turn}}
        )
        response = last["response"]
        if response["error"]:
            return response["error"]["code"]
        return response["incomplete_details"]["reason"], response["usage"]["total_tokens"] > 10**7

    assert ending(20000, "compaction") == "context_length_exceeded"
    assert ending(20000) == ("interrupted", True)
    assert ending(1, "compaction") == ("max_output_tokens", False)
    assert ending(20000) == "context_length_exceeded"
    assert ending(1) == ("max_output_tokens", False)
    assert ending(20000) == ("interrupted", True)


def test_a_prompt_that_is_far_too_long_is_refused_with_an_estimate(port):
    message = port.call(CHAT, body_for(CHAT, "a" * 4_000_000)).refusal()
    count = re.search(r"prompt is too long: about (\d+) tokens > 16384 maximum", message)[1]
    assert int(count) == pytest.approx(4_000_000, rel=0.01)


def test_each_package_gets_errors_in_its_own_shape(port):
    long = [{"role": "user", "content": "a" * 20000}]
    with pytest.raises(openai.BadRequestError) as caught:
        port.openai.chat.completions.create(model="tiny", messages=long)
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert (caught.value.type, caught.value.code) == (
        "invalid_request_error",
        "context_length_exceeded",
    )
    with pytest.raises(openai.NotFoundError, match=r"POST /v1/moderations.* has /v1/chat/"):
        port.openai.moderations.create(model="tiny", input="a")
    with pytest.raises(anthropic.NotFoundError) as caught:
        port.anthropic.messages.batches.list()
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "not_found_error",
    )
    assert json.loads(port.call(MESSAGES, b"{").text)["type"] == "error"
    assert port.call(CHAT).refusal(405) and port.call(CHAT).headers["allow"] == "POST"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not JSON"),
        (b'{"prompt": "\xff"}', "not JSON in UTF-8"),
        (b'{"prompt": "a", "top_p": NaN}', "not JSON"),
        (b"[]", "one JSON object"),
        (b'{"x":' + b"[" * 64 + b"]" * 64 + b"}", "nested over 64"),
        (b"[" * 100_000, "nested over 64"),
    ],
    ids=range(6),
)
def test_a_body_that_cannot_be_read(port, data, words):
    assert words in port.call(COMPLETIONS, data).refusal()


def test_a_body_as_curl_or_notepad_sends_it(port):
    data = codecs.BOM_UTF8 + b'{\r\n"prompt": "a"\r\n}\r\n'
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert json.loads(port.call("/tokenize", data, form).text)["count"] == 2


def test_a_body_that_is_too_large_whether_or_not_it_says_so(port):
    announced = {"Content-Length": str(MAX_SENT_BYTES + 1)}
    assert "16 MiB" in port.call(CHAT, b"", announced).refusal(413)
    assert "16 MiB" in port.call(CHAT, iter([b" " * MAX_BODY_BYTES, b" "])).refusal(413)
    assert "values" in port.call(CHAT, b'{"x": [' + b"0," * 2**21 + b"0]}").refusal(413)


def test_a_foreign_host_or_origin_is_refused_with_the_flag_that_allows_it(serve):
    port = serve(access=Access(hosts=["Box.test"], origins=["https://*.ours.test/"]))
    for host in ("evil.test", "localhost.evil.test", "127.0.0.1.evil.test:80", "x@localhost", ""):
        assert "--allow-host" in port.call("/health", None, {"Host": host}).refusal(403)
    for origin in (
        "https://evil.test",
        "null",
        "http://localhost.evil.test",
        "https://a.ours.test.x",
    ):
        for method in ("POST", "OPTIONS"):
            reply = port.call(CHAT, body_for(CHAT), {"Origin": origin}, method)
            assert "--allow-origin" in reply.refusal(403)
            assert "access-control-allow-origin" not in reply.headers
    for host in ("localhost:1", "LOCALHOST", "[::1]:5652", "box.test:5652"):
        assert port.call("/health", None, {"Host": host}).status == 200
    for origin in ("http://localhost:3000", "https://app.ours.test"):
        reply = port.call(CHAT, body_for(CHAT), {"Origin": origin})
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (200, origin)


def test_a_key_guards_all_but_health_and_admits_any_host(serve):
    port = serve(access=Access("secret"))
    assert port.call("/health").status == 200
    for path in ("/metrics", "/v1/models", "/v1/models/one", "/nowhere", "/health/"):
        assert "--api-key" in port.call(path).refusal(401)
    for route in (*ROUTES, "/tokenize", MESSAGES + "/count_tokens"):
        assert port.call(route, {}, {"Authorization": "Bearer sécret"}).refusal(401)
    assert port.openai.chat.completions.create(model="one", messages=HELLO).model == "one"
    assert port.anthropic.messages.create(model="one", messages=HELLO, max_tokens=1).model == "one"
    docker = {"Host": "host.docker.internal:5652"}
    assert port.call("/v1/models", None, {**docker, "x-api-key": "wrong"}).status == 403
    assert port.call("/v1/models", None, {**docker, "x-api-key": "secret"}).status == 200
    assert (
        port.call("/health", None, {"Origin": "https://evil.test", "x-api-key": "secret"}).status
        == 403
    )
    preflight = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
    preflight["Access-Control-Request-Headers"] = "authorization"
    assert port.call(CHAT, None, preflight, "OPTIONS").status == 200
