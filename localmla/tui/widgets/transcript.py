"""The conversation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual import events, message
from textual.binding import Binding, BindingType
from textual.strip import Strip

from localmla.chat.updates import Score
from localmla.tui.chats.chat import Chat, Message
from localmla.tui.chats.search import spans_of
from localmla.tui.drawing.lines import marked
from localmla.tui.drawing.page import GAP, Heading, Note, Page, counted
from localmla.tui.drawing.scroll import Place, Row, Scroll
from localmla.tui.terminal import printable
from localmla.tui.widgets.lines import Lines

_MARGIN = 2  # cells on each side: for the mark of the chosen message, and for the scroll bar
_WHEEL_LINES = 3
_WELCOME = (
    ("Enter", "sends, and Ctrl+J starts a new line"),
    ("Ctrl+F", "attaches files"),
    ("Ctrl+T", "shows how likely each token was"),
    ("F1", "has all the keys"),
)


class Transcript(Lines, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "choose(-1)", "Earlier", show=False),
        Binding("down,j", "choose(1)", "Later", show=False),
        Binding("left", "branch(-1)", "Previous branch", show=False),
        Binding("right", "branch(1)", "Next branch", show=False),
        Binding("home", "jump(0)", "First", show=False),
        Binding("end", "jump(1)", "Last", show=False),
        Binding("c", "copy", "Copy"),
        Binding("e", "edit", "Edit"),
        Binding("r", "regenerate", "Retry"),
        Binding("g", "continue", "Go on"),
        Binding("d,delete", "delete", "Del"),
        Binding("space", "fold", "Reasoning", show=False),
        Binding("comma", "step_token(-1)", "Previous token", show=False),
        Binding("full_stop", "step_token(1)", "Next token", show=False),
        *(Binding(str(n), f"copy_code({n})", "Copy code", show=False) for n in range(1, 10)),
    ]

    @dataclass
    class Wanted(message.Message):
        deed: Literal["edit", "regenerate", "continue", "delete", "branch"]
        target: Message
        step: int = 0

    @dataclass
    class TokenPicked(message.Message):
        score: Score

    def __init__(self) -> None:
        super().__init__()
        self.view = Scroll()
        self._rows: list[Row] = []
        # A line that has only moved stays the same object, and Textual keeps its work on that.
        self._framed: dict[tuple[int, str, str], tuple[Strip, Strip]] = {}
        self._chosen = 0
        self._picked: Page | None = None  # the one with a cursor on a token
        self._found: tuple[Page, str] | None = None  # by a search, and the words to mark in it

    def show(self, chat: Chat, live: Message | None = None) -> None:
        """After any change but the growth of a reply."""
        known = {page.message: page for page in self.view.pages}
        branch, children = chat.branch(), chat.children()
        self.view.pages = pages = [known.get(each) or Page(each) for each in branch]
        for page in pages:
            siblings = children[page.message.parent]
            page.branch = siblings.index(page.message) + 1, len(siblings)
            page.is_live, page.notes = page.message is live, []
        if (reply := chat.last_reply(chat.leaf)) and (skipped := reply.skipped):
            left_out = f"The model no longer sees the {counted(skipped, 'message')} above."
            pages[skipped].notes = [Note(left_out, warns=True), GAP]
        last = max(0, len(pages) - 1)
        self._chosen = min(self._chosen, last) if self.has_focus else last
        self.redraw()

    def show_found(self, key: str, words: str) -> None:
        """Goes to the words in that message, and marks them."""
        for number, page in enumerate(self.view.pages):
            if page.message.id == key:
                self._chosen, self._found = number, (page, words)
                place = self.view.place_of_words(number, words)
                self.view.show_from(place, self.view.height // 3)
        self.redraw()

    def unmark(self) -> None:
        self._found = None
        self.redraw()

    def show_tokens(self, as_tokens: bool) -> None:
        self.view.as_tokens = as_tokens
        self.view.top = self.view.top and Place(self.view.top.page)
        self.redraw()

    def scroll_lines(self, lines: int) -> None:
        self.view.move(lines)
        self.redraw()

    def draw(self, width: int, height: int) -> Iterator[Strip | Text]:
        view, look = self.view, self.look
        view.width, view.height, view.look = max(2, width - 2 * _MARGIN), height, look
        self._rows = view.rows()
        if not self._rows:
            yield from self._welcome(width, height)
            return
        scrolls = view.top is not None or self._rows[0][0] != Place(0)
        thumb = round(view.position() * (height - 1)) if scrolls else None
        known, self._framed = self._framed, {}
        for y, (place, strip) in enumerate(self._marked_rows()):
            mark = "▎" if self.has_focus and place.page == self._chosen else " "
            edge = "┃" if y == thumb else "↓" if view.top is not None and y == height - 1 else " "
            key = id(strip), mark, edge
            self._framed[key] = known.get(key) or (strip, self._frame(strip, mark, edge))
            yield self._framed[key][1]

    def _marked_rows(self) -> Iterator[Row]:
        found, words = self._found or (None, "")
        parts = found.parts(self.view.as_tokens) if found else []
        for place, strip in self._rows:
            is_found = self.view.pages[place.page] is found
            if is_found and not isinstance(parts[place.part], Heading | Note):
                style = Style(color=self.look.ram, reverse=True)
                strip = Strip(marked(strip, spans_of(strip.text, words), style))
            yield place, strip

    def _frame(self, strip: Strip, mark: str, edge: str) -> Strip:
        look, width = self.view.look, self.view.width
        left = Segment(f"{mark} ", Style(color=look.primary))
        line = Segment.adjust_line_length(list(strip), width + 1, Style())
        return Strip([left, *line, Segment(edge, Style(color=look.muted))], width + 2 * _MARGIN)

    def _welcome(self, width: int, height: int) -> Iterator[Text]:
        look, indent = self.look, " " * max(0, (width - 43) // 2)
        yield from [Text(" ")] * ((height - len(_WELCOME)) // 2 - 1)
        yield Text(f"{indent}Ask anything.\n", "bold")
        for key, use in _WELCOME:
            yield Text.assemble(indent, (f"{key:8}", look.primary), (use, look.muted))

    @property
    def _page(self) -> Page:
        return self.view.pages[self._chosen]

    @property
    def _reply(self) -> Message:
        """The chosen one, or the chosen question's. A question with none stands for itself."""
        near = [page.message for page in self.view.pages[self._chosen : self._chosen + 2]]
        return next((each for each in near if each.role == "assistant"), near[0])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self.view.pages)

    def on_focus(self) -> None:
        shown = [place.page for place, _ in self._rows]
        if shown and self._chosen not in shown:
            self._chosen = shown[-1]

    def on_mouse_scroll_up(self) -> None:
        self.scroll_lines(-_WHEEL_LINES)

    def on_mouse_scroll_down(self) -> None:
        self.scroll_lines(_WHEEL_LINES)

    async def on_click(self, event: events.Click) -> None:
        if event.x == self.size.width - 1:
            self.view.jump(event.y / max(1, self.size.height - 1))
        elif event.y < len(self._rows):
            place = self._rows[event.y][0]
            self._chosen = place.page
            if (token := self.view.token_at(place, event.x - _MARGIN)) is not None:
                self._pick_token(token)
            elif action := event.style.meta.get("action"):
                await self.run_action(f"{action[0]}({', '.join(map(str, action[1:]))})")
        self.redraw()

    def focus_on_click(self) -> bool:
        """Whoever clicks on `copy` wants to go on typing."""
        return False

    def action_choose(self, step: int) -> None:
        self._chosen = max(0, min(self._chosen + step, len(self.view.pages) - 1))
        self.view.reveal(Place(self._chosen))
        self.redraw()

    def action_jump(self, position: int) -> None:
        self._chosen = position * (len(self.view.pages) - 1)
        self.view.jump(position)
        self.redraw()

    def action_branch(self, step: int) -> None:
        if self._page.branch[1] > 1:
            self.post_message(self.Wanted("branch", self._page.message, step))

    def action_edit(self) -> None:
        self.post_message(self.Wanted("edit", self._page.message))

    def action_delete(self) -> None:
        self.post_message(self.Wanted("delete", self._page.message))

    def action_regenerate(self) -> None:
        self.post_message(self.Wanted("regenerate", self._reply))

    def action_continue(self) -> None:
        self.post_message(self.Wanted("continue", self._reply))

    def action_fold(self) -> None:
        self._page.is_open = not self._page.is_open
        if self._page.is_open and not self._page.is_live:
            self.view.reveal(Place(self._chosen))
        self.redraw()

    def action_copy(self) -> None:
        self.copy(self._page.message.content, "the message")

    def action_copy_code(self, number: int) -> None:
        self.copy(self._page.code(number), f"code block {number}")

    def copy(self, text: str | None, what: str) -> None:
        if text:
            self.app.copy_to_clipboard(printable(text))
        self.notify(f"Copied {what}." if text else "There is nothing to copy.", timeout=2)

    def action_step_token(self, step: int) -> None:
        cursor = self._page.cursor
        count = len(self._page.message.scores)
        if count and self.view.as_tokens:
            first = 0 if step > 0 else count - 1
            self._pick_token(first if cursor is None else (cursor + step) % count)

    def _pick_token(self, index: int) -> None:
        if self._picked:
            self._picked.cursor = None
        self._picked, self._page.cursor = self._page, index
        self.view.reveal(self.view.place_of_token(self._chosen, index))
        self.post_message(self.TokenPicked(self._page.message.scores[index]))
        self.redraw()
