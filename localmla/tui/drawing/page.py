"""A message as a list of small parts, each of which is drawn only when it comes into view."""

import functools
from dataclasses import dataclass

from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.strip import Strip

from localmla.tui.chats.chat import Message
from localmla.tui.drawing.blocks import LONGEST_BLOCK, Block, Code, Prose, Splitter
from localmla.tui.drawing.lines import Line, indented, lines_of, link, literal, one_line
from localmla.tui.drawing.look import Look
from localmla.tui.drawing.markdown import draw_code, draw_prose
from localmla.tui.drawing.tokens import Run, Runs, draw_run

_ENDINGS = {
    None: "Cut short: its window was closed, or is still writing",
    "length": "Cut at the reply length",
    "context": "Cut short: the context is full",
    "looped": "Cut short: it kept repeating itself",
    "stopped": "Stopped",
    "error": "Cut short by an error",
}


@dataclass(frozen=True, slots=True)
class Heading:
    model: str  # none for the user
    branch: tuple[int, int]  # which, of how many
    is_unfinished: bool = False  # whether there is likely more to say


@dataclass(frozen=True, slots=True)
class Note:
    text: str
    warns: bool = False
    action: str = ""  # a note that can be clicked keeps to one line


@dataclass(frozen=True, slots=True)
class Typed:
    text: str


@dataclass(frozen=True, slots=True)
class Thought:
    block: Block


Part = Heading | Note | Typed | Thought | Run | Block
GAP = Typed("")


class Page:
    def __init__(self, message: Message) -> None:
        self.message = message
        self.branch = (1, 1)
        self.notes: list[Part] = []  # above it
        self.is_open = False  # the fold that holds its reasoning
        self.is_live = False
        self.cursor: int | None = None  # on a token
        self._content, self._reasoning, self._runs = Splitter(), Splitter(), Runs()

    def parts(self, as_tokens: bool) -> list[Part]:
        message = self.message
        if message.role == "user":
            files = [
                Note(f"+ {name} · {counted(content.count(chr(10)) + 1, 'line')}")
                for name, content in message.attachments
            ]
            return [*self.notes, Heading("", self.branch), *files, *self._typed, GAP]
        is_cut = message.ending in _ENDINGS
        is_unfinished = bool(message.content) and (is_cut or message.is_edited) and not self.is_live
        heading = Heading(message.model or "Reply", self.branch, is_unfinished)
        parts: list[Part] = [*self.notes, heading]
        if as_tokens and message.scores:
            parts += self._runs.of(message.scores, self.cursor)
        else:
            parts += [*self._fold(), *_caught_up(self._content, message.content).blocks()]
        if self.is_live:
            return [*parts, Note("…"), GAP] if parts[-1] is heading else [*parts, GAP]
        if message.is_edited:
            parts.append(Note("Edited by you"))
        if is_cut:
            parts.append(Note(_ENDINGS[message.ending], warns=True))
        return [*parts, GAP]

    def code(self, number: int) -> str | None:
        return _caught_up(self._content, self.message.content).code(number)

    @functools.cached_property
    def _typed(self) -> list[Part]:
        """A long paste is cut at the ends of lines."""
        text, start = self.message.content, 0
        parts: list[Part] = []
        while start < len(text):
            limit = start + LONGEST_BLOCK
            end = limit if limit >= len(text) else text.rfind("\n", start, limit) + 1 or limit
            parts.append(Typed(text[start:end].removesuffix("\n")))
            start = end
        return parts

    def _fold(self) -> list[Part]:
        """It never opens or shuts by itself, which would move the text under a reader's eyes."""
        reasoning = self.message.reasoning
        if not reasoning or reasoning.isspace():
            return []
        thinking = self.is_live and not self.message.content
        title = "Thinking…" if thinking else "Reasoning"
        if not self.is_open:
            glimpse = " ".join(reasoning[-200:].split()[-6:]) if thinking else ""
            return [Note(f"▸ {title} {glimpse}", action="fold")]
        blocks = _caught_up(self._reasoning, reasoning).blocks()
        return [Note(f"▾ {title}", action="fold"), *map(Thought, blocks), GAP]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _caught_up(splitter: Splitter, text: str) -> Splitter:
    splitter.add(text[splitter.length :])
    return splitter


def draw(part: Part, width: int, look: Look) -> list[Strip]:
    return [Strip(line) for line in _lines(part, width, look) or [[]]]


def _lines(part: Part, width: int, look: Look) -> list[Line]:
    match part:
        case Heading():
            return lines_of(_heading(part, look), width)
        case Note(action=""):
            return lines_of(literal(part.text, look.ram if part.warns else look.muted), width)
        case Note():
            return lines_of(link(one_line(part.text).plain, look.muted, part.action), width)[:1]
        case Typed():
            return lines_of(literal(part.text), width)
        case Thought():
            muted = Style(color=look.muted)
            lines = _lines(part.block, width - 2, look)
            faded = ([Segment(each.text, muted) for each in line] for line in lines)
            return indented(faded, Segment("│ ", muted))
        case Run():
            return draw_run(part, width, look)
        case Prose():
            return [[]] * part.gap + draw_prose(part, width, look)
        case Code():
            return [[]] * part.gap + draw_code(part, width, look)


def _heading(part: Heading, look: Look) -> Text:
    text = one_line(part.model or "You", f"bold {look.vram if part.model else look.primary}")
    plain = f"not bold {look.muted}"
    which, count = part.branch
    if count > 1:
        text.append(" ").append(link(" ◂ ", plain, "branch", -1))
        text.append(f"{which}/{count}", plain).append(link(" ▸ ", plain, "branch", 1))
    of_reply = ["regenerate"] * bool(part.model) + ["continue"] * part.is_unfinished
    for action in ("copy", *of_reply, "edit", "delete"):
        text.append("  ").append(link(action, plain, action))
    return text
