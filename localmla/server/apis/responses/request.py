"""The request. Nothing is stored, so it brings its whole conversation."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from localmla.chat.ask import Ask, Call, ChatMessage
from localmla.server.apis.chat.request import RefusalPart
from localmla.server.apis.conversation import conversation, system_message, text_of
from localmla.server.apis.fields import (
    Alternatives,
    Fields,
    Generation,
    Json,
    Many,
    refused,
    thinks_at,
)
from localmla.server.apis.formats import PLAIN_TEXT, JsonSchema, ObjectFormat, TextFormat
from localmla.server.apis.tools import Custom, Function, custom_arguments, only

_STATELESS = refused("Nothing is stored: send the whole conversation as `input`.")
_BY_TYPE = Field(discriminator="type")
SEAL = "localmla:"  # leads `encrypted_content`, which some clients send back in place of the text
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


_Content = str | Many[Annotated[TextPart | RefusalPart, _BY_TYPE]]


class Named(Fields):
    name: str
    namespace: str = ""

    @property
    def full_name(self) -> str:
        """Templates have no namespaces."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


class FunctionTool(Function, Named):
    type: Literal["function"]


class CustomTool(Custom, Named):
    type: Literal["custom"]


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    tools: Many[Annotated[FunctionTool | CustomTool, _BY_TYPE]]


class HostedTool(Fields):
    """It would run on OpenAI's side, or only its models know it."""

    type: Literal["hosted"]


def _hosted_unless_ours(tool: Any) -> Any:
    """It keeps its place in the list, so that an error in a later tool has the right index."""
    ours = ("function", "custom", "namespace", None)
    return {"type": "hosted"} if isinstance(tool, dict) and tool.get("type") not in ours else tool


_OR_HOSTED = BeforeValidator(_hosted_unless_ours)
_Tools = Many[Annotated[FunctionTool | CustomTool | Namespace | HostedTool, _BY_TYPE, _OR_HOSTED]]


def _flat(tools: _Tools) -> Iterator[FunctionTool | CustomTool]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (each.model_copy(update={"namespace": tool.name}) for each in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield tool


class Message(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def message(self) -> ChatMessage:
        if self.role == "system" or self.role == "developer":
            return system_message(self.content)
        return ChatMessage(self.role, text_of(self.content))


class Reasoning(Fields):
    type: Literal["reasoning"]
    content: Many[TextPart] = []
    summary: Many[TextPart] = []
    encrypted_content: str = ""

    def message(self) -> ChatMessage:
        text = text_of(self.content)
        if not text and self.encrypted_content.startswith(SEAL):
            with contextlib.suppress(ValueError):
                text = base64.b64decode(self.encrypted_content.removeprefix(SEAL)).decode()
        return ChatMessage("assistant", reasoning=text or text_of(self.summary))


class ToolCall(Named):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    arguments: str = ""
    input: str = ""

    def message(self) -> ChatMessage:
        arguments = self.arguments if self.type == "function_call" else custom_arguments(self.input)
        return ChatMessage("assistant", calls=[Call(self.call_id, self.full_name, arguments)])


class ToolOutput(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: _Content

    def message(self) -> ChatMessage:
        return ChatMessage("tool", text_of(self.output), call_id=self.call_id)


class MoreTools(Fields):
    type: Literal["additional_tools", "tool_search_output"]
    tools: _Tools


class HostedCall(Fields):
    """From a conversation that began on OpenAI's servers."""

    type: Literal[
        "code_interpreter_call",
        "file_search_call",
        "image_generation_call",
        "mcp_approval_request",
        "mcp_approval_response",
        "mcp_call",
        "mcp_list_tools",
        "tool_search_call",
        "web_search_call",
    ]


def _typed(item: Any) -> Any:
    return {**item, "type": item.get("type") or "message"} if isinstance(item, dict) else item


_Item = Annotated[
    Message | Reasoning | ToolCall | ToolOutput | MoreTools | HostedCall,
    _BY_TYPE,
    BeforeValidator(_typed),
]


class NamedChoice(Named):
    type: Literal["function", "custom"]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Many[Annotated[NamedChoice | HostedTool, _BY_TYPE, _OR_HOSTED]]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextConfig(Fields):
    format: Annotated[TextFormat | ObjectFormat | SchemaFormat, _BY_TYPE] = PLAIN_TEXT


class ReasoningConfig(Fields):
    effort: str | None = None


class ResponsesRequest(Generation):
    input: str | Many[_Item]
    instructions: str | None = None
    tools: _Tools = []
    tool_choice: (
        Literal["auto", "none", "required"] | Annotated[NamedChoice | AllowedTools, _BY_TYPE]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    max_output_tokens: int | None = Field(None, ge=1)
    include: Many[str] = []
    top_logprobs: Alternatives = 0
    previous_response_id: Annotated[None, _STATELESS] = None
    conversation: Annotated[None, _STATELESS] = None
    prompt: Annotated[None, _STATELESS] = None
    background: Annotated[None, refused("Wait for the reply, or stream it.")] = None
    response_format: Annotated[None, refused("Use `text.format`.")] = None
    max_tokens: Annotated[None, refused("Use `max_output_tokens`.")] = None
    stop: Annotated[None, refused("Chat completions take stop strings.")] = None

    _as_sent: Json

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

    @property
    def items(self) -> list[_Item]:
        given = self.input
        return [Message(role="user", content=given)] if isinstance(given, str) else given

    @property
    def offered(self) -> dict[str, FunctionTool | CustomTool]:
        more = [tool for item in self.items if isinstance(item, MoreTools) for tool in item.tools]
        return {tool.full_name: tool for tool in _flat([*self.tools, *more])}

    def asks(self) -> list[Ask]:
        said = (
            item.message() for item in self.items if not isinstance(item, MoreTools | HostedCall)
        )
        tools = [tool.tool()._replace(name=name) for name, tool in self.offered.items()]
        choice, forced = self.tool_choice, None
        if isinstance(choice, AllowedTools):
            names = {each.full_name for each in choice.tools if isinstance(each, NamedChoice)}
            tools, choice = only(tools, names), choice.mode
        elif isinstance(choice, NamedChoice):
            forced, choice = choice.full_name, "required"
        scores = self.top_logprobs or "message.output_text.logprobs" in self.include
        ask = Ask(
            messages=conversation((system_message(self.instructions or ""), *said)),
            tools=tools,
            tool_choice=choice,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls,
            schema=self.text.format.document,
            thinking=thinks_at(self.reasoning.effort),
            variables=self.chat_template_kwargs,
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if scores else None,
        )
        return [self.sampled(ask)]
