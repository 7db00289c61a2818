"""What a schema lets a value look like, as far as a grammar can say it.

References and `allOf` are merged away, and each union becomes a list of shapes. A rule that has no
place in a shape is left out, so the shapes admit every valid value and perhaps some more.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from localmla.chat.constraints.normal import TYPES, NormalSchema, Part, normalize
from localmla.chat.constraints.patterns import search_terminal
from localmla.chat.constraints.rules import probe
from localmla.chat.constraints.validation import Checker
from localmla.chat.request import Schema

_MAX_STEPS = 200_000  # a few tenths of a second
_MAX_BRANCHES = 1024  # of unions that apply to one value and so multiply
_MAX_SIZE = 2**16  # a larger bound on a length or a count is only checked afterwards
_NUMBER_RULES = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MAP_RULES = ("additionalProperties", "patternProperties", "propertyNames", "minProperties")
_Merged = Sequence[dict[str, Any]]  # parts whose own keywords all apply to one value
Keywords = tuple[tuple[str, Any], ...]


@dataclass(eq=False)
class Value:
    """A place in a document. It has no shapes if nothing can stand there."""

    parts: Sequence[Part]
    shapes: list["Shape"] = field(default_factory=list)


class Constant(NamedTuple):
    value: Any


class Number(NamedTuple):
    type: str
    rules: Keywords = ()


class String(NamedTuple):
    least: int = 0
    most: int | None = None
    rules: Keywords = ()  # patterns and formats


class Array(NamedTuple):
    prefix: Sequence[Value]
    item: Value  # of those after the prefix
    least: int
    most: int | None
    is_set: bool


class Others(NamedTuple):
    """Properties that an object's schema does not name."""

    key: String
    excluded: Sequence[str]  # patterns that the key does not match
    value: Value


class Object(NamedTuple):
    properties: dict[str, Value]
    required: frozenset[str]
    others: Sequence[Others]
    least: int
    most: int | None
    is_map: bool  # whether the schema asks for other properties, and does not just tolerate them
    others_come_last: bool = False  # after those that are required


Shape = Constant | Number | String | Array | Object


class Shaped(NamedTuple):
    schema: NormalSchema
    value: Value
    faults: Sequence[str]  # clauses that say what is wrong with the schema


def shaped(schema: Schema) -> Shaped:
    """The result is shared: do not change it."""
    return _shaped(json.dumps(schema))


@functools.lru_cache(512)  # an agent sends the same tools with every request
def _shaped(text: str) -> Shaped:
    schema = normalize(json.loads(text))
    try:
        value = _Builder(schema).run()
    except TimeoutError:
        return Shaped(schema, shaped({}).value, [*schema.faults, "it is too intricate"])
    empty = [] if value.shapes else ["nothing satisfies it"]
    return Shaped(schema, value, [*schema.faults, *empty])


def scalar_rule(kind: str, rules: Keywords) -> str:
    """llguidance compiles patterns, formats and ranges itself."""
    parts: list[Part] = [{keyword: value} for keyword, value in rules]
    schema = {"type": kind, "allOf": parts or [True]}
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}})


class _Keywords(NamedTuple):
    """A part's own keywords, apart from the references and unions in it."""

    part: dict[str, Any]


