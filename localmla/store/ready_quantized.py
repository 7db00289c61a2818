"""The formats that a source which is quantized already would be installed in, from its headers."""

from collections.abc import Callable

from localmla.checkpoint.inventory import Entry
from localmla.checkpoint.multimodal import text_config
from localmla.checkpoint.quantization import PACKING_FILES, read_quantization
from localmla.checkpoint.settings import Settings
from localmla.checkpoint.shards import Stored
from localmla.formats.format import FP8, Format
from localmla.quant.recipe import Recipe
from localmla.store.origin import Origin


def kept_formats(
    model: Origin, config: Settings, recipe: Recipe, headers: Callable[[], dict[str, Stored]]
) -> dict[Entry, Format] | None:
    """None if the recipe alone gives the formats. Then `headers` is not called."""
    packing_files = [model.fetch(name) for name in PACKING_FILES if name in model.present]
    if recipe.scheme or not (packing_files or "quantization_config" in text_config(config)):
        return None
    method, schemes, *_ = read_quantization(model.folder, text_config(config))
    if method == "fp8" and schemes[0].group == FP8.group:
        return None  # an original, as DeepSeek's are
    if not any(name.endswith(".safetensors") for name in model.present):
        return None
    from localmla.checkpoint.reader import Checkpoint
    from localmla.quant.targets import choose_targets

    tensors = {name: _unread(name, stored) for name, stored in headers().items()}
    targets = choose_targets(Checkpoint(model.folder, tensors), recipe)
    return {entry: f for entry, f in targets.formats.items() if entry not in targets.repeats}


def _unread(name: str, stored: Stored) -> Stored:
    """Opening looks at surplus biases and at column orders, which hardly change a size."""
    import torch

    if not name.endswith((".bias", "g_idx")):
        return stored
    blank = -1 if name.endswith("g_idx") else 0  # no order, and no bias
    return stored._replace(read=lambda _: torch.full(stored.shape, blank))
