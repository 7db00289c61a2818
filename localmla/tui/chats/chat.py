"""A chat is a tree of messages: an edit or a new try starts a branch beside the old one."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from localmla.chat.request import ChatMessage
from localmla.tui.chats.attachments import Attachment, fenced
from localmla.tui.chats.scores import ScoreLog

TITLE_CHARACTERS = 80

# How a reply ended. None: it is being written, or its window was killed.
Ending = Literal["stop", "length", "context", "looped", "stopped", "error"] | None


def _new_id() -> str:
    """Random, so that two windows need not agree on anything."""
    return uuid.uuid4().hex


class Draft(NamedTuple):
    text: str = ""
    attachments: tuple[Attachment, ...] = ()


class Edit(NamedTuple):
    """A changed copy of a message, not yet sent. It is deleted with the message's chat."""

    message_id: str
    draft: Draft


def joined(*drafts: Draft) -> Draft:
    text = "\n\n".join(draft.text for draft in drafts if draft.text)
    return Draft(text, tuple(each for draft in drafts for each in draft.attachments))


@dataclass(eq=False)
class Message:
    role: Literal["user", "assistant"]
    content: str = ""
    attachments: tuple[Attachment, ...] = ()
    reasoning: str = ""
    model: str = ""
    ending: Ending = None
    skipped: int = 0  # how many of the branch's first messages a reply was written without
    details: dict[str, Any] = field(default_factory=dict)  # a reply's knobs and figures
    parent: str | None = None
    id: str = field(default_factory=_new_id)
    created: float = field(default_factory=time.time)
    scores: ScoreLog = field(default_factory=ScoreLog)  # never stored

    @property
    def draft(self) -> Draft:
        return Draft(self.content, self.attachments)

    @property
    def whole_text(self) -> str:
        """With any files ahead of it, as the model reads it."""
        return "\n\n".join(filter(None, [*map(fenced, self.attachments), self.content]))


@dataclass(eq=False)
class Chat:
    title: str = ""
    system: str = ""
    leaf: str | None = None  # the last message of the branch in view
    id: str = field(default_factory=_new_id)
    created: float = field(default_factory=time.time)
    messages: dict[str, Message] = field(default_factory=dict)  # oldest first
    is_stored: bool = False  # whether the history has ever held it
    is_deleted: bool = False  # by another window, while this one had it open

    def branch(self) -> list[Message]:
        found, key = [], self.leaf
        while key:
            found.append(self.messages[key])
            key = found[-1].parent
        return found[::-1]

    def children(self) -> dict[str | None, list[Message]]:
        found: dict[str | None, list[Message]] = {}
        for message in self.messages.values():
            found.setdefault(message.parent, []).append(message)
        return found

    def add(self, message: Message) -> None:
        self.messages[message.id], self.leaf = message, message.id
        if not self.title:
            words = message.content[:1000].split() or [each.name for each in message.attachments]
            self.title = title = " ".join(words)
            if len(title) > TITLE_CHARACTERS:
                self.title = title[: TITLE_CHARACTERS - 1].rstrip() + "…"

    def switch(self, message: Message, step: int) -> None:
        """To a neighbour of this message, and on along the newest branch below that."""
        children = self.children()
        siblings = children[message.parent]
        message = siblings[(siblings.index(message) + step) % len(siblings)]
        while message.id in children:
            message = children[message.id][-1]
        self.leaf = message.id

    def prompt(self) -> list[ChatMessage]:
        """For the reply at the end of the branch."""
        *earlier, reply = self.branch()
        system = [ChatMessage("system", self.system)] if self.system else []
        return system + [ChatMessage(m.role, m.whole_text) for m in earlier[reply.skipped :]]

    def skip_oldest(self, keep_share: float) -> bool:
        """Has that reply do without whole turns: at least one, but never the last question."""
        *earlier, reply = self.branch()
        sizes, first = [len(message.whole_text) for message in earlier], reply.skipped
        left = sum(sizes[first:])
        room = left * keep_share
        while reply.skipped + 2 < len(earlier) and (reply.skipped == first or left > room):
            left -= sum(sizes[reply.skipped : reply.skipped + 2])
            reply.skipped += 2
        return reply.skipped > first
