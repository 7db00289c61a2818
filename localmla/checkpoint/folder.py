"""Finds each entry among the tensors of a folder in Hugging Face's layout."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.modules import Modules
from localmla.checkpoint.ngram_shards import TableShard, claim_shards
from localmla.checkpoint.packings import fp4
from localmla.checkpoint.packings.found import Found
from localmla.checkpoint.packings.table import Table
from localmla.checkpoint.quantization import Quantization
from localmla.checkpoint.shards import Stored
from localmla.checkpoint.stacks import Stacks

# Rotary tables, and the scales that other engines round activations and the cache with.
_UNUSED = re.compile(
    r".*(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)"
    r"|\.(input|output|q|k|v|kv)_(scale|global_scale|zero_point)|[._]activation_scale"
    r"|_proj_input_(global_)?scale|\.k_proj\.k_bias|\.v_proj\.v_bias)"
)
_RENAMED = {
    ".index_kpool_compress_gate": ".wgate.weight",  # GLM-5.3's, a matrix with no module
    ".attn.norm.weight": ".attn.kv_norm.weight",  # DeepSeek-V4's, as transformers saves it
    ".experts.w13_weight": ".experts.gate_up_proj",  # these two are Inkling's
    ".experts.w2_weight": ".experts.down_proj",
}


class Folder:
    def __init__(
        self,
        path: Path,
        tensors: dict[str, Stored],
        inventory: Inventory,
        quantization: Quantization,
    ) -> None:
        self.inventory = inventory
        self.quantization = quantization
        renamed = {on_disk(name, inventory): stored for name, stored in tensors.items()}
        self.table = Table(renamed, path)
        self.modules = Modules(self.table, quantization)
        self.stacks = Stacks(self.modules, inventory)
        self.table_shards: list[TableShard] = []  # of the n-gram table, once `find_all` has run

    def find_all(self) -> dict[Entry, Found]:
        inventory, layers = self.inventory, len(self.inventory.architecture.layers)
        # The config's count of MTP layers is often wrong; their tensors are not.
        last, most = layers, layers + 1 if inventory.architecture.mtp_apart else math.inf
        last += bool(joined := dict(self.stacks.mtp_projection()))
        while last < most and self._has_mtp_layer(last):
            last += 1
        found = {entry: self._find_outer(entry) for entry in inventory.outer()} | joined
        found.update(self.stacks.message_queries())
        for entry, matrix, shard in claim_shards(self.table, inventory):
            found[entry] = matrix
            self.table_shards.append(shard)
        each = _at_once if self.quantization.reordered else map
        for layer in range(last):
            found.update(self.stacks.experts(layer))
            found.update(self.stacks.expert_biases(layer))
            found.update(self.stacks.hash_table(layer))
            entries = list(inventory.layer(layer))
            if layer >= layers:
                entries += (e for e in inventory.mtp_tables(layer) if self.modules.has(e.name))
            entries = [entry for entry in entries if entry not in found]
            found.update(zip(entries, each(self.modules.find, entries), strict=True))
        self.table.refuse_surplus(self._surplus())
        return _kept_beside_fp4(found)

    def _has_mtp_layer(self, layer: int) -> bool:
        return self.modules.has(self.inventory.mtp_parts(layer)["eh_proj"].name)

    def _find_outer(self, entry: Entry) -> Found:
        """Without the rows that only pad the vocabulary."""
        padded = self.inventory.architecture.padded_vocabulary
        stored = self.table.get(f"{entry.name}.weight")
        if not (padded and stored and stored.shape[:1] == (padded,)):
            return self.modules.find(entry)
        whole = self.modules.find(entry._replace(shape=(padded, *entry.shape[1:])))
        return whole._replace(read=lambda: whole.read()[: entry.shape[0]])

    def _surplus(self) -> Iterator[str]:
        tied = self.inventory.architecture.tied_head
        biases = [name for name in self.table if name.endswith(".bias")]
        nonzero = _at_once(lambda name: self.table[name].read(...).any(), biases)
        yield from itertools.compress(biases, nonzero)
        for name in self.table.keys() - biases:
            if not (_UNUSED.fullmatch(name) or (tied and name.startswith("lm_head."))):
                yield name


def _kept_beside_fp4(found: dict[Entry, Found]) -> dict[Entry, Found]:
    """A model with fp4 is as small as its maker meant it to be, so its block fp8 stays too."""
    if not any(each.format.element in fp4.GROUPS for each in found.values()):
        return found
    return {e: f._replace(kept=True) if f.format.quantized else f for e, f in found.items()}


def _at_once(read: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    """Maps on threads: there may be thousands of small reads, each a request to the hub."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(read, items))


def on_disk(name: str, inventory: Inventory) -> str:
    """A tensor's name in the inventory, given its name on disk or in transformers' memory."""
    names = inventory.architecture.names
    for published, usual in _RENAMED.items():
        name = name.replace(published, usual)
    name = re.sub(r"^backbone\.", "model.", name).replace(".mlp.", f".{names.block}.")
    return name.replace(".router.weight", f".{names.router}.weight")
