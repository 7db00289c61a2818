"""The tools of a request, and of the items that add or withdraw some."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from localmla.server.apis.fields import Fields, Many
from localmla.server.apis.history.parts import as_list, as_object, as_text, joined, kind_of
from localmla.server.apis.tools import Custom, Function

BY_TYPE = Field(discriminator="type")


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


def current_tools(declared: list[AnyTool], items: list[Any]) -> Toolset:
    """The items are history, so a tool that is wrongly defined there is left out, not refused."""
    known: Toolset = {}
    for tool in declared:
        known |= _flat(tool)
    offered = dict(known)

    def add(entry: Any) -> None:
        if reference := as_object(entry).get("reference"):
            offered.update({name: known[name] for name in _referred_to(reference, known)})
            return
        with contextlib.suppress(ValidationError):
            tools = _flat(_ANY_TOOL.validate_python(as_object(entry).get("definition", entry)))
            known.update(tools)
            offered.update(tools)

    for item in items:
        if kind_of(item) in ("additional_tools", "tool_search_output"):
            for entry in as_list(item.get("tools")):
                add(entry)
        elif kind_of(item) == "configuration_update":
            update = as_object(item.get("tools"))
            if update.get("replace") is not None:
                offered.clear()
            for reference in as_list(update.get("remove")):
                for name in _referred_to(reference, offered):
                    del offered[name]
            for entry in (*as_list(update.get("replace")), *as_list(update.get("add"))):
                add(entry)
    return offered


def _flat(tool: AnyTool) -> Toolset:
    if isinstance(tool, HostedTool):
        return {}
    members = tool.members() if isinstance(tool, Namespace) else [tool]
    return {member.full_name: member for member in members}


def _referred_to(reference: Any, tools: Toolset) -> list[str]:
    namespace, name = (as_text(as_object(reference).get(key)) for key in ("namespace", "name"))
    if kind_of(reference) == "namespace":
        return [each for each, tool in tools.items() if tool.namespace == name]
    return [wanted] if (wanted := full_name(namespace, name)) in tools else []
