"""Attention for a chunk of a prompt, over blocks of keys that are gathered (and for MLA expanded).

Each block's result is folded into those before it, so memory does not grow with the prompt.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from localmla.checkpoint.mixers.gqa import GroupedAttention
from localmla.checkpoint.mixers.mla import LatentAttention
from localmla.checkpoint.mixers.relative import RelativeAttention
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.common import LOG2_E, begin, kernel, power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.extras import NO_EXTRAS, Extras
from localmla.engine.kernels.gpu.gemm import gemm
from localmla.engine.kernels.gpu.paging import gather
from localmla.engine.kernels.gpu.rowwise import Operand, to_operand
from localmla.engine.planning import footprint
from localmla.formats.matrix import Matrix
from localmla.sizes import ceil_div

_WIDEST_SLICE = 256  # of a head's values: the sums of more would not fit a program's registers


@dataclass(frozen=True)
class Heads:
    """A key head's row is `[key | value]`. MLA's heads also share a rotated part, kept apart.

    A key is read in two pieces, so that a width such as 192 needs no padding.
    """

    heads: int
    key_heads: int
    key: int
    rest: int
    rope: int
    values: int
    rope_stride: int
    window: int | None
    slices: int = 1  # programs that share a head's values. Each of them computes all the scores

    @classmethod
    def grouped(cls, spec: GroupedAttention | RelativeAttention) -> "Heads":
        width = spec.head_width
        slices = 2 if width > _WIDEST_SLICE else 1
        return cls(spec.heads, spec.kv_heads, width, 0, 0, width, 0, spec.window, slices)

    @classmethod
    def latent(cls, spec: LatentAttention) -> "Heads":
        key = 1 << spec.nope_width.bit_length() - 1
        widths = key, spec.nope_width - key, spec.rope.width, spec.value_width
        return cls(spec.heads, spec.heads, *widths, spec.row_width, None)


@triton.jit
def _load(starts: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`[starts, WIDTH]`, padded for `tl.dot`."""
    BLOCK: tl.constexpr = triton.next_power_of_2(WIDTH) if WIDTH > 16 else 16
    columns = tl.arange(0, BLOCK)[None, :]
    if BLOCK == WIDTH:
        values = tl.load(starts[:, None] + columns)
    else:
        values = tl.load(starts[:, None] + columns, columns < WIDTH, 0.0)
    return values


