"""A text area whose keys stay quick however long a line is.

At each key, Textual wraps the cursor's whole line again, and once more for every row that it
draws. So a long line is held as several pieces, with seams between them. A seam starts a new row
on the screen, and is no part of the text.
"""

import re

from textual.widgets import TextArea
from textual.widgets.text_area import (
    Document,
    DocumentNavigator,
    Edit,
    EditResult,
    Location,
    WrappedDocument,
)

PIECE_CHARACTERS = 2000

_SEAM = "\x1e"  # a control character, which `printable` keeps out of all that is typed or pasted
_PIECE = re.compile(
    rf".{{{PIECE_CHARACTERS - 100},{PIECE_CHARACTERS}}}(?<= )|.{{1,{PIECE_CHARACTERS}}}"
)


class _PiecedDocument(Document):
    """Its lines are the pieces. The text of an edit has its seams, so that undo restores them."""

    def __init__(self) -> None:
        super().__init__("")
        self.line_ends = [""]  # a newline or a seam, and nothing for the last
        self._text = ""

    @property
    def text(self) -> str:
        return self._text

    def get_text_range(self, start: Location, end: Location) -> str:
        return self._with_seams(start, end).replace(_SEAM, "")

    def replace_range(self, start: Location, end: Location, text: str) -> EditResult:
        last = self.end
        (top, left), (bottom, right) = sorted((min(start, last), min(end, last)))
        replaced = self._with_seams((top, left), (bottom, right))
        parts = re.split(f"([\n{_SEAM}])", self.lines[top][:left] + text)
        pieces, ends = parts[::2], parts[1::2]
        end_location = top + len(pieces) - 1, len(pieces[-1])
        pieces[-1] += self.lines[bottom][right:]
        self.lines[top : bottom + 1], self.line_ends[top:bottom] = pieces, ends
        self._text = self.get_text_range((0, 0), self.end)
        return EditResult(end_location, replaced)

    def _with_seams(self, start: Location, end: Location) -> str:
        (top, left), (bottom, right) = sorted((min(start, self.end), min(end, self.end)))
        whole_lines = map(str.__add__, self.lines[top:bottom], self.line_ends[top:bottom])
        return ("".join(whole_lines) + self.lines[bottom][:right])[left:]


class LongLineArea(TextArea):
    document: _PiecedDocument

    def __init__(self, placeholder: str) -> None:
        super().__init__(placeholder=placeholder, highlight_cursor_line=False)
        self.document = _PiecedDocument()
        self.wrapped_document = WrappedDocument(self.document)
        self.navigator = DocumentNavigator(self.wrapped_document)

    def load_text(self, text: str) -> None:
        self.replace(text, (0, 0), self.document.end, maintain_selection_offset=False)
        self.history.clear()

    def edit(self, edit: Edit) -> EditResult:
        (_, left), (bottom, right) = edit.top, min(edit.bottom, self.document.end)
        after = len(self.document[bottom]) - right
        if edit.text and left + len(edit.text) + after > 2 * PIECE_CHARACTERS:
            lines = (_SEAM.join(_PIECE.findall(line)) for line in edit.text.split("\n"))
            seams = [_SEAM if beside >= PIECE_CHARACTERS else "" for beside in (left, after)]
            edit.text = seams[0] + "\n".join(lines) + seams[1]
        return super().edit(edit)

    def find_matching_bracket(self, bracket: str, search_from: Location) -> None:
        """None is looked for, since the search could cross the whole text at each key."""

    def action_delete_left(self) -> None:
        """At a seam, the character before it goes too."""
        row, column = self.cursor_location
        if self.selection.is_empty:
            while row and not column and self.document.line_ends[row - 1] == _SEAM:
                row, column = row - 1, len(self.document[row - 1])
            self.move_cursor((row, column), select=True)
            if not self.selection.is_empty:
                self.action_cursor_left(select=True)
        super().action_delete_left()

    def action_delete_right(self) -> None:
        row, column = self.cursor_location
        if self.selection.is_empty:
            while column == len(self.document[row]) and self.document.line_ends[row] == _SEAM:
                row, column = row + 1, 0
            self.move_cursor((row, column), select=True)
            if not self.selection.is_empty:
                self.action_cursor_right(select=True)
        super().action_delete_right()

    def action_cut(self) -> None:
        """Textual's own would copy the seams."""
        if self.selection.is_empty:
            self.action_select_line()
        if text := self.selected_text:
            self.app.copy_to_clipboard(text)
            self.delete(*self.selection, maintain_selection_offset=False)
