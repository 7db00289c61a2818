"""The models that are installed, held by other apps, or on offer."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.widgets import DataTable, Label

from localmla.sizes import show_file_size
from localmla.tui.backends.backend import Offer
from localmla.tui.drawing.lines import one_line
from localmla.tui.screens.dialogs import Dialog

_NAME_WIDTH = 32  # what the other columns leave of a terminal of 80


class Models(Dialog[str]):
    # The table would scroll sideways with these.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("home", "go(0)", "First", priority=True),
        Binding("end", "go(-1)", "Last", priority=True),
    ]

    def __init__(self, offers: Sequence[Offer], current: str) -> None:
        super().__init__("Choose a model", "enter choose · esc close")
        self._offers, self._current = offers, current
        self._table: DataTable[Text] = DataTable(cursor_type="row")
        self._about = Label(classes="hint")

    def contents(self) -> ComposeResult:
        if all(offer.download_bytes for offer in self._offers):
            yield Label(
                "No model is installed yet. ★ marks the one to start with here.", id="welcome"
            )
        yield from (self._table, self._about)

    def on_mount(self) -> None:
        offers, table = self._offers, self._table
        is_local = any(offer.size_bytes for offer in offers)
        table.add_columns(*("  Model", "    Size", " Download", "Runs")[: 4 if is_local else 1])
        for offer in offers:
            mark = "●" if offer.name == self._current else "★" if offer.recommended else " "
            place = offer.holder.removeprefix("the ") or "installed"
            download = show_file_size(offer.download_bytes) if offer.download_bytes else place
            runs = "no" if offer.problem else offer.runs
            cells = [f"{show_file_size(offer.size_bytes):>8}", f"{download:>9}", runs]
            name = Text.assemble(
                mark, " ", one_line(_shortened(offer.name) if is_local else offer.name)
            )
            table.add_row(name, *map(Text, cells if is_local else ()))
        ranks = [(offer.name == self._current, offer.recommended) for offer in offers]
        table.move_cursor(row=ranks.index(max(ranks)))
        self._about.display = is_local

    def action_go(self, row: int) -> None:
        self._table.move_cursor(row=row % len(self._offers))

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        offer = self._offers[event.cursor_row]
        is_cut = _shortened(offer.name) != offer.name
        self._about.update(one_line(f"{offer.name} · {offer.about}" if is_cut else offer.about))

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        """One that cannot run would only cost the loaded model its place."""
        if (offer := self._offers[event.cursor_row]).problem:
            self.notify(one_line(f"{offer.name} cannot run. {offer.problem}").plain, markup=False)
        else:
            self.dismiss(offer.name)


def _shortened(name: str) -> str:
    """The publisher goes first, and then the middle: the end tells the type."""
    if len(name) <= _NAME_WIDTH:
        return name
    if len(tail := name.rpartition("/")[2]) + 2 <= _NAME_WIDTH:
        return f"…/{tail}"
    return tail if len(tail) <= _NAME_WIDTH else f"{tail[: _NAME_WIDTH - 13]}…{tail[-12:]}"
