"""OpenAI's ways to ask for JSON. A schema in the wrong place is refused, not passed over."""

from typing import Annotated, Literal

from pydantic import Field

from localmla.chat.request import ANY_OBJECT, Schema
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
        """With the format's description before its own, since the model is shown only this."""
        if not self.description:
            return self.given
        in_schema = self.given.get("description")
        texts = [self.description, *([in_schema] if isinstance(in_schema, str) else [])]
        return {**self.given, "description": "\n".join(dict.fromkeys(texts))}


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
