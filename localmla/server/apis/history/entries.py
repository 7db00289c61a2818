"""Reads one message of a request's list."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from localmla.chat.request import Call, ChatMessage
from localmla.server.apis.history.attachments import read_attachment
from localmla.server.apis.history.content import (
    is_result,
    read_call,
    read_content,
    read_result,
    read_thought,
)
from localmla.server.apis.history.parts import (
    Part,
    Result,
    Thought,
    Unreadable,
    as_list,
    as_object,
    as_text,
    first_of,
    joined,
    text_of,
)

Role = Literal["system", "user", "assistant", "tool"]
_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
}
_REASONING = ("reasoning_content", "reasoning", "thinking", "reasoning_details", "thinking_blocks")
# Claude Code puts this line first, with a new checksum each time, so nothing would be reused.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")


class Entry(NamedTuple):
    """A message or item as the client has listed it. It may hold several of the model's."""

    role: Role
    parts: Sequence[Part]
    name: str = ""  # the speaker's

    @property
    def results(self) -> list[Result]:
        return [part for part in self.parts if isinstance(part, Result)]

    @property
    def calls(self) -> list[Call]:
        return [part for part in self.parts if isinstance(part, Call)]

    def messages(self) -> Iterator[ChatMessage]:
        """Results come straight after their calls, and so before what the user adds."""
        text, calls, results = text_of(self.parts), self.calls, self.results
        reasoning = joined(part.text for part in self.parts if isinstance(part, Thought))
        if self.role == "assistant":
            yield ChatMessage("assistant", text, reasoning, calls, name=self.name)
        elif reasoning or calls:
            yield ChatMessage("assistant", "", reasoning, calls)
        for result in results:
            yield ChatMessage("tool", result.text, call_id=result.call_id, name=result.tool)
        if self.role != "assistant" and (text or not results):
            yield ChatMessage("system" if self.role == "system" else "user", text, name=self.name)


def read_messages(messages: Sequence[Any]) -> list[Entry]:
    numbered = ((index, each) for index, each in enumerate(messages) if each is not None)
    return [read_message(message, f"messages.{index}") for index, message in numbered]


def read_message(message: Any, place: str) -> Entry:
    if not isinstance(message, dict):
        return Entry("user", [Unreadable(as_text(message), place, " must be an object.")])
    given_role, name = as_text(message.get("role")), as_text(message.get("name"))
    role, content = _ROLES.get(given_role.strip().lower()), message.get("content")
    if role == "tool" and not any(map(is_result, as_list(content))):
        return Entry("tool", [read_result(message)])
    parts = list(read_content(content, f"{place}.content"))
    if content is None:
        stray = read_content(first_of(message, "parts", "text"), place)
        parts.append(Unreadable(text_of(stray), place, " needs a `content`."))
    for index, image in enumerate(as_list(message.get("images"))):  # Ollama's
        parts.append(read_attachment({"type": "image", "data": image}, f"{place}.images.{index}"))
    if role is None:
        problem = " must be system, developer, user, assistant or tool."
        return Entry("user", [Unreadable("", f"{place}.role", problem), *parts], name or given_role)
    if role == "system":
        return system_entry(parts, name)
    return Entry(role, _with_fields(parts, message) if role == "assistant" else parts, name)


def system_entry(parts: Sequence[Part], name: str = "") -> Entry:
    kept = [_BILLING.sub("", part) if isinstance(part, str) else part for part in parts]
    return Entry("system", kept, name)


def _with_fields(parts: list[Part], message: dict[str, Any]) -> list[Part]:
    """Adds what an assistant's message has beside its content.

    LangChain sends calls and reasoning both there and among the parts, and each counts once.
    """
    listed = [*as_list(message.get("tool_calls")), *as_list(message.get("function_call"))]
    calls = [read_call(each) for each in listed if as_object(each)]
    ids = {call.id for call in calls}
    added: list[Part] = [as_text(message.get("refusal")), *calls]
    if not any(isinstance(part, Thought) and part.text for part in parts):
        added.append(read_thought(first_of(message, *_REASONING)))
    if audio := as_object(message.get("audio")):
        added.append(as_text(audio.get("transcript")) or read_attachment({"type": "audio"}, ""))
    return [part for part in parts if not (isinstance(part, Call) and part.id in ids)] + added
