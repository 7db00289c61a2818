"""Asks which files go with the message."""

import asyncio
import os
from collections.abc import Callable
from typing import ClassVar

from textual import on, work
from textual.binding import Binding, BindingType
from textual.suggester import Suggester
from textual.widgets import Input

from localmla.errors import InputError
from localmla.tui.chats.gathering import Gathered, completions, gather, is_many, matching_files
from localmla.tui.drawing.lines import literal
from localmla.tui.drawing.page import counted
from localmla.tui.screens.dialogs import Prompt

_HINT = "A text file, a folder, or a pattern such as src/**/*.py. Tab completes a name."
_SHOWN = 12  # names


class Attach(Prompt):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("tab", "complete", "Complete")]

    def __init__(self, take: Callable[[Gathered], None]) -> None:
        super().__init__("Attach files", _HINT, lambda text: take(gather(text)), "", _Paths())

    def action_complete(self) -> None:
        """As far as all the names agree, or else to the first."""
        line = self._input
        if names := completions(line.value):
            folder, slash, start = line.value.rpartition("/")
            shared = os.path.commonprefix(names)  # noqa: RUF071  letters are meant, not folders
            line.value = folder + slash + (shared if shared != start else names[0])
            line.action_end()

    @on(Input.Submitted)
    def _stop_preview(self) -> None:
        self.workers.cancel_group(self, "preview")  # or it could write over a refusal

    @on(Input.Changed)
    @work(exclusive=True, group="preview")
    async def _preview(self, changed: Input.Changed) -> None:
        self._hint.update(literal(await asyncio.to_thread(_choices, changed.value)))
        self._hint.remove_class("-error")


class _Paths(Suggester):
    def __init__(self) -> None:
        super().__init__(use_cache=False, case_sensitive=True)

    async def get_suggestion(self, value: str) -> str | None:
        folder, slash, start = value.rpartition("/")
        return next((folder + slash + name for name in completions(value) if start), None)


def _choices(text: str) -> str:
    """The names that the text may become, or else the files that it matches."""
    names, lead = completions(text) if text else [], ""
    if not names and is_many(text):
        try:
            names = list(matching_files(text))
        except InputError as error:
            return str(error)
        lead = counted(len(names), "file") + ": " * bool(names)
    more = f"  and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return lead + "  ".join(names[:_SHOWN]) + more or _HINT
