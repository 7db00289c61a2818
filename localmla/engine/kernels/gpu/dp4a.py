"""One token times some rows of a packed matrix, by integer dot products.

A chunk is 16 bytes of a row's codes, the load of one thread. Tiles are `[chunks, rows, 4 words]`:
in that order Triton lays a warp along the chunks, and needs no shared memory for the weights.
"""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.common import INTERPRETED, largest_size, prefetch, wait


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
def round_groups(groups: tl.tensor) -> Any:
    """`[groups, 32]` floats to levels, as the low bytes of int32, and `[groups, 1]` steps."""
    largest = largest_size(groups)
    # Adding 1.5 * 2^23 rounds to a whole number, which lands in the low bits.
    levels = (groups * (127 / largest) + 12582912.0).to(tl.int32, bitcast=True) & 255
    return levels, largest / 127


@triton.jit
def load_chunks(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    inside: tl.tensor,
    W: tl.constexpr,
) -> Any:
    """`codes` and `scales` are a matrix's, or `[chunks]` pointers to a matrix for each."""
    first_words = (codes + chunks * 4)[:, None] + rows[None, :] * (W.columns * W.bits // 32)
    word_places = tl.multiple_of(first_words[:, :, None] + tl.arange(0, 4), (1, 1, 16))
    words = tl.load(word_places, inside[:, None, None], 0)
    groups = tl.max_contiguous(chunks * (128 // W.bits) // W.group, 1)  # a scale for each thread
    places = (scales + groups)[:, None] + rows[None, :] * (W.columns // W.group)
    return words, tl.load(places, inside[:, None], 0.0)


@triton.jit
def multiply_chunks(
    words: tl.tensor, even: tl.tensor, odd: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """`[chunks, rows]` sums. For int8, `even` has the levels of all columns."""
    even, zero = even[:, None, :], tl.zeros_like(words)
    none = tl.zeros_like(even)
    if BITS == 4:
        odd = odd[:, None, :]
        sums = _dp4a(
            words >> 4 & 0x0F0F0F0F, odd + zero, _dp4a(words & 0x0F0F0F0F, even + zero, zero)
        )
        offsets = _dp4a(none + 0x08080808, odd, _dp4a(none + 0x08080808, even, none))
    else:
        sums = _dp4a(words, even + zero, zero)
        offsets = _dp4a(none - 0x7F7F7F80, even, none)  # 0x80808080
    return (tl.sum(sums, 2) - tl.sum(offsets, 2)).to(tl.float32)


@triton.jit
def _multiply_rounded(words: tl.tensor, x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    CHUNKS: tl.constexpr = words.shape[0]
    levels, steps = round_groups(x)
    levels, place = tl.reshape(levels, (CHUNKS, 4, 32 // BITS)), tl.arange(0, 32 // BITS)
    if BITS == 4:
        levels <<= place // 2 * 8
        even, odd = tl.sum(levels * (1 - place % 2), 2), tl.sum(levels * (place % 2), 2)
    else:
        even = tl.sum(levels << place * 8, 2)
        odd = even
    steps = tl.max(tl.reshape(tl.broadcast_to(steps, x.shape), (CHUNKS, 128 // BITS)), 1)
    # With `steps[:, None]`, Triton would move the weights' sums into the layout of `x`.
    return multiply_chunks(words, even, odd, BITS) * tl.trans(steps[None, :])


@triton.jit
def prefetch_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    W: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    ROW_BYTES: tl.constexpr = W.columns * W.bits // 8
    prefetch(codes.to(tl.int64) + first.to(tl.int64) * ROW_BYTES, count * ROW_BYTES, EARLY)
    if W.group:
        GROUPS: tl.constexpr = W.columns // W.group
        prefetch(scales + first * GROUPS, count * GROUPS * 2, EARLY)


@triton.jit
def multiply_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    W: tl.constexpr,
    CHUNKS: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """`matrix[rows] @ norm(x)`. With `WAIT`, it asks for weights before it waits for `x`."""
    TILE: tl.constexpr = CHUNKS * 128 // W.bits
    GROUP: tl.constexpr = 32 if W.group else 128 // W.bits
    places = tl.arange(0, TILE // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)
    sums = tl.zeros((CHUNKS, rows.shape[0]), tl.float32)
    squares = tl.zeros(places.shape, tl.float32)
    for tile in range((W.columns + TILE - 1) // TILE):
        columns = tile * TILE + places
        inside = (columns < W.columns) | (W.columns % TILE == 0)
        if W.group:
            chunks = tile * CHUNKS + tl.arange(0, CHUNKS)
            within = (chunks < W.columns * W.bits // 128) | (W.columns % TILE == 0)
            words, factors = load_chunks(codes, scales, rows, chunks, within, W)
        else:
            starts = codes + rows.to(tl.int64)[None, :, None] * W.columns
            weights = tl.load(starts + columns[:, None, :], inside[:, None, :], 0.0)
        if norm is not None:
            gains = tl.load(norm + columns, inside, 0.0)
        wait(WAIT)
        values = tl.load(x + columns, inside, 0.0)
        if norm is not None:
            squares += values * values
            values *= gains
        if W.group:
            sums += _multiply_rounded(words, values, W.bits) * factors.to(tl.float32)
        else:
            sums += tl.sum(weights.to(tl.float32) * values[:, None, :], 2)
    result = tl.sum(sums, 0)
    if norm is not None:  # rounding does not depend on a common factor, so that comes last
        result *= tl.rsqrt(tl.sum(tl.sum(squares, 1)) / W.columns + eps)
    return result
