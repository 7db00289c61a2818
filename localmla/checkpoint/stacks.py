"""Takes apart tensors that hold the matrices or vectors of several experts or layers."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from localmla.checkpoint.inventory import Entry, Inventory, MlpEntries
from localmla.checkpoint.modules import Modules
from localmla.checkpoint.packings import fp4
from localmla.checkpoint.packings.found import Found, Packed, plain, settle, spans_of
from localmla.checkpoint.packings.recast import recast
from localmla.checkpoint.shards import Stored
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix

BY_TURNS = slice(0, None, 2), slice(1, None, 2)  # the gate's and the up rows, where they alternate
# Names that the stacks of all experts go by: gate and up together, then down.
_STACKS = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear", "output_linear"))
_STACK_PARTS = (
    *("", "_packed", "_blocks", "_zero_point", "_g_idx"),
    *("_scale", "_scale_inv", "_scales", "_scale_2", "_global_scale", "_amax"),
)

Finds = Iterator[tuple[Entry, Found]]


class Stacks:
    def __init__(self, modules: Modules, inventory: Inventory) -> None:
        self.modules, self.table, self.inventory = modules, modules.table, inventory

    def experts(self, layer: int) -> Finds:
        block, experts = self.inventory.block(layer), self.inventory.experts(layer)
        for gate_up, down in _STACKS if experts and len(experts[0].gate_up) == 2 else ():
            if self._unstack(f"{block}.{gate_up}", len(experts)):
                if not self._unstack(f"{block}.{down}", len(experts)):
                    raise self.table.mismatch(f"the tensor {block}.{down} is missing")
                for number, expert in enumerate(experts):
                    yield from self._halves(f"{block}.{gate_up}.{number}", expert)
                    in_stack = expert.down._replace(name=f"{block}.{down}.{number}")
                    yield expert.down, self.modules.find(in_stack)

    def expert_biases(self, layer: int) -> Finds:
        biases = self.inventory.expert_biases(layer)
        if biases and biases[0].name not in self.table:
            name = f"{self.inventory.block(layer)}.experts.gate_up_proj_bias"
            experts, width = biases[0].shape
            both = _transposed(self.table.claim(name, (experts, 2 * width)))
            for entry, rows in zip(biases[:2], BY_TURNS, strict=True):
                yield entry, plain(_transposed(_stored_rows(both, rows)))

    def hash_table(self, layer: int) -> Finds:
        """Its integers are so small that float32 holds them."""
        entry = self.inventory.router_vectors(layer).get("picks")
        if entry and self.table.dtype(entry.name) in ("int32", "int64"):
            stored = self.table.claim(entry.name, entry.shape, None)
            read = functools.partial(_as_floats, stored)
            yield entry, Found(Format("float32"), read, spans_of(stored))

    def message_queries(self) -> Finds:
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

        spans = spans_of(outer, inner)
        for number, entry in enumerate(entries):
            yield entry, Found(Format("float32"), functools.partial(read, number), spans)

    def mtp_projection(self) -> Finds:
        """Qwen4 and DeepSeek-V4 have the columns for the embedding and for the state apart."""
        architecture = self.inventory.architecture
        whole = self.inventory.mtp_parts(len(architecture.layers))["eh_proj"]
        names = [f"{whole.name}_{part}" for part in ("embedding", "hidden")]
        if not architecture.gated_streams:
            names = [whole.name.replace(".eh_", f".{part}_") for part in "eh"]
        if not (architecture.mtp_layer.streams and self.modules.has(names[1])):
            return
        square = (whole.shape[0],) * 2
        halves = [self.modules.find(Entry(name, square, whole.role)) for name in names]
        element = "bfloat16" if halves[0].format.quantized else halves[0].format.element

        def read() -> Matrix:
            weights = torch.cat([half.read().expand() for half in halves], 1)
            return Matrix.plain(weights.to(getattr(torch, element)))

        yield whole, Found(Format(element), read, halves[0].spans | halves[1].spans)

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
                share = _transposed(share) if transposed else share
                self.table[f"{stack}.{number}.weight{part}"] = share
        return bool(parts)

    def _halves(self, name: str, expert: MlpEntries) -> Finds:
        width, hidden = expert.gate.shape
        shape = (2 * width, hidden)
        halves = slice(0, width), slice(width, 2 * width)
        if self.inventory.architecture.names.interleaved or f"{name}.weight_blocks" in self.table:
            halves = BY_TURNS
        both: fp4.Parts | Packed | Stored
        if fp4.holds(self.table, name):
            both = fp4.claim(self.table, name, shape)
        else:
            both = self.modules.packed(name, shape) or self.table.claim(f"{name}.weight", shape)
        for entry, rows in zip(expert.gate_up, halves, strict=True):
            if isinstance(both, fp4.Parts):
                yield entry, both.found(entry, rows)
            elif isinstance(both, Packed):
                yield entry, settle(entry, _packed_rows(both, rows))
            else:
                yield entry, plain(_stored_rows(both, rows))


def _as_floats(stored: Stored) -> Matrix:
    return Matrix.plain(stored.read(...).float())


def _expert_of(stack: Stored, number: int) -> Stored:
    def read(rows: Any) -> Any:
        return stack.read(number if rows is ... else (number, rows))

    return stack._replace(
        shape=stack.shape[1:], read=read, span=stack.span.share(number, stack.shape[0])
    )


def _transposed(stored: Stored) -> Stored:
    def read(rows: Any) -> Any:
        return stored.read(...).T[rows].contiguous()

    return stored._replace(shape=stored.shape[::-1], read=read, is_verbatim=False)


def _stored_rows(stored: Stored, rows: slice) -> Stored:
    shape = (len(range(stored.shape[0])[rows]), *stored.shape[1:])
    return stored._replace(shape=shape, read=lambda _: stored.read(rows), is_verbatim=False)


def _packed_rows(packed: Packed, rows: slice) -> Packed:
    """The gate's or the up rows of a fused matrix. The cut may fall inside a band of scales."""
    band = 1 if rows.step else math.gcd(packed.format.band, rows.stop - rows.start)
    format = packed.format._replace(band=band)

    def read() -> Matrix:
        both = recast(packed.read(), format)
        return both[torch.arange(both.rows)[rows] if rows.step else rows]

    return packed._replace(format=format, read=read, runs=())
