"""Where in a folder's tensors each entry of a GGUF file comes from."""

from typing import NamedTuple

import torch
from torch import Tensor

from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.mixers.delta import GatedDelta
from localmla.checkpoint.mixers.indexed_gqa import IndexedGroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.packings.ggml_delta import fused_rows, untiled_heads, untiled_rows
from localmla.quant.export.gguf.target import Target


class Origin(NamedTuple):
    entry: Entry
    rows: Tensor | None = None  # those that are taken, in their new order
    column_heads: Tensor | None = None  # the new order of the heads that its columns belong to
    transposed_heads: int = 0  # if so many heads share the rows, and each is transposed


def rearranged(source: Inventory, target: Target) -> dict[Entry, Origin]:
    """Any other entry is the source's own."""
    found = {target.inventory.head: Origin(source.head)}
    for layer in range(len(source.architecture.layers) + target.mtp_layers):
        spec, old = target.architecture.layer(layer).mixer, source.mixer(layer)
        origins = {}
        if isinstance(spec, LatentAttention) and spec.split_kv_up:
            origins = _halves(spec, old["kv_b_proj"])
        elif type(spec) is GatedDelta:
            origins = _tiled(spec, old) if spec.tiled_values else _unfused(spec, old)
        elif isinstance(spec, IndexedGroupedAttention):
            whole = old["indexer.index_qk_proj"]
            parts = torch.arange(whole.shape[0]).split(list(spec.index_heights.values()))
            origins = {n: Origin(whole, r) for n, r in zip(spec.index_heights, parts, strict=True)}
        new = target.inventory.mixer(layer)
        found |= {new[short]: origin for short, origin in origins.items()}
    return found


def _halves(spec: LatentAttention, whole: Entry) -> dict[str, Origin]:
    by_head = torch.arange(whole.shape[0]).view(spec.heads, -1)
    keys, values = by_head[:, : spec.nope_width].flatten(), by_head[:, spec.nope_width :].flatten()
    return {
        "k_b_proj": Origin(whole, keys, transposed_heads=spec.heads),
        "v_b_proj": Origin(whole, values),
    }


def _tiled(spec: GatedDelta, old: dict[str, Entry]) -> dict[str, Origin]:
    by_rows = {name: Origin(old[name], rows.argsort()) for name, rows in untiled_rows(spec).items()}
    heads = untiled_heads(spec).argsort()
    return by_rows | {spec.output: Origin(old[spec.output], column_heads=heads)}


def _unfused(spec: GatedDelta, old: dict[str, Entry]) -> dict[str, Origin]:
    whole, rows = old["in_proj_qkvz"], fused_rows(spec).argsort()
    return {
        "in_proj_qkv": Origin(whole, rows[: spec.channels]),
        "in_proj_z": Origin(whole, rows[spec.channels :]),
    }
