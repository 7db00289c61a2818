"""A view of a chat, which is placed by what is at its top, not by a count of lines.

So nothing out of sight is ever laid out, and a reply that grows below moves nothing.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from rich.cells import cell_len
from textual.strip import Strip

from localmla.tui.chats.search import best_span, spans_of
from localmla.tui.drawing.blocks import Code, Prose
from localmla.tui.drawing.look import DARK, Look
from localmla.tui.drawing.page import Page, Part, Typed, draw
from localmla.tui.drawing.tokens import Run, lay_out


class Place(NamedTuple):
    page: int
    part: int = 0
    line: int = 0


Row = tuple[Place, Strip]
_Drawn = dict[tuple[Part, int, Look], list[Strip]]


class Scroll:
    def __init__(self) -> None:
        self.pages: list[Page] = []
        self.top: Place | None = None  # None keeps the end in view
        self.width, self.height, self.look, self.as_tokens = 1, 1, DARK, False
        # No more is kept than the last view needed: each frame outdates a growing block.
        self._drawn: _Drawn = {}
        self._drawn_before: _Drawn = {}

    def rows(self) -> list[Row]:
        self._drawn_before, self._drawn = self._drawn, {}
        if self.top is not None:
            rows = list(islice(self._down(self.top), self.height + 1))
            if len(rows) > self.height:
                return rows[:-1]
            self.top = None
        return list(islice(self._up(Place(len(self.pages))), self.height))[::-1]

    def move(self, lines: int) -> None:
        if rows := self.rows():
            top = rows[0][0]
            walk = (
                islice(self._up(top), -lines) if lines < 0 else islice(self._down(top), lines + 1)
            )
            self.top = [top, *(place for place, _ in walk)][-1]

    def reveal(self, place: Place) -> None:
        if place not in [shown for shown, _ in self.rows()]:
            self.top = place

    def place_of_token(self, page: int, index: int) -> Place:
        for part, run in enumerate(self.pages[page].parts(as_tokens=True)):
            if isinstance(run, Run) and run.holds(index):
                for line, tokens in enumerate(lay_out(run, self.width)):
                    if index in dict(tokens):
                        return Place(page, part, line)
        return Place(page)

    def place_of_words(self, page: int, words: str) -> Place:
        """The line at which a search for them opens, or else the top of the page."""
        content = self.pages[page].message.content
        sought = content[slice(*best_span(content, words))].casefold()
        for number, part in enumerate(self.pages[page].parts(self.as_tokens)):
            if sought and isinstance(part, Typed | Prose | Code) and sought in part.text.casefold():
                lines = [strip.text for strip in self._draw(part)]
                fits = [(sought in each.casefold(), len(spans_of(each, words))) for each in lines]
                first = next((n for n, fit in enumerate(fits) if fit[0]), fits.index(max(fits)))
                return Place(page, number, first)
        return Place(page)

    def show_from(self, place: Place, lines_above: int) -> None:
        self.top = [place, *(above for above, _ in islice(self._up(place), lines_above))][-1]

    def token_at(self, place: Place, x: int) -> int | None:
        for run in self.pages[place.page].parts(self.as_tokens)[place.part :][:1]:
            lines = lay_out(run, self.width) if isinstance(run, Run) else []
            for index, text in lines[place.line] if place.line < len(lines) else ():
                if (x := x - cell_len(text)) < 0:
                    return index
        return None

    def position(self) -> float:
        """How far down the view is, judged by the amount of text."""
        if self.top is None:
            return 1.0
        sizes, (page, part, _) = self._sizes(), self.top
        within = min(1, part / len(self.pages[page].parts(self.as_tokens)))
        return (sum(sizes[:page]) + within * sizes[page]) / sum(sizes)

    def jump(self, position: float) -> None:
        sizes = self._sizes()
        left, self.top = position * sum(sizes), None
        for page, size in enumerate(sizes):
            if left < size:
                self.top = Place(
                    page, int(left / size * len(self.pages[page].parts(self.as_tokens)))
                )
                return
            left -= size

    def _sizes(self) -> list[int]:
        return [len(page.message.content) + 2 * self.width for page in self.pages]

    def _draw(self, part: Part) -> list[Strip]:
        key = part, self.width, self.look
        self._drawn[key] = self._drawn.get(key) or self._drawn_before.get(key) or draw(*key)
        return self._drawn[key]

    def _down(self, start: Place) -> Iterator[Row]:
        for page in range(start.page, len(self.pages)):
            parts = self.pages[page].parts(self.as_tokens)
            for part in range(start.part if page == start.page else 0, len(parts)):
                for line, strip in enumerate(self._draw(parts[part])):
                    if (place := Place(page, part, line)) >= start:
                        yield place, strip

    def _up(self, end: Place) -> Iterator[Row]:
        """From the line above `end`."""
        for page in reversed(range(min(end.page + 1, len(self.pages)))):
            parts = self.pages[page].parts(self.as_tokens)
            for part in reversed(range(len(parts[: end.part + 1] if page == end.page else parts))):
                strips = self._draw(parts[part])
                for line in reversed(range(len(strips))):
                    if (place := Place(page, part, line)) < end:
                        yield place, strips[line]
