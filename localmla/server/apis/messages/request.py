"""The request."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from localmla.chat.markups.base import is_name
from localmla.chat.request import GenerationRequest, Tool
from localmla.server.apis.dialogue import Dialogue
from localmla.server.apis.fields import Fields, Json, Many
from localmla.server.apis.generation import Generation, Limit
from localmla.server.apis.history.content import read_content
from localmla.server.apis.history.entries import Entry, read_message, system_entry
from localmla.server.apis.history.parts import as_list, as_object, as_text, joined, kind_of
from localmla.server.apis.tools import refuse_hosted_tools


class Offered(Fields):
    """A tool of any other type is one that only Claude knows, and is ignored."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    input_examples: list[Any] = []
    strict: bool = False

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.type in ("custom", "function") and (not self.name or self.input_schema is None):
            raise ValueError("A tool needs a name and an input_schema.")
        return self

    def tools(self) -> Iterator[Tool]:
        if self.input_schema is not None:
            examples = (f"Example input: {as_text(each)}" for each in self.input_examples)
            description = joined((self.description, *examples))
            yield Tool(self.name, description, self.input_schema, self.strict)


class FreeChoice(Fields):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False


class NamedChoice(Fields):
    type: Literal["tool"]
    name: str
    disable_parallel_tool_use: bool = False


class OutputFormat(Fields):
    type: Literal["json_schema"]
    document: Json = Field(alias="schema")


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = None


class CountRequest(Dialogue):
    messages: list[Any] = Field(min_length=1)
    system: Any = None
    tools: Many[Offered] = []
    tool_choice: FreeChoice | NamedChoice = Field(FreeChoice(type="auto"), discriminator="type")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its name in the beta

    @property
    def efforts(self) -> list[str | None]:
        return [*super().efforts, self.output_config.effort]

    def read_entries(self) -> list[Entry]:
        """A system message may ask to be shown only until the user's next."""
        roles = [as_object(message).get("role") for message in self.messages]
        last_user = max((n for n, role in enumerate(roles) if role == "user"), default=0)
        entries = [system_entry(list(read_content(self.system, "system")))]
        for index, message in enumerate(self.messages):
            is_passing = as_object(message).get("clear_at") == "next_user_message"
            if message is not None and not (is_passing and index < last_user):
                entries.append(read_message(message, f"messages.{index}"))
        return entries

    def to_request(self) -> GenerationRequest:
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        request = self.request_with(
            tools=self._current_tools(),
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            forced_tool=choice.name if isinstance(choice, NamedChoice) else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=shape.document if shape else None,
            thinking=bool(self.thinks),
        )
        continues = any(
            last.role == "assistant" and not last.calls for last in request.messages[-1:]
        )
        return dataclasses.replace(request, continues=continues)

    def _current_tools(self) -> list[Tool]:
        """Those of the request, as blocks in the conversation have added and withdrawn them."""
        tools = [tool for each in self.tools for tool in each.tools()]
        withdrawn: set[str] = set()
        defined: dict[str, Tool] = {}
        contents = (as_list(as_object(message).get("content")) for message in self.messages)
        for block in (block for content in contents for block in content):
            if kind_of(block) not in ("tool_addition", "tool_removal"):
                continue
            named = as_object(block.get("tool"))
            name = as_text(as_object(named.get("definition", named)).get("name"))
            if kind_of(block) == "tool_removal":
                withdrawn.add(name)
                continue
            withdrawn.discard(name)
            with contextlib.suppress(ValidationError):
                for tool in Offered.model_validate(named.get("definition")).tools():
                    if is_name(name):
                        defined[name] = tool
        tools = [*(tool for tool in tools if tool.name not in defined), *defined.values()]
        if self.tools and not tools and self.tool_choice.type != "none":
            refuse_hosted_tools()
        return [tool for tool in tools if tool.name not in withdrawn]


class MessagesRequest(CountRequest, Generation):
    max_tokens: Limit
    stop_sequences: Many[str] = []

    def to_requests(self) -> list[GenerationRequest]:
        return [
            self.sampled(self.to_request(), max_tokens=self.token_limit(), stop=self.stop_sequences)
        ]
