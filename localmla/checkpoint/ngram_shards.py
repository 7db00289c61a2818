"""Finds the shards of an n-gram table among a folder's tensors. They are read where they lie."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from localmla.checkpoint.inventory import Entry, Inventory
from localmla.checkpoint.packings.found import Found, plain, spans_of
from localmla.checkpoint.packings.table import E4M3, FLOATS, Table, damaged
from localmla.checkpoint.shards import Span, Stored
from localmla.formats.format import WHOLE_ROW, Format
from localmla.formats.matrix import Matrix

_SCALED_FP8 = Format("fp8", WHOLE_ROW, "float32", band=WHOLE_ROW)  # so a row is one run of bytes


class TableShard(NamedTuple):
    """Rows of equal size, one after the other."""

    folder: Path
    span: Span
    element: str  # a float, fp8 or one of ggml's types
    scale: Callable[[], float] = lambda: 1.0  # reads the factor of all its weights


@runtime_checkable
class StoresTable(Protocol):
    def table_shards(self) -> list[TableShard]: ...


def claim_shards(table: Table, inventory: Inventory) -> Iterator[tuple[Entry, Found, TableShard]]:
    if (layer := inventory.architecture.ngram_layer) is None:
        return
    entries = inventory.ngram_table(layer)
    module = entries[0].name.rpartition(".")[0]
    _check_constants(table, inventory)
    shared_scale = table.pop(f"{module}.weight_scale", None)
    for entry in entries:
        codes = table.claim(f"{entry.name}.weight", entry.shape, (*FLOATS, E4M3))
        if codes.dtype in FLOATS:
            yield entry, plain(codes), TableShard(table.origin, codes.span, codes.dtype)
            continue
        scale = table.pop(f"{entry.name}.weight_scale", shared_scale)
        if not (scale and scale.dtype in FLOATS and math.prod(scale.shape) == 1):
            raise table.mismatch(f"{entry.name} is fp8, but has no single weight_scale")
        if entry.shape[1] % 32:
            raise table.mismatch(f"{entry.name} is fp8, but 32 does not divide its width")
        factor = functools.partial(_factor, entry, scale)
        read = functools.partial(_scaled_fp8, codes, factor)
        found = Found(_SCALED_FP8, read, spans_of(codes, scale))
        yield entry, found, TableShard(table.origin, codes.span, "fp8", factor)


def _factor(entry: Entry, scale: Stored) -> float:
    if not math.isfinite(factor := float(scale.read(...))):
        raise damaged(entry.name, "has a NaN or infinite scale")
    return factor


def _scaled_fp8(codes: Stored, factor: Callable[[], float]) -> Matrix:
    return Matrix(codes.read(...).view(torch.int32), torch.full((1, 1), factor()), _SCALED_FP8)


def hash_constants(inventory: Inventory) -> dict[str, tuple[int, ...]]:
    """By the names of the tensors that a published checkpoint has them in."""
    ngrams, layer = inventory.architecture.ngrams, inventory.architecture.ngram_layer
    if not ngrams or layer is None:
        return {}
    module = inventory.ngram_table(layer)[0].name.rsplit(".", 2)[0]
    return {
        f"{module}.layer_multipliers": ngrams.multipliers,
        f"{module}.ngram_heads_vocab_sizes": ngrams.head_rows,
        f"{module}.ngram_heads_offsets": ngrams.head_offsets,
    }


def _check_constants(table: Table, inventory: Inventory) -> None:
    """The hash follows from the config. A checkpoint may hold its numbers too, and must agree."""
    for name, numbers in hash_constants(inventory).items():
        if name in table:
            stored = table.claim(name, (len(numbers),), ("int64",))
            if tuple(stored.read(...).tolist()) != numbers:
                raise table.mismatch(f"the tensor {name} is not what the config implies")
