"""Rules that decoding cannot enforce: the rest is enforced, and they are checked afterwards."""

import gc
import json
from enum import Enum
from pathlib import Path

import pydantic
import pytest

from localmla.chat.constraints import validation
from localmla.chat.markups import choose_markup
from localmla.chat.request import Call, Tool
from localmla.errors import InputError
from tests.support.chatting import CALLS, CLOCK, WEATHER, answer
from tests.support.constrained import END, WRITTEN, admits, family_processor, template_for, wilful

TEXT = {"type": "string"}
LOOK_AHEAD = {**TEXT, "pattern": r"^(?!\.)(?=.*\d)\w+$"}
# Each with a value that keeps the rule, and one that breaks only that.
UNENFORCED = {
    "look-ahead": (LOOK_AHEAD, "a1", "ab"),
    "uniqueItems": ({"type": "array", "items": TEXT, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
    "propertyNames": ({"type": "object", "propertyNames": LOOK_AHEAD}, {"a1": 1}, {"ab": 1}),
    "not": ({**TEXT, "not": {"const": "root"}}, "bo", "root"),
    "oneOf": ({"oneOf": [{**TEXT, "maxLength": 2}, {**TEXT, "minLength": 2}]}, "a", "ab"),
    "contains": ({"type": "array", "contains": {"const": 1}}, [2, 1], [2]),
    "dependencies": ({"type": "object", "dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
    "if": ({**TEXT, "if": {"pattern": "^a"}, "then": {"minLength": 2}}, "b", "a"),
}


@pytest.fixture
def plain(tmp_path):
    return family_processor(tmp_path)


def holding(schema):
    return {"type": "object", "properties": {"field": schema}, "required": ["field"]}


def says(processor, value, **fields):
    return answer(processor, wilful(processor, json.dumps(value) + END), **fields)


@pytest.mark.parametrize("rule", UNENFORCED)
def test_a_broken_rule_is_an_error_that_names_the_field(rule, plain):
    inner, right, wrong = UNENFORCED[rule]
    schema = holding(inner)
    assert json.loads(says(plain, {"field": right}, schema=schema).text) == {"field": right}
    assert not admits(plain, '{"field": 5}', schema=schema)
    with pytest.raises(InputError, match=r"answer breaks the schema at \$\.field: "):
        says(plain, {"field": wrong}, schema=schema)


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("family", WRITTEN)
def test_a_tool_with_such_rules_is_offered_and_its_error_names_it(family, choice, tmp_path):
    processor, markup = family_processor(tmp_path, family), choose_markup(template_for(family))
    odd = Tool("odd", "", {"properties": {name: rule[0] for name, rule in UNENFORCED.items()}})
    odd = odd._replace(is_strict=choice == "auto")

    def calls(said):
        engine = wilful(processor, said + END)
        return answer(processor, engine, tools=[odd, WEATHER, CLOCK], tool_choice=choice).calls

    assert calls(WRITTEN[family]) == CALLS
    right = json.dumps({name: rule[1] for name, rule in UNENFORCED.items()})
    assert calls(markup.write([Call("", "odd", right)])) == [("odd", right)]
    with pytest.raises(InputError, match=r"call of odd breaks the schema at \$\.uniqueItems"):
        calls(markup.write([Call("", "odd", '{"uniqueItems": ["a", "a"]}')]))


class Colour(Enum):
    RED, BLUE = "red", "blue"


class Report(pydantic.BaseModel):
    file: Path
    tags: set[str]
    colours: set[Colour] = set()
    counts: dict[Colour, int] = {}


def test_a_pydantic_model_with_a_path_and_sets(plain):
    schema = Report.model_json_schema()
    value = {"file": "a/b.txt", "tags": ["x"], "counts": {"blue": 1}, "colours": ["blue", "red"]}
    report = Report.model_validate_json(says(plain, value, schema=schema).text)
    assert (report.file, report.colours) == (Path("a/b.txt"), set(Colour))
    for wrong in ({"colours": ["red", "red"]}, {"counts": {"green": 1}}):
        assert not admits(plain, json.dumps({**value, **wrong}), schema=schema)


def test_a_reply_that_was_cut_is_not_checked(plain):
    schema = holding(LOOK_AHEAD)
    assert says(plain, {"field": "ab"}, schema=schema, max_tokens=5).done.reason == "length"
    assert says(plain, {"field": "ab"}, schema=schema, stop=["b"]).done.stop == "b"


def test_a_raw_prompts_reply_is_checked(plain):
    with pytest.raises(InputError, match=r"\$\.field"):
        says(plain, {"field": "ab"}, schema=holding(LOOK_AHEAD), prompt="a")


SLOW, BAIT = "^(?=(a|aa)+$)", "a" * 80 + "b"
DOUBLING = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}


@pytest.mark.parametrize(
    ("schema", "value", "named"),
    [
        (holding({"pattern": SLOW}), {"field": BAIT}, r"\$\.field: .* takes too long"),
        ({"patternProperties": {SLOW: TEXT}}, {BAIT: 1}, "too much work"),
        ({"additionalProperties": False, "patternProperties": {SLOW: TEXT}}, {BAIT: 1}, "too much"),
        (
            {"unevaluatedProperties": False, "patternProperties": {SLOW: TEXT}},
            {BAIT: 1},
            "too much",
        ),
        ({"$ref": "#/$defs/0", "$defs": {**DOUBLING, "60": TEXT}}, "a", "too much work"),
    ],
)
def test_no_schema_makes_the_check_hang(schema, value, named, plain, monkeypatch):
    assert admits(plain, json.dumps(value), schema=schema)
    monkeypatch.setattr(validation, "MAX_CHECK_S", 0.1)
    gc.disable()  # one collection of the test run's heap would use that time up
    try:
        with pytest.raises(InputError, match=named):
            says(plain, value, schema=schema)
    finally:
        gc.enable()
