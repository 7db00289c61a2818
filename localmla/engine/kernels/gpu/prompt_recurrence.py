"""Recurrent mixers for a chunk of a prompt, on tensor cores, in runs of 64 tokens.

Within a run that starts from the state `S`, let `G` be the running sum of `g`, and `F[i, j]` be
`exp(G[i] - G[j])` for `j <= i`. What its tokens write, and then read, is by the delta rule

    U = (I + beta * F * K @ K.T, below the diagonal)^-1 @ (beta * (V - exp(G) * K @ S))
    O = exp(G) * Q @ S + (F * Q @ K.T) @ U

and in Mamba `U` is just `beta * V`. All runs' square matrices are made at once. Only the products
with `S` go run by run, and the state is summed in float32. Operands have 11 bits: as fp16 for
the delta rule, whose unit keys keep the state in range, and as tf32 for Mamba.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.gpu.common import activate, begin, kernel
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.recurrent_heads import (
    LENGTH_EPS,
    biases_and_skips,
    gates_of,
    key_start,
    shape_of,
)
from localmla.engine.kernels.gpu.sequences import convolve_span
from localmla.engine.kernels.weights import DeltaHeads, MambaHeads
from localmla.sizes import ceil_div

_LEVELS = tl.constexpr(6)
_RUN = tl.constexpr(1 << _LEVELS.value)
_TOKENS = tl.constexpr(16)  # of one program of the convolution
_SCANNED_COLUMNS = 32  # of a head's values, in one program: 32 heads then fill a large card


@kernel
def _convolve(
    x: tl.tensor,
    taps: tl.tensor,
    tap_biases: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    pasts: tl.tensor,
    qkv: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    D: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one head of queries, keys or values."""
    # Queries and keys lie side by side, and are treated alike.
    PAIRS_AT: tl.constexpr = D.queries_at if D.erases else D.keys_at
    begin(EARLY)
    part, tokens = tl.program_id(0), tl.program_id(1) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    is_value, columns = part >= 2 * D.key_heads, tl.arange(0, D.block)[None, :]
    start = tl.where(
        is_value,
        D.values_at + (part - 2 * D.key_heads) * D.value_width,
        PAIRS_AT + part * D.key_width,
    )
    channels, inside = start + columns, columns < tl.where(is_value, D.value_width, D.key_width)
    mixed = convolve_span(
        x + (first + tokens) * D.stride + D.channels_at + channels, taps + channels, None,
        pasts + channels, state_reads + first, state_writes + first, tokens, inside, count,
        D.stride, D.channels, D.taps,
    )  # fmt: skip
    if tap_biases is not None:
        mixed += tl.load(tap_biases + channels, inside & (tokens < count), 0.0)
    mixed = activate(mixed, "silu")
    if D.erases:
        shrink = tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + LENGTH_EPS)
        mixed *= tl.where(is_value, 1.0, shrink)
    tl.store(qkv + tokens * D.channels + channels, mixed, inside & (tokens < count))


