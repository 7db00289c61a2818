"""What the planner needs of a GGUF model. The header is enough, so the file may be far away."""

from localmla.checkpoint.architecture import Architecture
from localmla.checkpoint.config import parse_architecture
from localmla.checkpoint.gguf.config import gguf_config
from localmla.checkpoint.gguf.header import Header
from localmla.checkpoint.gguf.places import as_stored, find_places
from localmla.checkpoint.inventory import Inventory
from localmla.checkpoint.layouts import FormatOf
from localmla.checkpoint.settings import Settings


def gguf_shape(header: Header, base: Settings | None = None) -> tuple[Architecture, FormatOf, bool]:
    """Its architecture, each matrix's format, and whether it has an MTP layer.

    `base` is a config in place of the metadata.
    """
    architecture = as_stored(parse_architecture(base or gguf_config(header)), header)
    inventory = Inventory(architecture)
    places = find_places(header, inventory, base is not None)
    has_mtp = inventory.norms(len(architecture.layers))[0] in places
    return architecture, lambda entry: places[entry].format(entry), has_mtp
