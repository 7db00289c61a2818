"""`response_format`: OpenAI's shapes, or a Pydantic model."""

import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from localmla.chat.request import ANY_OBJECT, Schema
from localmla.chat.schemas import described
from localmla.errors import InputError

if TYPE_CHECKING:
    from pydantic import BaseModel

Parse = Callable[[str], Any]  # a whole answer

_SHAPES = (
    'Give a Pydantic model, {"type": "json_object"}, or '
    '{"type": "json_schema", "json_schema": {"schema": SCHEMA}}.'
)


def read_format(given: object) -> tuple[Schema | None, Parse | None]:
    """A schema in the wrong place is refused, since the reply would not follow it."""
    if given is None or given == {"type": "text"}:
        return None, None
    if isinstance(given, type):
        from pydantic import BaseModel  # slow to import, and most programs need none

        if issubclass(given, BaseModel):
            return _of_model(given)
    if isinstance(given, Mapping):
        if given.get("type") == "json_object" and given.keys() <= {"type", "schema"}:
            return given.get("schema") or ANY_OBJECT, json.loads
        inner = given.get("json_schema")
        if given.get("type") == "json_schema" and isinstance(inner, Mapping) and "schema" in inner:
            if not isinstance(inner["schema"], Mapping):
                raise InputError(f"response_format has a schema that is no dictionary. {_SHAPES}")
            return described(inner["schema"], inner.get("description")), json.loads
    raise InputError(f"response_format is {repr(given)[:100]}. {_SHAPES}")


def _of_model(model: "type[BaseModel]") -> tuple[Schema, Parse]:
    from pydantic import PydanticUserError, ValidationError

    def parse(text: str) -> "BaseModel":
        try:
            return model.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, (model.__name__, *first["loc"])))
            raise InputError(
                f"The model's answer is refused at {place}: {first['msg']}. Decoding cannot "
                "enforce a validator: state its rule in the prompt."
            ) from error

    try:
        return model.model_json_schema(), parse
    except PydanticUserError as error:
        raise InputError(
            f"{model.__name__} has no JSON schema: {error.message}. Use types that JSON can hold."
        ) from None
