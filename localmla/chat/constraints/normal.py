"""Rewrites a client's JSON schema as draft 2020-12, keeping only sound keywords that restrict.

Code that reads the result need not doubt it. Every `$ref` in it names an entry of the root's
`$defs`, so nothing that reads it can be led to fetch a document.
"""

import graphlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from localmla.chat.constraints.patterns import compile_pattern, search_terminal
from localmla.chat.constraints.rules import probe
from localmla.chat.request import Schema
from localmla.chat.schemas import containers

Part = dict[str, Any] | bool  # a normal schema, or a subschema of one
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# In all of one schema. Far past them, llguidance takes minutes.
MAX_PROPERTIES, MAX_REFERENCES, MAX_PATTERN_CHARACTERS = 1000, 1000, 8192
_DEFINITIONS = "#/$defs/"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_pattern(value: object) -> bool:
    """Whether it can be checked or enforced. The two libraries' dialects differ a little."""
    return isinstance(value, str) and (
        compile_pattern(value) is not None or probe(search_terminal(value)) != "unsupported"
    )


def _are_names(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)


_COUNTS = [
    bound + what
    for bound in ("min", "max")
    for what in ("Length", "Items", "Properties", "Contains")
]
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
# Keywords whose values hold no schema, each with the test that its value must pass.
_PLAIN: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_COUNTS, _is_count),
    **dict.fromkeys([*_BOUNDS, *_BOUNDS.values()], _is_number),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "type": lambda value: _are_names(value) and bool(value) and set(value) <= set(TYPES),
    "enum": lambda value: isinstance(value, list | tuple),
    "required": _are_names,
    "dependentRequired": lambda v: isinstance(v, Mapping) and all(map(_are_names, v.values())),
    "uniqueItems": lambda value: isinstance(value, bool),
    "format": lambda value: isinstance(value, str),
    "pattern": _is_pattern,
}
# Keywords that hold one schema, a list of them, and an object of them.
_SINGLE = {
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("items", "contains", "unevaluatedItems", "not", "if", "then", "else"),
}
_LISTED = {"allOf", "anyOf", "oneOf", "prefixItems"}
_NAMED = {"properties", "patternProperties", "dependentSchemas"}


class NormalSchema(NamedTuple):
    root: dict[str, Any]
    faults: list[str]  # what was left out for being unsound, each with its place

    def resolve(self, reference: str) -> Part:
        part: Part = self.root["$defs"][reference.removeprefix(_DEFINITIONS)]
        return part


def normalize(schema: Schema) -> NormalSchema:
    """One that is past a limit admits anything, and has that as its fault."""
    if excess := next(_excesses(schema), None):
        return NormalSchema({}, [excess])
    return _Normalizer(schema).run()


def _excesses(schema: Schema) -> Iterator[str]:
    parts = [part for _, part in containers(schema) if isinstance(part, Mapping)]

    def listed(part: Mapping[str, Any], keyword: str) -> list[str]:
        value = part.get(keyword)
        names = value if isinstance(value, Mapping | list) else [value]
        return [name for name in names if isinstance(name, str)]

    # A required name is a property too, whether it is described or not.
    names = ({*listed(part, "properties"), *listed(part, "required")} for part in parts)
    if sum(map(len, names)) > MAX_PROPERTIES:
        yield f"it has over {MAX_PROPERTIES} properties"
    if len({target for part in parts for target in listed(part, "$ref")}) > MAX_REFERENCES:
        yield f"it refers to over {MAX_REFERENCES} parts"
    patterns = (listed(part, "pattern") + listed(part, "patternProperties") for part in parts)
    if sum(len(pattern) for each in patterns for pattern in each) > MAX_PATTERN_CHARACTERS:
        yield f"its patterns are over {MAX_PATTERN_CHARACTERS} characters"


