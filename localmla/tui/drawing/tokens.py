"""A reply as the tokens that were drawn, coloured by how likely each one was."""

import codecs
import math
from dataclasses import dataclass, replace

from rich.cells import cell_len, chop_cells
from rich.segment import Segment
from rich.style import Style
from rich.text import Text

from localmla.chat.updates import Score
from localmla.tui.chats.scores import ScoreLog
from localmla.tui.drawing.lines import Line, literal
from localmla.tui.drawing.look import Look
from localmla.tui.terminal import printable

_BOUNDS = (0.9, 0.6, 0.3, 0.1)  # between a look's `doubts`
_LONG_RUN = 120  # tokens, after which a run ends with its sentence, and at twice that anyhow


@dataclass(frozen=True, slots=True)
class Run:
    first: int
    tokens: tuple[tuple[str, int], ...]  # text, and level of doubt
    cursor: int | None = None

    def holds(self, index: int) -> bool:
        return 0 <= index - self.first < len(self.tokens)


class Runs:
    """Like the blocks of Markdown, all but the last are final."""

    def __init__(self) -> None:
        self._closed: list[Run] = []
        self._open: list[tuple[str, int]] = []
        self._count = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, scores: ScoreLog, cursor: int | None) -> list[Run]:
        while self._count < len(scores):
            score = scores[self._count]
            text = self._decoder.decode(score.data)
            self._open.append((text, sum(chance(score) < bound for bound in _BOUNDS)))
            self._count += 1
            ends = ("\n", ".") if len(self._open) > _LONG_RUN else "\n"
            if text.endswith(ends) or len(self._open) == 2 * _LONG_RUN:
                self._closed.append(self._last())
                self._open = []
        runs = [*self._closed, self._last()] if self._open else self._closed
        if cursor is None:
            return runs
        return [replace(run, cursor=cursor) if run.holds(cursor) else run for run in runs]

    def _last(self) -> Run:
        return Run(self._count - len(self._open), tuple(self._open))


def chance(score: Score) -> float:
    return math.exp(min(0.0, score.logprob or 0.0))


def lay_out(run: Run, width: int) -> list[list[tuple[int, str]]]:
    """Lines of tokens, each with its number. They break before a space where they can."""
    lines: list[list[tuple[int, str]]] = [[]]
    used = 0
    for index, (token, _) in enumerate(run.tokens, run.first):
        text = printable(token).expandtabs(4)
        for n, part in enumerate(
            (text.replace("\n", "↵\n") if index == run.cursor else text).split("\n")
        ):
            if n:
                lines.append([])
                used = 0
            for piece in [part] if cell_len(part) <= width else chop_cells(part, width):
                lines[-1].append((index, piece))
                if (used := used + cell_len(piece)) > width:
                    lines.append(_last_word(lines[-1], width))
                    used = sum(cell_len(each) for _, each in lines[-1])
    return lines[:-1] if run.tokens[-1][0].endswith("\n") else lines


def _last_word(line: list[tuple[int, str]], width: int) -> list[tuple[int, str]]:
    """Takes it off the line, or only its last token if it is too long."""
    start = max((n for n, (_, text) in enumerate(line) if text.startswith(" ")), default=0)
    if not start or sum(cell_len(text) for _, text in line[start:]) > width:
        start = len(line) - 1
    [(index, first), *rest], line[start:] = line[start:], []
    return [(index, first.removeprefix(" ")), *rest]


def draw_run(run: Run, width: int, look: Look) -> list[Line]:
    def style(index: int) -> Style:
        level = run.tokens[index - run.first][1]
        return Style.parse("reverse" if index == run.cursor else look.doubts[level])

    return [[Segment(text, style(index)) for index, text in line] for line in lay_out(run, width)]


def legend(look: Look) -> Text:
    labels = [*(f" {bound:.0%}+ " for bound in _BOUNDS), " less "]
    return Text.assemble("Chance", *zip(labels, look.doubts, strict=True))


def alternatives(score: Score, look: Look) -> Text:
    """The token that was drawn is among them, even if it was not one of the best."""
    options = [*score.top] if any(o.data == score.data for o in score.top) else [*score.top, score]
    text = Text()
    for option in options:
        drawn = option.data == score.data
        share = f"{chance(option):.{0 if chance(option) >= 0.1 else 1}%}"
        text.append(literal(repr(option.text), Style(bold=drawn, underline=drawn)))
        text.append(f" {share}  ", look.muted)
    return text
