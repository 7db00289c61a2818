"""The weights with which a sublayer reads and rejoins the streams of an mHC residual.

Their matrix has few rows and is very wide, so programs take pieces of its columns, and the next
kernel adds up their sums.
"""

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import begin, kernel, power_of_two, release_next, wait
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.weights import SinkhornMix
from localmla.sizes import ceil_div

_TOKENS, _PIECE, _DEPTH = tl.constexpr(16), tl.constexpr(512), tl.constexpr(64)
_SUMS = tl.constexpr(32)  # of a piece: those of the matrix's rows, and last that of the squares
_MOST_FOR_GEMV, _BAND = 8, tl.constexpr(8)  # tokens, and then the sums of one program


@kernel
def _project_one_row(
    x: tl.tensor,
    matrix: tl.tensor,
    sums: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For a few tokens: a program loads all of its weights at once, before it waits."""
    release_next(EARLY)
    piece, token = tl.program_id(0), tl.program_id(2)
    rows = tl.program_id(1) * _BAND + tl.arange(0, _BAND)[:, None]
    columns = piece * _PIECE + tl.arange(0, _PIECE)[None, :]
    weights = tl.load(matrix + rows * WIDTH + columns, (rows < ROWS) & (columns < WIDTH), 0.0)
    wait(EARLY)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0)
    results = tl.sum(values * tl.where(rows == _SUMS - 1, values, weights), 1, keep_dims=True)
    tl.store(sums + (token * tl.num_programs(0) + piece) * _SUMS + rows, results)


@kernel
def _project_streams(
    x: tl.tensor,
    matrix: tl.tensor,
    sums: tl.tensor,
    count: tl.int32,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    piece, rows = tl.program_id(0), tl.arange(0, _SUMS)
    tokens = tl.program_id(1) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    products, squares = (
        tl.zeros((_TOKENS, _SUMS), tl.float32),
        tl.zeros((_TOKENS, _DEPTH), tl.float32),
    )
    for start in tl.range(0, _PIECE, _DEPTH, num_stages=4):
        columns = piece * _PIECE + start + tl.arange(0, _DEPTH)[None, :]
        values = tl.load(x + tokens * WIDTH + columns, (tokens < count) & (columns < WIDTH), 0.0)
        wanted = (rows[:, None] < ROWS) & (columns < WIDTH)
        weights = tl.load(matrix + rows[:, None] * WIDTH + columns, wanted, 0.0)
        products = tl.dot(values, tl.trans(weights), products)
        squares += values * values
    results = tl.where(rows[None, :] == _SUMS - 1, tl.sum(squares, 1, keep_dims=True), products)
    places = sums + (tokens * tl.num_programs(0) + piece) * _SUMS + rows[None, :]
    tl.store(places, results, tokens < count)


@triton.jit
def _logits(
    sums: tl.tensor, bias: tl.tensor, rows: tl.tensor, wanted: tl.tensor, shrink: tl.tensor,
    PIECES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of a table of the matrix's rows."""
    pieces = tl.arange(0, triton.next_power_of_2(PIECES))[:, None, None]
    parts = tl.load(sums + pieces * _SUMS + rows[None, :, :], (pieces < PIECES) & wanted[None], 0.0)
    return tl.sum(parts, 0) * shrink + tl.load(bias + rows, wanted, 0.0)


@kernel
def _weigh_streams(
    x: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    norm_eps: float,
    out: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    S: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Programs mix some columns each. If there are `weights`, one more makes those."""
    begin(EARLY)
    token, first = tl.program_id(0), tl.program_id(1) * _PIECE
    sums, pieces = sums + token * PIECES * _SUMS, tl.arange(0, triton.next_power_of_2(PIECES))
    squares = tl.sum(tl.load(sums + pieces * _SUMS + (_SUMS - 1), pieces < PIECES, 0.0))
    shrink = tl.rsqrt(squares / (S.count * WIDTH) + norm_eps)
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    if first < WIDTH:
        shares = tl.sigmoid(_logits(sums, bias, i, i < S.count, shrink, PIECES)) + S.eps
        columns = first + tl.arange(0, _PIECE)[None, :]
        wanted = (i < S.count) & (columns < WIDTH)
        streams = tl.load(x + (token * S.count + i) * WIDTH + columns, wanted, 0.0)
        mixed = tl.sum(streams * shares, 0, keep_dims=True)
        tl.store(out + token * WIDTH + columns, mixed, columns < WIDTH)
    elif weights is not None:
        own = weights + token * (S.count * (S.count + 1))
        joining = _logits(sums, bias, S.count + i, i < S.count, shrink, PIECES)
        tl.store(own + i, 2 * tl.sigmoid(joining), i < S.count)
        inside, cells = (i < S.count) & (j < S.count), S.count + i * S.count + j
        logits = tl.where(
            inside, _logits(sums, bias, S.count + cells, inside, shrink, PIECES), -1e30
        )
        table = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        table = tl.where(inside, table / tl.sum(table, 1, keep_dims=True) + S.eps, 0.0)
        table /= tl.sum(table, 0, keep_dims=True) + S.eps
        for _ in tl.range(1, S.iterations, num_stages=1):
            table /= tl.sum(table, 1, keep_dims=True) + S.eps
            table /= tl.sum(table, 0, keep_dims=True) + S.eps
        tl.store(own + cells, table, inside)


def weigh_streams(device: Device, x: Tensor, mix: SinkhornMix) -> tuple[Tensor, Tensor]:
    assert x.is_contiguous()
    (count, wide), streams, rows = x.shape, mix.spec.count, len(mix.bias)
    pieces, width, joins = ceil_div(wide, _PIECE.value), wide // streams, rows > streams
    sums = x.new_empty(count, pieces, _SUMS.value)
    if count <= _MOST_FOR_GEMV:
        bands = pieces, _SUMS.value // _BAND.value, count
        device.launch(_project_one_row, bands, x, mix.matrix, sums, rows, wide)
    else:
        grid = pieces, ceil_div(count, _TOKENS.value)
        device.launch(_project_streams, grid, x, mix.matrix, sums, count, rows, wide, num_warps=2)
    out, weights = x.new_empty(count, width), x.new_empty(count, rows - streams)
    operands = x, sums, mix.bias, mix.norm.eps, out, weights if joins else None
    constants = width, pieces, mix.spec, power_of_two(streams)
    grid = count, ceil_div(width, _PIECE.value) + joins
    device.launch(_weigh_streams, grid, *operands, *constants, num_warps=1)
    return out, weights
