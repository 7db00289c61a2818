"""All the keys."""

from typing import ClassVar

from rich.table import Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Label, Static

from localmla.tui.screens.dialogs import Dialog

_KEYS = {
    "Writing": {
        "Enter": "Send",
        "Ctrl+J": "New line; Shift+Enter too, in some terminals",
        "↑ ↓": "Messages that you have sent",
        "Ctrl+F": "Attach files; Backspace in an empty box removes one",
        "Ctrl+S": "System prompt",
        "Esc": "Stop the reply, clear an error, or leave an edit",
        "/? /clear /bye": "These keys; a new chat; quit",
    },
    "Anywhere": {
        "PgUp PgDn": "Scroll; Ctrl+End goes back to the end",
        "Ctrl+R": "Regenerate the last reply",
        "Ctrl+G": "Copy the last reply",
        "Ctrl+T": "Colour replies by the chance of each token",
        "F2  F3": "Knobs; figures and the expert map",
        "Ctrl+N  Ctrl+O": "New chat; open, search, rename, delete or export",
        "Ctrl+L": "Another model",
        "Ctrl+P": "All commands, and the light or dark theme",
        "Ctrl+Q": "Quit",
    },
    "In the conversation (Shift+Tab)": {
        "↑ ↓ Home End": "Choose a message",
        "c  1-9": "Copy it; copy one of its code blocks",
        "e  r": "Edit it; regenerate. The old branch stays",
        "g  d": "Have the model go on with a reply; delete the message",
        "← →": "Its other branches",
        "Space": "Open or shut its reasoning",
        ",  .": "With Ctrl+T: step through tokens and their alternatives",
    },
    "In the knobs (F2)": {
        "↑ ↓ ← →": "Choose and adjust, even in mid-reply",
        "Enter  Backspace": "Type a value; back to the default",
        "1-3  0": "Presets; reset all",
        "Esc": "Back to writing; the reply goes on",
    },
}


class Help(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("f1,q", "dismiss", "Close")]

    def __init__(self) -> None:
        super().__init__("Keys", "↑↓ scroll · esc close")

    def contents(self) -> ComposeResult:
        with VerticalScroll():
            for place, keys in _KEYS.items():
                table = Table.grid()
                table.add_column(width=17, style="bold")
                for row in keys.items():
                    table.add_row(*row)
                yield Label(place, classes="place")
                yield Static(table)
            yield Label("Hold Shift to select text with the mouse.", classes="hint")