@triton.jit
def _slice_start(H: tl.constexpr) -> tl.tensor:
    return tl.program_id(2) * (H.values // H.slices) if H.slices > 1 else 0


@triton.jit
def _attend_keys(
    state: tl.tensor,
    query: tl.tensor,
    key_rows: tl.tensor,
    ropes: tl.tensor,
    last_seen: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    H: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
    biases: tl.tensor = None,
    origin: tl.tensor = 0,
    RING: tl.constexpr = 0,
) -> Any:
    """`biases` point to each query's ring, and `origin` is the block's first position."""
    top, total, sums = state
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        read = tl.minimum(keys, end - 1) if MASKED else keys
        rows = key_rows + read * (H.key_heads * (H.key + H.rest + H.values))
        scores = tl.dot(query[0], tl.trans(_load(rows, H.key)))
        if H.rest:
            scores = tl.dot(query[1], tl.trans(_load(rows + H.key, H.rest)), scores)
        if H.rope:
            scores = tl.dot(query[2], tl.trans(_load(ropes + read * H.rope_stride, H.rope)), scores)
        if biases is not None:
            places = tl.multiple_of((origin + first) % RING, KEYS) + tl.arange(0, KEYS)
            bias = tl.load(biases[:, None] + places)
            scores += tl.where(keys[None, :] > last_seen[:, None] - RING, bias, 0.0)
        if MASKED:
            seen = keys[None, :] <= tl.minimum(last_seen, end - 1)[:, None]
            if H.window is not None:
                seen &= keys[None, :] > last_seen[:, None] - H.window
            scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        fade, weights = tl.exp2(top - new_top), tl.exp2(scores * scale - new_top[:, None])
        top, total = new_top, total * fade + tl.sum(weights, 1)
        values = _load(rows + H.key + H.rest + _slice_start(H), H.values // H.slices)
        sums = tl.dot(weights.to(tl.bfloat16), values, sums * fade[:, None])
    return top, total, sums


@kernel
def _attend_block(
    queries: tl.tensor,
    key_rows: tl.tensor,
    ropes: tl.tensor,
    sinks: tl.tensor,
    gates: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    count: tl.int32,
    key_count: tl.int32,
    lead: tl.int32,
    resume: tl.int32,
    scale: float,
    is_last: tl.int32,
    origin: tl.int32,
    SINK_STRIDE: tl.constexpr,
    RING: tl.constexpr,
    H: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Query `i` sees the block's keys up to `lead + i`.

    A sink stands for a block before the first, whose values are 0. Gates act after the last.
    """
    SLICE: tl.constexpr = H.values // H.slices
    VALUES: tl.constexpr = triton.next_power_of_2(SLICE) if SLICE > 16 else 16
    begin(EARLY)
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES  # rows with most keys start first
    rows = first + tl.arange(0, QUERIES)
    numbers = tl.minimum(rows, count - 1) * H.heads + head
    starts = queries + numbers * (H.key + H.rest + H.rope)
    main = _load(starts, H.key)
    query = (
        main,
        _load(starts + H.key, H.rest) if H.rest else main,
        _load(starts + H.key + H.rest, H.rope) if H.rope else main,
    )
    key_rows += head // (H.heads // H.key_heads) * (H.key + H.rest + H.values)
    state = (
        tl.full((QUERIES,), -1e30, tl.float32),
        tl.zeros((QUERIES,), tl.float32),
        tl.zeros((QUERIES, VALUES), tl.float32),
    )
    if H.window is None:
        edge = tl.maximum(tl.minimum(lead + first + 1 - RING, key_count), 0) // KEYS * KEYS
        state = _attend_keys(
            state, query, key_rows, ropes, lead + rows, 0, edge, scale, H, KEYS, False
        )
    else:
        edge = tl.maximum(lead + first + 1 - H.window, 0)
    if biases is not None:
        edge, biases = edge // KEYS * KEYS, biases + numbers * RING
    end = tl.minimum(lead + first + QUERIES, key_count)
    state = _attend_keys(
        state, query, key_rows, ropes, lead + rows, edge, end, scale, H, KEYS, True,
        biases, origin, RING,
    )  # fmt: skip
    top, total, sums = state

    columns = tl.arange(0, VALUES)[None, :]
    places = out + _slice_start(H) + numbers[:, None] * H.values + columns
    inside = (rows < count)[:, None] & (columns < SLICE)
    if H.slices > 1:
        log_sums += tl.program_id(2) * count * H.heads
    before = tl.load(log_sums + numbers, (rows < count) & (resume != 0), -float("inf"))
    if sinks is not None:
        sink = tl.load(sinks + tl.minimum(rows, count - 1) * SINK_STRIDE + head)
        before = tl.where(resume != 0, before, sink * LOG2_E)
    new_top = tl.maximum(top, before)
    fade, kept = tl.exp2(top - new_top), tl.exp2(before - new_top)
    total = total * fade + kept
    share = tl.where(total == 0, 0.0, 1 / total)
    earlier = tl.load(places, inside & (resume != 0), 0.0)
    sums = sums * (fade * share)[:, None] + earlier * (kept * share)[:, None]
    if gates is not None:
        gates += _slice_start(H) + numbers[:, None] * H.values + columns
        sums *= tl.load(gates, inside & (is_last != 0), 1.0)
    tl.store(places, sums, inside)
    tl.debug_barrier()  # all threads have read the sums that are replaced now
    tl.store(log_sums + numbers, new_top + tl.log2(total), rows < count)


def attend(
    device: Device,
    queries: Tensor,
    heads: Heads,
    scale: float,
    kv_up: Matrix | None,
    cache: PagedCache,
    batch: Batch,
    span: Span,
    out: Tensor,
    extras: Extras = NO_EXTRAS,
) -> None:
    """`queries`, `extras` and `out` hold only the span's rows. `kv_up` expands MLA's latents."""
    key_width = heads.key + heads.rest + heads.values
    tile = tiles.prompt_attention(device, queries.shape[2], power_of_two(heads.values))
    if heads.slices > 1:
        tile = tiles.AttentionTile(*((128, 32, 8, 2) if device.roomy else (64, 16, 4, 2)))
    block = footprint.KEY_BLOCK_BYTES // (2 * (heads.key_heads * key_width + heads.rope_stride))
    block = max(1, block // tile.keys) * tile.keys
    log_sums = out.new_empty(heads.slices, span.size, heads.heads)
    low = max(0, span.start + 1 - heads.window) if heads.window else 0
    if extras.ring:  # so that no tile of keys wraps round the ring. The page is the same
        low -= low % tile.keys
    for first in range(low, span.end, block):
        keys = range(first, min(first + block, span.end))
        key_rows, ropes = gather(device, cache, batch, span.slot, keys), None
        if kv_up:
            latents, ropes = key_rows.split(list(cache.parts), 1)
            key_rows = latents.new_empty(len(keys), kv_up.layout.rows)
            operand = Operand(latents)
            if kv_up.format.block or kv_up.format.has_trellis:
                operand = to_operand(device, latents, None, kv_up.format)
            gemm(device, operand, kv_up, key_rows, expected=block)
        device.launch(
            _attend_block,
            (heads.heads, ceil_div(span.size, tile.queries), heads.slices),
            queries,
            key_rows,
            ropes,
            *extras,
            out,
            log_sums,
            span.size,
            len(keys),
            span.start - first,
            int(first > low),
            scale * math.log2(math.e),
            int(keys.stop == span.end),
            first,
            SINK_STRIDE=extras.sink_stride,
            RING=extras.ring,
            H=heads,
            QUERIES=tile.queries,
            KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
