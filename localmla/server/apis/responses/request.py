"""The request."""

import contextlib
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import ModelWrapValidatorHandler, ValidationError, model_validator

from localmla.chat.request import GenerationRequest
from localmla.server.apis.dialogue import Dialogue, Verbosity
from localmla.server.apis.fields import Fields, Json, Many
from localmla.server.apis.formats import PLAIN_TEXT, JsonSchema, ObjectFormat, TextFormat
from localmla.server.apis.generation import Alternatives, Generation
from localmla.server.apis.history.entries import Entry, system_entry
from localmla.server.apis.history.parts import as_object, kind_of
from localmla.server.apis.responses.items import read_items
from localmla.server.apis.responses.toolset import (
    BY_TYPE,
    OR_HOSTED,
    AnyTool,
    HostedTool,
    Named,
    Toolset,
    changes_tools,
    current_tools,
)
from localmla.server.apis.tools import only, refuse_hosted_tools

_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class NamedChoice(Named):
    type: Literal["function", "custom"]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[Annotated[NamedChoice | HostedTool, BY_TYPE, OR_HOSTED]]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextConfig(Fields):
    format: Annotated[TextFormat | ObjectFormat | SchemaFormat, BY_TYPE] = PLAIN_TEXT
    verbosity: Verbosity = "medium"


class ResponsesRequest(Dialogue, Generation):
    input: str | list[Any]
    instructions: str = ""
    tools: Many[AnyTool] = []
    tool_choice: (
        Literal["auto", "none", "required"] | Annotated[NamedChoice | AllowedTools, BY_TYPE]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    include: Many[str] = []
    top_logprobs: Alternatives = 0
    store: bool = True
    previous_response_id: str = ""
    client_metadata: Any = None

    _as_sent: Json
    _earlier: list[Any] = []  # the items up to the end of the previous response

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        request = validate(given)
        request._as_sent = given
        return request

    @property
    def settings(self) -> Json:
        """Those that a response repeats."""
        sent = {name: value for name, value in self._as_sent.items() if value is not None}
        return {name: sent.get(name, usual) for name, usual in _REPEATED.items()}

    def continue_from(self, earlier: list[Any]) -> None:
        """Before the conversation or the tools are read."""
        self._earlier = earlier
        self._follow_updates()

    @model_validator(mode="after")
    def _with_updates(self) -> Self:
        self._follow_updates()
        return self

    def _follow_updates(self) -> None:
        """A `configuration_update` in the input holds from there on, over the request's fields."""
        for update in (item for item in self.items if kind_of(item) == "configuration_update"):
            if isinstance(effort := as_object(update.get("reasoning")).get("effort"), str):
                self.reasoning = self.reasoning.model_copy(update={"effort": effort})
            with contextlib.suppress(ValidationError):
                text = TextConfig.model_validate(update.get("text"))
                changes = {name: getattr(text, name) for name in text.model_fields_set}
                self.text = self.text.model_copy(update=changes)

    @property
    def items(self) -> list[Any]:
        return [*self._earlier, *self._own_items]

    @property
    def _own_items(self) -> list[Any]:
        given = self.input
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @cached_property
    def offered(self) -> Toolset:
        return current_tools(self.tools, self.items)

    def read_entries(self) -> list[Entry]:
        instructions = [system_entry([self.instructions])] if self.instructions else []
        earlier = read_items(self._earlier, expects_storage=False)
        return [*instructions, *earlier, *read_items(self._own_items, expects_storage=self.store)]

    def to_request(self) -> GenerationRequest:
        tools = [tool.tool()._replace(name=name) for name, tool in self.offered.items()]
        choice, forced = self.tool_choice, None
        are_hosted = {isinstance(tool, HostedTool) for tool in self.tools} == {True}
        if are_hosted and not changes_tools(self.items) and choice != "none":
            refuse_hosted_tools()
        if isinstance(choice, AllowedTools):
            names = {each.full_name for each in choice.tools if isinstance(each, NamedChoice)}
            tools, choice = only(tools, names), choice.mode
        elif isinstance(choice, NamedChoice):
            forced, choice = choice.full_name, "required"
        return self.request_with(
            self.text.verbosity,
            tools=tools,
            tool_choice=choice,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls,
            schema=self.text.format.document,
        )

    def to_requests(self) -> list[GenerationRequest]:
        scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        logprobs = self.top_logprobs if scores else None
        return [self.sampled(self.to_request(), max_tokens=self.token_limit(), logprobs=logprobs)]
