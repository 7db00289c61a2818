"""A chat is a tree of messages: an edit or a new try starts a branch beside the old one."""

import itertools
import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from localmla.chat.request import ChatMessage
from localmla.tui.chats.attachments import Attachment, fenced
from localmla.tui.chats.scores import ScoreLog

TITLE_CHARACTERS = 80
EDITED = "edited"  # a key of a reply's details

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
    is_stored: bool = False  # whether the history has ever held it

    @property
    def is_edited(self) -> bool:
        """Whether the user has changed a reply's words."""
        return bool(self.details.get(EDITED))

    @property
    def title(self) -> str:
        """Of a chat that it opens."""
        words = self.content[:1000].split() or [each.name for each in self.attachments]
        title = " ".join(words)
        is_long = len(title) > TITLE_CHARACTERS
        return title[: TITLE_CHARACTERS - 1].rstrip() + "…" if is_long else title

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
        return self.path_to(self.leaf)

    def path_to(self, key: str | None) -> list[Message]:
        found = []
        while key:
            found.append(self.messages[key])
            key = found[-1].parent
        return found[::-1]

    def last_reply(self, key: str | None) -> Message | None:
        """On the way to that message. After a deletion, questions and replies may not alternate."""
        return next((m for m in reversed(self.path_to(key)) if m.role == "assistant"), None)

    def children(self) -> dict[str | None, list[Message]]:
        found: dict[str | None, list[Message]] = {}
        for message in self.messages.values():
            found.setdefault(message.parent, []).append(message)
        return found

    def add(self, message: Message) -> None:
        self.messages[message.id], self.leaf = message, message.id
        self.title = self.title or message.title

    def remove(self, message: Message) -> None:
        """What came after it moves up. A title that was made of its words goes with it."""
        depth, below = len(self.path_to(message.parent)), {message.id}
        for later in self.messages.values():  # a parent is older than its children
            if later.parent in below:
                below.add(later.id)
                later.skipped -= later.skipped > depth
            if later.parent == message.id:
                later.parent = message.parent
        del self.messages[message.id]
        if self.leaf == message.id:
            self.go_below(message.parent)
        if self.title == message.title:
            self.title = next((each.title for each in self.branch() if each.title), "")

    def switch(self, message: Message, step: int) -> None:
        """To a neighbour of this message."""
        siblings = self.children()[message.parent]
        self.go_below(siblings[(siblings.index(message) + step) % len(siblings)].id)

    def go_below(self, key: str | None) -> None:
        """Brings the newest branch through that message into view."""
        children = self.children()
        while key in children:
            key = children[key][-1].id
        self.leaf = key

    def prompt(self) -> list[ChatMessage]:
        """For the reply at the end of the branch. If that has words already, they come last.

        Neighbours of one role are joined, since many templates insist on turns.
        """
        *earlier, reply = self.branch()
        seen = earlier[reply.skipped :] + ([reply] if reply.content else [])
        messages = [ChatMessage("system", self.system)] if self.system else []
        for role, run in itertools.groupby(seen, lambda message: message.role):
            messages.append(ChatMessage(role, "\n\n".join(each.whole_text for each in run)))
        if reply.content:
            messages[-1] = messages[-1]._replace(reasoning=reply.reasoning)
        return messages

    @property
    def continues(self) -> bool:
        """Whether the prompt ends with the start of its reply."""
        return bool(self.leaf and self.messages[self.leaf].content)

    def skip_oldest(self, keep_share: float) -> bool:
        """Has that reply do without whole turns: at least one, but never the last question."""
        *earlier, reply = self.branch()
        sizes, first = [len(message.whole_text) for message in earlier], reply.skipped
        left = sum(sizes[first:])
        room = left * keep_share
        for start in range(first + 1, len(earlier)):
            left -= sizes[start - 1]
            if earlier[start].role == "user":
                reply.skipped = start
                if left <= room:
                    break
        return reply.skipped > first
