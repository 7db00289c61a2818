"""Layers down, experts across. Brightness is recent use, and hue is where an expert lives."""

import functools
from typing import TYPE_CHECKING

import numpy as np
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from textual.color import Color
from textual.strip import Strip

from localmla.sizes import ceil_div
from localmla.tui.drawing.look import PLAIN, Look

if TYPE_CHECKING:
    from localmla.engine.offload.report import ExpertReport

_FADE = 0.5  # what a reading leaves of the ones before it
_LEVELS, _MIXES = 7, 2  # the highest of each
_RAM_GLYPHS, _VRAM_GLYPHS = "..::++##", "░░▒▒▓▓██"

_Cell = tuple[int, int]  # its level, and how much of it is in VRAM


class Heat:
    """Of one loaded model."""

    def __init__(self, report: "ExpertReport") -> None:
        self._uses, self._hits = report.uses, report.hits
        self._recent_hits = 0.0
        self.recent = np.zeros(report.uses.shape)
        self.in_vram = report.in_vram

    def add(self, report: "ExpertReport") -> None:
        """While nothing runs, the last picture stays."""
        if (fresh := report.uses - self._uses).any():
            self.recent = self.recent * _FADE + fresh
            self._recent_hits = self._recent_hits * _FADE + report.hits - self._hits
        self._uses, self._hits, self.in_vram = report.uses, report.hits, report.in_vram

    @property
    def hit_rate(self) -> float | None:
        picks = self.recent.sum()
        return min(1.0, float(self._recent_hits / picks)) if picks else None


def _cell_size(shape: tuple[int, ...], width: int, height: int, look: Look) -> tuple[int, int]:
    """How many layers and experts share a cell. In colour, a character is two cells."""
    rows = max(1, height) * (1 if look is PLAIN else 2)
    return ceil_div(shape[0], rows), ceil_div(shape[1], max(1, width))


def draw_map(heat: Heat, width: int, height: int, look: Look) -> list[Strip]:
    size = _cell_size(heat.recent.shape, width, height, look)
    use = _pooled(heat.recent, size)
    use -= use.min() * (size != (1, 1))  # means are much alike
    levels = np.ceil(use / (use.max() or 1) * _LEVELS).astype(int)
    mixes = np.rint(_pooled(heat.in_vram.astype(float), size) * _MIXES).astype(int)
    stretch = max(1, width // use.shape[1])
    rows = [
        list(zip(*row, strict=True)) for row in zip(levels.tolist(), mixes.tolist(), strict=True)
    ]
    if look is PLAIN:
        glyphs = ([(_VRAM_GLYPHS if mix else _RAM_GLYPHS)[n] for n, mix in row] for row in rows)
        return [Strip([Segment("".join(each * stretch for each in row))]) for row in glyphs]
    rows += [[(-1, 0)] * use.shape[1]] * (len(rows) % 2)
    return [
        Strip(
            Segment("▀" * stretch, _style(*pair, look)) for pair in zip(upper, lower, strict=True)
        )
        for upper, lower in zip(rows[::2], rows[1::2], strict=True)
    ]


def draw_legend(heat: Heat, look: Look) -> Text:
    vram, ram = (_VRAM_GLYPHS[-1], _RAM_GLYPHS[-1]) if look is PLAIN else "■■"
    if not heat.in_vram.any():
        return Text.assemble((ram, look.ram), " all in RAM", style=look.muted)
    hits = "" if heat.hit_rate is None else f"  {heat.hit_rate:.0%} hits"
    share = f" VRAM {heat.in_vram.mean():.0%}  "
    return Text.assemble((vram, look.vram), share, (ram, look.ram), " RAM", hits, style=look.muted)


def _pooled(values: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The mean of each cell. The last of a row or column may be short."""
    for axis, step in enumerate(size):
        starts = np.arange(0, values.shape[axis], step)
        counts = np.diff(starts, append=values.shape[axis])
        values = np.add.reduceat(values, starts, axis) / np.expand_dims(counts, 1 - axis)
    return values


@functools.cache
def _style(upper: _Cell, lower: _Cell, look: Look) -> Style:
    def color(level: int, mix: int) -> str:
        hue = Color.parse(look.ram).blend(Color.parse(look.vram), mix / _MIXES)
        strength = 0.12 + 0.88 * level / _LEVELS if level >= 0 else 0
        return Color.parse(look.background).blend(hue, strength).hex6

    return Style(color=color(*upper), bgcolor=color(*lower))
