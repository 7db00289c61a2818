"""Attention for single tokens, straight from the pages, split along the sequence.

All heads of a group share one read of the cache. For MLA that is every head, in absorbed form.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.common import (
    LOG2_E,
    kernel,
    power_of_two,
    prefetch,
    release_next,
    wait,
)
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.extras import NO_EXTRAS, Extras
from localmla.engine.kernels.gpu.paging import Paging, load_part, pages_of, row_of
from localmla.sizes import ceil_div

# A program of `_merge_splits` is one warp, which needs no barrier. It takes so many at a time:
_MERGED_SPLITS, _MERGED_NUMBERS = 32, 1024
_WIDEST_VALUE = 256  # with wider heads, shared memory holds fewer keys


@triton.jit
def _share_keys(
    position: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr, KEYS: tl.constexpr
) -> Any:
    """Returns the first key in the window, the start of its tile, and the keys in one split.

    A tile lies within one page, so no page wholly behind the window is read.
    """
    low = 0 if WINDOW is None else tl.maximum(position + 1 - WINDOW, 0)
    base = low // KEYS * KEYS
    return low, base, tl.maximum(tl.cdiv(position + 1 - base, splits * KEYS), 1) * KEYS


@triton.jit
def load_query(starts: tl.tensor, real: tl.tensor, LATENT: tl.constexpr, C: tl.constexpr) -> Any:
    """A latent query has a second part, which is rotated."""
    columns = tl.arange(0, C.first_block)[None, :]
    first = tl.load(starts + columns, real[:, None] & (columns < C.first), 0.0)
    if LATENT:
        turned = tl.arange(0, C.second_block)[None, :]
        second = tl.load(starts + C.first + turned, real[:, None] & (turned < C.second), 0.0)
    return (first, second) if LATENT else (first,)


@triton.jit
def _load_keys(
    cache: tl.tensor,
    cache_scales: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    low: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    KEYS: tl.constexpr,
) -> Any:
    """Which keys of a tile are seen, its rows' two parts, and the scales of those."""
    keys, rows = first_key + tl.arange(0, KEYS), first_row + tl.arange(0, KEYS)
    seen = (keys < end) & (keys >= low)
    # Triton puts a barrier behind the first part, which no later load can pass.
    second, first = load_part(cache, rows, seen, C, 1), load_part(cache, rows, seen, C, 0)
    first_scale, second_scale = tl.full((1, 1), 1.0, tl.float32), tl.full((1, 1), 1.0, tl.float32)
    if cache_scales is not None:
        first_scale = tl.load(cache_scales + rows * 2, seen, 0.0)[None, :]
        second_scale = tl.load(cache_scales + rows * 2 + 1, seen, 0.0)[None, :]
    return seen, first, second, first_scale, second_scale


