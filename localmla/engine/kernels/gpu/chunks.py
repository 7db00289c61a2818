"""A few tokens times some rows of a matrix, without tensor cores.

A chunk is what one thread loads of a row: 16 bytes of codes, or 32 columns of a ggml type. Tiles
are `[chunks, rows, 4 words]`: with a warp along the chunks, the weights need no shared memory.

Activations are rounded in groups of 32, to int8 or fp16 as the weights' codec asks, and packed
into its planes. `codecs/base.py` defines those. A ggml type's are the two halves of a group.
"""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.blocks import multiply_half, unpack_groups
from localmla.engine.kernels.gpu.common import along_first_axis, largest_size, wait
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
    """The pointers of `matrix` may be `[chunks]`, which gives each chunk a matrix of its own."""
    if W.block_bytes:
        loaded = unpack_groups(matrix, rows, chunks, inside, W)
    else:
        loaded = _load_words(matrix, rows, chunks, inside, W)
    return loaded


@triton.jit
def _load_words(
    matrix: tl.tuple, rows: tl.tensor, chunks: tl.tensor, inside: tl.tensor, W: tl.constexpr
) -> Any:
    """The chunks' words, scales and zero points."""
    codes, scales, zeros, _ = matrix
    first_words = (codes + chunks * 4)[:, None] + rows[None, :] * (W.row_bytes // 4)
    word_places = along_first_axis(first_words[:, :, None] + tl.arange(0, 4), 4)
    words = tl.load(word_places, inside[:, None, None], 0)
    groups, starts = chunks * W.chunk // W.group, groups_before(rows, W)[None, :]
    factors = tl.load(along_first_axis((scales + groups)[:, None] + starts), inside[:, None], 0.0)
    if W.zeros:
        zero_places = along_first_axis((zeros + groups)[:, None] + starts)
        zero = tl.load(zero_places, inside[:, None], 0).to(tl.int32)
    else:
        zero = tl.full((1, 1), W.codec.zero, tl.int32)
    return words, factors, zero


@triton.jit
def multiply_chunks(
    loaded: tl.tuple, first: tl.tensor, second: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """`[chunks, rows]` sums for two `[chunks, 4]` planes, before the activations' steps."""
    first, second = first[:, None, :], second[:, None, :]
    if W.block_bytes:
        sums = multiply_half(loaded[0], first, W) + multiply_half(loaded[1], second, W)
    else:
        words, factors, zero = loaded
        sums = W.codec.dot(words, first, second, zero, W) * factors.to(tl.float32)
    return sums


@triton.jit
def _to_planes(levels: tl.tensor, W: tl.constexpr) -> Any:
    """`[groups, 32]` levels as two planes of `[chunks, 4]` words."""
    CHUNKS: tl.constexpr = levels.numel // W.chunk
    if W.block_bytes:
        words = tl.sum(tl.reshape(levels, (CHUNKS, 2, 4, 4)) << 8 * tl.arange(0, 4), 3)
        levels, plane = tl.permute(words, (0, 2, 1)), tl.arange(0, 2)
    else:
        plane, place = W.codec.places(tl.arange(0, W.chunk // 4), W)
        levels = tl.reshape(levels, (CHUNKS, 4, W.chunk // 4)) << place * (8 * W.codec.input_bytes)
    # Summing over axis 1 instead, Triton would move the weights into the layout of the levels.
    return tl.sum(levels * (1 - plane), 2), tl.sum(levels * plane, 2)


@triton.jit
def _multiply_rounded(loaded: tl.tuple, x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    CHUNKS: tl.constexpr = x.numel // W.chunk
    levels, steps = round_groups(x, W)
    first, second = _to_planes(levels, W)
    steps = tl.max(tl.reshape(tl.broadcast_to(steps, x.shape), (CHUNKS, W.chunk)), 1)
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
    TILE: tl.constexpr = CHUNKS * W.chunk
    GROUP: tl.constexpr = 32 if W.group else W.chunk
    places = tl.arange(0, TILE // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)
    sums = [tl.zeros((CHUNKS, rows.shape[0]), tl.float32) for t in TOKENS]
    squares = [tl.zeros(places.shape, tl.float32) for t in TOKENS]
    for tile in range((W.columns + TILE - 1) // TILE):
        columns = tile * TILE + places
        inside = (columns < W.columns) | (W.columns % TILE == 0)
        if W.group:
            chunks = tile * CHUNKS + tl.arange(0, CHUNKS)
            within = (chunks < W.columns // W.chunk) | (W.columns % TILE == 0)
            loaded = load_chunks(matrix, rows, chunks, within, W)
        else:
            starts = matrix[0] + rows.to(tl.int64)[None, :, None] * W.columns
            places_of_weights = along_first_axis(starts + columns[:, None, :], W.chunk)
            weights = tl.load(places_of_weights, inside[:, None, :], 0.0)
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
