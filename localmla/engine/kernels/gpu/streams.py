"""Residuals of several streams, which lie side by side in a row, and the n-grams that join them."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import activate, begin, kernel, release_next, wait
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.interface import UNIT_EPS
from localmla.engine.kernels.weights import NgramNorms, Norm
from localmla.sizes import ceil_div

_COLUMNS = tl.constexpr(512)  # of a stream, for one program
_LEAST_FIT = tl.constexpr(UNIT_EPS)


def _grid(tokens: int, width: int) -> tuple[int, int]:
    return tokens, ceil_div(width, _COLUMNS.value)


@triton.jit
def _some_columns() -> tl.tensor:
    return tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)


@triton.jit
def _shrink(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@kernel
def _repeat(
    x: tl.tensor, out: tl.tensor, STREAMS: tl.constexpr, WIDTH: tl.constexpr, EARLY: tl.constexpr
) -> None:
    begin(EARLY)
    token, columns = tl.program_id(0), _some_columns()
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH)
    for stream in tl.static_range(STREAMS):
        tl.store(out + (token * STREAMS + stream) * WIDTH + columns, values, columns < WIDTH)


def repeat(device: Device, x: Tensor, streams: int) -> Tensor:
    out = x.new_empty(len(x), streams * x.shape[1])
    device.launch(_repeat, _grid(*x.shape), x, out, streams, x.shape[1])
    return out


@kernel
def _normalize_streams(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    stream, columns = tl.program_id(1), tl.arange(0, triton.next_power_of_2(WIDTH))
    places = (tl.program_id(0) * tl.num_programs(1) + stream) * WIDTH + columns
    gains = tl.load(norm + stream * WIDTH + columns, columns < WIDTH, 0.0)
    wait(EARLY)
    values = tl.load(x + places, columns < WIDTH, 0.0)
    tl.store(out + places, values * gains * _shrink(values, eps, WIDTH), columns < WIDTH)


def normalize_streams(device: Device, x: Tensor, norm: Norm, streams: int) -> Tensor:
    assert x.is_contiguous()
    out = x.new_empty(x.shape)
    operands = x, norm.weight, norm.eps, out, x.shape[1] // streams
    device.launch(_normalize_streams, (len(x), streams), *operands, num_warps=8)
    return out


@kernel
def _activate_low_rank(
    x: tl.tensor,
    low: tl.tensor,
    weights: tl.tensor,
    STREAMS: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    token, columns = tl.program_id(0), _some_columns()
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH, 0.0) / STREAMS
    tl.store(low + token * RANK + columns, activate(values, "silu"), columns < RANK)
    if weights is not None:
        places = weights + token * (WIDTH - RANK) + columns - RANK
        tl.store(places, 2 * tl.sigmoid(values), (columns >= RANK) & (columns < WIDTH))


def activate_low_rank(device: Device, x: Tensor, rank: int, streams: int) -> tuple[Tensor, Tensor]:
    count, width = x.shape
    low, weights = x.new_empty(count, rank), x.new_empty(count, width - rank)
    outs = low, weights if width > rank else None
    device.launch(_activate_low_rank, _grid(count, width), x, *outs, streams, rank, width)
    return low, weights


@kernel
def _mean_of_gated(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    token, columns = tl.program_id(0), _some_columns()
    total, inside = tl.zeros((_COLUMNS,), tl.float32), columns < WIDTH
    for stream in tl.static_range(STREAMS):
        places = (token * STREAMS + stream) * WIDTH + columns
        total += tl.load(x + places, inside, 0.0) * tl.sigmoid(tl.load(gates + places, inside, 0.0))
    tl.store(out + token * WIDTH + columns, total / STREAMS, inside)


def mean_of_gated(device: Device, x: Tensor, gates: Tensor, streams: int) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // streams)
    device.launch(_mean_of_gated, _grid(*out.shape), x, gates, out, streams, out.shape[1])
    return out


@kernel
def _join_streams(
    x: tl.tensor,
    outputs: tl.tuple,
    weights: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    token, columns = tl.program_id(0), _some_columns()[None, :]
    total = tl.zeros((1, _COLUMNS), tl.float32)
    for i in tl.static_range(len(outputs)):
        total += tl.load(outputs[i] + token * WIDTH + columns, columns < WIDTH, 0.0)
    streams = tl.arange(0, triton.next_power_of_2(STREAMS))[:, None]
    inside = (streams < STREAMS) & (columns < WIDTH)
    places = x + (token * STREAMS + streams) * WIDTH + columns
    weights += token * WEIGHTS + streams
    joined = total * tl.load(weights, streams < STREAMS, 0.0)
    if WEIGHTS == STREAMS:
        joined += tl.load(places, inside, 0.0)
    else:
        for i in tl.static_range(STREAMS):
            stream = tl.load(x + (token * STREAMS + i) * WIDTH + columns, columns < WIDTH, 0.0)
            joined += stream * tl.load(weights + (i + 1) * STREAMS, streams < STREAMS, 0.0)
        tl.debug_barrier()  # a thread may write a stream that another one reads
    tl.store(places, joined, inside)


def join_streams(device: Device, x: Tensor, outputs: Sequence[Tensor], weights: Tensor) -> None:
    assert all(tensor.is_contiguous() for tensor in (x, weights, *outputs))
    width = outputs[0].shape[1]
    operands = x, tuple(outputs), weights, x.shape[1] // width, width, weights.shape[1]
    device.launch(_join_streams, _grid(len(x), width), *operands)


@kernel
def _gate_ngrams(
    x: tl.tensor,
    projected: tl.tensor,
    norms: tl.tuple,
    epsilons: tl.tuple,
    out: tl.tensor,
    STREAMS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The norms are the key's, the query's and the value's."""
    begin(EARLY)
    token, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    own, inside = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    row, places = projected + token * (STREAMS + 1) * WIDTH, token * STREAMS * WIDTH + own
    key, query = tl.load(row + own, inside, 0.0), tl.load(x + places, inside, 0.0)
    gains = tl.load(norms[0] + own, inside, 0.0) * tl.load(norms[1] + own, inside, 0.0)
    shrinks = _shrink(key, epsilons[0], WIDTH) * _shrink(query, epsilons[1], WIDTH)
    fit = tl.sum(key * query * gains) * shrinks * WIDTH**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(fit), _LEAST_FIT))
    gate = tl.sigmoid(tl.where(fit > 0, root, tl.where(fit < 0, -root, fit)))
    value = gate * tl.load(row + STREAMS * WIDTH + columns, inside, 0.0)
    tl.store(x + places, query + value, inside)
    normed = value * _shrink(value, epsilons[2], WIDTH) * tl.load(norms[2] + own, inside, 0.0)
    tl.store(out + places, normed, inside)


def gate_ngrams(device: Device, x: Tensor, projected: Tensor, norms: NgramNorms) -> Tensor:
    assert x.is_contiguous() and projected.is_contiguous()
    out, width = x.new_empty(x.shape), projected.shape[1] - x.shape[1]
    every, streams = (norms.key, norms.query, norms.value), x.shape[1] // width
    norming = tuple(norm.weight for norm in every), tuple(float(norm.eps) for norm in every)
    operands = x, projected, *norming, out, streams, width
    device.launch(_gate_ngrams, (len(x), streams), *operands, num_warps=8)
    return out


@kernel
def _add_silu(x: tl.tensor, added: tl.tensor, WIDTH: tl.constexpr, EARLY: tl.constexpr) -> None:
    begin(EARLY)
    columns = _some_columns()
    places, inside = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    activated = activate(tl.load(added + places, inside, 0.0), "silu")
    tl.store(x + places, tl.load(x + places, inside, 0.0) + activated, inside)


def add_silu(device: Device, x: Tensor, added: Tensor) -> None:
    device.launch(_add_silu, _grid(*x.shape), x, added, x.shape[1])
