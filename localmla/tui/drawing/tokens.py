"""A reply as the tokens that were drawn, coloured by how likely each one was."""

import codecs
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.style import Style
from rich.text import Text

from localmla.chat.ask import Score
from localmla.tui.drawing.lines import Line, lines_of, link, literal
from localmla.tui.drawing.look import Look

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

    def of(self, scores: Sequence[Score], cursor: int | None) -> list[Run]:
        for score in scores[self._count :]:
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


def draw_run(run: Run, width: int, look: Look) -> list[Line]:
    text = Text()
    for index, (piece, level) in enumerate(run.tokens, run.first):
        style = look.doubts[level]
        if index == run.cursor:
            piece, style = piece.replace("\n", "↵\n"), "reverse"
        text.append(link(piece, style, "pick_token", index))
    text.remove_suffix("\n")
    return lines_of(text, width)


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
        text.append(f"\N{NO-BREAK SPACE}{share}  ", look.muted)
    return text
