"""The paged KV cache, as kernels write and read it."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.checkpoint import cache_specs
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.gpu.common import (
    begin,
    kernel,
    largest_size,
    power_of_two,
)
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.fp8 import FP8_MAX, from_fp8, to_fp8
from localmla.sizes import ceil_div

PAGE_TOKENS = tl.constexpr(cache_specs.PAGE_TOKENS)
_GATHERED_KEYS = tl.constexpr(8)


@dataclass(frozen=True)
class Paging:
    """A cache's shape, as compile-time numbers. A block is a part, padded for `tl.dot`."""

    heads: int
    first: int
    second: int
    width: int
    first_block: int
    second_block: int

    @classmethod
    def of(cls, cache: PagedCache) -> "Paging":
        first, second = cache.parts
        blocks = power_of_two(first, 16), power_of_two(second, 16)
        return cls(cache.rows.shape[1], first, second, first + second, *blocks)


def pages_of(cache: PagedCache, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor, int]:
    """The arguments that every kernel calls `cache, cache_scales, block_table, table_width`."""
    table = batch.block_tables[cache.group]
    return cache.rows, cache.scales, table, table.shape[1]


@triton.jit
def row_of(pages: tl.tensor, head: tl.tensor, position: tl.tensor, C: tl.constexpr) -> tl.tensor:
    page = tl.load(pages + position // PAGE_TOKENS).to(tl.int64)
    return (page * C.heads + head) * PAGE_TOKENS + position % PAGE_TOKENS


@triton.jit
def store_part(
    cache: tl.tensor,
    cache_scales: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    values: tl.tensor,
    C: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    """`rows` and `wanted` are `[n, 1]`, and `values` `[n, block]` with zeros as padding."""
    columns = tl.arange(0, values.shape[1])[None, :]
    if cache_scales is not None:
        scale = largest_size(values) / FP8_MAX
        tl.store(cache_scales + rows * 2 + PART, scale, wanted)
        values = to_fp8(values / scale)
    inside = columns < (C.second if PART else C.first)
    tl.store(cache + rows * C.width + PART * C.first + columns, values, wanted & inside)


@triton.jit
def load_part(
    cache: tl.tensor, rows: tl.tensor, wanted: tl.tensor, C: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    """bf16 `[rows, block]`, zero where not wanted. From fp8 it is still to be scaled."""
    columns = tl.arange(0, C.second_block if PART else C.first_block)[None, :]
    inside = wanted[:, None] & (columns < (C.second if PART else C.first))
    values = tl.load(cache + rows[:, None] * C.width + PART * C.first + columns, inside, 0)
    if cache.dtype.element_ty == tl.uint8:
        values = from_fp8(values)
    return values


@kernel
def _gather(
    cache: tl.tensor,
    cache_scales: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int32,
    out: tl.tensor,
    slot: tl.int32,
    first_key: tl.int32,
    count: tl.int32,
    C: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    keys, head = tl.program_id(0) * _GATHERED_KEYS + tl.arange(0, _GATHERED_KEYS), tl.program_id(1)
    wanted = keys < count
    rows = row_of(
        block_table + slot * table_width, head, first_key + tl.minimum(keys, count - 1), C
    )
    for part in tl.static_range(2):
        values = load_part(cache, rows, wanted, C, part)
        if cache_scales is not None:
            values = values.to(tl.float32) * tl.load(cache_scales + rows * 2 + part)[:, None]
        columns = tl.arange(0, values.shape[1])[None, :]
        places = out + (keys[:, None] * C.heads + head) * C.width + part * C.first + columns
        tl.store(places, values, wanted[:, None] & (columns < (C.second if part else C.first)))


def gather(device: Device, cache: PagedCache, batch: Batch, slot: int, keys: range) -> Tensor:
    """bf16 `[keys, cache heads * both parts]`."""
    paging = Paging.of(cache)
    out = cache.rows.new_empty(len(keys), paging.heads * paging.width, dtype=torch.bfloat16)
    grid = ceil_div(len(keys), _GATHERED_KEYS.value), paging.heads
    device.launch(_gather, grid, *pages_of(cache, batch), out, slot, keys.start, len(keys), paging)
    return out
