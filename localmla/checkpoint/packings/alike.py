"""Brings the matrices that one kernel multiplies to one format."""

import math
from collections.abc import Iterable
from typing import cast

from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.packings.found import Found, as_floats
from localmla.checkpoint.packings.recast import recast
from localmla.formats.format import Float, Format

_UNLIKE = "they are stored unlike the matrices that they are multiplied with"


def make_alike(found: dict[Entry, Found], inventory: Inventory, layer: int) -> None:
    """Exactly where one quantized format holds them all, and otherwise as floats."""
    mlps = [*inventory.experts(layer), *filter(None, [inventory.dense_mlp(layer)])]
    sharing_input = [inventory.mixer_inputs(layer), *(mlp[:2] for mlp in mlps)]
    at_odds = {s[0] for s in sharing_input if len({found[entry].order for entry in s}) > 1}
    for entries in inventory.alike(layer):
        formats = {found[entry].format for entry in entries}
        shared = _quantized_holder(formats) if at_odds.isdisjoint(entries) else None
        dtype = _widest(cast(Float, f.element) for f in formats if not f.quantized)
        for entry in entries:
            if shared:
                found[entry] = _recast(found[entry], shared)
            elif found[entry].format != Format(dtype):
                found[entry] = as_floats(found[entry], entry.shape[1], dtype, _UNLIKE)


def _quantized_holder(formats: set[Format]) -> Format | None:
    kinds = {"int" if format.integer else format.element for format in formats}
    if kinds not in ({"int"}, {"fp8"}, {"nf4"}):
        return None
    return Format(
        max(formats, key=lambda format: format.bits).element,
        min(format.group for format in formats),
        _widest(format.scale for format in formats),
        math.gcd(*(format.band for format in formats)),
        any(format.zeros for format in formats),
        any(format.ordered for format in formats),
    )


def _widest(dtypes: Iterable[Float]) -> Float:
    first, *others = set(dtypes) or {"bfloat16"}
    return "float32" if others else first


def _recast(found: Found, format: Format) -> Found:
    if found.format == format:
        return found
    return found._replace(format=format, read=lambda: recast(found.read(), format))
