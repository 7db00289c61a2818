"""Finds each entry among the tensors of a folder in Hugging Face's layout."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.checkpoint.packings import awq, compressed_tensors, fp4, fp8, gptq, nf4
from localmla.checkpoint.packings.found import Found, Packed, plain, settle, spans_of
from localmla.checkpoint.packings.recast import recast
from localmla.checkpoint.packings.table import Shape, Table
from localmla.checkpoint.quantization import Quantization
from localmla.checkpoint.shards import Stored
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix

# Rotary tables, and the scales that other engines round activations and the cache with.
_UNUSED = re.compile(
    r".*(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)"
    r"|\.(input|output|q|k|v|kv)_(scale|global_scale|zero_point)|[._]activation_scale"
    r"|_proj_input_(global_)?scale|\.k_proj\.k_bias|\.v_proj\.v_bias)"
)
# Names that the stacks of all experts go by: gate and up together, then down.
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear", "output_linear"))
_RENAMED = {  # Inkling's stacks
    ".experts.w13_weight": ".experts.gate_up_proj",
    ".experts.w2_weight": ".experts.down_proj",
}
_STACK_PARTS = (
    *("", "_packed", "_blocks", "_zero_point", "_g_idx"),
    *("_scale", "_scale_inv", "_scales", "_scale_2", "_global_scale", "_amax"),
)
_PACKINGS: dict[tuple[str, ...], Callable[[Table, str, Shape, Quantization], Packed]] = {
    ("weight_packed", "weight_scale"): compressed_tensors.find,
    (nf4.STATE,): nf4.find,
}
_CODES = ("weight", "weight_packed", "qweight")
BY_TURNS = slice(0, None, 2), slice(1, None, 2)  # the gate's and the up rows, in gpt-oss's stacks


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

    def find_all(self) -> dict[Entry, Found]:
        inventory, layers = self.inventory, len(self.inventory.architecture.layers)
        # The config's count of MTP layers is often wrong; their tensors are not.
        last, most = layers, layers + 1 if inventory.architecture.mtp_apart else math.inf
        while last < most and self._has(inventory.mtp_parts(last)["eh_proj"].name):
            last += 1
        found = {entry: self._find_outer(entry) for entry in inventory.outer()}
        found.update(self._message_queries())
        each = _at_once if self.quantization.reordered else map
        for layer in range(last):
            found.update(self._stacked_experts(layer))
            found.update(self._interleaved_biases(layer))
            entries = list(inventory.layer(layer))
            if layer >= layers:
                entries += (e for e in inventory.mtp_tables(layer) if self._has(e.name))
            entries = [entry for entry in entries if entry not in found]
            found.update(zip(entries, each(self._find, entries), strict=True))
        self.table.refuse_surplus(self._surplus())
        return _kept_beside_fp4(found)

    def _has(self, name: str, marks: tuple[str, ...] = _CODES) -> bool:
        return any(f"{name}.{mark}" in self.table for mark in marks)

    def _find(self, entry: Entry) -> Found:
        if entry.role == "vector":
            return plain(self.table.claim(entry.name, entry.shape))
        if fp4.holds(self.table, entry.name):
            return fp4.claim(self.table, entry.name, entry.shape).found(entry)
        if packed := self._packed(entry.name, entry.shape):
            return settle(entry, packed)
        return plain(self.table.claim(f"{entry.name}.weight", entry.shape))

    def _find_outer(self, entry: Entry) -> Found:
        """Without the rows that only pad the vocabulary."""
        padded, stored = (
            self.inventory.architecture.padded_vocabulary,
            self.table.get(f"{entry.name}.weight"),
        )
        if not (padded and stored and stored.shape[:1] == (padded,)):
            return self._find(entry)
        whole = self._find(entry._replace(shape=(padded, *entry.shape[1:])))
        return whole._replace(read=lambda: whole.read()[: entry.shape[0]])

    def _message_queries(self) -> Iterator[tuple[Entry, Found]]:
        """As published, two tensors hold all layers': one q's and the MLP's, one k's and v's."""
        summed = map(self.inventory.summing, range(len(self.inventory.architecture.layers)))
        entries = [each["message_queries"] for each in summed if "message_queries" in each]
        if not entries or entries[0].name in self.table:
            return
        shape = 2 * len(entries), entries[0].shape[1]
        outer, inner = (
            self.table.claim(f"model.middle_cycle_cross_pass_{name}", shape)
            for name in ("queries", "kv_queries")
        )

        def read(number: int) -> Matrix:
            q_mlp, k_v = (part.read(...)[2 * number :][:2].float() for part in (outer, inner))
            return Matrix.plain(torch.cat((q_mlp[:1], k_v, q_mlp[1:])))

        for number, entry in enumerate(entries):
            yield (
                entry,
                Found(Format("float32"), functools.partial(read, number), spans_of(outer, inner)),
            )

    def _packed(self, name: str, shape: Shape) -> Packed | None:
        """Goes by the matrix's tensors, not by the config: a model may leave some as floats."""
        if fp8.holds(self.table, name, self.quantization):
            return fp8.find(self.table, name, shape, self.quantization)
        for marks, find in _PACKINGS.items():
            if self._has(name, marks):
                return find(self.table, name, shape, self.quantization)
        if not self._has(name, ("qweight",)):
            return None
        if self.quantization.method not in ("awq", "gptq"):
            raise self.table.mismatch(f"{name} is packed, but no config says by AWQ or by GPTQ")
        find = awq.find if self.quantization.method == "awq" else gptq.find
        return find(self.table, name, shape, self.quantization)

    def _stacked_experts(self, layer: int) -> Iterator[tuple[Entry, Found]]:
        block, experts = self.inventory.block(layer), self.inventory.experts(layer)
        for gate_up, down in _STACKS if experts else ():
            if self._unstack(f"{block}.{gate_up}", len(experts)):
                if not self._unstack(f"{block}.{down}", len(experts)):
                    raise self.table.mismatch(f"the tensor {block}.{down} is missing")
                for number, expert in enumerate(experts):
                    yield from self._halves(f"{block}.{gate_up}.{number}", expert)
                    in_stack = expert.down._replace(name=f"{block}.{down}.{number}")
                    yield expert.down, self._find(in_stack)

    def _unstack(self, stack: str, count: int) -> bool:
        """Files each expert's share of a stack's tensors as the module `STACK.NUMBER`."""
        weight = stack if stack.endswith("_proj") else f"{stack}.weight"
        parts = [part for part in _STACK_PARTS if weight + part in self.table]
        self.table.pop(f"{weight}_shape", None)
        transposed = self.inventory.architecture.names.transposed and "_blocks" not in parts
        if transposed and any(parts):
            raise self.table.mismatch(f"{stack} is quantized, but not in MXFP4's blocks")
        if denominator := self.table.pop(f"{weight}_{fp4.DENOMINATOR}", None):
            self.table.update(
                {f"{stack}.{n}.weight_{fp4.DENOMINATOR}": denominator for n in range(count)}
            )
        for part in parts:
            shape, dtype = self.table[weight + part][:2]
            stored = self.table.claim(weight + part, (count, *shape[1:]), (dtype,))
            for number in range(count):
                share = _expert_of(stored, number)
                self.table[f"{stack}.{number}.weight{part}"] = (
                    _transposed(share) if transposed else share
                )
        return bool(parts)

    def _interleaved_biases(self, layer: int) -> Iterator[tuple[Entry, Found]]:
        name, biases = (
            f"{self.inventory.block(layer)}.experts.gate_up_proj_bias",
            self.inventory.expert_biases(layer),
        )
        if biases and biases[0].name not in self.table:
            experts, width = biases[0].shape
            both = _transposed(self.table.claim(name, (experts, 2 * width)))
            for entry, rows in zip(biases[:2], BY_TURNS, strict=True):
                yield entry, plain(_transposed(_stored_rows(both, rows)))

    def _halves(self, name: str, expert: MlpEntries) -> Iterator[tuple[Entry, Found]]:
        width, hidden = expert.gate.shape
        shape = (2 * width, hidden)
        halves = slice(0, width), slice(width, 2 * width)
        if self.inventory.architecture.names.interleaved or f"{name}.weight_blocks" in self.table:
            halves = BY_TURNS
        both: fp4.Parts | Packed | Stored
        if fp4.holds(self.table, name):
            both = fp4.claim(self.table, name, shape)
        else:
            both = self._packed(name, shape) or self.table.claim(f"{name}.weight", shape)
        for entry, rows in zip(expert[:2], halves, strict=True):
            if isinstance(both, fp4.Parts):
                yield entry, both.found(entry, rows)
            elif isinstance(both, Packed):
                yield entry, settle(entry, _packed_rows(both, rows))
            else:
                yield entry, plain(_stored_rows(both, rows))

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


def _expert_of(stack: Stored, number: int) -> Stored:
    def read(rows: Any) -> Any:
        return stack.read(number if rows is ... else (number, rows))

    return stack._replace(
        shape=stack.shape[1:], read=read, span=stack.span.share(number, stack.shape[0])
    )


def _transposed(stored: Stored) -> Stored:
    def read(rows: Any) -> Any:
        return stored.read(...).T[rows].contiguous()

    return stored._replace(shape=stored.shape[::-1], read=read)


def _stored_rows(stored: Stored, rows: slice) -> Stored:
    shape = (len(range(stored.shape[0])[rows]), *stored.shape[1:])
    return stored._replace(shape=shape, read=lambda _: stored.read(rows))


def _packed_rows(packed: Packed, rows: slice) -> Packed:
    """The gate's or the up rows of a fused matrix. The cut may fall inside a band of scales."""
    band = 1 if rows.step else math.gcd(packed.format.band, rows.stop - rows.start)
    format = packed.format._replace(band=band)

    def read() -> Matrix:
        both = recast(packed.read(), format)
        return both[torch.arange(both.rows)[rows] if rows.step else rows]

    return packed._replace(format=format, read=read)
