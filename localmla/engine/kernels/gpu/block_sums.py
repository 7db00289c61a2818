"""How a sublayer reads a residual that is a list of sums: it mixes them, and blends in messages."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import (
    kernel,
    pointer,
    power_of_two,
    prefetch,
    release_next,
    tanh,
    wait,
)
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.interface import UNIT_EPS
from localmla.engine.kernels.weights import MessageGates
from localmla.sizes import ceil_div

_EPS = tl.constexpr(UNIT_EPS)
_MOST_ALONE = 16  # tokens; more share their reads of the gates' matrices, on tensor cores
_TOKENS = 32  # of one program, on tensor cores
_WEIGHTS = 4096  # of one matrix, that a program holds at a time


@kernel
def _mix_sums(
    sums: tl.tuple,
    queries: tl.tensor,
    out: tl.tensor,
    QUERIES: tl.tuple,
    HIDDEN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token's sums are the rows of one tile, so that their norms take a single reduction."""
    release_next(EARLY)
    token, numbers = tl.program_id(0), tl.arange(0, triton.next_power_of_2(len(sums)))
    addresses = tl.zeros(numbers.shape, tl.int64)
    for i in tl.static_range(len(sums)):
        addresses = tl.where(numbers == i, sums[i].to(tl.int64), addresses)
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))[None, :]
    present, inside = numbers[:, None] < len(sums), columns < HIDDEN
    vectors = [tl.load(queries + i * HIDDEN + columns, inside, 0.0) for i in QUERIES]
    wait(EARLY)
    rows = pointer(addresses, tl.float32)[:, None] + token * HIDDEN
    x = tl.load(rows + columns, present & inside, 0.0)
    shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HIDDEN + _EPS)
    for i in tl.static_range(len(QUERIES)):
        scores = tl.sum(x * vectors[i], 1, keep_dims=True) * shrink * HIDDEN**-0.5
        scores = tl.where(present, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
        weights *= shrink / tl.sum(weights, 0, keep_dims=True)
        places = out + (i * tl.num_programs(0) + token) * HIDDEN + columns
        tl.store(places, tl.sum(x * weights, 0, keep_dims=True), inside)


def mix_sums(device: Device, sums: Sequence[Tensor], queries: Tensor) -> Tensor:
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in sums)
    count, hidden = sums[0].shape
    out = queries.new_empty(len(queries), count, hidden)
    numbers = tuple(map(tl.constexpr, range(len(queries))))
    warps = 16 if hidden > 2048 else 4
    device.launch(_mix_sums, (count,), tuple(sums), queries, out, numbers, hidden, num_warps=warps)
    return out


@triton.jit
def _multiply(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`x @ weights.T`."""
    if x.shape[0] == 1:
        product = tl.sum(x * weights, 1)[None, :]
    else:
        product = tl.dot(x, tl.trans(weights), input_precision="tf32x3")
    return product


@kernel
def _lower_messages(
    x: tl.tensor,
    messages: tl.tensor,
    down: tl.tensor,
    eps: float,
    lowered: tl.tensor,
    count: tl.int32,
    SHARED_X: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`[norm(x) | norm(messages)] @ down.T`."""
    release_next(EARLY)
    first, gate = tl.program_id(0) * ROWS, tl.program_id(2)
    tokens, ranks = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), first + tl.arange(0, ROWS)
    down += gate * RANK * 2 * HIDDEN
    if TOKENS == 1:
        prefetch(down + first * 2 * HIDDEN, 8 * HIDDEN, EARLY)
    wait(EARLY)
    rows = tl.minimum(tokens, count - 1)[:, None] * HIDDEN
    inputs = x + (0 if SHARED_X else gate) * count * HIDDEN, messages + gate * count * HIDDEN
    down += tl.minimum(ranks, RANK - 1)[:, None] * 2 * HIDDEN
    results = tl.zeros((TOKENS, ROWS), tl.float32)
    for half in tl.static_range(2):
        sums, squares = tl.zeros((TOKENS, ROWS), tl.float32), tl.zeros((TOKENS, DEPTH), tl.float32)
        for start in range(0, HIDDEN, DEPTH):
            columns = start + tl.arange(0, DEPTH)[None, :]
            values = tl.load(inputs[half] + rows + columns, columns < HIDDEN, 0.0)
            weights = tl.load(down + half * HIDDEN + columns, columns < HIDDEN, 0.0)
            sums, squares = sums + _multiply(values, weights), squares + values * values
        results += sums * tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / HIDDEN + eps)
    places = lowered + (gate * count + tokens[:, None]) * RANK + ranks
    tl.store(places, results, (tokens[:, None] < count) & (ranks < RANK))


@kernel
def _blend_messages(
    x: tl.tensor,
    messages: tl.tensor,
    lowered: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    SHARED_X: tl.constexpr,
    HIDDEN: tl.constexpr,
    RANK: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    columns, gate = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(2)
    tokens, ranks = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, DEPTH)
    up += (2 * gate * HIDDEN + columns[:, None]) * RANK + ranks
    known = (columns[:, None] < HIDDEN) & (ranks < RANK)
    forgetting, taking = tl.load(up, known, 0.0), tl.load(up + HIDDEN * RANK, known, 0.0)
    wait(EARLY)
    rows, inside = gate * count + tokens, (tokens < count) & (columns < HIDDEN)
    low = tl.load(lowered + rows * RANK + ranks, (tokens < count) & (ranks < RANK), 0.0)
    own = tl.load(x + (tokens if SHARED_X else rows) * HIDDEN + columns, inside)
    message = tl.load(messages + rows * HIDDEN + columns, inside)
    blend = (1 - tanh(_multiply(low, forgetting))) * own + tanh(_multiply(low, taking)) * message
    tl.store(out + rows * HIDDEN + columns, blend, inside)


def gate_messages(device: Device, x: Tensor, messages: Tensor, gates: MessageGates) -> Tensor:
    assert x.is_contiguous() and messages.is_contiguous()
    (planes, count, hidden), rank = messages.shape, gates.down.shape[1]
    tokens, rows, depth = 1, 1, power_of_two(hidden)
    if count > _MOST_ALONE:
        tokens, rows, depth = _TOKENS, 32, 64
    lowered, out = x.new_empty(planes, count, rank), x.new_empty(messages.shape)
    sizes, tiles = (count, len(x) < planes, hidden, rank, tokens), ceil_div(count, tokens)
    operands = x, messages, gates.down, gates.eps, lowered
    device.launch(
        _lower_messages, (ceil_div(rank, rows), tiles, planes), *operands, *sizes, rows, depth
    )
    depth = power_of_two(rank, 16)
    columns = min(64, _WEIGHTS // depth)
    grid = ceil_div(hidden, columns), tiles, planes
    device.launch(
        _blend_messages, grid, x, messages, lowered, gates.up, out, *sizes, columns, depth
    )
    return out
