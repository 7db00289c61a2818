"""A few tokens times some rows of a matrix, without tensor cores.

A chunk is 16 bytes of a row's codes, the load of one thread. Tiles are `[chunks, rows, 4 words]`:
in that order Triton lays a warp along the chunks, and needs no shared memory for the weights.

Activations are rounded in groups of 32, to int8 or fp16 as the weights' codec asks, and packed
into its planes. `codecs/base.py` defines those.
"""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.common import largest_size, wait
from localmla.engine.kernels.gpu.packed import groups_before

_LARGEST_HALF = tl.constexpr(16)  # so that four products with levels up to 448 add up within fp16


@triton.jit
def round_groups(groups: tl.tensor, W: tl.constexpr) -> Any:
    """`[groups, 32]` floats to levels, as the low bits of int32, and `[groups, 1]` steps."""
    TOP: tl.constexpr = _LARGEST_HALF if W.codec.input_bytes == 2 else 127
    largest = largest_size(groups)
    scaled = groups * (TOP / largest)
    if W.codec.input_bytes == 2:
        levels = scaled.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    else:  # adding 1.5 * 2^23 rounds to a whole number, which lands in the low bits
        levels = (scaled + 12582912.0).to(tl.int32, bitcast=True) & 255
    return levels, largest / TOP


@triton.jit
def load_chunks(
    matrix: tl.tuple, rows: tl.tensor, chunks: tl.tensor, inside: tl.tensor, W: tl.constexpr
) -> Any:
    """The chunks' words, scales and zero points.

    The pointers of `matrix` may be `[chunks]`, which gives each chunk a matrix of its own.
    """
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
        zero = tl.full((1, 1), W.codec.zero, tl.int32)
    return words, factors, zero


@triton.jit
def multiply_chunks(
    loaded: tl.tuple, first: tl.tensor, second: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """`[chunks, rows]` sums for two `[chunks, 4]` planes, before the activations' steps."""
    words, factors, zero = loaded
    sums = W.codec.dot(words, first[:, None, :], second[:, None, :], zero, W)
    return sums * factors.to(tl.float32)


@triton.jit
def _multiply_rounded(loaded: tl.tuple, x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    CHUNKS: tl.constexpr = loaded[0].shape[0]
    levels, steps = round_groups(x, W)
    plane, place = W.codec.places(tl.arange(0, 32 // W.bits), W)
    levels = tl.reshape(levels, (CHUNKS, 4, 32 // W.bits))
    levels <<= place * (8 * W.codec.input_bytes)
    first, second = tl.sum(levels * (1 - plane), 2), tl.sum(levels * plane, 2)
    steps = tl.max(tl.reshape(tl.broadcast_to(steps, x.shape), (CHUNKS, 128 // W.bits)), 1)
    # With `steps[:, None]`, Triton would move the weights' sums into the layout of `x`.
    return multiply_chunks(loaded, first, second, W) * tl.trans(steps[None, :])


@triton.jit
def _finish(sums: tl.tensor, squares: tl.tensor, eps: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Sums the chunks and divides by the input's RMS, which can wait: rounding ignores it."""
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

    With `WAIT`, it starts loading weights before it waits for the kernel that writes `x`.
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
