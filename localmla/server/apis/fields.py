"""What every request and every part of one is built on."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from localmla.server.apis.unsupported import PROMPT_RULES, Rule, refuse_unsupported

_Item = TypeVar("_Item")
Json = dict[str, Any]
# A million bad items would otherwise make a million errors.
Many = Annotated[list[_Item], Field(fail_fast=True)]
ModelName = Annotated[str, Field(max_length=1024)]
# Ollama's clients put sampling in the first. The second is the openai package's, sent as it is.
_ENVELOPES = ("options", "extra_body")


def refused(advice: str) -> BeforeValidator:
    """For a nested field that we cannot honour. An empty one asks for nothing."""

    def check(value: object) -> None:
        if value:
            raise ValueError(f"This is not supported. {advice}")

    return BeforeValidator(check)


class Fields(BaseModel):
    """An unknown field is ignored, and a null one is as good as absent."""

    @model_validator(mode="before")
    @classmethod
    def _read(cls, given: Any) -> Any:
        return cls.prepared(given) if isinstance(given, dict) else given

    @classmethod
    def prepared(cls, given: Json) -> Json:
        return {name: value for name, value in given.items() if value is not None}


class Body(Fields):
    """A whole request. A field that `rules` names is refused, unless the class declares it."""

    rules: ClassVar[Mapping[str, Rule]] = PROMPT_RULES
    model: ModelName = ""
    chat_template_kwargs: Json = {}

    @classmethod
    def prepared(cls, given: Json) -> Json:
        fields = super().prepared(given)
        for envelope in _ENVELOPES:
            if isinstance(enclosed := fields.get(envelope), dict):
                for name, value in super().prepared(enclosed).items():
                    if fields.setdefault(name, value) != value:
                        raise ValueError(f"{name[:100]} differs in `{envelope}`. Send it once.")
        undeclared = {name: fields[name] for name in fields.keys() - cls.model_fields.keys()}
        refuse_unsupported(undeclared, cls.rules)
        return fields

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_the_templates_own(cls, variables: Json) -> Json:
        for name in ("messages", "tools", "add_generation_prompt", "continue_final_message"):
            if name in variables:
                raise ValueError(f"`{name}` cannot be set here. Send it as a field of the request.")
        return variables
