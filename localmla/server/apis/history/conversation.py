"""Brings any client's messages into the form that templates take, with a prefix that lasts."""

from collections.abc import Iterable
from itertools import groupby, takewhile

from localmla.chat.request import ChatMessage
from localmla.server.apis.history.parts import joined


def conversation(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """At most one system message, and one message for a speaker's turn that was sent in pieces.

    Agents add system messages as they go. Templates would refuse those, or move them to the top
    and so change the prefix; as the user's words they stay where they are.
    """
    kept = [message for message in messages if message.content or message.role != "system"]
    head = list(takewhile(lambda m: m.role == "system" and m.name == kept[0].name, kept))
    rest = (m._replace(role="user") if m.role == "system" else m for m in kept[len(head) :])
    turns: list[ChatMessage] = []
    for (role, name), group in groupby((*head, *rest), lambda m: (m.role, m.name)):
        pieces = list(group)
        if role == "tool":
            turns += pieces
        else:
            content = joined((piece.content for piece in pieces), "\n\n")
            reasoning = joined(piece.reasoning for piece in pieces)
            calls = tuple(call for piece in pieces for call in piece.calls)
            turns.append(ChatMessage(role, content, reasoning, calls, name=name))
    return turns
