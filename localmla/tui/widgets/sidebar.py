"""The panels beside the chat. Until someone chooses, they are there if they fit."""

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.geometry import Size

from localmla.tui.session import Session
from localmla.tui.widgets.experts import ExpertMap
from localmla.tui.widgets.figures import FigurePanel
from localmla.tui.widgets.knobs import KnobPanel

_WIDE, _TALL = 120, 36  # a screen with room for a sidebar, and for both of its halves


class Sidebar(Vertical):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self.knobs = KnobPanel(session)
        self.figures = FigurePanel(session)
        self.experts = ExpertMap()
        self._wanted: list[str] | None = None  # the latest last

    def compose(self) -> ComposeResult:
        yield from (self.knobs, self.figures, self.experts)

    def fit(self, screen: Size) -> None:
        usual = ["knobs", "figures"] if screen.width >= _WIDE else []
        wanted = usual if self._wanted is None else self._wanted
        shown = wanted if screen.height >= _TALL else wanted[-1:]
        self.set_classes([f"-{name}" for name in shown])
        self.display = bool(shown)

    def toggle(self, name: str) -> None:
        shown = [each[1:] for each in sorted(self.classes)]
        self._wanted = [each for each in shown if each != name] if name in shown else [*shown, name]
        self.fit(self.screen.size)
