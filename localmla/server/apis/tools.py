"""OpenAI's tools, as the plain functions that a model's template knows."""

import json
from collections.abc import Collection
from typing import NoReturn

from pydantic_core import from_json

from localmla.chat.request import Tool
from localmla.errors import InputError
from localmla.server.apis.fields import Fields, Json
from localmla.server.errors import ApiError

_NO_PARAMETERS = {"type": "object", "properties": {}}
_ONE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Function(Fields):
    name: str
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or _NO_PARAMETERS, self.strict)


class Grammar(Fields):
    definition: str = ""
    grammar: "Grammar | None" = None  # chat completions nest it


class Custom(Fields):
    """It takes free text, which the model writes as the one argument of a function."""

    name: str
    description: str = ""
    format: Grammar = Grammar()

    def tool(self) -> Tool:
        grammar = (self.format.grammar or self.format).definition
        hint = f"\n\nThe input must follow this grammar:\n{grammar}" if grammar else ""
        return Tool(self.name, self.description + hint, _ONE_TEXT)


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """If the model has made up other arguments, the tool gets those and can complain of them."""
    try:
        document = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = document.get("input") if isinstance(document, dict) else None
    return text if isinstance(text, str) else arguments


def refuse_hosted_tools() -> NoReturn:
    """For a request that offers no others. The model would answer as if it had used them."""
    raise ApiError(
        400,
        "tools: All of these are a provider's own, such as web search, and this server has none. "
        "Offer a function, or leave them out.",
        param="tools",
    )


def only(tools: list[Tool], names: Collection[str]) -> list[Tool]:
    if unknown := set(names) - {tool.name for tool in tools}:
        raise InputError(f"tool_choice allows {min(unknown)[:100]!r}. Add it to the tools.")
    return [tool for tool in tools if tool.name in names]
