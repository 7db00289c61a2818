"""From projections to attention's inputs: bias, norms, rope, new cache rows and MLA's absorption.

Queries come out in bf16. The softmax scale is left to the attention kernels.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.gpu.common import (
    kernel,
    power_of_two,
    release_next,
    wait,
)
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.packed import expand, packing_of, parts_of
from localmla.engine.kernels.gpu.paging import Paging, pages_of, row_of, store_part
from localmla.engine.kernels.weights import GroupedHeads, LatentHeads, SplitKvUp
from localmla.sizes import ceil_div

_ABSORBED_TOKENS, _ABSORBED_COLUMNS = tl.constexpr(16), tl.constexpr(32)


@triton.jit
def _turns(
    rope_table: tl.tensor,
    position: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> Any:
    """`[1, BLOCK]` each: a rotated column is `cos * itself + sin * x[partner]`."""
    columns = tl.arange(0, BLOCK)[None, :]
    if INTERLEAVED:
        pairs, partners = columns // 2, columns ^ 1
    else:
        pairs, partners = columns % (WIDTH // 2), (columns + WIDTH // 2) % WIDTH
    angles = rope_table + tl.maximum(position, 0) * WIDTH + pairs
    cos, sin = (
        tl.load(angles, columns < WIDTH, 0.0),
        tl.load(angles + WIDTH // 2, columns < WIDTH, 0.0),
    )
    return cos, tl.where(columns < partners, -sin, sin), partners


@triton.jit
def _rotated(starts: tl.tensor, turns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    cos, sin, partners = turns
    columns = tl.arange(0, cos.shape[1])[None, :]
    inside = columns < WIDTH
    return (
        tl.load(starts + columns, inside, 0.0) * cos + tl.load(starts + partners, inside, 0.0) * sin
    )


@triton.jit
def _mean_square(
    row: tl.tensor, bias: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """Of `COUNT` columns of `row + bias`, from `FIRST` on."""
    columns = FIRST + tl.arange(0, triton.next_power_of_2(COUNT))
    x = tl.load(row + columns, columns < FIRST + COUNT, 0.0)
    if bias is not None:
        x += tl.load(bias + columns, columns < FIRST + COUNT, 0.0)
    return tl.sum(x * x) / COUNT


@kernel
def _prepare_grouped(
    qkv: tl.tensor,
    bias: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    value_norm: tl.tensor,
    eps: float,
    rope_table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int32,
    queries: tl.tensor,
    gates: tl.tensor,
    HEADS: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    ROPE_WIDTH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORM_ALL_HEADS: tl.constexpr,
    C: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes a cache head's group of queries, and its key as one more of them.

    A norm's weights are folded into cos and sin, and its divisor is applied after the rotation.
    """
    GROUP: tl.constexpr = HEADS // C.heads
    # In heads of a row of `qkv`: from one query to the next, to the first key, to the first value.
    PITCH: tl.constexpr = 1 if gates is None else 2
    KEYS: tl.constexpr = HEADS * PITCH
    VALUES: tl.constexpr = KEYS if KEYS_AS_VALUES else KEYS + C.heads
    release_next(EARLY)
    token, head = tl.program_id(0), tl.program_id(1)
    members = tl.arange(0, triton.next_power_of_2(GROUP + 1))[:, None]
    columns = tl.arange(0, C.first_block)[None, :]
    inside, is_query = columns < C.first, members < GROUP
    position = tl.load(positions + token)
    row = row_of(
        block_table + tl.load(slots + token) * table_width, head, tl.maximum(position, 0), C
    )
    cos, sin, partners = _turns(rope_table, position, ROPE_WIDTH, C.first_block, INTERLEAVED)
    if C.first > ROPE_WIDTH:  # the other channels pass unchanged
        cos = tl.where(columns < ROPE_WIDTH, cos, 1.0)
    if query_norm is not None:
        gains = tl.where(is_query, query_norm, key_norm)
        if NORM_ALL_HEADS:
            gains += tl.where(is_query, head * GROUP + members, head) * C.first
        cos *= tl.load(gains + columns, inside, 0.0)
        sin *= tl.load(gains + partners, inside, 0.0)
    if value_norm is not None:
        value_gains = tl.load(value_norm + columns, inside, 0.0)
    wait(EARLY)
    qkv += token * (VALUES + C.heads) * C.first
    offsets = tl.where(is_query, (head * GROUP + members) * PITCH, KEYS + head) * C.first
    starts = qkv + offsets
    value = tl.load(qkv + (VALUES + head) * C.first + columns, inside, 0.0)
    x = _rotated(starts, (cos, sin, partners), C.first)
    if bias is not None:
        value += tl.load(bias + (VALUES + head) * C.first + columns, inside, 0.0)
        x += _rotated(bias + offsets, (cos, sin, partners), C.first)
    if value_norm is not None:
        value *= value_gains * tl.rsqrt(tl.sum(value * value, 1, keep_dims=True) / C.first + eps)
    if NORM_ALL_HEADS:
        tl.static_assert(gates is None)
        of_queries = _mean_square(qkv, bias, 0, HEADS * C.first)
        of_keys = _mean_square(qkv, bias, HEADS * C.first, C.heads * C.first)
        x *= tl.rsqrt(tl.where(is_query, of_queries, of_keys) + eps)
    elif query_norm is not None:
        plain = tl.load(starts + columns, inside, 0.0)
        if bias is not None:
            plain += tl.load(bias + offsets + columns, inside, 0.0)
        x *= tl.rsqrt(tl.sum(plain * plain, 1, keep_dims=True) / C.first + eps)
    places = queries + (token * HEADS + head * GROUP + members) * C.first + columns
    tl.store(places, x, is_query & inside)
    if gates is not None:
        gate = tl.load(starts + C.first + columns, is_query & inside, 0.0)
        if bias is not None:
            gate += tl.load(bias + offsets + C.first + columns, is_query & inside, 0.0)
        places = gates + (token * HEADS + head * GROUP + members) * C.first + columns
        tl.store(places, tl.sigmoid(gate), is_query & inside)
    store_part(
        cache, cache_scales, row + members * 0, (members == GROUP) & (position >= 0), x, C, 0
    )
    rows = row + tl.zeros((1, 1), tl.int32)
    store_part(cache, cache_scales, rows, (rows >= 0) & (position >= 0), value, C, 1)


