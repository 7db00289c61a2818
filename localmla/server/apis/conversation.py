"""Brings any client's messages into the form that templates take, with a prefix that lasts."""

import re
from collections.abc import Iterable
from itertools import groupby, takewhile
from typing import Protocol

from localmla.chat.ask import ChatMessage

# Claude Code puts this line first, with a new checksum each time, so nothing would be reused.
_BILLING = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\n*")


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


def text_of(content: str | Iterable[_HasText]) -> str:
    return content if isinstance(content, str) else joined(part.text for part in content)


def system_message(content: str | Iterable[_HasText]) -> ChatMessage:
    texts = [content] if isinstance(content, str) else [part.text for part in content]
    return ChatMessage("system", joined(_BILLING.sub("", text) for text in texts))


def joined(texts: Iterable[str], between: str = "\n") -> str:
    """Parts that bring no space of their own are kept from running together."""
    parts: list[str] = []
    for text in filter(None, texts):
        touches = parts and not (parts[-1][-1].isspace() or text[0].isspace())
        parts += [between, text] if touches else [text]
    return "".join(parts)


def conversation(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """At most one system message, and one message for a turn that was sent in pieces.

    Agents add system messages as they go. Templates would refuse those, or move them to the top
    and so change the prefix; as the user's words they stay where they are.
    """
    kept = [message for message in messages if message.content or message.role != "system"]
    head = list(takewhile(lambda message: message.role == "system", kept))
    rest = (m._replace(role="user") if m.role == "system" else m for m in kept[len(head) :])
    turns: list[ChatMessage] = []
    for role, group in groupby((*head, *rest), lambda message: message.role):
        pieces = list(group)
        if role == "tool":
            turns += pieces
        else:
            content = joined((piece.content for piece in pieces), "\n\n")
            reasoning = joined(piece.reasoning for piece in pieces)
            calls = tuple(call for piece in pieces for call in piece.calls)
            turns.append(ChatMessage(role, content, reasoning, calls))
    return turns
