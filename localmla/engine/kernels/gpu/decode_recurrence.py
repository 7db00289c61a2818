"""Recurrent mixers for single tokens: convolution and recurrence in one launch.

A program keeps one head's state in registers, and takes it through all of a sequence's rows. So a
draft token needs no launch of its own, and the state is on its way before the projection has ended.
The delta rule's norm spans just one head, so it is applied here too.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch
from localmla.engine.kernels.gpu.common import activate, kernel, release_next, wait
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.recurrent_heads import (
    LENGTH_EPS,
    biases_and_skips,
    gates_of,
    key_start,
    shape_of,
)
from localmla.engine.kernels.gpu.sequences import following, look_ahead, rows_of_sequence
from localmla.engine.kernels.weights import DeltaHeads, MambaHeads


@triton.jit
def _apart(parts: tl.tensor) -> Any:
    """The four rows of a tile."""
    even, odd = tl.split(tl.reshape(tl.trans(parts), (parts.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@kernel
def _step_states(
    x: tl.tensor,
    taps: tl.tensor,
    tap_biases: tl.tensor,
    skips: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
    norm: tl.tensor,
    eps: float,
    positions: tl.tensor,
    slots: tl.tensor,
    state_reads: tl.tensor,
    state_writes: tl.tensor,
    pasts: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    D: tl.constexpr,
    PAST: tl.tuple,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    head, row = tl.program_id(0), tl.program_id(1)
    columns = tl.arange(0, D.block)
    out += head * D.value_width + columns
    if tl.load(positions + row) < 0:
        wait(EARLY)
        tl.store(out + row * (D.heads * D.value_width), 0.0, columns < D.value_width)
        return
    rows = rows_of_sequence(slots, row, count, ROWS)
    if tl.min(rows) < row:  # the program of the sequence's first row takes this one too
        return

    # The head's query, key, value and gate are the rows of one tile.
    parts = tl.arange(0, 4)[:, None]
    key_at = tl.where(parts == 0, D.queries_at, D.keys_at) + key_start(head, D)
    value_at = tl.where(parts == 2, D.values_at, D.gates_at - D.channels_at) + head * D.value_width
    channels = tl.where(parts < 2, key_at, value_at) + columns
    inside = columns < tl.where(parts < 2, D.key_width, D.value_width)
    convolved = inside & (parts < 3)
    # Several value heads compute the same query and key, and one of them keeps their past.
    keeps_keys = (head % D.sharers == 0) & (head < D.key_heads * D.sharers)
    kept = convolved & ((parts == 2) | keeps_keys)
    cells = (head * D.key_width + columns[:, None]) * D.value_width + columns
    in_state = (columns[:, None] < D.key_width) & (columns < D.value_width)
    STATE: tl.constexpr = D.heads * D.key_width * D.value_width

    read = tl.load(state_reads + row).to(tl.int64)
    state = tl.load(states + read * STATE + cells, in_state, 0.0)
    pasts += channels
    past = [tl.load(pasts + (read * len(PAST) + i) * D.channels, convolved, 0.0) for i in PAST]
    past_taps = [tl.load(taps + i * D.channels + channels, convolved, 0.0) for i in PAST]
    # The gate is not convolved: its last tap is 1, and its others are 0.
    last_tap = tl.load(taps + len(PAST) * D.channels + channels, convolved, 1.0)
    if D.erases:
        gains = tl.load(norm + columns, columns < D.value_width, 0.0)
    else:
        tap_bias, skip = tl.load(tap_biases + channels, convolved, 0.0), tl.load(skips + head)
    decay, step_bias = tl.load(decays + head), tl.load(step_biases + head)
    wait(EARLY)
    while row < count:
        inputs = tl.load(x + row * D.stride + D.channels_at + channels, inside, 0.0)
        beta, g = gates_of(x + row * D.stride, head, decay, step_bias, D)
        next_row, write, ends_span = look_ahead(rows, row, count, state_writes)
        mixed = inputs * last_tap if D.erases else inputs * last_tap + tap_bias
        for i in tl.static_range(len(PAST)):
            mixed += past[i] * past_taps[i]
        past = [inputs if i == len(PAST) - 1 else past[i + 1] for i in PAST]
        mixed = activate(mixed, "silu")
        if D.erases:
            shrink = tl.rsqrt(tl.sum(mixed * mixed, 1, keep_dims=True) + LENGTH_EPS)
            mixed = tl.where(parts < 2, mixed * shrink, mixed)
        query, key, value, gate = _apart(mixed)

        state *= tl.exp(g)
        written = value - tl.sum(state * key[:, None], 0) if D.erases else value
        state += key[:, None] * (beta * written)
        if ends_span:
            tl.store(states + write * STATE + cells, state, in_state)
            for i in tl.static_range(len(PAST)):
                tl.store(pasts + (write * len(PAST) + i) * D.channels, past[i], kept)
        result = tl.sum(state * query[:, None], 0)
        if D.erases:
            result *= D.key_width**-0.5
            result *= tl.rsqrt(tl.sum(result * result) / D.value_width + eps) * gains * gate
        else:
            result += skip * value
        tl.store(out + row * (D.heads * D.value_width), result, columns < D.value_width)
        row = next_row


def step(
    device: Device,
    x: Tensor,
    heads: DeltaHeads | MambaHeads,
    cache: StateCache,
    batch: Batch,
    out: Tensor,
    count: int,
) -> None:
    """Takes the batch's first `count` rows."""
    shape = shape_of(heads.spec, x.stride(0))
    device.launch(
        _step_states,
        (shape.heads, count),
        x,
        heads.taps,
        *biases_and_skips(heads),
        heads.decay,
        heads.step_bias,
        heads.norm.weight,
        heads.norm.eps,
        batch.positions,
        batch.slots,
        batch.state_reads,
        batch.state_writes,
        *cache.tensors,
        out,
        count,
        D=shape,
        **following(count, shape.taps),
        num_warps=8,
    )
