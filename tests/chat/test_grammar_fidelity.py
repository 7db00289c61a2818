"""A grammar never stands in the way of a reply that is valid as the model would write it."""

import itertools
import json

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from localmla.chat.markups import choose_markup
from localmla.chat.request import Call, GenerationRequest, Tool
from localmla.errors import InputError
from tests.support.chatting import CALLS, CLOCK, WEATHER, answer
from tests.support.constrained import END, WRITTEN, admits, family_processor, template_for, wilful
from tests.support.tiny import TEMPLATE

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
LAYOUTS = [
    {},
    {"separators": (",", ":")},
    {"separators": (" , ", " : ")},
    {"indent": 2},
    {"indent": 4, "ensure_ascii": False},
    {"indent": "\t"},
]
every_family = pytest.mark.parametrize("family", WRITTEN)
every_choice = pytest.mark.parametrize("choice", ["auto", "required"])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return family_processor(tmp_path_factory.mktemp("plain"))


def written(family, name, arguments):
    call = Call("", name, json.dumps(arguments, ensure_ascii=False))
    return choose_markup(template_for(family)).write([call])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("around", [("", ""), ("\n", "\n"), (" ", ""), ("\r\n  ", "\r\n")])
def test_any_layout_is_admitted(layout, around, plain):
    value = ["Málaga", {"a": [[[[[[[[{"b": [], "c": {}}]]]]]]]], "d": "😀"}]
    assert admits(plain, json.dumps(value, **layout).join(around), schema={"type": "array"})


def test_white_space_is_bounded(plain):
    for said in ("\n" * 9 + "[]", "[" + " " * 200 + "]", "[1," + "\n" * 9 + "2]", "[]" + " " * 9):
        assert not admits(plain, said, schema={"type": "array"})


@pytest.mark.parametrize(
    "fields", [{"schema": {"const": "thin"}}, {"schema": {"required": ["thin"]}}]
)
def test_text_that_must_come_may_be_cut_into_tokens_in_any_way(fields, plain):
    text = '"thin"' if "const" in fields["schema"] else '{"thin": 1}'
    by_letter = [token for letter in text for token in plain.tokenizer.encode(letter)]
    assert len(by_letter) > len(plain.tokenizer.encode(text))
    assert admits(plain, by_letter, **fields) and admits(plain, text, **fields)


def test_required_properties_keep_their_order_and_optional_ones_need_not(plain):
    inner = {"properties": dict.fromkeys("abcd", INTEGER), "required": ["c", "a"]}
    schema = {"type": "array", "items": {**inner, "additionalProperties": False}}
    for size in range(5):
        for keys in itertools.permutations("abbcd", size):
            said = "[{" + ", ".join(f'"{key}": 1' for key in keys) + "}]"
            is_right = len(set(keys)) == size and [k for k in keys if k in "ac"] == ["a", "c"]
            assert admits(plain, said, schema=schema) == is_right, said


def test_inherited_properties_come_where_the_schema_names_them(plain):
    base, own = {"allOf": [{"required": ["a"]}]}, {"properties": {"b": {}}, "required": ["b"]}
    base["allOf"][0]["properties"] = {"a": {}}
    assert admits(plain, '{"a": 1, "b": 2}', schema={**base, **own})
    assert admits(plain, '{"b": 2, "a": 1}', schema={**own, **base})


@every_choice
@every_family
def test_arguments_come_in_any_order_nested_too(family, choice, tmp_path):
    processor = family_processor(tmp_path, family)
    span = {
        "type": "object",
        "properties": {"from": INTEGER, "to": INTEGER},
        "required": ["from", "to"],
    }
    properties = {"path": TEXT, "span": span, "limit": INTEGER}
    tool = Tool("read_file", "", {"properties": properties, "required": ["path", "span"]})
    values = {"path": "notes.txt", "span": {"to": 9, "from": 1}, "limit": 30}
    for keys in itertools.permutations(values):
        said = written(family, tool.name, arguments := {key: values[key] for key in keys})
        reply = answer(processor, wilful(processor, said + END), tools=[tool], tool_choice=choice)
        assert reply.calls == [(tool.name, json.dumps(arguments))]


@every_choice
@every_family
@pytest.mark.parametrize("spelled", [False, True], ids=["tokens", "spelled"])
def test_the_familys_own_calls_pass(family, choice, spelled, tmp_path):
    processor = family_processor(tmp_path, family, spelled=spelled)
    engine = wilful(processor, f"\n{WRITTEN[family]}\n{END}")
    assert answer(processor, engine, tools=[WEATHER, CLOCK], tool_choice=choice).calls == CALLS


