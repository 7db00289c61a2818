"""Whatever a client has put into an earlier turn, the conversation goes on."""

import base64
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from localmla.server import body
from tests.server.support import CHAT, CITY, HELLO, MESSAGES, RESPONSES

pytestmark = pytest.mark.xdist_group("port")
ROUTES = [CHAT, RESPONSES, MESSAGES]
PNG = "data:image/png;base64,iVBORw0KGgo="
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": PNG}},
    RESPONSES: {"type": "input_image", "image_url": PNG},
    MESSAGES: {"type": "image", "source": {"media_type": "image/png", "data": "iVBORw0KGgo="}},
}
IMAGE_NOTE = "[An image was here. You can read only text.]"
SHAPES = json.loads(Path(__file__).with_name("histories.json").read_text())


def user(*content):
    return {"role": "user", "content": list(content)}


def text(words):
    return {"type": "text", "text": words}


def request(route, messages, **fields):
    if route == RESPONSES:
        return {"input": messages, "max_output_tokens": 1, **fields}
    return {"messages": messages, "max_tokens": 1, **fields}


def read(port, route, messages, **fields):
    """What reaches the template, a line for each message."""
    port.json(route, request(route, messages, **fields))
    lines = []
    for message in port.asked().messages:
        pieces = [f"{message.role}{f' ({message.name})' if message.name else ''}:"]
        pieces += [message.reasoning and f"<{message.reasoning}>", message.content]
        pieces += [f"{call.id}={call.name}{call.arguments}" for call in message.calls]
        lines.append(" ".join(filter(None, [*pieces, message.call_id and f"#{message.call_id}"])))
    return lines


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape["case"])
def test_what_real_clients_leave_in_a_history_is_read(port, shape):
    route = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}[shape["api"]]
    *lines, answer, question = read(
        port, route, [*shape["sent"], {"role": "assistant", "name": "A", "content": "Yes"}, *HELLO]
    )
    assert (lines, answer, question) == (shape["read"], "assistant (A): Yes", "user: Hello")


@pytest.mark.parametrize("route", ROUTES)
def test_an_image_is_refused_in_the_new_turn_and_is_a_note_from_then_on(port, route):
    refused = user(text("Look."), IMAGES[route])
    reminder = {"role": "system", "content": "Be brief."}
    prefill = {"role": "assistant", "content": "I see"}
    for messages in ([refused], [*HELLO, refused, reminder], [refused, prefill]):
        assert "reads only text" in port.call(route, request(route, messages)).refusal()
    assert read(port, route, [refused, *HELLO]) == [f"user: Look.\n{IMAGE_NOTE}\n\nHello"]


@pytest.mark.parametrize("route", ROUTES)
def test_a_refused_message_that_the_client_joins_to_the_next_gets_through(port, route):
    """As opencode does with Anthropic's API. A mere retry is refused again."""
    image, newest = {**IMAGES[route], "id": route}, {"cache_control": {"type": "ephemeral"}}
    parts = [text("Look."), image, image | {"id": "second"}]
    for _ in range(2):
        assert port.call(route, request(route, [user(*parts[:2], parts[2] | newest)])).refusal()
    assert read(port, route, [user(*parts, text("Go on.") | newest)]) == [
        f"user: Look.\n{IMAGE_NOTE}\n{IMAGE_NOTE}\nGo on."
    ]
    another = user(*parts, text("Go on."), image | {"id": "third"})
    assert ".0.content.4 is of" in port.call(route, request(route, [another])).refusal()


CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
CALLED = {
    CHAT: {"role": "assistant", "tool_calls": [CALL]},
    RESPONSES: {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    MESSAGES: {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f"}]},
}


def result(route, content):
    return {
        CHAT: {"role": "tool", "tool_call_id": "c", "content": content},
        RESPONSES: {"type": "function_call_output", "call_id": "c", "output": content},
        MESSAGES: user({"type": "tool_result", "tool_use_id": "c", "content": content}),
    }[route]


@pytest.mark.parametrize("route", ROUTES)
def test_a_tools_image_is_a_note_even_in_the_last_message(port, route):
    inside = [*HELLO, CALLED[route], result(route, [text("Read."), IMAGES[route]])]
    assert read(port, route, inside)[-1] == f"tool: Read.\n{IMAGE_NOTE} #c"
    handed_over = [*HELLO, CALLED[route], result(route, "Read."), *[user(IMAGES[route])] * 2]
    assert read(port, route, handed_over)[-1] == f"user: {IMAGE_NOTE}\n\n{IMAGE_NOTE}"


def test_an_image_with_an_empty_text_field_is_still_an_image(port):
    """Clients written in Go send every field of their struct."""
    assert port.call(CHAT, request(CHAT, [user({**IMAGES[CHAT], "text": ""})])).refusal()


def test_counting_is_no_turn_and_takes_an_image_anywhere(port):
    def count(part):
        return port.json(f"{MESSAGES}/count_tokens", {"messages": [user(part)]})

    assert count(IMAGES[MESSAGES]) == count(text(IMAGE_NOTE))


def test_encoded_data_in_a_result_is_left_out(port):
    [line] = read(port, CHAT, [result(CHAT, {"png": "iVBO" * 9000, "width": 3})])
    assert line == 'tool: {"png": "[encoded data]", "width": 3} #c'


@pytest.mark.parametrize("route", ROUTES)
def test_a_text_file_is_read_even_in_the_new_turn(port, route):
    data = base64.b64encode("Río".encode()).decode()
    file = {"filename": "a.txt", "file_data": f"data:text/plain;charset=utf-8;base64,{data}"}
    source = {"type": "base64", "media_type": "text/markdown", "data": data}
    part = {
        CHAT: {"type": "file", "file": file},
        RESPONSES: {"type": "input_file", **file},
        MESSAGES: {"type": "document", "title": "a.txt", "source": source},
    }[route]
    assert read(port, route, [user(part)]) == ["user: a.txt\nRío"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("slash", ["/", "\\/", "\\u002f"])
def test_screenshots_do_not_count_against_the_size_of_a_body(port, monkeypatch, route, slash):
    monkeypatch.setattr(body, "MAX_BODY_BYTES", 50_000)
    screenshots = [user(text(f"Step {number}."), IMAGES[route]) for number in range(3)]
    data = json.dumps(request(route, [*screenshots, *HELLO]))
    port.json(route, data.replace("iVBOR", f"iV{slash}BOR+" * 60_001).encode())
    steps = "".join(f"Step {number}.\n{IMAGE_NOTE}\n\n" for number in range(3))
    assert port.asked().messages[0].content == f"{steps}Hello"
    assert port.call(route, request(route, [user(text("a" * 50_000))])).refusal(413)


def test_half_an_emoji_is_mended_and_its_look_alikes_are_kept(port):
    cut = "😀\ud83d \\ud83d \\\ude00"
    assert read(port, CHAT, [user(text(cut))]) == ["user: 😀\ufffd \\ud83d \\\ufffd"]


@pytest.mark.parametrize("reference", [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}])
def test_a_reference_to_a_stored_item_says_how_to_do_without(port, reference):
    items = [*HELLO, reference, *HELLO]
    assert "`store: false`" in port.call(RESPONSES, request(RESPONSES, items)).refusal()
    assert "was not stored" in read(port, RESPONSES, items, store=False)[0]


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([*HELLO, {"type": "compaction_trigger"}], "does not compact"),
        ([{"type": "mesage", "text": "Hi"}], "input.0 is of the kind 'mesage'"),
        ([{"role": "usr", "content": "Hi"}], "input.0.role must be"),
        (["Hi"], "input.0 must be an object"),
    ],
)
def test_an_item_that_is_refused_as_the_last_is_taken_before_another(port, items, words):
    assert words in port.call(RESPONSES, request(RESPONSES, items)).refusal()
    assert read(port, RESPONSES, [*items, *HELLO])[-1].endswith("Hello")


def test_a_configuration_update_changes_the_settings_and_the_tools(port):
    a, b, c = ({"type": "function", "name": name} for name in "abc")
    space = {"type": "namespace", "name": "n", "description": "Ours.", "tools": [a, b]}
    items = list(HELLO)

    def updated(**update):
        items.append({"type": "configuration_update", **update})
        port.json(RESPONSES, request(RESPONSES, items, tools=[a, b], reasoning={"effort": "high"}))
        return [tool.name for tool in port.asked().tools]

    added = [{"definition": c}, {"definition": {"type": "function"}}, {"definition": space}]
    assert updated(tools={"add": added, "remove": [a]}) == ["b", "c", "n__a", "n__b"]
    assert port.asked().thinking and port.asked().tools[2].description == "Ours."
    assert updated(tools={"remove": [space]}, reasoning={"effort": "none"}) == ["b", "c"]
    shape = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    assert updated(tools={"replace": [{"reference": a}]}, text=shape) == ["a"]
    assert (port.asked().thinking, port.asked().schema) == (False, CITY)


def test_a_tool_that_the_history_names_wrongly_is_left_out(port):
    more = {"type": "additional_tools", "tools": [{"type": "function", "name": "a b"}]}
    assert read(port, RESPONSES, [more, *HELLO]) and not port.asked().tools
    defined = {"type": "tool_definition", "definition": {"name": "a b", "input_schema": CITY}}
    added = user({"type": "tool_addition", "tool": defined})
    assert read(port, MESSAGES, [added, *HELLO]) and not port.asked().tools


def test_changes_to_whole_namespaces_are_limited(port):
    update = {"type": "configuration_update", "tools": {"remove": [{"type": "namespace"}] * 4097}}
    assert "4096" in port.call(RESPONSES, request(RESPONSES, [update, *HELLO])).refusal()


def test_blocks_add_and_withdraw_tools(port):
    a, b, c = ({"name": name, "input_schema": CITY} for name in "abc")
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": c}},
    ]
    messages = [*HELLO, {"role": "system", "content": changes}]
    assert read(port, MESSAGES, messages, tools=[a, b]) == ["user: Hello"]
    assert [tool.name for tool in port.asked().tools] == ["b", "c"]


def test_speakers_who_are_swapped_give_another_prompt(port):
    def tokens(*names):
        messages = [{"role": "user", "name": name, "content": "Hi"} for name in names]
        return port.json("/tokenize", {"messages": messages})["tokens"]

    assert tokens("Abe", "Bea") != tokens("Bea", "Abe")


def _words(value):
    """Every key, kind and role that the shapes use."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from [key, inner] if key in ("type", "role") and inner else [key, *_words(inner)]
    elif isinstance(value, list):
        for inner in value:
            yield from _words(inner)


_WORDS = st.sampled_from(sorted({*_words([shape["sent"] for shape in SHAPES])}))
_ITEMS = st.sampled_from([item for shape in SHAPES for item in shape["sent"]])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=4,
)


@st.composite
def _damaged(draw, value):
    """The same, with one value somewhere inside it replaced."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 5)) == 5:
        return draw(_VALUES)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = draw(_damaged(value[key]))
    return copy


@settings(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(ROUTES), st.lists(_ITEMS.flatmap(_damaged) | _ITEMS, max_size=5))
def test_no_history_however_damaged_stops_the_next_turn(port, route, history):
    assert read(port, route, [*history, *HELLO], store=False)[-1].endswith("Hello")