class _Normalizer:
    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._faults: list[str] = []
        self._done: dict[int, Part] = {}  # by the id of the original
        self._targets: list[tuple[str, Any]] = [("#", schema)]  # of references
        self._numbers = {id(schema): 0}  # each target's place in that list
        self._anchors = {
            "#" + name.removeprefix("#"): part
            for _, part in containers(schema)
            if isinstance(part, Mapping)
            for keyword in ("$id", "$anchor", "$dynamicAnchor")
            if isinstance(name := part.get(keyword), str) and name.strip("#")
        }

    def run(self) -> NormalSchema:
        # The list of targets grows meanwhile. Recursion would overflow on a long chain of them.
        parts = [self._part(target, place) for place, target in self._targets]
        definitions = {str(number): part for number, part in enumerate(parts)}
        uses = {name: list(_references_in_place(part)) for name, part in definitions.items()}
        try:
            graphlib.TopologicalSorter(uses).prepare()
        except graphlib.CycleError as error:
            place = self._targets[int(error.args[1][0])][0]
            return NormalSchema({}, [f"{place[:200]} is defined as itself"])
        return NormalSchema({"$ref": f"{_DEFINITIONS}0", "$defs": definitions}, self._faults)

    def _part(self, original: Any, place: str) -> Part:
        if isinstance(original, bool):
            return original
        if not isinstance(original, Mapping):
            self._faults.append(f"{place[:200]} is not a schema")
            return True
        if id(original) not in self._done:
            values = (
                (keyword, self._value(keyword, value, f"{place}/{keyword}"))
                for keyword, value in _modernized(original).items()
            )
            self._done[id(original)] = {key: value for key, value in values if value is not None}
        return self._done[id(original)]

    def _value(self, keyword: str, value: Any, place: str) -> Any:
        """None for a keyword that is left out."""
        if keyword in _SINGLE:
            return self._part(value, place)
        if keyword in _LISTED and isinstance(value, list | tuple) and value:
            return [self._part(each, f"{place}/{n}") for n, each in enumerate(value)]
        if keyword in _NAMED and isinstance(value, Mapping):
            if keyword != "patternProperties" or all(map(compile_pattern, value)):
                return {key: self._part(each, f"{place}/{key}") for key, each in value.items()}
        elif keyword == "$ref" and isinstance(value, str):
            return self._reference(value, place)
        elif keyword in _PLAIN and _PLAIN[keyword](value):
            return int(value) if keyword in _COUNTS else value
        if keyword in (*_LISTED, *_NAMED, *_PLAIN, "$ref"):
            self._faults.append(f"{place[:200]} cannot be {value!r:.200}")
        return None

    def _reference(self, reference: str, place: str) -> str | None:
        target = self._anchors.get(reference) or _follow(reference, self._schema)
        if target is None:
            why = "is not there" if reference.startswith("#") else "is never fetched"
            self._faults.append(f"{place[:200]} refers to {reference[:200]!r}, which {why}")
            return None
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append((reference, target))
        return f"{_DEFINITIONS}{self._numbers[id(target)]}"


def _modernized(original: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces the forms of older drafts and OpenAPI. `type` becomes a list, `const` an `enum`."""
    part = dict(original)
    if isinstance(part.get("type"), str):
        part["type"] = [part["type"]]
    if part.get("nullable") is True and _are_names(part.get("type")):
        part["type"] = [*part["type"], "null"]
    if "const" in part:
        part["enum"] = [part["const"]]
    if "$dynamicRef" in part:
        part.setdefault("$ref", part["$dynamicRef"])
    if isinstance(part.get("items"), list | tuple):
        part["prefixItems"], part["items"] = part["items"], part.get("additionalItems", True)
    if part.get("prefixItems") in ([], ()):
        del part["prefixItems"]
    for exclusive, inclusive in _BOUNDS.items():
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and inclusive in part:
            part[exclusive] = part.pop(inclusive)
    if isinstance(needs := part.get("dependencies"), Mapping):
        part["dependentRequired"] = {key: n for key, n in needs.items() if _are_names(n)}
        part["dependentSchemas"] = {key: n for key, n in needs.items() if not _are_names(n)}
    return part


def _follow(pointer: str, document: Any) -> Any:
    """Follows a JSON pointer in a fragment. None if it leads nowhere."""
    first, *steps = unquote(pointer).split("/")
    for step in steps:
        if isinstance(document, list):
            document = {str(number): each for number, each in enumerate(document)}
        key = step.replace("~1", "/").replace("~0", "~")
        document = document.get(key) if isinstance(document, Mapping) else None
    return document if first == "#" else None


def _references_in_place(part: Part) -> Iterator[str]:
    """The definitions that apply to the same value as this part, rather than to a member of it."""
    if isinstance(part, bool):
        return
    if "$ref" in part:
        yield part["$ref"].removeprefix(_DEFINITIONS)
    inner = [part[keyword] for keyword in ("not", "if", "then", "else") if keyword in part]
    inner += [each for keyword in ("allOf", "anyOf", "oneOf") for each in part.get(keyword, ())]
    for each in (*inner, *part.get("dependentSchemas", {}).values()):
        yield from _references_in_place(each)
