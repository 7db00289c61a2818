"""Writes the grammar for a value's shapes as JSON, in whatever layout the model chooses."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from localmla.chat.constraints.members import MAX_TRACKED, Members, members_rule
from localmla.chat.constraints.patterns import ANY_TEXT, search_terminal
from localmla.chat.constraints.rules import GAP, Rules, any_of, probe, spelled
from localmla.chat.constraints.shapes import (
    Array,
    Constant,
    Number,
    Object,
    Others,
    Shape,
    String,
    Value,
    length_rules,
    scalar_rule,
)

# An escaped surrogate pair is one character, and half of a pair is none.
_CHARACTER = (
    r'[^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})'
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
_PYTHON_CHARACTER = r"""[^'\\\x00-\x1F]|\\['"\\nrt]"""
_QUOTE = spelled('"')
_DIGITS = r"(0|[1-9][0-9]{0,99})"
_NUMBERS = {
    "integer": f"/-?{_DIGITS}/",
    "number": rf"/-?{_DIGITS}(\.[0-9]{{1,100}})?([eE][+-]?[0-9]{{1,3}})?/",
}
# Small models copy these from the schema in their prompt, and then never get to the data.
_SCHEMA_WORDS = ("$", "properties", "required", "additionalProperties")
_DATE = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{_HOUR})"
# For strings without quotes. llguidance knows more formats, but only between quotes.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class JsonRules:
    """Each method returns an expression for use in others."""

    def __init__(self, rules: Rules, *, keeps_order: bool = False, python: bool = False) -> None:
        """`keeps_order` is for required properties. `python` also admits Python's literals."""
        self.rules, self._keeps_order, self._python = rules, keeps_order, python
        self._names: dict[Value, str] = {}
        self._undefined: list[Value] = []
        # White space belongs to the punctuation beside it, which spares the parser most steps.
        self.comma, self.colon = (rules.terminal(f"/[ \\t]{{0,4}}{each}/ {GAP}") for each in ",:")
        self.open = {each: rules.terminal(f'"{each}" {GAP}') for each in "{["}
        self.close = {each: rules.terminal(f'{GAP} "{each}"') for each in "}]"}

    def rule(self, shapes: Sequence[Shape]) -> str:
        """For a value of any of these shapes."""
        name = self.rules.rule(*self._choices(shapes))
        while self._undefined:  # a loop, since a chain of references is too long for recursion
            value = self._undefined.pop()
            self.rules.define(self._names[value], *self._choices(value.shapes))
        return name

    def members(
        self,
        shape: Object,
        pair: Callable[[str, Value], str],
        spell: Callable[[str], str],
        key_text: str,
    ) -> Members:
        """An object's properties in some markup, where `pair` joins a key's terminal to a value.

        `spell` gives the terminal for a name, and `key_text` is the terminal for any.
        """
        named = {name: value for name, value in shape.properties.items() if value.shapes}
        pairs = {name: pair(spell(name), value) for name, value in named.items()}
        names = any_of(*map(spell, shape.properties)) if shape.properties else None
        # While a required property is missing, no other key may even start like one of these. A
        # model that begins a name out of turn would be led on to a misspelling of it.
        reserved = any_of(*map(spell, [*shape.properties, *_SCHEMA_WORDS]))

        def others(taken: str | None) -> list[str]:
            keys = ((_other_keys(each, key_text, taken), each.value) for each in shape.others)
            return [pair(key, value) for key, value in keys if key and value.shapes]

        may_be_early = shape.required and not shape.others_come_last
        return Members(
            required=[each for name, each in pairs.items() if name in shape.required],
            optional=[each for name, each in pairs.items() if name not in shape.required],
            others=others(names),
            early_others=others(f"({reserved} {ANY_TEXT})") if may_be_early else (),
            keeps_order=self._keeps_order,
            least=shape.least,
            most=shape.most,
        )

    def _value(self, value: Value) -> str:
        if not any(isinstance(shape, Array | Object) for shape in value.shapes):
            return self.rules.rule(*self._choices(value.shapes))
        if value not in self._names:
            self._names[value] = self.rules.reserve()
            self._undefined.append(value)
        return self._names[value]

    def _choices(self, shapes: Sequence[Shape]) -> Iterator[str]:
        words = []  # one terminal for all, since an enum may have thousands
        for shape in shapes:
            match shape:
                case Constant(list() | dict() as value):
                    yield self._constant(value)
                case Constant(value):
                    words.append(self._word(value))
                case Number():
                    yield from self._number(shape)
                case String():
                    yield self._string(shape)
                case Array():
                    yield f"{self.open['[']} {self._items(shape)}"
                case Object():
                    yield f"{self.open['{']} {self._properties(shape)}"
        if words:
            yield self.rules.terminal(any_of(*words))

    def _word(self, value: Any) -> str:
        spellings = [json.dumps(value), json.dumps(value, ensure_ascii=False)]
        if isinstance(value, float) and value.is_integer():
            spellings.append(str(int(value)))
        return any_of(*map(spelled, spellings + [repr(value)] * self._python))

    def _constant(self, value: Any) -> str:
        if isinstance(value, list):
            items = f" {self.comma} ".join(map(self._constant, value))
            return f"{self.open['[']} {items} {self.close[']']}"
        if isinstance(value, dict):
            pairs = [
                f"{self._constant_key(key)} {self.colon} {self._constant(each)}"
                for key, each in value.items()
            ]
            members = members_rule(self.rules, Members(pairs), self.comma, self.close["}"])
            return f"{self.open['{']} {members}"
        return self.rules.terminal(self._word(value))

    def _constant_key(self, key: str) -> str:
        return self._constant(key)

    def _number(self, shape: Number) -> Iterator[str]:
        if not shape.rules:
            yield self.rules.terminal(_NUMBERS[shape.type])
            return
        yield self.rules.rule(scalar_rule(shape.type, shape.rules))
        # llguidance's ranges have no exponents, so that a rate of 1e-5 would be cut to 1.
        lower = [bound for keyword, bound in shape.rules if keyword.lower().endswith("minimum")]
        upper = [bound for keyword, bound in shape.rules if keyword.lower().endswith("maximum")]
        is_range = shape.type == "number" and len(lower + upper) == len(shape.rules)
        if is_range and all(bound <= 0 for bound in lower) and all(bound >= 1 for bound in upper):
            # The first digit is in range by itself: a 7 that is too large must not become 7e-1.
            digit, sign = int(min([9, *upper])), "-" if upper else "[+-]?"
            yield self.rules.terminal(rf"/[1-{digit}](\.[0-9]{{1,20}})?[eE]{sign}0?[1-9][0-9]?/")

    def _string(self, shape: String) -> str:
        if shape.rules:
            rules = (*length_rules(shape.least, shape.most), *shape.rules)
            return self.rules.rule(scalar_rule("string", rules))
        spellings = [f'/"({_CHARACTER}){_repeat(shape.least, shape.most)}"/']
        if self._python:
            spellings.append(f"/'({_PYTHON_CHARACTER}){_repeat(shape.least, shape.most)}'/")
        return self.rules.rule(*map(self.rules.terminal, spellings))

    def _items(self, shape: Array) -> str:
        """From after the opening bracket."""
        rules, close = self.rules, self.close["]"]
        constants = [each.value for each in shape.item.shapes if isinstance(each, Constant)]
        if shape.is_set and not shape.prefix and len(constants) == len(shape.item.shapes):
            items = [*dict.fromkeys(map(self._constant, constants))]
            if shape.least <= len(items) <= MAX_TRACKED:
                members = Members(optional=items, least=shape.least, most=shape.most)
                return members_rule(rules, members, self.comma, close)
        # The array ends where nothing can stand. Its last place is the one that repeats.
        places = [*shape.prefix, shape.item]
        ends = [index for index, value in enumerate(places) if not value.shapes]
        most = min(ends + ([] if shape.most is None else [shape.most]), default=None)
        places, rest = places[:most], close
        if len(places) > len(shape.prefix) and most != len(places):
            more = None if most is None else most - len(places)
            repeat = _repeat(max(0, shape.least - len(places)), more)
            rest = f"({self.comma} {self._value(shape.item)}){repeat} {close}"
        for index, value in reversed(list(enumerate(places))):
            item = f"{self.comma if index else ''} {self._value(value)} {rest}"
            rest = rules.rule(item, *[close] * (index >= shape.least))
        return rest

    def _properties(self, shape: Object) -> str:
        """From after the opening brace."""

        def pair(key: str, value: Value) -> str:
            quotes = [_QUOTE, *[spelled("'")] * self._python]
            keys = (
                self.rules.terminal(f"{quote} {self._quotable(key, quote)} {quote}")
                for quote in quotes
            )
            return f"{self.rules.rule(*keys)} {self.colon} {self._value(value)}"

        members = self.members(shape, pair, _escaped, f"/({_CHARACTER})*/")
        return members_rule(self.rules, members, self.comma, self.close["}"])

    def _quotable(self, key: str, quote: str) -> str:
        return key if quote == _QUOTE else f"({key} & /({_PYTHON_CHARACTER})*/)"


def bare_string(shape: String) -> str:
    """The terminal for a string without quotes or escapes, with the rules that it can hold."""
    terminal = f"/(?s:.{_repeat(shape.least, shape.most)})/"
    for keyword, value in shape.rules:
        if keyword == "pattern" or value in _FORMATS:
            rule = search_terminal(value) if keyword == "pattern" else f"/{_FORMATS[value]}/"
            terminal += f" & {rule}" if probe(f"{terminal} & {rule}") == "sound" else ""
    return f"({terminal})"


def _other_keys(others: Others, key_text: str, taken: str | None) -> str | None:
    """The terminal for their keys. None if there is no such key."""
    limits = [f"~{search_terminal(pattern)}" for pattern in others.excluded]
    limits += [] if others.key == String() else [bare_string(others.key)]
    terminal = f"({' & '.join([key_text, *limits, *([f'~{taken}'] if taken else [])])})"
    return None if limits and probe(terminal) == "empty" else terminal


def _escaped(name: str) -> str:
    """The terminal for a name between JSON's quotes."""
    return any_of(*(spelled(json.dumps(name, ensure_ascii=each)[1:-1]) for each in (False, True)))


def _repeat(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"
