"""`tools` and `tool_choice`, in OpenAI's shapes."""

from collections.abc import Mapping
from typing import Any

from localmla.chat.request import Tool
from localmla.errors import InputError
from localmla.spelling import suggestion

_TOOL = '{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}'
_KINDS = {"name": str, "description": str, "parameters": Mapping, "strict": bool}
_NO_PARAMETERS = {"type": "object", "properties": {}}


def read_tools(tools: object) -> list[Tool]:
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools is no list. Write [{_TOOL}].")
    return [_read_tool(tool, f"Tool {number}") for number, tool in enumerate(tools, 1)]


def read_tool_choice(choice: object) -> dict[str, Any]:
    """As fields of a `GenerationRequest`."""
    if choice in ("auto", "none", "required"):
        return {"tool_choice": choice}
    if isinstance(name := _function(choice).get("name"), str):
        return {"tool_choice": "required", "forced_tool": name}
    raise InputError(
        f'tool_choice is {repr(choice)[:100]}. Choose "auto", "none", "required" or '
        '{"type": "function", "function": {"name": NAME}}.'
    )


def _read_tool(tool: object, place: str) -> Tool:
    if "name" not in (function := _function(tool)):
        raise InputError(f"{place} is no function with a name. Write it like {_TOOL}.")
    for key, value in function.items():
        if key not in _KINDS:
            raise InputError(
                f"{place} cannot have the key {key!r}. {suggestion(str(key), _KINDS)}"
                f"It takes {', '.join(_KINDS)}."
            )
        if not isinstance(value, _KINDS[key]):
            raise InputError(f"{place} has a {key} of the wrong type. Write it like {_TOOL}.")
    return Tool(
        function["name"],
        function.get("description", ""),
        function.get("parameters") or _NO_PARAMETERS,
        function.get("strict", False),
    )


def _function(given: object) -> dict[str, Any]:
    """Chat completions put its fields under `function`, and the Responses API beside `type`."""
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        return {}
    fields = given.get("function", given)
    if not isinstance(fields, Mapping):
        return {}
    return {key: value for key, value in fields.items() if key != "type" and value is not None}
