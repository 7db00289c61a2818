"""The format that each tensor of a checkpoint is written in."""

import collections
import math
from typing import NamedTuple

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.packings.fp8 import MXFP8
from localmla.checkpoint.reader import Checkpoint
from localmla.formats.format import WHOLE_ROW, Format
from localmla.quant.recipe import Recipe
from localmla.quant.summary import describe


class Targets(NamedTuple):
    formats: dict[Entry, Format]
    # An MTP layer's embedding and head, each with the main one. A mere copy of it is dropped.
    repeats: dict[Entry, Entry]
    kept_values: bool  # whether the source's own rounding stands in for the recipe's
    scheme: str  # the name of the result
    notices: list[str]


def choose_targets(checkpoint: Checkpoint, recipe: Recipe) -> Targets:
    architecture, inventory = checkpoint.architecture, checkpoint.inventory
    entries, repeats = list(inventory), {}
    for layer in checkpoint.mtp_layers:
        entries += inventory.layer(layer)
        tables = inventory.mtp_tables(layer).items()
        repeats.update({table: main for table, main in tables if table in checkpoint})
    formats, kept = {}, False
    rounded_again: collections.Counter[str] = collections.Counter()
    for entry in (*entries, *repeats):
        original = checkpoint.format(entry)
        formats[entry] = wanted = recipe.format(architecture, entry, original)
        if original._replace(scale=wanted.scale) == wanted:
            formats[entry] = original
        elif checkpoint.keeps_values(entry) and not recipe.insists_on(architecture, entry):
            formats[entry], kept = original, True
        elif original.quantized:
            rounded_again[describe(original)] += 1
    notices = [
        f"{count} matrices are stored as {shown}. They are quantized again, which adds to their "
        "error."
        for shown, count in rounded_again.items()
    ]
    scheme = _main_scheme(formats) if kept and not recipe.title else recipe.name
    return Targets(formats, repeats, kept, scheme, [*checkpoint.notices, *notices])


def _main_scheme(formats: dict[Entry, Format]) -> str:
    weights: collections.Counter[Format] = collections.Counter()
    for entry, format in formats.items():
        weights[format] += math.prod(entry.shape) * format.quantized
    [(format, _)] = weights.most_common(1)
    if format == MXFP8:
        return "mxfp8"
    return "w8a8" if (format.element, format.group) == ("int8", WHOLE_ROW) else format.element