def prepare_grouped(
    device: Device, qkv: Tensor, heads: GroupedHeads, cache: PagedCache, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    """Caches the keys and values. Returns the queries, and the sigmoids of any output gates.

    Both are `[tokens, heads, head width]`.
    """
    spec, norms = heads.spec, (heads.query_norm, heads.key_norm, heads.value_norm)
    [eps] = {norm.eps for norm in norms if norm} or {0.0}
    queries = qkv.new_empty(len(qkv), spec.heads, spec.head_width, dtype=torch.bfloat16)
    gates = torch.empty_like(queries, dtype=torch.float16) if spec.output_gate else None
    paging = Paging.of(cache)
    device.launch(
        _prepare_grouped,
        (len(qkv), spec.kv_heads),
        qkv,
        heads.bias,
        *(norm.weight if norm else None for norm in norms),
        eps,
        heads.rope_table,
        batch.positions,
        batch.slots,
        *pages_of(cache, batch),
        queries,
        gates,
        HEADS=spec.heads,
        KEYS_AS_VALUES=spec.keys_as_values,
        ROPE_WIDTH=spec.rope.width,
        INTERLEAVED=spec.rope.interleaved,
        NORM_ALL_HEADS=spec.qk_norm == "all heads",
        C=paging,
        num_warps=max(4, paging.first_block // 32),
    )
    return queries, gates


@triton.jit
def _absorb(
    queries: tl.tensor,
    kv_up: tl.tuple,
    out: tl.tensor,
    task: tl.tensor,
    count: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    W: tl.constexpr,
    SPLIT: tl.constexpr,
    C: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Some columns of one head's `nope @ Wk`, for all tokens.

    With SPLIT, `kv_up` is only the keys' half, transposed.
    """
    head = task // (C.first // _ABSORBED_COLUMNS)
    first = task % (C.first // _ABSORBED_COLUMNS) * _ABSORBED_COLUMNS
    features = tl.arange(0, triton.next_power_of_2(NOPE) if NOPE > 16 else 16)
    if SPLIT:
        rows = head * C.first + first + tl.arange(0, _ABSORBED_COLUMNS)
        weights = tl.trans(expand(kv_up, rows[:, None], 0, W, features.shape[0]))
    else:
        rows = head * (W.rows // HEADS) + tl.minimum(features, NOPE - 1)
        weights = expand(kv_up, rows[:, None], first, W, _ABSORBED_COLUMNS)
    weights = weights.to(tl.bfloat16)
    wait(EARLY)
    for start in tl.range(0, count, _ABSORBED_TOKENS, num_stages=1):
        tokens = start + tl.arange(0, _ABSORBED_TOKENS)[:, None]
        places = queries + tokens * QUERY_STRIDE + head * (NOPE + C.second) + features
        nope = tl.load(places, (tokens < count) & (features < NOPE), 0.0)
        targets = out + (tokens * HEADS + head) * C.width + first + tl.arange(0, _ABSORBED_COLUMNS)
        tl.store(targets, tl.dot(nope.to(tl.bfloat16), weights), tokens < count)


@kernel
def _prepare_latent(
    queries: tl.tensor,
    latents: tl.tensor,
    norm: tl.tensor,
    eps: float,
    kv_up: tl.tuple,
    rope_table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int32,
    out: tl.tensor,
    first_token: tl.int32,
    count: tl.int32,
    QUERY_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    W: tl.constexpr,
    SPLIT: tl.constexpr,
    C: tl.constexpr,
    ABSORB: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each token has a program that fills the cache, and some that rotate its queries.

    The programs after those multiply the queries by `Wk`, if they are to be absorbed.
    """
    FIRST: tl.constexpr = C.first if ABSORB else NOPE
    TASKS: tl.constexpr = 1 + (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    release_next(EARLY)
    number, task = tl.program_id(0) // TASKS, tl.program_id(0) % TASKS
    if number < count:
        token = first_token + number
        position = tl.load(positions + token)
        turns = _turns(rope_table, position, C.second, C.second_block, INTERLEAVED)
        if task == 0:
            pages = block_table + tl.load(slots + token) * table_width
            rows = row_of(pages, 0, tl.maximum(position, 0), C) + tl.zeros((1, 1), tl.int32)
            ranks = tl.arange(0, C.first_block)[None, :]
            gains = tl.load(norm + ranks, ranks < C.first, 0.0)
            wait(EARLY)
            latent = tl.load(latents + token * LATENT_STRIDE + ranks, ranks < C.first, 0.0)
            key = _rotated(latents + token * LATENT_STRIDE + C.first, turns, C.second)
            latent *= gains * tl.rsqrt(tl.sum(latent * latent, 1, keep_dims=True) / C.first + eps)
            store_part(cache, cache_scales, rows, (rows >= 0) & (position >= 0), latent, C, 0)
            store_part(cache, cache_scales, rows, (rows >= 0) & (position >= 0), key, C, 1)
        else:
            wait(EARLY)
            heads = (task - 1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
            heads = tl.minimum(heads, HEADS - 1)[:, None]
            starts = queries + token * QUERY_STRIDE + heads * (NOPE + C.second)
            targets = out + (number * HEADS + heads) * (FIRST + C.second)
            turned = tl.arange(0, C.second_block)[None, :]
            tl.store(
                targets + FIRST + turned,
                _rotated(starts + NOPE, turns, C.second),
                turned < C.second,
            )
            if not ABSORB:
                features = tl.arange(0, triton.next_power_of_2(NOPE))[None, :]
                within = features < NOPE
                tl.store(targets + features, tl.load(starts + features, within), within)
    elif ABSORB:
        task = tl.program_id(0) - count * TASKS
        first_query = queries + first_token * QUERY_STRIDE
        _absorb(first_query, kv_up, out, task, count, QUERY_STRIDE, HEADS, NOPE, W, SPLIT, C, EARLY)


def prepare_latent(
    device: Device,
    queries: Tensor,
    latents: Tensor,
    heads: LatentHeads,
    cache: PagedCache,
    batch: Batch,
    rows: range,
    absorb: bool,
) -> Tensor:
    """The queries of `rows`: `[nope | rope]`, or `[nope @ Wk | rope]` if absorbed."""
    spec = heads.spec
    key_up = heads.kv_up.keys if isinstance(heads.kv_up, SplitKvUp) else heads.kv_up
    width = sum(cache.parts) if absorb else spec.query_width
    out = queries.new_empty(len(rows), spec.heads, width, dtype=torch.bfloat16)
    head_block = min(16, power_of_two(spec.heads))
    absorbers = spec.heads * spec.rank // _ABSORBED_COLUMNS.value if absorb else 0
    device.launch(
        _prepare_latent,
        (len(rows) * (1 + ceil_div(spec.heads, head_block)) + absorbers,),
        queries,
        latents,
        heads.latent_norm.weight,
        heads.latent_norm.eps,
        parts_of(key_up),
        heads.rope_table,
        batch.positions,
        batch.slots,
        *pages_of(cache, batch),
        out,
        rows.start,
        len(rows),
        QUERY_STRIDE=queries.stride(0),
        LATENT_STRIDE=latents.stride(0),
        HEADS=spec.heads,
        NOPE=spec.nope_width,
        INTERLEAVED=spec.rope.interleaved,
        W=packing_of(key_up.layout),
        SPLIT=key_up is not heads.kv_up,
        C=Paging.of(cache),
        ABSORB=absorb,
        HEAD_BLOCK=head_block,
    )
    return out
