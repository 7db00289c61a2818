"""The base of widgets that change many times a second."""

from collections.abc import Iterable

from rich.style import Style
from rich.text import Text
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from localmla.tui.drawing.lines import lines_of
from localmla.tui.drawing.look import DARK, LOOKS, Look

_BLANK = Strip([])


class Lines(Widget):
    """Repaints only the lines that differ, and never has the screen laid out again for it."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: list[Strip] = []
        self._base = Style()

    @property
    def look(self) -> Look:
        return LOOKS.get(self.app.theme, DARK)

    def draw(self, width: int, height: int) -> Iterable[Strip | Text]:
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        if not (width and self.display):
            return
        old, self._drawn = self._drawn, []
        for each in self.draw(width, height):
            self._drawn += map(Strip, lines_of(each, width)) if isinstance(each, Text) else [each]
        changed = [y for y in range(height) if old[y : y + 1] != self._drawn[y : y + 1]]
        if changed:
            self.refresh(Region(0, changed[0], width, changed[-1] - changed[0] + 1))

    def render_lines(self, crop: Region) -> list[Strip]:
        self._base = self.rich_style  # too slow to look up for each line
        return super().render_lines(crop)

    def render_line(self, y: int) -> Strip:
        line = self._drawn[y] if y < len(self._drawn) else _BLANK
        return line.adjust_cell_length(self.size.width).apply_style(self._base)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def watch_has_focus(self, has_focus: bool) -> None:
        super().watch_has_focus(has_focus)
        self.redraw()

    def on_resize(self) -> None:
        self.redraw()
