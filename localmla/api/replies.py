"""What a request gives: a stream of events, and the whole reply."""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, Literal

from localmla.chat.updates import Score
from localmla.engine.events import Event
from localmla.errors import LocalmlaError


@dataclass(frozen=True, kw_only=True)
class ToolCall(Event):
    """A call that the model has written. It comes once it is over."""

    id: str
    name: str
    arguments: str  # a JSON object, unless the token limit has cut it


@dataclass(kw_only=True)
class Reply:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    parsed: Any = None  # the answer as `response_format` describes it, if it is whole
    logprobs: list[Score] = field(default_factory=list)
    prompt_logprobs: list[Score] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls", "error"] = "error"
    looped: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    schema_violations: list[str] = field(default_factory=list)
    error: LocalmlaError | None = None

    @property
    def message(self) -> dict[str, Any]:
        """To add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


class Stream(Generator[Event, None, None]):
    """A reply's events. Closing or dropping it stops the work."""

    def __init__(self, events: Generator[Event, None, None], reply: Reply) -> None:
        self._events, self._reply = events, reply

    def send(self, value: None) -> Event:
        return self._events.send(value)

    def throw(self, *error: Any) -> Event:
        return self._events.throw(*error)

    def close(self) -> None:
        self._events.close()

    def reply(self) -> Reply:
        """Reads to the end. The reply also holds what has been read before."""
        for _ in self._events:
            pass
        if self._reply.finish_reason == "error":
            raise self._reply.error or LocalmlaError("This reply was stopped. Ask again.")
        return self._reply
