"""JSON that a request or a reply brings, and its limits."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from localmla.errors import InputError

MAX_SCHEMA_CHARACTERS, MAX_NESTING = 2**17, 64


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
    if any(depth > MAX_NESTING for depth, _ in containers(value)):
        raise InputError(f"{name} is nested over {MAX_NESTING} levels deep. Flatten it.")


def parse_json(text: str) -> Any:
    """Raises ValueError for NaN and for deep nesting too."""
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    check_nesting(value, "The value")
    return value


def containers(value: object) -> Iterator[tuple[int, object]]:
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


def described(schema: Mapping[str, Any], description: object) -> Mapping[str, Any]:
    """With a format's description before its own, since the model is shown only the schema."""
    if not description:
        return schema
    texts = [each for each in (description, schema.get("description")) if isinstance(each, str)]
    return {**schema, "description": "\n".join(dict.fromkeys(texts))}
