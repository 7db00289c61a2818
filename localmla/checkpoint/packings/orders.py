"""Finds the matrices that read one input but store their columns in different orders."""

import dataclasses

from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.packings.found import Found


def mark_differing_orders(found: dict[Entry, Found], inventory: Inventory, layer: int) -> None:
    """A stack of matrices has one order, so the mark keeps `layouts.joined` from stacking these."""
    for entries in (inventory.mixer_inputs(layer), *(mlp.gate_up for mlp in inventory.mlps(layer))):
        ordered = [entry for entry in entries if found[entry].order]
        if len({found[entry].order for entry in ordered}) > 1:
            found.update({entry: _marked(found[entry]) for entry in ordered})


def _marked(found: Found) -> Found:
    format = found.format._replace(order_differs=True)
    return found._replace(
        format=format, read=lambda: dataclasses.replace(found.read(), format=format)
    )
