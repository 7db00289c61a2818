"""Sparse attention's queries, and its keys: means over groups of tokens, normed and rotated."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from localmla.checkpoint.mixers.indexer import Compression
from localmla.engine.cache.pages import PagedCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.gpu.common import begin, kernel, power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.paging import PAGE_TOKENS
from localmla.engine.kernels.weights import Compressor, Norm
from localmla.sizes import ceil_div

_ROTATED_NUMBERS = 2048  # of one program


@dataclass(frozen=True)
class KeyShape:
    """A `Compression` as compile-time numbers."""

    width: int
    block: int
    pool: int
    span: int
    at_once: int  # of the span's tokens
    input_width: int
    overlaps: bool
    rope_width: int
    first_rotated: int
    interleaved: bool

    @classmethod
    def of(cls, spec: Compression) -> "KeyShape":
        sizes = spec.width, power_of_two(spec.width, 16), spec.pool, spec.span, min(spec.span, 8)
        rope = spec.rope.width, spec.first_rotated, spec.rope.interleaved
        return cls(*sizes, spec.input_width, spec.overlaps, *rope)


@triton.jit
def pooled_row(
    pages: tl.tensor, groups: tl.tensor, wanted: tl.tensor, POOL: tl.constexpr
) -> tl.tensor:
    """In a cache of one head. A group's row lies in the page of its last token."""
    lasts = groups * POOL + (POOL - 1)
    page = tl.load(pages + lasts // PAGE_TOKENS, wanted, 0).to(tl.int64)
    return page * ((PAGE_TOKENS + POOL - 1) // POOL) + lasts % PAGE_TOKENS // POOL


@triton.jit
def _turns(rope_table: tl.tensor, position: tl.tensor, columns: tl.tensor, K: tl.constexpr) -> Any:
    """A rotated column is `cos * itself + sin * x[partner]`. Any other is its own partner."""
    turning = (columns >= K.first_rotated) & (columns < K.first_rotated + K.rope_width)
    inner = tl.where(turning, columns - K.first_rotated, 0)
    HALF: tl.constexpr = K.rope_width // 2
    if K.interleaved:
        pairs, partners = inner // 2, inner ^ 1
    else:
        pairs, partners = inner % HALF, (inner + HALF) % K.rope_width
    angles = rope_table + tl.maximum(position, 0) * K.rope_width + pairs
    sin = tl.load(angles + HALF, turning, 0.0)
    sin = tl.where(inner < partners, -sin, sin)
    return (
        tl.load(angles, turning, 1.0),
        sin,
        tl.where(turning, partners + K.first_rotated, columns),
    )


@kernel
def _keep_inputs(
    x: tl.tensor,
    norm: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    positions: tl.tensor,
    slots: tl.tensor,
    inputs: tl.tensor,
    input_table: tl.tensor,
    table_width: tl.int32,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    token, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(K.input_width))
    position, pages = tl.load(positions + token), input_table + tl.load(slots + token) * table_width
    row = pooled_row(pages, tl.maximum(position, 0), position >= 0, 1)
    wanted = (columns < K.input_width) & (position >= 0)
    values = tl.load(x + token * STRIDE + columns, wanted, 0.0)
    if norm is not None:
        is_value = columns < K.width
        mean = tl.sum(tl.where(is_value, values, 0.0)) / K.width
        centred = tl.where(is_value, values - mean, 0.0)
        normed = centred * tl.rsqrt(tl.sum(centred * centred) / K.width + eps)
        normed *= tl.load(norm + columns, is_value, 0.0)
        values = tl.where(is_value, normed + tl.load(norm_bias + columns, is_value, 0.0), values)
    tl.store(inputs + row * K.input_width + columns, values, wanted)


@triton.jit
def _mean(
    inputs: tl.tensor,
    pages: tl.tensor,
    gate_bias: tl.tensor,
    end: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
) -> tl.tensor:
    """`[1, block]`, of the group that ends before `end`. Without gates every token weighs 1."""
    total, sums = tl.zeros(columns.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
    top = total - 1e30
    for first in tl.range(0, K.span, K.at_once, num_stages=1):
        tokens = end - K.span + first + tl.arange(0, K.at_once)[:, None]
        wanted, tokens = (tokens >= 0) & (columns < K.width), tl.maximum(tokens, 0)
        places = columns + tl.where(tokens >= end - K.pool, K.width if K.overlaps else 0, 0)
        rows = inputs + pooled_row(pages, tokens, tokens < end, 1) * K.input_width + places
        values = tl.load(rows, wanted, 0.0).to(tl.float32)
        if gate_bias is None:
            total += K.at_once
            sums += tl.sum(values, 0, keep_dims=True)
        else:
            GATES: tl.constexpr = K.input_width // 2
            gates = tl.load(rows + GATES, wanted, 0.0).to(tl.float32)
            gates += tl.load(gate_bias + tokens % K.pool * GATES + places, wanted, -1e30)
            new_top = tl.maximum(top, tl.max(gates, 0, keep_dims=True))
            fade, weights = tl.exp(top - new_top), tl.exp(gates - new_top)
            top, total = new_top, total * fade + tl.sum(weights, 0, keep_dims=True)
            sums = sums * fade + tl.sum(weights * values, 0, keep_dims=True)
    return sums / total


@kernel
def _compress(
    x: tl.tensor,
    inputs: tl.tensor,
    input_table: tl.tensor,
    gate_bias: tl.tensor,
    norm: tl.tensor,
    norm_bias: tl.tensor,
    eps: float,
    rope_table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    table_width: tl.int32,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The key is computed twice: as it is, and with each column in its partner's place."""
    begin(EARLY)
    token = tl.program_id(0)
    end, slot = tl.load(positions + token) + 1, tl.load(slots + token)
    if (end == 0) | (end % K.pool != 0):
        return
    columns = tl.arange(0, K.block)[None, :]
    inside = columns < K.width
    cos, sin, partners = _turns(rope_table, end - K.pool, columns, K)
    if inputs is None:
        own = tl.load(x + token * STRIDE + columns, inside, 0.0)
        other = tl.load(x + token * STRIDE + partners, inside, 0.0)
    else:
        own = _mean(inputs, input_table + slot * table_width, gate_bias, end, columns, K)
        other = _mean(inputs, input_table + slot * table_width, gate_bias, end, partners, K)
    if norm_bias is not None:
        mean = tl.sum(own, 1, keep_dims=True) / K.width
        own, other = tl.where(inside, own - mean, 0.0), other - mean
    if norm is not None:
        shrink = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / K.width + eps)
        own *= shrink * tl.load(norm + columns, inside, 0.0)
        other *= shrink * tl.load(norm + partners, inside, 0.0)
    if norm_bias is not None:
        own += tl.load(norm_bias + columns, inside, 0.0)
        other += tl.load(norm_bias + partners, inside, 0.0)
    row = pooled_row(block_table + slot * table_width, end // K.pool - 1, end > 0, K.pool)
    tl.store(cache + row * K.width + columns, own * cos + other * sin, inside)


def compress(
    device: Device, x: Tensor, compressor: Compressor, caches: Sequence[PagedCache], batch: Batch
) -> None:
    constants, steps = (x.stride(0), KeyShape.of(compressor.spec)), (batch.positions, batch.slots)
    keys, *inputs = ((cache.rows, batch.block_tables[cache.group]) for cache in caches)
    table_width = keys[1].shape[1]  # all groups' tables have one shape
    norm = compressor.norm.weight, compressor.norm_bias, compressor.norm.eps
    no_norm = None, None, 0.0
    before, after = (norm, no_norm) if compressor.spec.norms_inputs else (no_norm, norm)
    if inputs:
        kept = *inputs[0], table_width
        device.launch(_keep_inputs, (len(x),), x, *before, *steps, *kept, *constants)
    device.launch(
        _compress,
        (len(x),),
        x,
        *(inputs[0] if inputs else (None, None)),
        compressor.gate_bias,
        *after,
        compressor.rope_table,
        *steps,
        *keys,
        table_width,
        *constants,
    )


@kernel
def _rotate_heads(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    rope_table: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    BACK: tl.constexpr,
    K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, K.block)[None, :]
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    wanted, starts = (heads < HEADS) & (columns < K.width), x + token * STRIDE + heads * K.width
    cos, sin, partners = _turns(rope_table, tl.load(positions + token), columns, K)
    own, other = tl.load(starts + columns, wanted, 0.0), tl.load(starts + partners, wanted, 0.0)
    if norm is not None:
        shrink = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / K.width + eps)
        own *= shrink * tl.load(norm + columns, columns < K.width, 0.0)
        other *= shrink * tl.load(norm + partners, columns < K.width, 0.0)
    turned = own * cos - other * sin if BACK else own * cos + other * sin
    tl.store(out + (token * HEADS + heads) * K.width + columns, turned, wanted)


def rotate_heads(
    device: Device,
    x: Tensor,
    norm: Norm | None,
    keys: Compression,
    rope_table: Tensor,
    positions: Tensor,
    out: Tensor,
    back: bool = False,
) -> None:
    """Norms each head of `x`, and rotates it as such keys are, or else `back`."""
    shape, heads = KeyShape.of(keys), x.shape[1] // keys.width
    block = min(power_of_two(heads), max(1, _ROTATED_NUMBERS // shape.block))
    norming = (norm.weight, norm.eps) if norm else (None, 0.0)
    operands = x, *norming, rope_table, positions, out, x.stride(0), heads, block, back, shape
    device.launch(_rotate_heads, (len(x), ceil_div(heads, block)), *operands)
