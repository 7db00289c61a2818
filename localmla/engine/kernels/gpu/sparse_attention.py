"""Attention to a list of cached rows, which is each token's own. So each row attends alone.

That goes for a prompt too, whose time and memory then do not grow with its depth.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.checkpoint import cache_specs
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch, Selection
from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.common import LOG2_E, begin, kernel, power_of_two
from localmla.engine.kernels.gpu.compression import rotate_heads
from localmla.engine.kernels.gpu.decode_attention import attend_tile, load_query
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.extras import NO_EXTRAS, Extras
from localmla.engine.kernels.gpu.packed import expand, packing_of, parts_of
from localmla.engine.kernels.gpu.paging import PAGE_TOKENS, Paging, load_part
from localmla.engine.kernels.weights import CompressedHeads
from localmla.formats.matrix import Matrix
from localmla.sizes import MIB, ceil_div

_PARTIAL_BYTES = 64 * MIB  # of the results of the rows that attend at a time
_NO_KEYS = tl.constexpr(-1e30)  # the logarithm of the sum of a split that has none
_RAISED_TOKENS = tl.constexpr(64)


class Source(NamedTuple):
    """A token sees the rows of its `selection`, or else of its `window`, or else all before it."""

    cache: PagedCache
    selection: Selection | None = None
    window: int | None = None


@dataclass(frozen=True)
class _Listing:
    """A `Source` as compile-time numbers."""

    pool: int  # tokens that share a row
    page_rows: int
    group: int  # rows that a chosen key stands for
    budget: int
    window: int | None


def row_blocks(count: int, result_width: int) -> Iterator[slice]:
    """Each has a power of two of rows, but for the last."""
    step = power_of_two(max(16, _PARTIAL_BYTES // (4 * result_width)) + 1) // 2
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


@triton.jit
def _listed_rows(
    pages: tl.tensor,
    chosen: tl.tensor,
    head: tl.tensor,
    places: tl.tensor,
    seen: tl.tensor,
    skipped: tl.tensor,
    in_groups: tl.tensor,
    L: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """The list has `in_groups` rows of chosen groups. Those after them are the latest rows."""
    numbers = places + skipped
    if chosen is not None:
        groups = tl.load(chosen + places // L.group, seen & (places < in_groups), 0)
        numbers = tl.where(places < in_groups, groups * L.group + places % L.group, numbers)
    lasts = numbers * L.pool + (L.pool - 1)
    page = tl.load(pages + lasts // PAGE_TOKENS, seen, 0).to(tl.int64)
    return (page * C.heads + head) * L.page_rows + lasts % PAGE_TOKENS // L.pool


@triton.jit
def _load_rows(
    cache: tl.tensor, cache_scales: tl.tensor, rows: tl.tensor, seen: tl.tensor, C: tl.constexpr
) -> Any:
    """A tile for `attend_tile`. A row of one part is both its key and its value."""
    first = load_part(cache, rows, seen, C, 0)
    second = load_part(cache, rows, seen, C, 1) if C.second > 0 else first
    first_scale, second_scale = tl.full((1, 1), 1.0, tl.float32), tl.full((1, 1), 1.0, tl.float32)
    if cache_scales is not None:
        first_scale = tl.load(cache_scales + rows * 2, seen, 0.0)[None, :]
        second_scale = tl.load(cache_scales + rows * 2 + (C.second > 0), seen, 0.0)[None, :]
    return seen, first, second, first_scale, second_scale


@kernel
def _attend_listed(
    queries: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int32,
    partials: tl.tensor,
    log_sums: tl.tensor,
    first_split: tl.int32,
    all_splits: tl.int32,
    scale: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    L: tl.constexpr,
    C: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """With LATENT, a whole row is the key and its first part the value."""
    GROUP: tl.constexpr = HEADS // C.heads
    BLOCKS: tl.constexpr = (GROUP + HEAD_BLOCK - 1) // HEAD_BLOCK
    VALUES: tl.constexpr = C.first_block
    begin(EARLY)
    head, split, token = tl.program_id(0) // BLOCKS, tl.program_id(1), tl.program_id(2)
    members = tl.program_id(0) % BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    real, numbers = members < GROUP, token * HEADS + head * GROUP + members
    results = numbers * all_splits + first_split + split
    available = (tl.load(positions + token) + 1) // L.pool
    count = available if L.window is None else tl.minimum(available, L.window)
    in_groups = tl.minimum(available // L.group, L.budget) * L.group
    if chosen is not None:
        count, chosen = in_groups + available % L.group, chosen + token * L.budget
    share = tl.cdiv(count, tl.num_programs(1) * KEYS) * KEYS
    start, end = split * share, tl.minimum((split + 1) * share, count)
    if start >= end:
        tl.store(log_sums + results, _NO_KEYS, real)
        return

    pages = block_table + tl.load(slots + token) * table_width
    starts = queries + numbers[:, None] * (C.width if LATENT else C.first)
    query = load_query(starts, real, LATENT and C.second > 0, C)
    top, total = tl.full((HEAD_BLOCK,), _NO_KEYS, tl.float32), tl.zeros((HEAD_BLOCK,), tl.float32)
    softmax = top, total, tl.zeros((HEAD_BLOCK, VALUES), tl.float32)
    for first_place in range(start, end, KEYS):
        places = first_place + tl.arange(0, KEYS)
        seen = places < end
        rows = _listed_rows(pages, chosen, head, places, seen, available - count, in_groups, L, C)
        tile = _load_rows(cache, cache_scales, rows, seen, C)
        softmax = attend_tile(softmax, query, tile, scale, None, real, 0, 0, 0)
    top, total, sums = softmax
    columns = tl.arange(0, VALUES)[None, :]
    inside = real[:, None] & (columns < C.first)
    tl.store(log_sums + results, top + tl.log2(total), real)
    tl.store(partials + results[:, None] * C.first + columns, sums / total[:, None], inside)


@kernel
def _merge_listed(
    partials: tl.tensor,
    log_sums: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes all splits at once. A row with no keys, which is padding, gets zeros."""
    begin(EARLY)
    number, some = tl.program_id(0), tl.arange(0, SPLITS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    logs = tl.load(log_sums + number * splits + some, some < splits, _NO_KEYS)
    sink = _NO_KEYS if sinks is None else tl.load(sinks + number % HEADS) * LOG2_E
    top = tl.maximum(tl.max(logs, 0, keep_dims=True), sink)
    weights, inside = tl.exp2(logs - top), columns < WIDTH
    total = tl.sum(weights, 0, keep_dims=True) + tl.exp2(sink - top)
    places = partials + (number * splits + some) * WIDTH + columns
    values = tl.load(places, (logs != _NO_KEYS) & inside, 0.0)
    merged = tl.sum(values * weights, 0, keep_dims=True) / total
    if gates is not None:
        merged *= tl.load(gates + number * WIDTH + columns, inside, 0.0)
    tl.store(out + number * WIDTH + columns, merged, inside)


def attend(
    device: Device,
    queries: Tensor,
    sources: Sequence[Source],
    batch: Batch,
    rows: slice,
    out: Tensor,
    scale: float,
    extras: Extras = NO_EXTRAS,
) -> None:
    """One softmax spans all sources. `queries`, `extras` and `out` hold only the batch's `rows`."""
    (count, heads, query_width), like = queries.shape, sources[0].cache
    first, second = (*like.parts, 0)[:2]
    blocks = power_of_two(first, 16), power_of_two(second, 16)
    paging = Paging(like.rows.shape[1], first, second, first + second, *blocks)
    tile = tiles.decode_attention(device, heads // paging.heads, paging.first_block, paging.width)
    head_blocks = paging.heads * ceil_div(heads // paging.heads, tile.queries)
    programs = device.multiprocessors * tile.programs_per_multiprocessor
    wanted = max(1, programs // (head_blocks * power_of_two(count)))
    splits = [min(wanted, 64, ceil_div(_most_rows(s, batch), tile.keys)) for s in sources]
    partials = out.new_empty(count, heads, sum(splits), first)
    log_sums = out.new_empty(count, heads, sum(splits))
    for number, (cache, selection, window) in enumerate(sources):
        table = batch.block_tables[cache.group]
        choice = (selection.pool // cache.pool, selection.keys.shape[1]) if selection else (1, 0)
        device.launch(
            _attend_listed,
            (head_blocks, splits[number], count),
            queries,
            batch.positions[rows],
            batch.slots[rows],
            selection.keys[rows] if selection else None,
            cache.rows,
            cache.scales,
            table,
            table.shape[1],
            partials,
            log_sums,
            sum(splits[:number]),
            sum(splits),
            scale * math.log2(math.e),
            HEADS=heads,
            LATENT=query_width == paging.width,
            L=_Listing(cache.pool, cache.rows.shape[2], *choice, window),
            C=paging,
            HEAD_BLOCK=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    at_once = power_of_two(sum(splits))
    columns = min(paging.first_block, 2048 // at_once)
    operands = partials, log_sums, extras.sinks, extras.gates, out, sum(splits)
    grid = count * heads, ceil_div(first, columns)
    device.launch(_merge_listed, grid, *operands, heads, first, at_once, columns, num_warps=2)


def attend_compressed(
    device: Device,
    queries: Tensor,
    heads: CompressedHeads,
    caches: Sequence[PagedCache],
    batch: Batch,
    selection: Selection | None,
) -> Tensor:
    spec, out = heads.spec, queries.new_empty(queries.shape)
    sources = [Source(caches[0], window=spec.window), *(Source(c, selection) for c in caches[1:])]
    for rows in row_blocks(len(out), out.shape[1] * len(sources)):
        mixed, rotating = (
            torch.empty_like(out[rows]),
            (spec.keys, heads.rope_table, batch.positions[rows]),
        )
        rotated = mixed.new_empty(len(mixed), spec.heads, spec.keys.width, dtype=torch.bfloat16)
        rotate_heads(device, queries[rows], heads.query_norm, *rotating, rotated)
        attend(device, rotated, sources, batch, rows, mixed, spec.scale, Extras(heads.sinks))
        rotate_heads(device, mixed, None, *rotating, out[rows], back=True)
    return out


def _most_rows(source: Source, batch: Batch) -> int:
    cache, selection, window = source
    if selection:
        return (selection.keys.shape[1] + 1) * (selection.pool // cache.pool) - 1
    tokens = batch.block_tables[cache.group].shape[1] * cache_specs.PAGE_TOKENS
    return window or max(1, tokens // cache.pool)


@kernel
def _raise_values(
    latents: tl.tensor,
    matrix: tl.tuple,
    out: tl.tensor,
    count: tl.int32,
    HEADS: tl.constexpr,
    VALUES: tl.constexpr,
    BLOCK: tl.constexpr,
    W: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    head, features = tl.program_id(0), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.program_id(1) * _RAISED_TOKENS + tl.arange(0, _RAISED_TOKENS)[:, None]
    rows = (head + 1) * (W.rows // HEADS) - VALUES + tl.minimum(features, VALUES - 1)
    starts = latents + (tokens * HEADS + head) * W.columns
    sums = tl.zeros((_RAISED_TOKENS, BLOCK), tl.float32)
    for first in tl.range(0, W.columns, 32, num_stages=1):
        weights = tl.trans(expand(matrix, rows[:, None], first, W, 32).to(tl.bfloat16))
        x = tl.load(starts + first + tl.arange(0, 32)[None, :], tokens < count, 0.0)
        sums = tl.dot(x.to(tl.bfloat16), weights, sums)
    places = out + (tokens * HEADS + head) * VALUES + features[None, :]
    tl.store(places, sums, (tokens < count) & (features[None, :] < VALUES))


def raise_values(device: Device, latents: Tensor, matrix: Matrix, out: Tensor, heads: int) -> None:
    """As `gemv` with `heads`, for many tokens: from MLA's mixed latents to each head's values."""
    values = out.shape[1] // heads
    block = min(128, power_of_two(values, 16))
    grid = heads, ceil_div(len(latents), _RAISED_TOKENS.value), ceil_div(values, block)
    operands = latents, parts_of(matrix), out, len(latents)
    device.launch(_raise_values, grid, *operands, heads, values, block, packing_of(matrix.layout))
