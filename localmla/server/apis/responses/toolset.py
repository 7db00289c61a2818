"""The tools of a request, and of the items that add or withdraw some."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from localmla.chat.markups.base import is_name
from localmla.errors import InputError
from localmla.server.apis.fields import Fields, Many
from localmla.server.apis.history.parts import as_list, as_object, as_text, joined, kind_of
from localmla.server.apis.tools import Custom, Function

BY_TYPE = Field(discriminator="type")
MAX_NAMESPACE_CHANGES = 4096  # each one searches all the tools
_ADDITIONS = ("additional_tools", "tool_search_output")


def full_name(namespace: str, name: str) -> str:
    """Templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class Named(Fields):
    name: str
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


class FunctionTool(Function, Named):
    type: Literal["function"]


class CustomTool(Custom, Named):
    type: Literal["custom"]


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Many[Annotated[FunctionTool | CustomTool, BY_TYPE]]

    def members(self) -> Iterator[FunctionTool | CustomTool]:
        """The first one's description begins with the namespace's."""
        for index, tool in enumerate(self.tools):
            description = joined(("" if index else self.description, tool.description))
            yield tool.model_copy(update={"namespace": self.name, "description": description})


class HostedTool(Fields):
    """It would run on OpenAI's side, or only its models know it."""

    type: Literal["hosted"]


def _hosted_unless_ours(tool: Any) -> Any:
    """It keeps its place in the list, so that an error in a later tool has the right index."""
    ours = ("function", "custom", "namespace", None)
    return {"type": "hosted"} if isinstance(tool, dict) and tool.get("type") not in ours else tool


OR_HOSTED = BeforeValidator(_hosted_unless_ours)
AnyTool = Annotated[FunctionTool | CustomTool | Namespace | HostedTool, BY_TYPE, OR_HOSTED]
Toolset = dict[str, FunctionTool | CustomTool]  # by full name
_ANY_TOOL: TypeAdapter[AnyTool] = TypeAdapter(AnyTool)


def changes_tools(items: list[Any]) -> bool:
    return any(kind_of(item) in (*_ADDITIONS, "configuration_update") for item in items)


def current_tools(declared: list[AnyTool], items: list[Any]) -> Toolset:
    tools = _ChangingTools(declared)
    for item in items:
        if kind_of(item) in _ADDITIONS:
            tools.add(as_list(item.get("tools")))
        elif kind_of(item) == "configuration_update":
            update = as_object(item.get("tools"))
            if update.get("replace") is not None:
                tools.offered.clear()
            tools.remove(as_list(update.get("remove")))
            tools.add([*as_list(update.get("replace")), *as_list(update.get("add"))])
    return tools.offered


class _ChangingTools:
    """The changes are history, so a tool that one defines wrongly is left out, not refused."""

    def __init__(self, declared: list[AnyTool]) -> None:
        self.offered: Toolset = {tool.full_name: tool for each in declared for tool in _flat(each)}
        self._known = dict(self.offered)
        self._namespace_searches = 0

    def add(self, entries: list[Any]) -> None:
        for entry in map(as_object, entries):
            if reference := entry.get("reference"):
                self.offered |= {name: self._known[name] for name in self._named_by(reference)}
                continue
            with contextlib.suppress(ValidationError):
                for tool in _flat(_ANY_TOOL.validate_python(entry.get("definition", entry))):
                    if is_name(tool.full_name):
                        self.offered[tool.full_name] = self._known[tool.full_name] = tool

    def remove(self, references: list[Any]) -> None:
        for reference in references:
            for name in self._named_by(reference):
                self.offered.pop(name, None)

    def _named_by(self, reference: Any) -> list[str]:
        namespace, name = (as_text(as_object(reference).get(key)) for key in ("namespace", "name"))
        if kind_of(reference) != "namespace":
            return [wanted] if (wanted := full_name(namespace, name)) in self._known else []
        self._namespace_searches += 1
        if max(self._namespace_searches, len(self._known)) > MAX_NAMESPACE_CHANGES:
            raise InputError(
                f"The input changes whole namespaces over {MAX_NAMESPACE_CHANGES} times, or among "
                "more tools than that. Send the current tools as `tools`."
            )
        return [each for each, tool in self._known.items() if tool.namespace == name]


def _flat(tool: AnyTool) -> Iterator[FunctionTool | CustomTool]:
    if isinstance(tool, Namespace):
        yield from tool.members()
    elif not isinstance(tool, HostedTool):
        yield tool
