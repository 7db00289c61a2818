"""Where a message is written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from textual import events, message
from textual.binding import Binding, BindingType
from textual.content import Content

from localmla.tui.chats.attachments import Attachment
from localmla.tui.chats.chat import Draft, Edit, Message, joined
from localmla.tui.terminal import printable
from localmla.tui.widgets.long_lines import LongLineArea

MAX_CHARACTERS = 200_000  # of a paste; with more, every key would be slow
_FEW_FILES = 3  # whose names are likely to fit
_EDITING = {
    "user": "Editing · enter sends a new branch · esc leaves",
    "assistant": "Editing the reply · enter keeps it as a new branch · esc leaves",
}


class Editor(LongLineArea):
    """Enter submits it. Not every terminal can tell Shift+Enter from Enter, but all have Ctrl+J."""

    @dataclass
    class Submitted(message.Message):
        text: str

    def __init__(self, placeholder: str) -> None:
        super().__init__(placeholder)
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

    def __init__(self, earlier: Callable[[], list[str]], changed: Callable[[], None]) -> None:
        super().__init__(placeholder="Write a message")
        self._earlier, self._changed = earlier, changed
        self._sent: list[str] = []  # newest first
        self._recalled: list[str] = []  # the draft and then those, with any changes to them
        self._age = 0
        self._put_aside = Draft()  # by an edit
        self.edited: Message | None = None  # the one that the draft is to stand in for
        self.attachments: tuple[Attachment, ...] = ()

    @property
    def unsent(self) -> Draft:
        """All that is written nowhere else, whether it is in view or not."""
        draft, edit = self.unsent_parts
        return joined(edit.draft, draft) if edit else draft

    @property
    def unsent_parts(self) -> tuple[Draft, Edit | None]:
        """What is new, and an edit that has changed its message."""
        shown = Draft(self.text, self.attachments)
        if self._age and self.text in self._sent:
            shown = shown._replace(text="")
        typed = joined(shown, self._out_of_view)
        if self.edited is None:
            return typed, None
        has_changed = any(typed) and typed != self.edited.draft
        return self._put_aside, Edit(self.edited.id, typed) if has_changed else None

    @property
    def _out_of_view(self) -> Draft:
        others = (text for age, text in enumerate(self._recalled) if age != self._age)
        return joined(*(Draft(text) for text in others if text not in self._sent))

    def take(self, text: str) -> None:
        """That has been sent. What was typed since stays, and what it had displaced comes back."""
        self._show(joined(Draft(self.text.removeprefix(text)), self._out_of_view, self._put_aside))

    def give_back(self, draft: Draft) -> None:
        """Ahead of whatever has been typed since."""
        self._show(joined(draft, self.unsent))

    def begin_edit(self, edited: Message, draft: Draft) -> None:
        self._show(draft, edited, self.unsent)
        self.focus()

    def end_edit(self) -> None:
        """An edit that has changed anything stays, as a draft like any other."""
        self._show(self.unsent)

    def forget(self, with_edit: bool) -> None:
        """After a deletion: drops what ↑ has recalled, and an edit of what has gone."""
        if with_edit or not self.edited:
            self._show(self.unsent_parts[0])
        elif self._recalled:
            edit = self.unsent_parts[1]
            self._show(edit.draft if edit else self.edited.draft, self.edited, self._put_aside)

    def _show(
        self, draft: Draft, edited: Message | None = None, aside: Draft | None = None
    ) -> None:
        self.edited, self._put_aside = edited, aside or Draft()
        self.border_title = _EDITING[edited.role] if edited else None
        self._age, self._recalled = 0, []
        self.put(draft.text)
        self.attach(draft.attachments)

    def on_text_area_changed(self) -> None:
        self._changed()

    def attach(self, attachments: tuple[Attachment, ...]) -> None:
        self.attachments = attachments
        names = "  ".join(f"+ {' '.join(printable(name).split())}" for name, _ in attachments)
        count = f"{len(attachments)} files: " if len(attachments) > _FEW_FILES else ""
        self.border_subtitle = Content(count + names) if names else None
        self._changed()

    def action_delete_left(self) -> None:
        if self.text:
            super().action_delete_left()
        else:
            self.attach(self.attachments[:-1])

    def action_cursor_up(self, select: bool = False) -> None:
        if select or not self.navigator.is_first_wrapped_line(self.cursor_location):
            super().action_cursor_up(select)
            return
        if not self._recalled:
            self._sent = list(map(printable, self._earlier()))
            self._recalled = [self.text, *self._sent]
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
