"""The request."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from localmla.chat.ask import Ask, Call, ChatMessage, Tool
from localmla.server.apis.conversation import conversation, joined, system_message, text_of
from localmla.server.apis.fields import Addressed, Fields, Generation, Json, Many, refused


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class PlainSource(Fields):
    type: Literal["text"]
    data: str


class Document(Fields):
    type: Literal["document"]
    source: PlainSource
    title: str = ""

    @property
    def text(self) -> str:
        return joined((self.title, self.source.data))


class ToolReference(Fields):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class Thinking(Fields):
    type: Literal["thinking"]
    thinking: str


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


_Readable = Annotated[TextBlock | Document | ToolReference, Field(discriminator="type")]


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Many[_Readable] = ""
    is_error: bool = False


class Sealed(Fields):
    """From a conversation that began on Anthropic's servers, which alone can read it."""

    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "mcp_tool_listing",
        "mcp_tool_result",
        "mcp_tool_use",
        "redacted_thinking",
        "server_tool_use",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]


_Block = Annotated[
    TextBlock | Document | Thinking | ToolUse | ToolResult | Sealed, Field(discriminator="type")
]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Many[_Block]

    def pieces(self) -> Iterator[ChatMessage]:
        if isinstance(self.content, str):
            yield ChatMessage(self.role, self.content)
            return
        for block in self.content:
            if isinstance(block, Thinking):
                yield ChatMessage("assistant", reasoning=block.thinking)
            elif isinstance(block, ToolUse):
                arguments = json.dumps(block.input, ensure_ascii=False)
                yield ChatMessage("assistant", calls=[Call(block.id, block.name, arguments)])
            elif isinstance(block, ToolResult):
                text = ("Error: " if block.is_error else "") + text_of(block.content)
                yield ChatMessage("tool", text, call_id=block.tool_use_id)
        if texts := [block for block in self.content if isinstance(block, TextBlock | Document)]:
            yield ChatMessage(self.role, text_of(texts))


class Offered(Fields):
    """A tool of any other type is one that only Claude knows, and is ignored."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.type in ("custom", "function") and (not self.name or self.input_schema is None):
            raise ValueError("A tool needs a name and an input_schema.")
        return self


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


class ThinkingConfig(Fields):
    type: str


class CountRequest(Addressed):
    messages: Many[Message] = Field(min_length=1)
    system: str | Many[TextBlock] = ""
    tools: Many[Offered] = []
    tool_choice: FreeChoice | NamedChoice = Field(FreeChoice(type="auto"), discriminator="type")
    thinking: ThinkingConfig = ThinkingConfig(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its name in the beta

    def ask(self) -> Ask:
        pieces = (piece for message in self.messages for piece in message.pieces())
        messages = conversation((system_message(self.system), *pieces))
        choice, shape = self.tool_choice, self.output_config.format or self.output_format
        last = messages[-1] if messages else ChatMessage("user")
        return Ask(
            messages=messages,
            continues=last.role == "assistant" and not last.calls,
            tools=[
                Tool(each.name, each.description, each.input_schema)
                for each in self.tools
                if each.input_schema is not None
            ],
            tool_choice=choice.type if choice.type in ("auto", "none") else "required",
            forced_tool=choice.name if isinstance(choice, NamedChoice) else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=shape.document if shape else None,
            thinking=self.thinking.type != "disabled",
            variables=self.chat_template_kwargs,
        )


class MessagesRequest(CountRequest, Generation):
    max_tokens: int = Field(ge=0)
    stop_sequences: Many[str] = []
    stop: Annotated[None, refused("Use `stop_sequences`.")] = None
    response_format: Annotated[None, refused("Use `output_config.format`.")] = None

    def asks(self) -> list[Ask]:
        return [self.sampled(self.ask(), max_tokens=self.max_tokens, stop=self.stop_sequences)]
