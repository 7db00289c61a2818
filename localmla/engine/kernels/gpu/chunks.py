"""A few tokens times some rows of a matrix, without tensor cores.

A chunk is 16 bytes of a row's codes, the load of one thread. Tiles are `[chunks, rows, 4 words]`:
in that order Triton lays a warp along the chunks, and needs no shared memory for the weights.

Activations are rounded in groups of 32, to int8 for `dp4a` or, for fp8 weights, to fp16. Those that
meet one word of codes are packed into one word in each of two planes.
"""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.common import INTERPRETED, largest_size, wait
from localmla.engine.kernels.gpu.fp8 import LARGEST_HALF, multiply_word
from localmla.engine.kernels.gpu.packed import NF4_STEPS, groups_before, nf4_bytes


@triton.jit
def _dp4a(codes: tl.tensor, levels: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the products of four unsigned bytes by four signed ones."""
    if INTERPRETED:
        for shift in tl.static_range(0, 32, 8):
            sums += (codes >> shift & 255) * (levels << (24 - shift) >> 24)
    else:
        sums = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [codes, levels, sums],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    return sums


@triton.jit
def round_groups(groups: tl.tensor, W: tl.constexpr) -> Any:
    """`[groups, 32]` floats to levels, as the low bits of int32, and `[groups, 1]` steps."""
    TOP: tl.constexpr = LARGEST_HALF if W.element == "fp8" else 127
    largest = largest_size(groups)
    scaled = groups * (TOP / largest)
    if W.element == "fp8":
        levels = scaled.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    else:  # adding 1.5 * 2^23 rounds to a whole number, which lands in the low bits
        levels = (scaled + 12582912.0).to(tl.int32, bitcast=True) & 255
    return levels, largest / TOP


@triton.jit
def plane_and_place(columns: tl.tensor, W: tl.constexpr) -> Any:
    """For the columns of one word of codes: each level's plane, and its place in that word."""
    if W.element == "int4":
        plane, place = columns % 2, columns // 2
    elif W.element == "nf4":
        plane, place = columns // 4, columns % 4 ^ 1
    elif W.element == "fp8":
        plane, place = columns // 2, columns % 2
    else:
        plane, place = columns * 0, columns
    return plane, place


@triton.jit
def load_chunks(
    matrix: tl.tuple, rows: tl.tensor, chunks: tl.tensor, inside: tl.tensor, W: tl.constexpr
) -> Any:
    """Words, scales and zeros. The matrix's pointers may be `[chunks]`, with a matrix for each."""
    codes, scales, zeros, _ = matrix
    first_words = (codes + chunks * 4)[:, None] + rows[None, :] * (W.columns * W.bits // 32)
    word_places = tl.multiple_of(first_words[:, :, None] + tl.arange(0, 4), (1, 1, 16))
    words = tl.load(word_places, inside[:, None, None], 0)
    groups = tl.max_contiguous(chunks * (128 // W.bits) // W.group, 1)  # a scale for each thread
    starts = groups_before(rows, W)[None, :]
    factors = tl.load((scales + groups)[:, None] + starts, inside[:, None], 0.0)
    if W.zeros:
        zero = tl.load((zeros + groups)[:, None] + starts, inside[:, None], 0).to(tl.int32)
    else:
        zero = tl.full((1, 1), 2**15 if W.element == "nf4" else 2 ** (W.bits - 1), tl.int32)
    return words, factors, zero


@triton.jit
def multiply_chunks(
    loaded: tl.tuple, first: tl.tensor, second: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """`[chunks, rows]` sums, from both planes' `[chunks, 4]` words. They lack the levels' step."""
    words, factors, zero = loaded
    first, second = first[:, None, :], second[:, None, :]
    none, ones = tl.zeros_like(words), tl.zeros_like(first) + 0x01010101
    total = _dp4a(ones, first, tl.zeros_like(first))
    if W.bits == 4:
        total = _dp4a(ones, second, total)
    first, second = first + none, second + none
    if W.element == "fp8":
        result = tl.sum(multiply_word(words, first, second), 2)
    else:
        if W.element == "int4":
            sums = _dp4a(words >> 4 & 0x0F0F0F0F, second, _dp4a(words & 0x0F0F0F0F, first, none))
        elif W.element == "nf4":
            high, low = nf4_bytes(words)
            next_high, next_low = nf4_bytes(words >> 16)
            sums = _dp4a(next_high, second, _dp4a(high, first, none)) << 8
            sums = _dp4a(next_low, second, _dp4a(low, first, sums))
        else:
            sums = _dp4a(words, first, none)
        result = (tl.sum(sums, 2) - tl.sum(total, 2) * zero).to(tl.float32)
    if W.element == "nf4":
        result *= 1 / NF4_STEPS
    return result * factors.to(tl.float32)


@triton.jit
def _multiply_rounded(loaded: tl.tuple, x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    CHUNKS: tl.constexpr = loaded[0].shape[0]
    levels, steps = round_groups(x, W)
    plane, place = plane_and_place(tl.arange(0, 32 // W.bits), W)
    levels = tl.reshape(levels, (CHUNKS, 4, 32 // W.bits))
    levels <<= place * (16 if W.element == "fp8" else 8)
    first, second = tl.sum(levels * (1 - plane), 2), tl.sum(levels * plane, 2)
    steps = tl.max(tl.reshape(tl.broadcast_to(steps, x.shape), (CHUNKS, 128 // W.bits)), 1)
    # With `steps[:, None]`, Triton would move the weights' sums into the layout of `x`.
    return multiply_chunks(loaded, first, second, W) * tl.trans(steps[None, :])


@triton.jit
def _finish(sums: tl.tensor, squares: tl.tensor, eps: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Rounding does not depend on a common factor, so the norm's comes last."""
    return tl.sum(sums, 0) * tl.rsqrt(tl.sum(tl.sum(squares, 1)) / W.columns + eps)


@triton.jit
def multiply_rows(
    matrix: tl.tuple,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    W: tl.constexpr,
    CHUNKS: tl.constexpr,
    WAIT: tl.constexpr,
    TOKENS: tl.tuple,
    X_STRIDE: tl.constexpr,
) -> Any:
    """`matrix[rows] @ norm(x[t])` for each `t` of TOKENS, which are 0, 1 and so on.

    With `WAIT`, it asks for weights before it waits for `x`.
    """
    TILE: tl.constexpr = CHUNKS * 128 // W.bits
    GROUP: tl.constexpr = 32 if W.group else 128 // W.bits
    places = tl.arange(0, TILE // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)
    sums = [tl.zeros((CHUNKS, rows.shape[0]), tl.float32) for t in TOKENS]
    squares = [tl.zeros(places.shape, tl.float32) for t in TOKENS]
    for tile in range((W.columns + TILE - 1) // TILE):
        columns = tile * TILE + places
        inside = (columns < W.columns) | (W.columns % TILE == 0)
        if W.group:
            chunks = tile * CHUNKS + tl.arange(0, CHUNKS)
            within = (chunks < W.columns * W.bits // 128) | (W.columns % TILE == 0)
            loaded = load_chunks(matrix, rows, chunks, within, W)
        else:
            starts = matrix[0] + rows.to(tl.int64)[None, :, None] * W.columns
            weights = tl.load(starts + columns[:, None, :], inside[:, None, :], 0.0)
        if W.ordered:
            columns = tl.load(matrix[3] + columns, inside, 0)
        if norm is not None:
            gains = tl.load(norm + columns, inside, 0.0)
        wait(WAIT)
        values = [tl.load(x + t * X_STRIDE + columns, inside, 0.0) for t in TOKENS]
        if norm is not None:
            squares = [squares[t] + values[t] * values[t] for t in TOKENS]
            values = [values[t] * gains for t in TOKENS]
        if W.group:
            sums = [sums[t] + _multiply_rounded(loaded, values[t], W) for t in TOKENS]
        else:
            weights = weights.to(tl.float32)
            sums = [sums[t] + tl.sum(weights * values[t][:, None, :], 2) for t in TOKENS]
    if norm is None:
        results = [tl.sum(sums[t], 0) for t in TOKENS]
    else:
        results = [_finish(sums[t], squares[t], eps, W) for t in TOKENS]
    return results
