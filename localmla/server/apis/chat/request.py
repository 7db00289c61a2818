"""The request."""

from typing import Annotated, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from localmla.chat.ask import CHAT_KEY_PREFIX, Ask, Call, ChatMessage
from localmla.errors import InputError
from localmla.server.apis.conversation import conversation, system_message, text_of
from localmla.server.apis.fields import (
    Addressed,
    Alternatives,
    Choices,
    Fields,
    Many,
    refused,
    thinks_at,
)
from localmla.server.apis.formats import PLAIN_TEXT, ResponseFormat
from localmla.server.apis.tools import Custom, Function, custom_arguments, only

_MAX_CHAT_ID_CHARACTERS = 64
_NO_AUDIO, _USE_TOOLS = refused("Models read and write only text."), refused("Use `tools`.")


class TextPart(Fields):
    type: Literal["text"]
    text: str


class RefusalPart(Fields):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class Called(Fields):
    name: str
    arguments: str = ""  # of a function
    input: str | None = None  # of a custom tool


class ToolCall(Fields):
    id: str = ""
    function: Called = Field(validation_alias=AliasChoices("function", "custom"))

    def call(self) -> Call:
        called = self.function
        arguments = called.arguments if called.input is None else custom_arguments(called.input)
        return Call(self.id, called.name, arguments)


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[TextPart | RefusalPart, Field(discriminator="type")]] = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Many[ToolCall] = []
    tool_call_id: str = ""
    audio: Annotated[None, _NO_AUDIO] = None
    function_call: Annotated[None, _USE_TOOLS] = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError("The message needs a `content`.")
        return self

    def message(self) -> ChatMessage:
        if self.role == "system" or self.role == "developer":
            return system_message(self.content)
        if self.role != "assistant":
            return ChatMessage(self.role, text_of(self.content), call_id=self.tool_call_id)
        calls = [each.call() for each in self.tool_calls]
        return ChatMessage(self.role, text_of(self.content), self.reasoning, calls)


class Offered(Fields):
    """A tool of any other type would run on OpenAI's side, and is ignored."""

    type: str = "function"
    function: Function | None = None
    custom: Custom | None = None

    @model_validator(mode="after")
    def _is_described(self) -> Self:
        if self.type in ("function", "custom") and not (self.function or self.custom):
            raise ValueError(f"The tool's name and the rest belong under `{self.type}`.")
        return self

    @property
    def described(self) -> Function | Custom | None:
        return self.function or self.custom


class Named(Offered):
    type: Literal["function", "custom"]


class Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Many[Offered]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Conversation(Addressed):
    """All that goes into the prompt."""

    messages: Many[Message] = Field(min_length=1)
    tools: Many[Offered] = []
    tool_choice: (
        Literal["auto", "none", "required"]
        | Annotated[Named | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = PLAIN_TEXT
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    functions: Annotated[None, _USE_TOOLS] = None
    function_call: Annotated[None, refused("Use `tool_choice`.")] = None

    @model_validator(mode="after")
    def _begins_or_continues(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError(
                "A reply begins a message or continues the last. Set one of "
                "add_generation_prompt and continue_final_message to true."
            )
        return self

    def ask(self) -> Ask:
        tools = [each.described.tool() for each in self.tools if each.described]
        choice, forced = self.tool_choice, None
        if isinstance(choice, AllowedTools):
            allowed = choice.allowed_tools
            tools = only(tools, {each.described.name for each in allowed.tools if each.described})
            choice = allowed.mode
        elif isinstance(choice, Named):
            forced, choice = choice.described.name if choice.described else None, "required"
        return Ask(
            messages=conversation(each.message() for each in self.messages),
            continues=self.continue_final_message,
            tools=tools,
            tool_choice=choice,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls,
            schema=self.response_format.document,
            thinking=thinks_at(self.reasoning_effort),
            variables=self.chat_template_kwargs,
        )


class ChatRequest(Conversation, Choices):
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    modalities: Many[Literal["text"]] = []
    audio: Annotated[None, _NO_AUDIO] = None
    system: Annotated[None, refused("Send it as the first of the `messages`.")] = None
    prompt_cache_key: str = ""

    @property
    def chat_id(self) -> str:
        """Only the terminal app's keys mean anything here."""
        other, _, chat_id = self.prompt_cache_key.partition(CHAT_KEY_PREFIX)
        return "" if other else chat_id[:_MAX_CHAT_ID_CHARACTERS]

    def asks(self) -> list[Ask]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs. Set that to true.")
        return self.each(
            self.ask(),
            chat_id=self.chat_id,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
