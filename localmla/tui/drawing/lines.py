"""Rich's text, as lines of a given width. Nothing here reads markup."""

import io
from collections.abc import Iterable

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from localmla.tui.terminal import printable

Line = list[Segment]

_CONSOLE = Console(file=io.StringIO(), markup=False, emoji=False, highlight=False, tab_size=4)


def literal(text: str, style: str | Style = "") -> Text:
    return Text(printable(text), style)


def one_line(text: str, style: str | Style = "") -> Text:
    shown = literal(" ".join(text.split()), style)
    shown.no_wrap, shown.overflow = True, "ellipsis"
    return shown


def link(text: str, style: str, *action: str | int) -> Text:
    """A click on it is reported with the action."""
    return literal(text, Style.parse(style) + Style(meta={"action": action}))


def lines_of(content: RenderableType, width: int, background: str | None = None) -> list[Line]:
    options = _CONSOLE.options.update(width=max(width, 1), height=None)
    if isinstance(content, Text):
        options.no_wrap = content.no_wrap
    style = Style(bgcolor=background) if background else None
    return _CONSOLE.render_lines(content, options, style=style, pad=bool(background))


def marked(line: Iterable[Segment], spans: Iterable[tuple[int, int]], style: Style) -> Line:
    """With the style added to those runs of its characters."""
    text = Text.assemble(*((each.text, each.style or "") for each in line), end="")
    for start, end in spans:
        text.stylize(style, start, end)
    return list(text.render(_CONSOLE))


def indented(lines: Iterable[Line], first: Segment, rest: Segment | None = None) -> list[Line]:
    return [[rest if n and rest else first, *line] for n, line in enumerate(lines)]
