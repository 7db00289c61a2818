"""Which format each tensor gets."""

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.formats import Format
from localmla.checkpoint.inventory import Entry, Inventory

RECIPE = "int4"
_BFLOAT16 = Format("bfloat16")


def recipe_format(architecture: Architecture, entry: Entry, original: Format = _BFLOAT16) -> Format:
    """Routed experts hold most of the bytes and matter least each, so they alone get 4 bits."""
    columns = entry.shape[-1]
    if entry.role in ("vector", "router") or original.quantized or columns % 32:
        return original
    # A token reads one row of it, and other engines cannot open it packed.
    if entry.role == "embedding" and not architecture.tied_head:
        return original
    if entry.role == ("expert" if any(architecture.sparse) else "mlp"):
        return Format("int4", 32)
    return Format("int8", 32 if columns % 64 else 64)


def installed_bytes(architecture: Architecture, prediction_layers: int = 0) -> int:
    """From the config alone, and so for a bf16 original."""
    inventory = Inventory(architecture)
    entries = list(inventory)
    for extra in range(prediction_layers):
        entries += inventory.layer(architecture.layers + extra)
    return sum(recipe_format(architecture, entry).stored_bytes(*entry.shape) for entry in entries)