class _Builder:
    def __init__(self, schema: NormalSchema) -> None:
        self._schema, self._checker = schema, Checker(schema)
        self._known: dict[frozenset[int], Value] = {}  # by the ids of their parts
        self._values: list[Value] = []
        self._steps = 0

    def run(self) -> Value:
        root = self._value([self._schema.root])
        for value in self._values:  # which grows meanwhile, so that depth needs no recursion
            branches = self._branches(value.parts)
            value.shapes = [shape for merged in branches for shape in self._shapes(merged)]
        _prune(self._values)
        return root

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS or self._checker.is_out_of_time:
            raise TimeoutError

    def _value(self, parts: Iterable[Part]) -> Value:
        """One for each set of parts, which is what makes a recursive schema finite."""
        kept = {id(part): part for part in parts if part is not True and part != {}}
        self._spend(1 + len(kept))
        if (key := frozenset(kept)) not in self._known:
            self._known[key] = Value(list(kept.values()))
            self._values.append(self._known[key])
        return self._known[key]

    def _branches(self, parts: Sequence[Part]) -> Iterator[_Merged]:
        """Each way to choose among the unions. A `oneOf` counts as an `anyOf`."""
        waiting: list[tuple[list[Any], list[dict[str, Any]], set[int], int]]
        waiting = [([*reversed(parts)], [], set(), 1)]
        while waiting:
            pending, merged, opened, width = waiting.pop()
            while pending:
                self._spend(1)
                if (item := pending.pop()) is False:
                    break
                if isinstance(item, _Keywords):
                    merged.append(item.part)
                elif isinstance(item, dict) and id(item) not in opened:
                    opened.add(id(item))
                    pending += reversed(list(self._contents(item)))
                elif isinstance(item, list) and (width == 1 or width * len(item) <= _MAX_BRANCHES):
                    width *= len(item)
                    self._spend(len(item) * (len(pending) + len(merged)) // 8)
                    for branch in reversed(item[1:]):
                        waiting.append(([*pending, branch], [*merged], {*opened}, width))
                    pending.append(item[0])
            else:
                yield merged

    def _contents(self, part: dict[str, Any]) -> Iterator[Part | list[Part] | _Keywords]:
        """In the order in which they are written, which becomes the order of the properties."""
        for keyword, value in part.items():
            if keyword == "$ref":
                yield self._schema.resolve(value)
            elif keyword == "allOf":
                yield from value
            elif keyword in ("anyOf", "oneOf"):
                yield value
            elif keyword == "properties":
                yield _Keywords(part)
        if "properties" not in part:
            yield _Keywords(part)

    def _shapes(self, merged: _Merged) -> Iterator[Shape]:
        if enums := _all(merged, "enum"):
            yield from self._constants(enums[0], merged)
            return
        types = set(TYPES)
        for listed in _all(merged, "type"):
            types &= {*listed, *(["integer"] if "number" in listed else [])}
        if "null" in types:
            yield Constant(None)
        if "boolean" in types:
            yield from (Constant(True), Constant(False))
        if "integer" in types:
            kind = "number" if "number" in types else "integer"
            if (rules := _supported(kind, (), _keywords(merged, _NUMBER_RULES))) is not None:
                yield Number(kind, rules)
        if "string" in types and (string := _string(merged)) is not None:
            yield string
        if "array" in types:
            yield self._array(merged)
        if "object" in types:
            yield self._object(merged)

    def _constants(self, choices: list[Any], merged: _Merged) -> Iterator[Constant]:
        # Looking each choice up in its own list, or through a part that leads there, is quadratic.
        skipped = ("$ref", "allOf", "anyOf", "oneOf")
        rest = [
            {key: each for key, each in part.items() if key not in skipped and each is not choices}
            for part in merged
        ]
        self._spend(len(choices))
        for choice in choices:
            if all(self._checker.admits(part, choice) for part in rest if part):
                yield Constant(choice)

    def _array(self, merged: _Merged) -> Array:
        def item(index: int) -> Value:
            return self._value(
                prefix[index] if index < len(prefix) else part.get("items", True)
                for part in merged
                for prefix in [part.get("prefixItems", ())]
            )

        size = max(map(len, _all(merged, "prefixItems")), default=0)
        is_set = any(_all(merged, "uniqueItems"))
        return Array([*map(item, range(size))], item(size), *_bounds(merged, "Items"), is_set)

    def _object(self, merged: _Merged) -> Object:
        required = [name for names in _all(merged, "required") for name in names]
        names = [name for named in _all(merged, "properties") for name in named] + required
        key_rules = _all(merged, "propertyNames")
        keys = [
            shape
            for branch in self._branches([*key_rules, {"type": ["string"]}])
            for shape in self._shapes(branch)
        ]
        names += [key.value for key in keys if isinstance(key, Constant)]
        properties = {name: self._property(merged, name) for name in dict.fromkeys(names)}
        strings = (key for key in keys if isinstance(key, String))
        others = [each for key in strings for each in self._others(merged, key)]
        least, most = _bounds(merged, "Properties")
        is_map = not _all(merged, "properties") or bool(_keywords(merged, _MAP_RULES))
        return Object(properties, frozenset(required), others, least, most, is_map)

    def _property(self, merged: _Merged, name: str) -> Value:
        if not all(self._checker.admits(rule, name) for rule in _all(merged, "propertyNames")):
            return self._value([False])
        self._spend(len(merged))
        parts = []
        for part in merged:
            patterns = part.get("patternProperties", {})
            matching = [each for key, each in patterns.items() if self._checker.finds(key, name)]
            matching += [part["properties"][name]] if name in part.get("properties", ()) else []
            parts += matching or [part.get("additionalProperties", True)]
        return self._value(parts)

    def _others(self, merged: _Merged, key: String) -> Iterator[Others]:
        patterns = {each: None for named in _all(merged, "patternProperties") for each in named}
        if any(probe(search_terminal(pattern)) == "unsupported" for pattern in patterns):
            yield Others(key, (), self._value([]))
            return
        for pattern in patterns:
            value = self._value(
                part["patternProperties"].get(pattern, True)
                if "patternProperties" in part
                else part.get("additionalProperties", True)
                for part in merged
            )
            yield Others(key._replace(rules=(*key.rules, ("pattern", pattern))), (), value)
        yield Others(key, [*patterns], self._value(_all(merged, "additionalProperties")))


def _all(merged: _Merged, keyword: str) -> list[Any]:
    return [part[keyword] for part in merged if keyword in part]


def _keywords(merged: _Merged, keywords: Sequence[str]) -> Keywords:
    return tuple((keyword, value) for keyword in keywords for value in _all(merged, keyword))


def _bounds(merged: _Merged, what: str) -> tuple[int, int | None]:
    least = min(max(_all(merged, f"min{what}"), default=0), _MAX_SIZE)
    return least, min((n for n in _all(merged, f"max{what}") if n <= _MAX_SIZE), default=None)


def _string(merged: _Merged) -> String | None:
    least, most = _bounds(merged, "Length")
    if most is not None and most < least:
        return None
    rules = _keywords(merged, ("pattern", "format"))
    kept = _supported("string", length_rules(least, most), rules)
    return None if kept is None else String(least, most, kept)


def length_rules(least: int, most: int | None) -> Keywords:
    return (("minLength", least),) + (() if most is None else (("maxLength", most),))


def _supported(kind: str, given: Keywords, rules: Keywords) -> Keywords | None:
    """As many of the rules as llguidance can add to those given. None if they admit nothing."""
    kept: Keywords = ()
    for rule in dict.fromkeys(rules):
        verdict = probe(scalar_rule(kind, (*given, *kept, rule)))
        if verdict == "empty":
            return None
        kept += (rule,) if verdict == "sound" else ()
    return kept


def _prune(values: Sequence[Value]) -> None:
    """Drops each shape that no finite value has. In a grammar it would be a dead end."""
    users = defaultdict(set)
    for value in values:
        for member in (member for shape in value.shapes for member in _members(shape)):
            users[member].add(value)
    possible: set[Value] = set()
    waiting = dict.fromkeys(values)
    while waiting:
        value, _ = waiting.popitem()
        if value not in possible and any(_is_possible(each, possible) for each in value.shapes):
            possible.add(value)
            waiting.update(dict.fromkeys(users[value]))
    for value in values:
        value.shapes = [shape for shape in value.shapes if _is_possible(shape, possible)]


def _members(shape: Shape) -> list[Value]:
    if isinstance(shape, Object):
        return [*shape.properties.values(), *(others.value for others in shape.others)]
    return [*shape.prefix, shape.item] if isinstance(shape, Array) else []


def _is_possible(shape: Shape, possible: set[Value]) -> bool:
    if isinstance(shape, Array):
        needed, least = _members(shape)[: shape.least], shape.least
    elif isinstance(shape, Object):
        needed = [shape.properties[name] for name in shape.required]
        least = max(shape.least, len(needed))
        is_open = any(others.value in possible for others in shape.others)
        if not is_open and sum(each in possible for each in shape.properties.values()) < least:
            return False
    else:
        return True
    return possible.issuperset(needed) and (shape.most is None or least <= shape.most)
