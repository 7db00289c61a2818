"""`plan`: what would go where."""

from typing import TYPE_CHECKING, Any

from localmla.cli import common
from localmla.cli.settings import Settings
from localmla.engine.planning.budget import Budget
from localmla.errors import ResourceError
from localmla.quant.recipe_file import make_recipe
from localmla.sizes import show_memory
from localmla.store.shape import shape_of
from localmla.tui.terminal import Terminal, write_table

if TYPE_CHECKING:
    from localmla.engine.planning.footprint import Footprint
    from localmla.engine.planning.plan import Plan


def plan(
    model: common.Model,
    base: common.Base = None,
    scheme: common.Scheme = None,
    group_size: common.GroupSize = None,
    device: common.Device = None,
    vram: common.Vram = None,
    ram: common.Ram = None,
    context: common.Context = None,
    kv_cache: common.KvCache = None,
    speculate: common.Speculate = None,
    as_json: common.Json = False,
) -> None:
    """Show where a model would go. --vram and --ram may name memory that is not here."""
    from localmla.engine.cache.layout import bytes_per_token
    from localmla.engine.planning.footprint import Footprint
    from localmla.engine.planning.planner import PlanRequest, make_plan

    terminal = Terminal()
    memory = {"vram": vram, "ram": ram, "context": context, "kv_cache": kv_cache}
    options = Settings.read(terminal).options(model, device=device, speculate=speculate, **memory)
    budget, recipe = Budget.of(options), make_recipe(scheme, group_size)
    footprint = Footprint.of(*shape_of(model, recipe, terminal, base))
    architecture = footprint.architecture
    cache_type = footprint.cache_type(options.kv_cache)
    sizes = {
        "weight_bytes": footprint.weight_bytes,
        "kv_bytes_per_token": bytes_per_token(architecture.cache_specs, cache_type),
    }
    try:
        chosen = make_plan(footprint, budget, PlanRequest.of(options, footprint))
    except ResourceError as refusal:
        if as_json:
            common.print_json({"fits": False, **sizes, "problem": str(refusal)})
        raise
    document = {**_describe(chosen, footprint), **sizes}
    if as_json:
        common.print_json(document)
    else:
        write_table(("", ""), _rows(document, footprint))


def _describe(chosen: "Plan", footprint: "Footprint") -> dict[str, Any]:
    return {
        "fits": not chosen.experts_on_disk(footprint),
        "context": chosen.context,
        "cache_bytes": chosen.cache_layout(footprint.architecture).nbytes(chosen.cache_type),
        "vram_bytes": chosen.vram_bytes,
        "ram_bytes": chosen.ram_bytes,
        "gpu_layers": chosen.gpu_layers,
        "experts_in_vram": chosen.experts_in_vram(footprint),
        "experts_on_disk": chosen.experts_on_disk(footprint),
        "mtp_bytes": sum(footprint.mtp or ()) * chosen.uses_mtp,
        "estimated_decode_tps": chosen.estimated_tps(footprint),
    }


def _rows(document: dict[str, Any], footprint: "Footprint") -> list[tuple[str, str]]:
    context, in_vram, on_disk = (
        document[k] for k in ("context", "experts_in_vram", "experts_on_disk")
    )
    cache = show_memory(document["cache_bytes"])
    shares = f"{in_vram:.0%} in VRAM, {1 - in_vram - on_disk:.0%} in RAM, {on_disk:.0%} on disk"
    mtp = show_memory(document["mtp_bytes"]) if document["mtp_bytes"] else "not loaded"
    speed = float(f"{document['estimated_decode_tps']:.2g}")
    return [
        ("Fits", "yes" if document["fits"] else "no: it runs, slowly, from disk. More RAM helps"),
        ("Weights", show_memory(document["weight_bytes"])),
        ("Context", f"{context} tokens, in {cache}"),
        ("Layers on the GPU", f"{document['gpu_layers']} of {len(footprint.architecture.layers)}"),
        *([("Experts", f"{shares}, at a full context")] if footprint.experts else []),
        *([("MTP layer", mtp)] if footprint.mtp else []),
        ("VRAM", show_memory(document["vram_bytes"])),
        ("RAM", show_memory(document["ram_bytes"])),
        ("Speed", f"about {speed:g} tokens/s on a typical desktop"),
    ]
