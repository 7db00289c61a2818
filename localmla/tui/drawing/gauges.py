"""Small pictures of numbers."""

from collections.abc import Sequence

from rich.text import Text

from localmla.tui.drawing.look import Look

_HEIGHTS = "▁▂▃▄▅▆▇"


def sparkline(values: Sequence[float], width: int) -> str:
    """The latest values, on a scale that starts at zero."""
    shown = values[-width:]
    top = max(shown, default=0) or 1
    return "".join(_HEIGHTS[round(value / top * (len(_HEIGHTS) - 1))] for value in shown)


def bar(share: float, width: int, look: Look, color: str | None = None) -> Text:
    filled = min(width, max(share > 0, round(share * width)))
    return Text.assemble(("━" * filled, color or look.primary), ("─" * (width - filled), look.line))


def short_count(count: int) -> str:
    return str(count) if count < 1000 else f"{count / 1000:.{count < 10_000:d}f}k"
