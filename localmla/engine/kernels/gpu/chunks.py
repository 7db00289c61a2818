"""A few tokens times some rows of a matrix, without tensor cores.

A chunk is what one thread loads of a row: 16 bytes of codes, or 32 columns of a ggml type, int3 or
int2. Tiles are `[chunks, rows, 4 words]`: with a warp along the chunks, the weights need no shared
memory.

Activations are rounded in groups of 32, to int8 or fp16 as the weights' codec asks, and packed
into its planes. `codecs/base.py` defines those. A ggml type's are the two halves of a group.
"""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.blocks import locate_groups, multiply_half, unpack_groups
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
    matrix: tl.tuple,
    rows: tl.tensor,
    chunks: tl.tensor,
    inside: tl.tensor,
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> Any:
    """`rows` is `[1 or chunks, rows]`. With `[chunks]` pointers, each has a matrix of its own."""
    if W.block_bytes:
        loaded = unpack_groups(matrix, rows, chunks, inside, W)
    elif W.trellis:
        loaded = W.codec.load(locate_groups(matrix, rows, chunks, inside, W), W)
    else:
        loaded = _load_words(matrix, rows, chunks, inside, W, TILE)
    return loaded


@triton.jit
def _load_words(
    matrix: tl.tuple,
    rows: tl.tensor,
    chunks: tl.tensor,
    inside: tl.tensor,
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> Any:
    """The chunks' words, scales and zero points."""
    codes, scales, zeros, _ = matrix
    first_words = (codes + chunks * 4)[:, None] + rows * (W.row_bytes // 4)
    word_places = along_first_axis(first_words[:, :, None] + tl.arange(0, 4), 4)
    # A weight that is read once a step should not push code and activations out of the caches.
    POLICY: tl.constexpr = "" if TILE.rereads else "evict_first"
    words = tl.load(word_places, inside[:, None, None], 0, eviction_policy=POLICY)
    groups, starts = chunks * W.chunk // W.group, groups_before(rows, W)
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
    """`[chunks, rows]` sums for two `[chunks, 1, 4]` planes, before the activations' steps."""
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
    first, second = first[:, None, :], second[:, None, :]
    steps = tl.max(tl.reshape(tl.broadcast_to(steps, x.shape), (CHUNKS, W.chunk)), 1)
    # With `steps[:, None]`, Triton would move the weights' sums into the layout of `x`.
    return multiply_chunks(loaded, first, second, W) * tl.trans(steps[None, :])


@triton.jit
def _load_tile(
    matrix: tl.tuple,
    rows: tl.tensor,
    chunks: tl.tensor,
    W: tl.constexpr,
    TILE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> Any:
    if W.group:
        inside = (chunks < W.columns // W.chunk) | WHOLE
        loaded = load_chunks(matrix, rows[None, :], chunks, inside, W, TILE)
    else:
        columns = chunks[:, None, None] * W.chunk + tl.arange(0, W.chunk)
        starts = matrix[0] + rows.to(tl.int64)[None, :, None] * W.columns
        places = along_first_axis(starts + columns, W.chunk)
        loaded = (tl.load(places, (columns < W.columns) | WHOLE, 0.0),)
    return loaded


@triton.jit
def _multiply_tile(loaded: tl.tuple, x: tl.tensor, W: tl.constexpr) -> tl.tensor:
    if W.group:
        sums = _multiply_rounded(loaded, x, W)
    else:
        sums = tl.sum(loaded[0].to(tl.float32) * x[:, None, :], 2)
    return sums


@triton.jit
def _fold(sums: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Of two chunks STRIDE apart, each takes the sums of both for one half of the rows."""
    CHUNKS: tl.constexpr = sums.shape[0]
    HALF: tl.constexpr = sums.shape[1] // 2
    upper, lower = tl.split(tl.permute(tl.reshape(sums, (CHUNKS, 2, HALF)), (0, 2, 1)))
    is_second = tl.arange(0, CHUNKS)[:, None] & STRIDE != 0
    # Triton has no shuffle. A pair's sum of bits, less one's own, is the other's exactly.
    sent = tl.where(is_second, upper, lower).to(tl.int32, bitcast=True)
    sent = tl.reshape(sent, (CHUNKS // STRIDE // 2, 2, STRIDE, HALF))
    received = tl.reshape(tl.sum(sent, 1, keep_dims=True) - sent, (CHUNKS, HALF))
    return tl.where(is_second, lower, upper) + received.to(tl.float32, bitcast=True)


@triton.constexpr_function
def _count_folds(chunks: int, rows: int, warps: int) -> int:
    """How often a thread's rows can be halved.

    Were a warp to span several rows, the results would lie on lane bits with a gap between them.
    Triton 3.6 and 3.7 then get a later reduction of those results wrong.
    """
    if chunks < 32:
        return 0
    return min(32, rows, max(1, rows * chunks // (32 * warps))).bit_length() - 1


@triton.jit
def _sum_chunks(sums: tl.tensor, W: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """As `tl.sum(sums, 0)`, which would take five shuffles for every row that a thread holds.

    ggml's types measure slower with folds.
    """
    ROWS: tl.constexpr = sums.shape[1]
    FOLDS: tl.constexpr = 0 if W.block_bytes else _count_folds(sums.shape[0], ROWS, WARPS)
    for fold in tl.static_range(FOLDS):
        sums = _fold(sums, 1 << FOLDS - 1 - fold)
    sums = tl.reshape(sums, (sums.shape[0] >> FOLDS, 1 << FOLDS, ROWS >> FOLDS))
    return tl.reshape(tl.sum(sums, 0), (ROWS,))


@triton.jit
def multiply_rows(
    matrix: tl.tuple,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    W: tl.constexpr,
    TILE: tl.constexpr,
    WAIT: tl.constexpr,
    X_STRIDE: tl.constexpr,
) -> Any:
    """`matrix[rows] @ norm(x[t])` for each of the tile's tokens.

    With `WAIT`, it starts loading weights before it waits for the kernel that writes `x`.
    """
    CHUNKS: tl.constexpr = TILE.chunks
    WIDTH: tl.constexpr = CHUNKS * W.chunk
    WHOLE: tl.constexpr = W.columns % (TILE.ahead * WIDTH) == 0
    GROUP: tl.constexpr = 32 if W.group else W.chunk
    places = tl.arange(0, WIDTH // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)
    sums = [tl.zeros((CHUNKS, rows.shape[0]), tl.float32) for t in TILE.each_token]
    squares = [tl.zeros(places.shape, tl.float32) for t in TILE.each_token]
    for first in range(0, (W.columns + WIDTH - 1) // WIDTH, TILE.ahead):
        chunks = tl.arange(0, CHUNKS) + first * CHUNKS
        loaded = [
            _load_tile(matrix, rows, chunks + i * CHUNKS, W, TILE, WHOLE) for i in TILE.each_ahead
        ]
        columns = [places + (first + i) * WIDTH for i in TILE.each_ahead]
        inside = [(columns[i] < W.columns) | WHOLE for i in TILE.each_ahead]
        if W.ordered:
            columns = [tl.load(matrix[3] + columns[i], inside[i], 0) for i in TILE.each_ahead]
        if norm is not None:
            gains = [tl.load(norm + columns[i], inside[i], 0.0) for i in TILE.each_ahead]
        wait(WAIT)
        inputs = [
            [tl.load(x + t * X_STRIDE + columns[i], inside[i], 0.0) for t in TILE.each_token]
            for i in TILE.each_ahead
        ]
        for tile in tl.static_range(len(inputs)):
            values = inputs[tile]
            if norm is not None:
                squares = [squares[t] + values[t] * values[t] for t in TILE.each_token]
                values = [values[t] * gains[tile] for t in TILE.each_token]
            sums = [sums[t] + _multiply_tile(loaded[tile], values[t], W) for t in TILE.each_token]
    results = [_sum_chunks(sums[t], W, TILE.warps) for t in TILE.each_token]
    if norm is not None:  # dividing by the input's RMS can wait, since rounding ignores it
        shrinks = [tl.rsqrt(tl.sum(squares[t]) / W.columns + eps) for t in TILE.each_token]
        results = [results[t] * shrinks[t] for t in TILE.each_token]
    return results
