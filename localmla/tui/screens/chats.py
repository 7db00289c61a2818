"""The chats so far."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import ClassVar, NamedTuple

from rich.text import Text
from textual import on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import Input, Label, OptionList

from localmla.errors import InputError
from localmla.tui.chats.attachments import typed_path
from localmla.tui.chats.chat import TITLE_CHARACTERS, Chat
from localmla.tui.chats.export import export, file_name
from localmla.tui.chats.search import LISTED, Summary, spans_of
from localmla.tui.drawing.lines import one_line
from localmla.tui.drawing.page import counted
from localmla.tui.screens.dialogs import Confirm, Dialog, Prompt
from localmla.tui.session import Session


class Chosen(NamedTuple):
    chat: Chat
    message: str = ""  # the id of the one in which a search has found the words
    words: str = ""


class Chats(Dialog[Chosen]):
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(key, f"move('cursor_{key}')", key) for key in ("up", "down")),
        *(Binding(f"page{key}", f"move('page_{key}')", key) for key in ("up", "down")),
        Binding("ctrl+r", "rename", "Rename"),
        Binding("ctrl+d", "delete", "Delete", priority=True),
        Binding("ctrl+e", "export", "Export", priority=True),
    ]

    def __init__(self, session: Session, delete: Callable[[str], Awaitable[None]]) -> None:
        super().__init__("Chats", "enter open · ^r rename · ^d delete · ^e export · esc close")
        self._session, self._history, self._delete = session, session.history, delete
        self._found: list[Summary] = []
        self._sought = ""  # the words that those were found by
        self._words = Input(placeholder="Search titles and messages", compact=True)
        self._list, self._count = OptionList(compact=True), Label(classes="hint")
        self._list.can_focus = False

    def contents(self) -> ComposeResult:
        yield from (self._words, self._list, self._count)

    @property
    def _chosen(self) -> Summary | None:
        return None if self._list.highlighted is None else self._found[self._list.highlighted]

    def on_resize(self) -> None:
        self.call_after_refresh(self._search)

    @on(Input.Changed)
    @work(exclusive=True)
    async def _search(self) -> None:
        await self._list_found()

    async def _list_found(self) -> None:
        with self._session.storing():
            words = self._words.value
            found = await asyncio.to_thread(self._history.search, words)
            self._found, self._sought = found[:LISTED], words
            self._list.set_options(map(self._row, self._found))
            self._list.highlighted = 0 if found else None
            more = f", of which the latest {LISTED} are listed" if found[LISTED:] else ""
            self._count.update(counted(len(found), "chat") + more)

    def _row(self, chat: Summary) -> Text:
        when = f"{datetime.fromtimestamp(chat.updated):%Y-%m-%d %H:%M}"
        facts = f" {counted(chat.messages, 'message'):>12}  {when}"
        width = self._list.size.width - 2
        title = self._marked(chat.title)
        title.truncate(max(8, width - len(facts)), overflow="ellipsis", pad=True)
        row = Text.assemble(title, (facts, "dim"))
        if match := chat.match:
            place = "" if match.is_in_view else "(another branch) "
            excerpt = Text.assemble("  ", (place, "dim"), self._marked(match.excerpt))
            excerpt.truncate(max(8, width), overflow="ellipsis")
            row.append("\n").append(excerpt)
        return row

    def _marked(self, text: str) -> Text:
        line = one_line(text)
        for span in spans_of(line.plain, self._sought):
            line.stylize("bold underline", *span)
        return line

    def _load(self) -> Chat | None:
        chosen, current = self._chosen, self._session.chat
        with self._session.storing():
            if chosen and chosen.id == current.id and self._session.turn:
                return current
            return self._history.load(chosen.id) if chosen else None
        return None

    @on(Input.Submitted)
    @on(OptionList.OptionSelected)
    async def _open(self) -> None:
        if self._sought != self._words.value:  # Enter has overtaken the search
            self.workers.cancel_group(self, "default")
            await self._list_found()
        if (chosen := self._chosen) and (chat := self._load()):
            self.dismiss(Chosen(chat, chosen.match.message if chosen.match else "", self._sought))
        else:
            self._search()  # another window has deleted it

    async def action_move(self, action: str) -> None:
        await self._list.run_action(action)

    def action_rename(self) -> None:
        if (chosen := self._chosen) is None:
            return

        def rename(text: str) -> None:
            if not (title := " ".join(text.split())[:TITLE_CHARACTERS]):
                raise InputError("Give it a title.")
            self._history.rename(chosen.id, title)
            if chosen.id == self._session.chat.id:
                self._session.chat.title = title
            self._search()

        self.app.push_screen(Prompt("Rename", "The chat's new title", rename, chosen.title))

    @work(group="delete")
    async def action_delete(self) -> None:
        if (chosen := self._chosen) is None:
            return
        if self._session.turn and chosen.id == self._session.chat.id:
            self.notify("A reply is being written there. Stop it first.")
            return
        question = f"Delete “{chosen.title}” and all its branches, for good?"
        if await self.app.push_screen_wait(Confirm("Delete", question, "Delete")):
            await self._delete(chosen.id)
            self._search()

    def action_export(self) -> None:
        if chat := self._load():
            self.app.push_screen(export_prompt(chat))


def export_prompt(chat: Chat, suffix: str = ".md") -> Prompt:
    def write(text: str) -> None:
        export(chat, path := typed_path(text))
        prompt.notify(one_line(f"Wrote {path}.").plain, markup=False)

    hint = "NAME.md has the branch in view, and NAME.json has every branch."
    return (prompt := Prompt("Export", hint, write, file_name(chat, suffix)))