@every_choice
@pytest.mark.parametrize(
    ("family", "said"),
    [
        (
            "Granite",
            '<tool_call>\n[\n  {\n    "name": "weather",\n "arguments":{"city":"Oslo"}}\n]',
        ),
        ("Granite", '<|tool_call|>[{"arguments": {"city": "Oslo"}, "name": "weather"}]'),
        ("Mistral", '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a"}]'),
        ("Qwen3", '<tool_call>{"name":"weather","parameters":{"city":"Oslo"}}</tool_call>'),
        ("Glm", WRITTEN["Glm-4.5"]),
        ("Glm-4.5", WRITTEN["Glm"]),
        ("Kimi", WRITTEN["Kimi"].replace("|><|", "|> <|").replace("|>{", "|> {")),
        ("MiniMax", WRITTEN["MiniMax"].replace("\n<p", "\n    <p")),
        ("MiniCpm3", WRITTEN["MiniCpm3"].replace('"Oslo",', "'Oslo', sure=True, ")),
    ],
)
def test_the_liberties_that_models_take_in_a_call(family, said, choice, tmp_path):
    processor, fields = family_processor(tmp_path, family), {"tools": [WEATHER, CLOCK]}
    assert admits(processor, said, tool_choice=choice, **fields)
    [(name, arguments), *_] = answer(processor, wilful(processor, said + END), **fields).calls
    assert (name, json.loads(arguments)["city"]) == ("weather", "Oslo")


@every_family
def test_under_auto_text_is_free_before_between_and_after_calls(family, tmp_path):
    processor, opener = (
        family_processor(tmp_path, family),
        choose_markup(template_for(family)).opener,
    )
    text = f"é <tool, and `{opener}` is how I call."
    said = f"{text}{WRITTEN[family]}And:{WRITTEN[family]}Done.{END}"
    reply = answer(processor, wilful(processor, said), tools=[WEATHER, CLOCK])
    assert (reply.text, reply.calls) == (f"{text}And:Done.", CALLS * 2)


def test_granite_may_tag_the_json_that_follows_its_reasoning(tmp_path):
    processor = family_processor(tmp_path, "Granite", "{# <think> #}" + TEMPLATE)
    said = f"<think>a</think><response>[1]</response>{END}"
    assert answer(processor, wilful(processor, said), schema={"type": "array"})[:2] == ("a", "[1]")


@pytest.mark.parametrize("family", ["Glm", "Qwen3Coder", "MiniMax"])
@pytest.mark.parametrize(
    ("schema", "value", "wrong"),
    [
        ({"anyOf": [TEXT, {"type": "null"}]}, 'say "a"', None),
        ({"anyOf": [TEXT, {"type": "null"}]}, '"a"', None),
        ({"anyOf": [{"enum": ["none"]}, {"type": "null"}]}, None, "nothing"),
        ({"type": "string", "pattern": "^[A-Z]{3}$|x"}, "OSL", "OSLO"),
        ({"type": "string", "pattern": "^[A-Z]{3}$|x"}, "axe", "a"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "12", "1"),
        ({"type": "string", "format": "date"}, "2026-05-01", "May 1"),
        ({"enum": ["a <b>", "#1"]}, "a <b>", "a"),
        ({"anyOf": [{"type": "string", "maxLength": 2}, {**INTEGER, "minimum": 99}]}, "12", "abc"),
        ({"type": "boolean"}, True, "yes"),
    ],
)
def test_a_bare_string_stays_bare_whatever_its_rules(family, schema, value, wrong, tmp_path):
    processor, tools = (
        family_processor(tmp_path, family),
        [Tool("f", "", {"properties": {"a": schema}})],
    )
    engine = wilful(processor, written(family, "f", {"a": value}) + END)
    [(_, arguments)] = answer(processor, engine, tools=tools, forced_tool="f").calls
    assert json.loads(arguments) == {"a": value}
    assert wrong is None or not admits(processor, written(family, "f", {"a": wrong}), tools=tools)


