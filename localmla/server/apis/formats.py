"""OpenAI's ways to ask for JSON. A schema in the wrong place is refused, not passed over."""

from typing import Annotated, Literal

from pydantic import Field

from localmla.chat.request import ANY_OBJECT, Schema
from localmla.chat.schemas import described
from localmla.server.apis.fields import Fields, Json, refused


class TextFormat(Fields):
    type: Literal["text"]
    document: Annotated[None, refused("Use the type `json_schema`.")] = Field(None, alias="schema")


class JsonSchema(Fields):
    given: Json = Field(dict(ANY_OBJECT), alias="schema")
    description: str = ""
    json_schema: Annotated[None, refused("Put the schema in its place, as `schema`.")] = None
    properties: Annotated[None, refused("Put the whole schema under `schema`.")] = None

    @property
    def document(self) -> Schema:
        return described(self.given, self.description)


class ObjectFormat(JsonSchema):
    """llama.cpp's clients send a schema with it."""

    type: Literal["json_object"]


class SchemaFormat(Fields):
    type: Literal["json_schema"]
    json_schema: JsonSchema

    @property
    def document(self) -> Schema:
        return self.json_schema.document


ResponseFormat = Annotated[TextFormat | ObjectFormat | SchemaFormat, Field(discriminator="type")]
PLAIN_TEXT = TextFormat.model_validate({"type": "text"})
