"""Text, progress bars and tables. Whatever a model or a file says is shown, never obeyed."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from localmla.reporting import Advance, Reporter

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control characters, which start escape sequences, become visible."""
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else repr(match[0])[1:-1], text)


def _console(stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class Terminal(Reporter):
    """Everything but a command's result goes to standard error."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)
        self._progress: Progress | None = None  # shared by tasks that run side by side

    def notice(self, text: str) -> None:
        self.aside(text + "\n", style=None)

    def aside(self, text: str, style: str | None = "dim") -> None:
        self._console.print(printable(text), style=style, end="", soft_wrap=True)

    @contextlib.contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        if not self._console.is_terminal or not total:
            yield lambda _: None
            return
        from rich.progress import Progress

        with contextlib.ExitStack() as stack:
            if (progress := self._progress) is None:
                progress = Progress(console=self._console, transient=True, redirect_stdout=False)
                self._progress = stack.enter_context(progress)
                stack.callback(setattr, self, "_progress", None)
            bar = progress.add_task(description, total=total)
            stack.callback(progress.remove_task, bar)
            yield lambda amount: progress.advance(bar, amount)


def write(text: str) -> None:
    print(printable(text), end="", flush=True)


def write_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False, show_header=any(header))
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*map(printable, row))
    console = _console(stderr=False)
    if not sys.stdout.isatty():
        console.width = 1000  # a row stays one line for grep
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))