@pytest.mark.parametrize(
    ("schema", "said"),
    [
        (TEXT, r'"a\/b \u00e9 \ud83d\ude00"'),
        ({**TEXT, "maxLength": 1}, r'"\ud83d\ude00"'),
        ({"enum": ["é"]}, r'"\u00e9"'),
        ({"type": "number", "exclusiveMinimum": 0}, "2.5e-05"),
        ({"type": "number", "minimum": 0, "maximum": 1}, "1e-3"),
        ({"type": "number", "multipleOf": 0.1}, "0.3"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, "1"),
        ({"const": {"a": [1], "b": 2}}, '{"b": 2, "a": [ 1 ]}'),
        ({**TEXT, "pattern": r"^\u{61}$"}, '"a"'),
        ({**TEXT, "nullable": True}, "null"),
        ({"items": [TEXT, INTEGER], "additionalItems": False}, '["a", 1]'),
        ({"type": "array", "maxItems": 2**40, "items": {**TEXT, "maxLength": 2**40}}, '["a"]'),
        ({"$ref": "#a", "$defs": {"b": {"$anchor": "a", **INTEGER}}}, "1"),
        ({"type": "object"}, json.dumps({f"k{n}": n for n in range(60)})),
    ],
    ids=lambda value: str(value)[:40],
)
def test_other_spellings_and_dialects(schema, said, plain):
    assert admits(plain, said, schema=schema)
    if len(said) < 100:
        assert answer(plain, wilful(plain, said + END), schema=schema).text == said


KEYS = st.sampled_from(["a", "b", "cé"])
SCALARS = st.sampled_from([None, True, 0, 7, -3, 2.5, "", "a", "b1", 'é"'])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=4
)
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
COUNTS = st.integers(0, 3)
BOUNDS = [b + what for b in ("min", "max") for what in ("Length", "Items", "Properties", "imum")]


def schemas(unenforced):
    """Of up to three keywords on each level. `required` has one name, so that order is free."""

    def level(inner):
        several = st.lists(inner, min_size=1, max_size=2)
        keywords = {
            "type": st.lists(TYPES, min_size=1, max_size=2, unique=True),
            "enum": st.lists(SCALARS, min_size=1, max_size=3),
            "pattern": st.sampled_from(["^a", "[0-9]$", "a|é"]),
            "required": st.just(["b"]),
            "properties": st.dictionaries(KEYS, inner),
            **dict.fromkeys(BOUNDS, COUNTS),
            **dict.fromkeys(["items", "additionalProperties"], inner | st.just({"$ref": "#"})),
            **dict.fromkeys(["anyOf", "allOf", "prefixItems"], several),
        }
        if unenforced:
            keywords |= dict.fromkeys(["not", "contains", "propertyNames", "if", "then"], inner)
            keywords |= {"oneOf": several, "uniqueItems": st.just(True), "const": VALUES}
            keywords["patternProperties"] = st.dictionaries(st.sampled_from(["^a", "é|b"]), inner)
        pairs = st.one_of(st.tuples(st.just(key), value) for key, value in keywords.items())
        return st.lists(pairs, max_size=3).map(dict)

    return level(level(level(st.booleans()) | st.booleans()))


def refuses(plain, schema):
    try:
        admits(plain, "", schema=schema)
    except InputError as error:
        assert "nothing satisfies" in str(error)
        return True
    return False


@settings(max_examples=80)
@given(schemas(unenforced=True), st.lists(VALUES, min_size=6, max_size=6), st.sampled_from(LAYOUTS))
def test_every_valid_value_is_admitted(plain, schema, values, layout):
    valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, values))
    if refuses(plain, schema):
        assert not valid
    for value in valid:
        said = json.dumps(value, **{**layout, "ensure_ascii": False})
        assert admits(plain, said, schema=schema), said


@settings(max_examples=80)
@given(schemas(unenforced=False), st.lists(VALUES, min_size=6, max_size=6))
def test_no_invalid_value_is_admitted_where_every_rule_can_be_enforced(plain, schema, values):
    if not refuses(plain, schema):
        for value in itertools.filterfalse(
            jsonschema.Draft202012Validator(schema).is_valid, values
        ):
            assert not admits(plain, json.dumps(value, ensure_ascii=False), schema=schema), value


@settings(max_examples=60)
@given(schemas(unenforced=True), st.randoms(use_true_random=True))
def test_no_grammar_has_a_dead_end(plain, schema, random):
    if refuses(plain, schema):
        return
    matcher = plain.prepare(GenerationRequest(prompt="a", schema=schema)).engine_request.grammar
    usual = [plain.tokenizer.encode(letter)[0] for letter in '{}[]",:ab1']
    for _ in range(40):
        mask = matcher.allowed()
        assert mask is not None
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0].tolist()
        token = random.choice([each for each in usual if each in allowed] or allowed)
        if token == plain.tokenizer.added[END]:
            break
        matcher.accept(token)
