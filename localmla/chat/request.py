"""The one request that every front end makes. `updates.py` has what answers it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from localmla.chat.efforts import reasons_at
from localmla.errors import InputError

Schema = Mapping[str, Any]
ANY_OBJECT: Schema = {"type": "object"}
CHAT_KEY_PREFIX = "localmla-chat:"  # leads a `prompt_cache_key` that is a `chat_id`
NO_LIMIT = -1  # as `max_tokens`, the same as None


class Tool(NamedTuple):
    name: str
    description: str = ""
    parameters: Schema = ANY_OBJECT
    is_strict: bool = False  # whether a call that breaks `parameters` is always an error


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # meant to be a JSON object, but any text is taken


class ChatMessage(NamedTuple):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""  # an assistant's
    calls: Sequence[Call] = ()  # an assistant's
    call_id: str = ""  # of the call whose result a tool's message is
    name: str = ""  # of the speaker; in a tool's message, of the tool


class Snippet(NamedTuple):
    """A part of another file, which helps to fill a gap."""

    name: str
    text: str


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    messages: Sequence[ChatMessage] = ()
    continues: bool = False  # whether the reply goes on from the last message, an assistant's
    # In place of messages. No template is applied, control tokens count, and the reply is all text.
    prompt: str | Sequence[int] | None = None
    # With it, the reply fills the gap between `prompt` and this, and control tokens stay text.
    suffix: str | None = None
    snippets: Sequence[Snippet] = ()  # beside a `suffix`

    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    forced_tool: str | None = None  # the name of the one tool to call, whatever `tool_choice` is
    parallel_calls: bool = True
    schema: Schema | None = None  # of the answer
    regex: str | None = None  # that the whole answer matches
    grammar: str | None = None  # of the answer, in GBNF or Lark

    thinking: bool | None = None  # None leaves it to the template
    effort: str | None = None  # one of `EFFORTS`. Unless `thinking` is given, it sets that too
    reasoning_budget: int | None = None  # tokens of reasoning, after which the answer must begin
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template

    max_tokens: int | None = None  # clamped to the room; 0 only reads the prompt
    stop: Sequence[str] = ()
    min_indent: int = 0  # the reply ends before a line that has less white space at its start
    time_limit_s: float | None = None  # so long after its first token, it ends with its line
    sampling: Mapping[str, Any] = field(default_factory=dict)  # `Sampling`'s fields, or None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives come with each token's own
    echo: bool = False  # whether `prompt` comes back, and with `logprobs` its scores
    hides_controls: bool = False  # whether the reply's text leaves out stray control tokens
    keep_routing: bool = False  # whether events tell which experts each token went to
    chat_id: str = ""  # of the terminal app's chat, whose deletion takes its pages off the disk

    @property
    def characters(self) -> int:
        """Of the prompt or messages, without reasoning, which most templates leave out."""
        texts = [message.content for message in self.messages]
        texts += [call.arguments for message in self.messages for call in message.calls]
        texts += [self.suffix or "", *(text for snippet in self.snippets for text in snippet)]
        return len(self.prompt or "") + sum(map(len, texts))

    @property
    def brings_grammar(self) -> bool:
        return self.regex is not None or self.grammar is not None

    @property
    def offered_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice == "none" and self.forced_tool is None else self.tools

    @property
    def thinks(self) -> bool | None:
        return reasons_at(self.effort) if self.thinking is None else self.thinking

    @property
    def must_call(self) -> bool:
        return self.forced_tool is not None or self.tool_choice == "required"

    @property
    def is_continued(self) -> bool:
        return self.continues and bool(self.messages[-1].content)


class PromptTooLongError(InputError):
    def __init__(
        self, message: str, prompt_tokens: int = 0, context: int = 0, *, is_estimate: bool = False
    ) -> None:
        super().__init__(message)
        self.prompt_tokens, self.context, self.is_estimate = prompt_tokens, context, is_estimate