@triton.jit
def attend_tile(
    softmax: tl.tuple,
    query: tl.tuple,
    tile: tl.tuple,
    scale: tl.tensor,
    biases: tl.tensor,
    real: tl.tensor,
    first_key: tl.tensor,
    position: tl.tensor,
    RING: tl.constexpr,
) -> Any:
    """Adds a tile of keys to a running softmax."""
    LATENT: tl.constexpr = len(query) == 2
    top, total, sums = softmax
    seen, first, second, first_scale, second_scale = tile
    KEYS: tl.constexpr = seen.shape[0]
    scores = tl.dot(query[0], tl.trans(first)) * first_scale
    if LATENT:
        scores += tl.dot(query[1], tl.trans(second)) * second_scale
    if biases is not None:
        places = tl.multiple_of(first_key % RING, KEYS) + tl.arange(0, KEYS)
        bias = tl.load(biases + places, real[:, None] & (first_key + KEYS > position - RING), 0.0)
        scores += tl.where(first_key + tl.arange(0, KEYS)[None, :] > position - RING, bias, 0.0)
    scores = tl.where(seen[None, :], scores * scale, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    fade, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    total = total * fade + tl.sum(weights, 1)
    weights = (weights * (first_scale if LATENT else second_scale)).to(tl.bfloat16)
    return new_top, total, tl.dot(weights, first if LATENT else second, sums * fade[:, None])


@kernel
def _attend_split(
    queries: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int32,
    biases: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    scale: float,
    RING: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    WINDOW: tl.constexpr,
    C: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = HEADS // C.heads
    BLOCKS: tl.constexpr = (GROUP + HEAD_BLOCK - 1) // HEAD_BLOCK
    VALUES: tl.constexpr = C.first_block
    release_next(EARLY)
    head, split, token = tl.program_id(0) // BLOCKS, tl.program_id(1), tl.program_id(2)
    members = tl.program_id(0) % BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    real, numbers = members < GROUP, token * HEADS + head * GROUP + members
    position = tl.load(positions + token)
    pages = block_table + tl.load(slots + token) * table_width
    low, base, share = _share_keys(position, tl.num_programs(1), WINDOW, KEYS)
    start = base + split * share
    end = tl.minimum(start + share, position + 1)
    if start >= end:
        if split == 0:  # so that this kernel never ends before the one that it follows
            wait(EARLY)
        return
    first_row = row_of(pages, head, start, C)
    ROW_BYTES: tl.constexpr = C.width * cache.dtype.element_ty.primitive_bitwidth // 8
    prefetch(cache + first_row * C.width, tl.minimum(end - start, KEYS) * ROW_BYTES, EARLY)
    wait(EARLY)

    starts = queries + numbers[:, None] * (C.width if LATENT else C.first)
    if biases is not None:
        biases += numbers[:, None] * RING
    top, total = tl.full((HEAD_BLOCK,), -1e30, tl.float32), tl.zeros((HEAD_BLOCK,), tl.float32)
    softmax = top, total, tl.zeros((HEAD_BLOCK, VALUES), tl.float32)
    # One tile is the usual share, and filling the loop's pipeline would take longer than it does.
    # Each branch loads the query, or its wait would come before the loads of the keys start.
    if end - start <= KEYS:
        query = load_query(starts, real, LATENT, C)
        tile = _load_keys(cache, cache_scales, first_row, start, low, end, C, KEYS)
        softmax = attend_tile(softmax, query, tile, scale, biases, real, start, position, RING)
    else:
        query = load_query(starts, real, LATENT, C)
        for key in range(start, end, KEYS):
            row = row_of(pages, head, key, C)
            tile = _load_keys(cache, cache_scales, row, key, low, end, C, KEYS)
            softmax = attend_tile(softmax, query, tile, scale, biases, real, key, position, RING)
    top, total, sums = softmax
    results = numbers * tl.num_programs(1) + split
    columns = tl.arange(0, VALUES)[None, :]
    inside = real[:, None] & (columns < C.first)
    tl.store(partials + results[:, None] * C.first + columns, sums / total[:, None], inside)
    tl.store(log_sums + results, top + tl.log2(total), real)


@kernel
def _merge_splits(
    partials: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    SINK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    token = tl.program_id(2)
    number = token * tl.num_programs(1) + tl.program_id(1)
    position = tl.load(positions + token)
    _, base, share = _share_keys(position, splits, WINDOW, KEYS)
    used = tl.cdiv(position + 1 - base, share)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if sinks is not None:
        wait(EARLY and SINK_STRIDE > 0)  # a token's own sinks are no weights
        sink = tl.load(sinks + token * SINK_STRIDE + tl.program_id(1))
    wait(EARLY)
    if gates is not None:
        gate = tl.load(gates + number * WIDTH + columns, columns < WIDTH)
    top, total = tl.full((1,), -1e30, tl.float32), tl.zeros((1,), tl.float32)
    merged = tl.zeros((COLUMNS,), tl.float32)
    for first in tl.range(0, tl.maximum(used, 1), SPLITS, num_stages=1):
        some = first + tl.arange(0, SPLITS)[:, None]
        results, is_used = number * splits + some, some < used
        logs = tl.load(log_sums + results, is_used, -1e30)
        values = tl.load(partials + results * WIDTH + columns, is_used & (columns < WIDTH), 0.0)
        new_top = tl.maximum(top, tl.max(logs, 0))
        fade, weights = tl.exp2(top - new_top), tl.exp2(logs - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 0)
        merged = merged * fade + tl.sum(values * weights, 0)
    if sinks is not None:
        total += tl.exp2(sink * LOG2_E - top)
    merged /= total
    if gates is not None:
        merged *= gate
    tl.store(out + number * WIDTH + columns, merged, columns < WIDTH)


def attend(
    device: Device,
    queries: Tensor,
    cache: PagedCache,
    batch: Batch,
    out: Tensor,
    scale: float,
    window: int | None,
    extras: Extras = NO_EXTRAS,
) -> None:
    """Attends for the batch's first `len(queries)` rows. Outputs are as wide as a first part."""
    (count, heads, query_width), paging = queries.shape, Paging.of(cache)
    tile = tiles.decode_attention(device, heads // paging.heads, paging.first_block, paging.width)
    if paging.second_block > _WIDEST_VALUE:
        tile = tile._replace(queries=16, keys=32 if device.roomy else 16)
    blocks = paging.heads * ceil_div(heads // paging.heads, tile.queries)
    programs = device.multiprocessors * tile.programs_per_multiprocessor
    splits = min(256, max(1, programs // (blocks * power_of_two(count))))
    partials = out.new_empty(count, heads, splits, paging.first)
    log_sums = out.new_empty(count, heads, splits)
    device.launch(
        _attend_split,
        (blocks, splits, count),
        queries,
        batch.positions,
        batch.slots,
        *pages_of(cache, batch),
        extras.biases,
        partials,
        log_sums,
        scale * math.log2(math.e),
        RING=extras.ring,
        HEADS=heads,
        LATENT=query_width == paging.width,
        WINDOW=window,
        C=paging,
        HEAD_BLOCK=tile.queries,
        KEYS=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    at_once = min(power_of_two(splits), _MERGED_SPLITS)
    columns = min(paging.first_block, _MERGED_NUMBERS // at_once)
    device.launch(
        _merge_splits,
        (ceil_div(paging.first, columns), heads, count),
        partials,
        log_sums,
        batch.positions,
        extras.sinks,
        extras.gates,
        out,
        splits,
        SINK_STRIDE=extras.sink_stride,
        WIDTH=paging.first,
        WINDOW=window,
        KEYS=tile.keys,
        SPLITS=at_once,
        COLUMNS=columns,
        num_warps=1,
    )