@triton.jit
def _load_run(
    starts: tl.tensor, run: tl.tensor, count: tl.tensor, inside: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """`[tokens, columns]` of the convolution's result, with zeros as padding."""
    tokens = run * _RUN + tl.arange(0, _RUN)[:, None]
    return tl.load(starts[None, :] + tokens * D.channels, (tokens < count) & inside[None, :], 0.0)


@triton.jit
def invert(lower: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """`(I + lower)^-1`, from diagonal blocks that double in size, `LEVELS` times.

    A series in powers of `lower` would take as many products, but its terms can grow huge.
    """
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0).to(tl.float16)
        blocks = inverse.to(tl.float16)
        inverse -= tl.dot(tl.dot(blocks, corners).to(tl.float16), blocks)
    return inverse


@kernel
def _solve_runs(
    x: tl.tensor,
    qkv: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
    writing: tl.tensor,
    reading: tl.tensor,
    log_decays: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    D: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`writing` gets beta, times any inverse. `reading` gets `F * Q @ K.T`, and `log_decays` G."""
    begin(EARLY)
    head, run = tl.program_id(0), tl.program_id(1)
    places, columns = tl.arange(0, _RUN), tl.arange(0, D.block)
    tokens = run * _RUN + places
    rows = x + (first + tl.minimum(tokens, count - 1)) * D.stride
    beta, g = gates_of(rows, head, tl.load(decays + head), tl.load(step_biases + head), D)
    sums = tl.cumsum(tl.where(tokens < count, g, 0.0))
    tl.store(log_decays + (run * D.heads + head) * _RUN + places, sums)
    starts = qkv + key_start(head, D) + columns
    queries = _load_run(starts + D.queries_at, run, count, columns < D.key_width, D)
    keys = _load_run(starts + D.keys_at, run, count, columns < D.key_width, D)
    i, j = places[:, None], places[None, :]
    fade = tl.exp(tl.where(j <= i, sums[:, None] - sums[None, :], -float("inf")))
    cells = ((run * D.heads + head) * _RUN + i) * _RUN + j
    tl.store(reading + cells, tl.dot(queries, tl.trans(keys)) * fade)
    if D.erases:
        lower = tl.where(j < i, tl.dot(keys, tl.trans(keys)) * fade * beta[:, None], 0.0)
        tl.store(writing + cells, invert(lower, _LEVELS) * beta[None, :])
    else:
        tl.store(writing + (run * D.heads + head) * _RUN + places, beta)


@kernel
def _scan_runs(
    qkv: tl.tensor,
    writing: tl.tensor,
    reading: tl.tensor,
    log_decays: tl.tensor,
    skips: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    D: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Takes some of a head's value columns through all runs.

    Every product is transposed, so that what comes from memory is its right operand.
    """
    OPERAND: tl.constexpr = reading.dtype.element_ty
    begin(EARLY)
    head, values = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    places, columns = tl.arange(0, _RUN), tl.arange(0, D.block)
    STATE: tl.constexpr = D.heads * D.key_width * D.value_width
    states += (head * D.key_width + columns[None, :]) * D.value_width + values[:, None]
    in_state = (columns[None, :] < D.key_width) & (values[:, None] < D.value_width)
    state = tl.load(states + tl.load(state_reads + first).to(tl.int64) * STATE, in_state, 0.0)
    starts = qkv + key_start(head, D) + columns
    value_starts = qkv + D.values_at + head * D.value_width + values
    for run in range(tl.cdiv(count, _RUN)):
        queries = _load_run(starts + D.queries_at, run, count, columns < D.key_width, D)
        keys = _load_run(starts + D.keys_at, run, count, columns < D.key_width, D)
        queries, keys = queries.to(OPERAND), keys.to(OPERAND)
        targets = tl.trans(_load_run(value_starts, run, count, values < D.value_width, D))
        number = (run * D.heads + head) * _RUN
        cells = (number + places[None, :]) * _RUN + places[:, None]
        sums = tl.load(log_decays + number + places[None, :])
        total = tl.load(log_decays + number + _RUN - 1)
        before, fade = state.to(OPERAND), tl.exp(sums)
        if D.erases:
            misses = targets.to(tl.float32) - tl.dot(before, tl.trans(keys)) * fade
            updates = tl.dot(misses.to(OPERAND), tl.load(writing + cells))
        else:
            updates = targets.to(tl.float32) * tl.load(writing + number + places[None, :])
        state = tl.dot((updates * tl.exp(total - sums)).to(OPERAND), keys, state * tl.exp(total))
        results = tl.dot(before, tl.trans(queries)) * fade
        results = tl.dot(updates.to(OPERAND), tl.load(reading + cells), results)
        if skips is not None:
            results += targets.to(tl.float32) * tl.load(skips + head)
        tokens = run * _RUN + places[None, :]
        outputs = out + ((first + tokens) * D.heads + head) * D.value_width + values[:, None]
        tl.store(outputs, results, (tokens < count) & (values[:, None] < D.value_width))
    tl.store(states + tl.load(state_writes + first).to(tl.int64) * STATE, state, in_state)


def convolved(
    device: Device,
    x: Tensor,
    heads: DeltaHeads | MambaHeads,
    cache: StateCache,
    batch: Batch,
    span: Span,
) -> Tensor:
    """The span's queries, keys and values, in fp16."""
    assert heads.spec.taps <= min(span.size, _TOKENS.value)
    shape, biases = shape_of(heads.spec, x.stride(0)), biases_and_skips(heads)[0]
    qkv = x.new_empty(span.size, shape.channels, dtype=torch.float16)
    grid = 2 * shape.key_heads + shape.heads, ceil_div(span.size, _TOKENS.value)
    pasts = batch.state_reads, batch.state_writes, cache.tensors[0]
    device.launch(_convolve, grid, x, heads.taps, biases, *pasts, qkv, span.row, span.size, shape)
    return qkv


def scan(
    device: Device,
    x: Tensor,
    heads: DeltaHeads | MambaHeads,
    cache: StateCache,
    batch: Batch,
    out: Tensor,
    span: Span,
) -> None:
    """Takes the span's rows of `x` and `out`. The results have yet to pass the gate and norm."""
    shape, states = shape_of(heads.spec, x.stride(0)), cache.tensors[1]
    slots, rows = (batch.state_reads, batch.state_writes), (span.row, span.size, shape)
    run = _RUN.value
    runs, skips = ceil_div(span.size, run), biases_and_skips(heads)[1]
    qkv = convolved(device, x, heads, cache, batch, span)
    reading = (qkv if shape.erases else x).new_empty(runs, shape.heads, run, run)
    log_decays = x.new_empty(runs, shape.heads, run)
    solved = torch.empty_like(reading if shape.erases else log_decays), reading, log_decays
    gating = heads.decay, heads.step_bias
    device.launch(_solve_runs, (shape.heads, runs), x, qkv, *gating, *solved, *rows)
    columns = min(_SCANNED_COLUMNS, shape.block)
    device.launch(
        _scan_runs,
        (ceil_div(shape.value_width, columns), shape.heads),
        qkv,
        *solved,
        skips,
        *slots,
        states,
        out,
        *rows,
        COLUMNS=columns,
        num_warps=8,
        num_stages=3 if device.roomy else 2,
    )
