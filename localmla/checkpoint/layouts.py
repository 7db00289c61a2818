"""How stored matrices lie in memory. The plan counts, and the loader fills, these same layouts."""

import math
from collections.abc import Callable, Sequence

from localmla.checkpoint.inventory import Entry, MlpEntries
from localmla.formats.format import Format, Layout

FormatOf = Callable[[Entry], Format]


def joined(entries: Sequence[Entry], format_of: FormatOf) -> Layout:
    """Their rows, one below the other. Bands shrink until each entry starts with one."""
    format, heights = format_of(entries[0]), [entry.shape[0] for entry in entries]
    band = math.gcd(format.band, *heights[:-1])
    return Layout(sum(heights), entries[0].shape[1], format._replace(band=band))


def presorted(entry: Entry, format_of: FormatOf) -> Layout:
    """A matrix with no order, because the rows that make its input are put into that order."""
    return Layout(entry.shape[0], entry.shape[1], format_of(entry)._replace(ordered=False))


def mlp_layouts(entries: MlpEntries, format_of: FormatOf) -> tuple[Layout, Layout]:
    """Gate and up, then down."""
    return joined(entries[:2], format_of), presorted(entries.down, format_of)
