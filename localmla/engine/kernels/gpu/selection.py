"""An indexer's scores, and the exact choice of each token's best keys.

A program finds the best of a block of scores in its registers, by bisecting their bits. The blocks'
winners are the next round's candidates, until they fit one block. Launches depend only on the most
keys that a row may have, so a graph serves any position.
"""

from collections.abc import Iterator

import torch
import triton.language as tl
from torch import Tensor

from localmla.checkpoint.cache_specs import PAGE_TOKENS
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch, Selection, Span
from localmla.engine.kernels.gpu.common import begin, kernel, power_of_two
from localmla.engine.kernels.gpu.compression import KeyShape, pooled_row, rotate_heads
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.router import ordered
from localmla.engine.kernels.weights import IndexHeads
from localmla.engine.planning import footprint
from localmla.sizes import ceil_div

_KEYS = tl.constexpr(64)  # that a program scores at a time
_LOWEST = tl.constexpr(-(2**31))  # below any score
_PROGRAMS = 4  # that score, for each multiprocessor


@kernel
def _score_keys(
    queries: tl.tensor,
    weights: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int32,
    scores: tl.tensor,
    score_stride: tl.int32,
    first_row: tl.int32,
    count: tl.int32,
    WEIGHT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    BUDGET: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program's tokens are of one sequence. Scores become integers in the floats' order."""
    begin(EARLY)
    first = tl.program_id(0) * TOKENS
    last_row = first_row + tl.minimum(first + TOKENS, count) - 1
    available = (tl.load(positions + last_row) + 1) // K.pool
    if (available <= BUDGET) | (tl.program_id(1) * _KEYS >= available):
        return
    pages = block_table + tl.load(slots + last_row) * table_width
    members, columns = tl.arange(0, TOKENS * HEAD_BLOCK), tl.arange(0, K.block)[None, :]
    rows, heads = first_row + first + members // HEAD_BLOCK, members % HEAD_BLOCK
    real, inside = (rows <= last_row) & (heads < HEADS), columns < K.width
    starts = queries + (rows * HEADS + heads)[:, None] * K.width
    query = tl.trans(tl.load(starts + columns, real[:, None] & inside, 0.0))
    if weights is not None:
        by_head = tl.load(weights + rows * WEIGHT_STRIDE + heads, real, 0.0)[None, :]
    tokens = first + tl.arange(0, TOKENS)[None, :]
    for start in range(tl.program_id(1) * _KEYS, available, tl.num_programs(1) * _KEYS):
        keys = start + tl.arange(0, _KEYS)
        exists = keys < available
        places = cache + pooled_row(pages, keys, exists, K.pool)[:, None] * K.width + columns
        products = tl.maximum(tl.dot(tl.load(places, exists[:, None] & inside, 0.0), query), 0.0)
        if weights is not None:
            products *= by_head
        sums = tl.sum(tl.reshape(products, (_KEYS, TOKENS, HEAD_BLOCK)), 2)
        ranks = ordered(tl.where(sums == 0, 0.0, sums))  # -0 is no less than 0
        targets = scores + tokens * score_stride + keys[:, None]
        tl.store(targets, ranks, exists[:, None] & (tokens < count))


@kernel
def _keep_best(
    scores: tl.tensor,
    keys: tl.tensor,
    stride: tl.int32,
    kept_scores: tl.tensor,
    kept_keys: tl.tensor,
    kept_stride: tl.int32,
    positions: tl.tensor,
    first_row: tl.int32,
    first_kept: tl.int32,
    rounds_before: tl.int32,
    POOL: tl.constexpr,
    BUDGET: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The winners keep their order. In the first round, a candidate's key is its place."""
    begin(EARLY)
    row, block = tl.program_id(0), tl.program_id(1)
    count = (tl.load(positions + first_row + row) + 1) // POOL
    for _ in tl.range(0, rounds_before, num_stages=1):
        count = count // BLOCK * BUDGET + tl.minimum(count % BLOCK, BUDGET)
    if block * BLOCK >= count:
        return
    places = block * BLOCK + tl.arange(0, BLOCK)
    exists, has_losers = places < count, count - block * BLOCK > BUDGET
    merits = tl.load(scores + row * stride + places, exists, _LOWEST)
    # The highest threshold that so many reach, or the first that exactly so many do.
    threshold, bit = tl.full((), _LOWEST, tl.int32), tl.where(has_losers, 31, -1)
    while bit >= 0:
        trial = threshold ^ (1 << bit)
        reaching = tl.sum((merits >= trial).to(tl.int32))
        threshold = tl.where(reaching >= BUDGET, trial, threshold)
        bit = tl.where(reaching == BUDGET, -1, bit - 1)
    # One scan counts those above it, in the low half of a word, and those on it in the high half.
    marks = tl.where(merits > threshold, 1, tl.where(exists & (merits == threshold), 65536, 0))
    ties, running = BUDGET - (tl.sum(marks) & 65535), tl.cumsum(marks, 0)
    wins = (marks == 1) | ((marks > 1) & (running >> 16 <= ties))
    ranks = block * BUDGET + (running & 65535) + tl.minimum(running >> 16, ties) - 1
    tl.store(kept_scores + row * kept_stride + ranks, merits, wins)
    winners = tl.load(keys + row * stride + places, wins & (rounds_before > 0), 0)
    winners = tl.where(rounds_before > 0, winners, places)
    tl.store(kept_keys + (first_kept + row) * kept_stride + ranks, winners, wins)


def select_keys(
    device: Device,
    queries: Tensor,
    weights: Tensor | None,
    heads: IndexHeads,
    cache: PagedCache,
    batch: Batch,
    decoded: int,
    prompts: list[Span],
) -> Selection:
    """The first `decoded` rows may be of any sequences, and at any positions."""
    spec, table = heads.spec, batch.block_tables[cache.group]
    shape, rotated = KeyShape.of(spec.keys), queries.new_empty(queries.shape, dtype=torch.bfloat16)
    rotating = heads.query_norm, spec.keys, heads.rope_table, batch.positions
    rotate_heads(device, queries, *rotating, rotated)
    chosen = queries.new_empty(len(queries), spec.budget, dtype=torch.int32)
    runs = [(range(decoded), table.shape[1] * PAGE_TOKENS, False)]
    runs += [(range(span.row, span.rows.stop), span.end, True) for span in prompts]
    for all_rows, end, is_prompt in runs:
        most = max(1, end // cache.pool)
        members = 16 if not is_prompt else 128 if shape.block <= 128 else 64
        head_block = power_of_two(spec.heads, 1 if is_prompt else members)
        tokens = max(1, members // head_block)
        for rows in _in_blocks(all_rows, footprint.SCORE_BYTES // (4 * most)):
            scores, blocks = chosen.new_empty(len(rows), most), ceil_div(len(rows), tokens)
            splits = ceil_div(_PROGRAMS * device.multiprocessors, blocks)
            device.launch(
                _score_keys,
                (blocks, min(splits, ceil_div(most, _KEYS.value))),
                rotated,
                weights,
                batch.positions,
                batch.slots,
                cache.rows,
                table,
                table.shape[1],
                scores,
                most,
                rows.start,
                len(rows),
                WEIGHT_STRIDE=0 if weights is None else weights.stride(0),
                HEADS=spec.heads,
                BUDGET=spec.budget,
                K=shape,
                TOKENS=tokens,
                HEAD_BLOCK=head_block,
                num_stages=3,
            )
            _choose(device, scores, batch.positions, cache.pool, chosen, rows.start)
    return Selection(chosen, cache.pool)


def _in_blocks(rows: range, most: int) -> Iterator[range]:
    step = max(1, most)
    return (rows[first : first + step] for first in range(0, len(rows), step))


def _choose(
    device: Device, scores: Tensor, positions: Tensor, pool: int, chosen: Tensor, first_row: int
) -> None:
    """`scores` has the rows of `positions` and of `chosen` from `first_row` on."""
    count, budget = len(scores), chosen.shape[1]
    block = power_of_two(budget) * (16 if budget <= 512 else 8)
    keys, rounds, blocks = scores, 0, 0
    while blocks != 1:
        blocks = ceil_div(scores.shape[1], block)
        kept_scores = scores.new_empty(count, blocks * budget)
        kept_keys = chosen if blocks == 1 else torch.empty_like(kept_scores)
        device.launch(
            _keep_best,
            (count, blocks),
            scores,
            keys,
            scores.shape[1],
            kept_scores,
            kept_keys,
            blocks * budget,
            positions,
            first_row,
            first_row if blocks == 1 else 0,
            rounds,
            POOL=pool,
            BUDGET=budget,
            BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
        )
        scores, keys, rounds = kept_scores, kept_keys, rounds + 1
