"""The request."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from localmla.chat.request import CHAT_KEY_PREFIX, GenerationRequest, Schema
from localmla.errors import InputError
from localmla.server.apis.dialogue import Dialogue, Verbosity
from localmla.server.apis.fields import Fields, Many
from localmla.server.apis.formats import PLAIN_TEXT, ResponseFormat
from localmla.server.apis.generation import Alternatives, Choices
from localmla.server.apis.history.entries import Entry, read_messages
from localmla.server.apis.history.parts import as_object
from localmla.server.apis.tools import Custom, Function, only, refuse_hosted_tools

_MAX_CHAT_ID_CHARACTERS = 64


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


class Conversation(Dialogue):
    """All that goes into the prompt."""

    messages: list[Any] = Field(min_length=1)
    tools: Many[Offered] = []
    tool_choice: (
        Literal["auto", "none", "required"]
        | Annotated[Named | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = PLAIN_TEXT
    verbosity: Verbosity = "medium"
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    @model_validator(mode="after")
    def _begins_or_continues(self) -> Self:
        if self.add_generation_prompt == self.continue_final_message:
            raise ValueError(
                "A reply begins a message or continues the last. Set one of "
                "add_generation_prompt and continue_final_message to true."
            )
        return self

    def read_entries(self) -> list[Entry]:
        return read_messages(self.messages)

    def to_request(self) -> GenerationRequest:
        return self.request_in(self.response_format.document)

    def request_in(self, schema: Schema | None) -> GenerationRequest:
        tools = [each.described.tool() for each in self.tools if each.described]
        choice, forced = self.tool_choice, None
        if self.tools and not tools and choice != "none":
            refuse_hosted_tools()
        if isinstance(choice, AllowedTools):
            allowed = choice.allowed_tools
            tools = only(tools, {each.described.name for each in allowed.tools if each.described})
            choice = allowed.mode
        elif isinstance(choice, Named):
            forced, choice = choice.described.name if choice.described else None, "required"
        last = as_object(self.messages[-1])  # Mistral's and Kimi's clients mark the message itself
        return self.request_with(
            self.verbosity,
            continues=self.continue_final_message
            or bool(last.get("prefix") or last.get("partial")),
            tools=tools,
            tool_choice=choice,
            forced_tool=forced,
            parallel_calls=self.parallel_tool_calls,
            schema=schema,
        )


class ChatRequest(Conversation, Choices):
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    prompt_cache_key: str = ""

    @property
    def chat_id(self) -> str:
        """Only the terminal app's keys mean anything here."""
        other, _, chat_id = self.prompt_cache_key.partition(CHAT_KEY_PREFIX)
        return "" if other else chat_id[:_MAX_CHAT_ID_CHARACTERS]

    def to_requests(self) -> list[GenerationRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs needs logprobs. Set that to true.")
        return self.each(
            self.to_request(),
            chat_id=self.chat_id,
            max_tokens=self.token_limit(),
            logprobs=self.top_logprobs if self.logprobs else None,
        )
