"""Where a message is written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from textual import events, message
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import TextArea

from localmla.tui.chats.attachments import Attachment
from localmla.tui.chats.chat import Draft, Message
from localmla.tui.terminal import printable

MAX_CHARACTERS = 200_000  # of a paste; with more, every key would be slow


class Editor(TextArea):
    """Enter submits it. Not every terminal can tell Shift+Enter from Enter, but all have Ctrl+J."""

    @dataclass
    class Submitted(message.Message):
        text: str

    def __init__(self, text: str = "", placeholder: str = "") -> None:
        super().__init__(printable(text), placeholder=placeholder, highlight_cursor_line=False)
        self.cursor_blink = False  # a window that is left open does no work

    def on_key(self, event: events.Key) -> None:
        """Not bindings, which letters that are typed just after them could overtake."""
        if event.key == "enter":
            self.post_message(self.Submitted(self.text))
        elif event.key in ("ctrl+j", "shift+enter", "alt+enter"):
            self.replace("\n", *self.selection, maintain_selection_offset=False)
        else:
            return
        event.stop().prevent_default()

    def on_paste(self, event: events.Paste) -> None:
        """Terminals paste the end of a line as a carriage return."""
        if len(self.text) + len(event.text) > MAX_CHARACTERS:
            event.stop().prevent_default()
            self.notify(
                f"That is over {MAX_CHARACTERS:,} characters. Attach it as a file (Ctrl+F)."
            )
            return
        event.text = printable(event.text.replace("\r\n", "\n").replace("\r", "\n"))

    def put(self, text: str) -> None:
        self.text = printable(text)
        self.move_cursor(self.document.end)


class Composer(Editor):
    # These work anywhere, but only here has the footer room for them.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("ctrl+n", "screen.new_chat", "New"),
        Binding("ctrl+o", "screen.chats", "Chats"),
        Binding("ctrl+l", "screen.models", "Model"),
    ]

    def __init__(self, earlier: Callable[[], list[str]]) -> None:
        super().__init__(placeholder="Write a message")
        self._earlier = earlier
        self._recalled: list[str] = []  # the draft, and then what was sent, newest first
        self._age = 0
        self._put_aside = Draft()
        self.edited: Message | None = None  # the one that the draft is to stand in for
        self.attachments: tuple[Attachment, ...] = ()

    @property
    def draft(self) -> Draft:
        return Draft(self.text, self.attachments)

    @draft.setter
    def draft(self, draft: Draft) -> None:
        self._age = 0
        self.put(draft.text)
        self.attach(draft.attachments)

    def give_back(self, draft: Draft) -> None:
        """Ahead of whatever has been typed since."""
        text = "\n\n".join(filter(None, (draft.text, self.text)))
        self.draft = Draft(text, draft.attachments + self.attachments)

    def begin_edit(self, edited: Message, draft: Draft) -> None:
        if self.edited is None:
            self._put_aside = self.draft
        self.edited, self.draft = edited, draft
        self.border_title = "Editing · enter sends it as a new branch · esc gives up"
        self.focus()

    def end_edit(self, keep: Draft) -> None:
        """What the edit had put aside comes back."""
        self.draft, self.edited, self.border_title = keep, None, None
        self.give_back(self._put_aside)
        self._put_aside = Draft()

    def attach(self, attachments: tuple[Attachment, ...]) -> None:
        self.attachments = attachments
        names = "  ".join(f"+ {' '.join(printable(name).split())}" for name, _ in attachments)
        self.border_subtitle = Content(names) if names else None

    def action_delete_left(self) -> None:
        if self.text:
            super().action_delete_left()
        else:
            self.attach(self.attachments[:-1])

    def action_cursor_up(self, select: bool = False) -> None:
        if select or not self.navigator.is_first_wrapped_line(self.cursor_location):
            super().action_cursor_up(select)
            return
        if not self._age:
            self._recalled = [self.text, *self._earlier()]
        self._recall(1)

    def action_cursor_down(self, select: bool = False) -> None:
        if select or not (self._age and self.navigator.is_last_wrapped_line(self.cursor_location)):
            super().action_cursor_down(select)
        else:
            self._recall(-1)

    def _recall(self, step: int) -> None:
        if self._age + step < len(self._recalled):
            self._recalled[self._age] = self.text
            self._age += step
            self.put(self._recalled[self._age])
