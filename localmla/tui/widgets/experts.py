"""The expert map. It is there only for a model that has experts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.text import Text
from textual.strip import Strip

from localmla.tui.drawing.look import PLAIN
from localmla.tui.widgets.lines import Lines

if TYPE_CHECKING:
    from localmla.engine.offload.report import ExpertReport
    from localmla.tui.drawing.experts import Heat


class ExpertMap(Lines):
    def __init__(self) -> None:
        super().__init__()
        self._heat: Heat | None = None

    def show(self, report: "ExpertReport | None") -> None:
        """None also comes between two models."""
        self.set_class(report is not None, "-known")
        if report is None:
            self._heat = None
        elif self._heat:
            self._heat.add(report)
        else:
            from localmla.tui.drawing.experts import Heat  # numpy would delay the first frame

            self._heat = Heat(report)
            layers, experts = report.uses.shape
            self.border_title = f"{layers} layers × {experts} experts"  # noqa: RUF001
            rows = layers if self.look is PLAIN else (layers + 1) // 2
            self.styles.max_height = rows + 1 + self.gutter.height
        self.redraw()

    def draw(self, width: int, height: int) -> Iterator[Strip | Text]:
        if self._heat is None:
            return
        from localmla.tui.drawing.experts import draw_legend, draw_map

        yield from draw_map(self._heat, width, height - 1, self.look)
        yield draw_legend(self._heat, self.look)
