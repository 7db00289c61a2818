"""The model at work: a panel of figures, and a line that has the main ones."""

import time
from collections.abc import Iterator

from rich.text import Text

from localmla.reporting import DOWNLOADING
from localmla.sizes import show_file_size, show_memory
from localmla.tui.drawing.gauges import bar, short_count, sparkline
from localmla.tui.drawing.lines import one_line
from localmla.tui.drawing.look import Look
from localmla.tui.session import Session, Task
from localmla.tui.widgets.lines import Lines

_LABEL = 13
_NEARLY_FULL = 0.9
_SETTLING_S = 3  # before which a download's speed says little


class FigurePanel(Lines):
    BORDER_TITLE = "Figures"

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def draw(self, width: int, height: int) -> Iterator[Text]:
        rows = list(self._figures(width - _LABEL))
        if len(rows) != height:
            self.styles.height = len(rows) + self.gutter.height
        for label, value in rows:
            yield Text.assemble((f"{label:{_LABEL}}", self.look.muted), value, no_wrap=True)

    def _figures(self, width: int) -> Iterator[tuple[str, Text | str]]:
        """A row that is yet to come has a dash, unless a server may never supply it."""
        session, look = self._session, self.look
        meter, readings = session.meter, session.readings
        waiting = None if session.backend.url else "-"
        yield "Decode", _speed(session, width, look) or "-"
        rows = {
            "Drafts": _drafts(session),
            "Prefill": f"{meter.prefill_tps:,.0f} tok/s" if meter.prefill_tps else waiting,
            "First token": "-" if meter.first_token_s is None else f"{meter.first_token_s:.2f} s",
            "Reused": _reused(session) or waiting,
            "Context": _context(session, width, look) or waiting,
            "VRAM": readings.vram_bytes and show_memory(readings.vram_bytes),
            "RAM": show_memory(readings.ram_bytes) if readings.ram_bytes else waiting,
        }
        yield from ((label, value) for label, value in rows.items() if value)


class StatusLine(Lines):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def draw(self, width: int, height: int) -> Iterator[Text]:
        """What does not fit is left off from the end."""
        line = Text(style=self.look.muted, no_wrap=True)
        for item in filter(None, list(self._tasks(width)) or self._figures()):
            if line and len(line) + 2 + len(item) > width:
                break
            line.append("  " if line else "").append(item)
        yield line

    def _tasks(self, width: int) -> Iterator[Text]:
        session, meter = self._session, self._session.meter
        tasks = list(session.activity.tasks)
        if session.is_loading:
            tasks = tasks or [Task("Loading the model…", 0)]
        elif session.turn and meter.first_token_s is None:
            tasks = [Task("Reading the prompt", meter.prompt_tokens or 0, meter.read_tokens)]
        notes = list(map(_downloaded, tasks))
        words = "  ".join(f"{task.description}  100%" for task in tasks) + "".join(notes)
        room = min(32, max(8, width - len(words)))  # for all the bars
        for task, note in zip(tasks, notes, strict=True):
            line = one_line(task.description, self.look.text)
            if task.total:
                share = min(1, task.done / task.total)
                line = Text.assemble(
                    line, " ", bar(share, room // len(tasks), self.look), f" {share:.0%}{note}"
                )
            yield line

    def _figures(self) -> Iterator[Text | str | None]:
        session, look = self._session, self.look
        yield _speed(session, 19, look)
        yield (context := _context(session, 16, look)) and Text.assemble("context ", context)
        if (seconds := session.meter.first_token_s) is not None:
            yield f"first {seconds:.2f} s"
        for name, count in (
            ("VRAM", session.readings.vram_bytes),
            ("RAM", session.readings.ram_bytes),
        ):
            yield f"{name} {show_memory(count)}" if count else None
        yield (reused := _reused(session)) and f"reused {reused}"
        yield (drafts := _drafts(session)) and f"drafts {drafts}"


def _downloaded(task: Task) -> str:
    if task.description != DOWNLOADING:
        return ""
    note = f" · {show_file_size(task.done)} of {show_file_size(task.total)}"
    elapsed_s = time.monotonic() - task.began_s
    if elapsed_s < _SETTLING_S or not 0 < task.done < task.total:
        return note
    left_s = elapsed_s * (task.total - task.done) / task.done
    unit, unit_s = ("s", 1) if left_s < 100 else ("min", 60) if left_s < 6000 else ("h", 3600)
    return f"{note}, {left_s / unit_s:.0f} {unit} left"


def _speed(session: Session, width: int, look: Look) -> Text | None:
    if not (speed := session.meter.decode_tps):
        return None
    figure = f"{speed:.{speed < 100:d}f} tok/s "
    return Text.assemble(
        figure, (sparkline(session.meter.speeds, width - len(figure)), look.primary)
    )


def _reused(session: Session) -> str | None:
    reused, whole = session.meter.reused_tokens, session.meter.prompt_tokens
    return f"{reused:,} of {whole:,}" if reused is not None and whole else None


def _drafts(session: Session) -> str | None:
    accepted, drafted = session.meter.accepted_tokens, session.meter.drafted_tokens
    return f"{accepted / drafted:.0%} of {drafted:,} kept" if drafted else None


def _context(session: Session, width: int, look: Look) -> Text | None:
    used, context = session.meter.context_tokens, session.context
    if used is None and session.chat.messages:
        return None
    if not context:
        return Text(f"{used:,} tokens") if used else None
    figure, share = f"{short_count(used or 0)}/{short_count(context)} ", (used or 0) / context
    color = look.error if share >= _NEARLY_FULL else None
    return Text.assemble(figure, bar(share, width - len(figure), look, color))
