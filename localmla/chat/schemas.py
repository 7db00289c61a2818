"""JSON that a request brings: its limits, and what a schema says of a value."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn
from urllib.parse import unquote

from localmla.chat.ask import Schema
from localmla.errors import InputError

MAX_SCHEMA_CHARACTERS, MAX_NESTING = 2**17, 64
# In all of a schema that is enforced. Far past them, llguidance takes minutes.
MAX_PROPERTIES, MAX_REFERENCES, MAX_PATTERN_CHARACTERS = 1000, 1000, 8192
_TYPES = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_STRING_RULES = {"format", "maxLength", "minLength", "pattern"}
# Keywords that may restrict a value of any type.
GENERAL_RULES = {"$dynamicRef", "$ref", "allOf", "anyOf", "const", "enum", "if", "not", "oneOf"}


def check_schema(schema: object, name: str) -> None:
    if not isinstance(schema, Mapping):
        raise InputError(f"{name} must be a JSON schema, as an object.")
    check_nesting(schema, name)
    try:
        size = len(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not JSON ({error}). Correct it.") from None
    if size > MAX_SCHEMA_CHARACTERS:
        raise InputError(f"{name} is over {MAX_SCHEMA_CHARACTERS} characters. Make it smaller.")


def check_nesting(value: object, name: str) -> None:
    if any(depth > MAX_NESTING for depth, _ in _containers(value)):
        raise InputError(f"{name} is nested over {MAX_NESTING} levels deep. Flatten it.")


def check_enforceable(schema: Schema) -> None:
    parts = [part for _, part in _containers(schema) if isinstance(part, Mapping)]
    targets = {target for part in parts if isinstance(target := part.get("$ref"), str)}
    if remote := [target for target in targets if not target.startswith("#")]:
        raise InputError(
            f"The schema refers to {min(remote)[:200]!r}, and nothing is ever fetched. "
            "Copy that part into $defs."
        )
    if len(targets) > MAX_REFERENCES:
        raise InputError(f"The schema refers to over {MAX_REFERENCES} parts. Make it smaller.")
    patterns = [each for part in parts if isinstance(each := part.get("pattern"), str)]
    keyed = (part.get("patternProperties") for part in parts)
    patterns += [key for each in keyed if isinstance(each, Mapping) for key in each]
    if sum(map(len, patterns)) > MAX_PATTERN_CHARACTERS:
        raise InputError(
            f"The schema's patterns are over {MAX_PATTERN_CHARACTERS} characters. Shorten them."
        )
    # A required name is a property too, whether it is described or not.
    names = ({*properties(part), *map(str, _listed(part.get("required")))} for part in parts)
    if sum(map(len, names)) > MAX_PROPERTIES:
        raise InputError(f"The schema has over {MAX_PROPERTIES} properties. Make it smaller.")


def parse_json(text: str) -> Any:
    """Raises ValueError for NaN and for deep nesting too."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    check_nesting(value, "The value")
    return value


def properties(schema: Schema) -> Mapping[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, Mapping) else {}


def is_free_text(schema: object) -> bool:
    """Whether it admits every string and nothing else."""
    return (
        isinstance(schema, Mapping)
        and schema.get("type") in ("string", ["string"])
        and not schema.keys() & (_STRING_RULES | GENERAL_RULES)
    )


def admits_type(schema: object, root: Schema, value: object) -> bool:
    """Whether a value of this type may be meant. It does not validate."""
    wanted, waiting, seen = _TYPES[type(value)], [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        choices = [part["const"]] if "const" in part else _listed(part.get("enum"))
        names = _listed(part.get("type")) or [_TYPES.get(type(choice)) for choice in choices]
        branches = [each for key in ("anyOf", "oneOf", "allOf") for each in _listed(part.get(key))]
        if isinstance(target := part.get("$ref"), str):
            branches.append(_resolve(target, root))
        if wanted in names or (wanted == "number" and "integer" in names) or not names + branches:
            return True
        waiting += [] if names else branches
    return not isinstance(schema, Mapping)


def part_of(root: Schema, part: Any) -> Any:
    """A part as a schema of its own, whose references still lead where they did."""
    if not any(isinstance(each, Mapping) and "$ref" in each for _, each in _containers(part)):
        return part
    return {"allOf": [_rebased(part)], "$defs": {"root": _rebased(root)}}


def _rebased(value: Any) -> Any:
    if isinstance(value, Mapping):
        copy = {key: _rebased(each) for key, each in value.items()}
        if isinstance(target := value.get("$ref"), str):
            copy["$ref"] = "#/$defs/root" + target.removeprefix("#")
        return copy
    return list(map(_rebased, value)) if isinstance(value, list) else value


def _resolve(target: str, root: Any) -> Any:
    """Follows a JSON pointer. None if it leads nowhere."""
    for step in unquote(target).split("/")[1:]:
        if isinstance(root, list):
            root = {str(number): each for number, each in enumerate(root)}
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _containers(value: object) -> Iterator[tuple[int, object]]:
    """Every object and array, with its depth."""
    waiting = [(1, value)]
    while waiting:
        depth, part = waiting.pop()
        if isinstance(part, Mapping | list | tuple):
            yield depth, part
            inner = part.values() if isinstance(part, Mapping) else part
            waiting += [(depth + 1, each) for each in inner]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
