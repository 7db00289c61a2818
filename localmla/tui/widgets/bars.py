"""The lines above and below the conversation."""

from collections.abc import Iterator

from rich.text import Text

from localmla.chat.updates import Score
from localmla.tui.drawing.lines import one_line
from localmla.tui.drawing.tokens import alternatives, legend
from localmla.tui.session import Session
from localmla.tui.widgets.lines import Lines


class TitleBar(Lines):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def draw(self, width: int, height: int) -> Iterator[Text]:
        session, look = self._session, self.look
        model = one_line(session.model or "No model", f"bold {look.vram}")
        if place := session.backend.url or (session.profile and session.profile.kernels):
            model.append(" ").append(one_line(f"· {place}", f"not bold {look.muted}"))
        model.truncate(width * 3 // 5, overflow="ellipsis")
        system = Text(" · system prompt" if session.chat.system else "", look.muted)
        title = one_line(session.chat.title or "New chat", "bold")
        title.truncate(max(1, width - model.cell_len - len(system) - 2), overflow="ellipsis")
        room = width - title.cell_len - len(system) - model.cell_len
        yield Text.assemble(title, system, " " * room, model, no_wrap=True)


class TokenBar(Lines):
    """The key to the colours of tokens, and what else the chosen one could have been."""

    def __init__(self) -> None:
        super().__init__()
        self._score: Score | None = None

    def show(self, score: Score | None) -> None:
        self._score = score
        self.redraw()

    def draw(self, width: int, height: int) -> Iterator[Text]:
        yield legend(self.look)
        hint = "For a token's alternatives, click on it, or press Shift+Tab and then , or ."
        yield alternatives(self._score, self.look) if self._score else Text(hint, self.look.muted)
