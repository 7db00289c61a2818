"""How stored matrices lie in memory. The plan counts, and the loader fills, these same layouts.

Matrices that read one input are stacked into one, so that a single product serves them. That needs
one format. Those that differ stay separate matrices, and keep their formats.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from localmla.checkpoint.inventory import Entry, MlpEntries
from localmla.formats.format import Format, Layout

FormatOf = Callable[[Entry], Format]


def joined(entries: Sequence[Entry], format_of: FormatOf) -> tuple[Layout, ...]:
    """The entries' rows from top to bottom, with a layout for each run that can be stacked."""

    def stack_key(entry: Entry) -> Format | Entry:
        format = format_of(entry)
        return entry if format.order_differs else format

    return tuple(_stacked(list(run), format_of) for _, run in itertools.groupby(entries, stack_key))


def _stacked(entries: Sequence[Entry], format_of: FormatOf) -> Layout:
    """Bands shrink until each entry starts on the first row of one."""
    format, heights = format_of(entries[0]), [entry.shape[0] for entry in entries]
    band = math.gcd(format.band, *heights[:-1])
    return Layout(sum(heights), entries[0].shape[1], format._replace(band=band))


def presorted(entry: Entry, format_of: FormatOf) -> Layout:
    """A matrix with no column order, because the rows that make its input are put in that order."""
    return Layout(entry.shape[0], entry.shape[1], format_of(entry)._replace(ordered=False))


class MlpLayout(NamedTuple):
    """An MLP as one run of bytes: the gate if it has one, the up and the down matrix."""

    gate_up: tuple[Layout, ...]  # the two stacked, or one layout for each
    down: Layout

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where each of `gate_up` starts, then `down`, and then where the MLP ends."""
        return 0, *itertools.accumulate(layout.nbytes for layout in (*self.gate_up, self.down))


@dataclass(frozen=True)
class MlpLayouts:
    """Those of some MLPs of one shape, such as a layer's experts. Nearly always there is one."""

    distinct: tuple[MlpLayout, ...]
    numbers: tuple[int, ...]  # each MLP's place in `distinct`

    def __getitem__(self, mlp: int) -> MlpLayout:
        return self.distinct[self.numbers[mlp]]

    @cached_property
    def slot_bytes(self) -> int:
        """The bytes that hold any one of the MLPs."""
        return max(layout.offsets[-1] for layout in self.distinct)

    @cached_property
    def input_formats(self) -> tuple[Format, ...]:
        """The distinct formats of the matrices that read the MLPs' input."""
        return tuple({part.format: None for layout in self.distinct for part in layout.gate_up})

    @cached_property
    def quantized(self) -> bool:
        """Whether every matrix is."""
        downs = (layout.down.format for layout in self.distinct)
        return all(format.quantized for format in (*self.input_formats, *downs))


def mlp_layouts(every: Sequence[MlpEntries], format_of: FormatOf) -> MlpLayouts:
    formats = [tuple(map(format_of, entries)) for entries in every]
    examples = dict(zip(formats, every, strict=True))
    layout_of = {
        key: MlpLayout(joined(entries.gate_up, format_of), presorted(entries.down, format_of))
        for key, entries in examples.items()
    }
    distinct = sorted(set(layout_of.values()))
    number_of = {key: distinct.index(layout) for key, layout in layout_of.items()}
    return MlpLayouts(tuple(distinct), tuple(number_of[key] for key in formats))
