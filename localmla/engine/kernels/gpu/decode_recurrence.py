"""Recurrent mixers for single tokens: convolution and recurrence in one launch.

A program keeps some columns of a head's state in registers, and takes them through all of a
sequence's rows. So a draft token needs no launch of its own, and the state is on its way before the
projection has ended.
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
    channel_gates_of,
    gates_of,
    key_start,
    shape_of,
)
from localmla.engine.kernels.gpu.sequences import following, look_ahead, rows_of_sequence
from localmla.engine.kernels.weights import DeltaHeads, MambaHeads
from localmla.sizes import ceil_div

_COLUMNS = 16  # of a state, in a program of one warp


@triton.jit
def _load_channels(
    taps: tl.tensor,
    tap_biases: tl.tensor,
    pasts: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    D: tl.constexpr,
    PAST: tl.tuple,
) -> Any:
    """Their past inputs, and the convolution's weights: those inputs' taps, the last, the bias."""
    past = [tl.load(pasts + i * D.channels + channels, inside, 0.0) for i in PAST]
    past_taps = [tl.load(taps + i * D.channels + channels, inside, 0.0) for i in PAST]
    last_tap = tl.load(taps + len(PAST) * D.channels + channels, inside, 0.0)
    bias = 0.0 if tap_biases is None else tl.load(tap_biases + channels, inside, 0.0)
    return past, (past_taps, last_tap, bias)


@triton.jit
def _convolve_next(inputs: tl.tensor, past: tl.tuple, weights: tl.tuple, PAST: tl.tuple) -> Any:
    """The activated result, and the past of the token after."""
    past_taps, last_tap, bias = weights
    mixed = inputs * last_tap + bias
    for i in tl.static_range(len(PAST)):
        mixed += past[i] * past_taps[i]
    return activate(mixed, "silu"), [inputs if i == len(PAST) - 1 else past[i + 1] for i in PAST]


@kernel
def _step_states(
    x: tl.tensor,
    channel_steps: tl.tensor,
    taps: tl.tensor,
    tap_biases: tl.tensor,
    skips: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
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
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    strip, head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    columns = strip * COLUMNS + tl.arange(0, COLUMNS)
    out, is_value = out + head * D.value_width + columns, columns < D.value_width
    if tl.load(positions + row) < 0:
        wait(EARLY)
        tl.store(out + row * (D.heads * D.value_width), 0.0, is_value)
        return
    rows = rows_of_sequence(slots, row, count, ROWS)
    if tl.min(rows) < row:  # the program of the sequence's first row takes this one too
        return

    # The channels of the head's query and key, side by side, and those of its values.
    places = tl.arange(0, D.block)[:, None]
    pair = tl.where(tl.arange(0, 2) == 0, D.queries_at, D.keys_at) + key_start(head, D) + places
    own, is_pair = D.values_at + head * D.value_width + columns, places < D.key_width
    # Several programs compute the same query and key, and one of them keeps their past.
    keeps_pair = (strip == 0) & (head % D.sharers == 0) & (head < D.key_heads * D.sharers)
    cells, in_state = (head * D.key_width + places) * D.value_width + columns, is_pair & is_value
    STATE: tl.constexpr = D.heads * D.key_width * D.value_width

    read = tl.load(state_reads + row).to(tl.int64)
    state = tl.load(states + read * STATE + cells, in_state, 0.0)
    before = pasts + read * len(PAST) * D.channels
    pair_past, pair_weights = _load_channels(taps, tap_biases, before, pair, is_pair, D, PAST)
    own_past, own_weights = _load_channels(taps, tap_biases, before, own, is_value, D, PAST)
    skip = 0.0 if skips is None else tl.load(skips + head)
    decay, own_keys = tl.load(decays + head), head * D.key_width + places
    if channel_steps is None:
        step_bias = tl.load(step_biases + head)
    else:
        step_bias = tl.load(step_biases + own_keys, is_pair, 0.0)
    wait(EARLY)
    while row < count:
        inputs = x + row * D.stride + D.channels_at
        both, value = tl.load(inputs + pair, is_pair, 0.0), tl.load(inputs + own, is_value, 0.0)
        if channel_steps is None:
            beta, g = gates_of(x + row * D.stride, head, decay, step_bias, D)
        else:
            steps = tl.load(channel_steps + row * (D.heads * D.key_width) + own_keys, is_pair, 0.0)
            beta, g = channel_gates_of(x + row * D.stride, head, decay, steps + step_bias, D)
        next_row, write, ends_span = look_ahead(rows, row, count, state_writes)
        both, pair_past = _convolve_next(both, pair_past, pair_weights, PAST)
        value, own_past = _convolve_next(value, own_past, own_weights, PAST)
        if D.erases:
            both *= tl.rsqrt(tl.sum(both * both, 0, keep_dims=True) + LENGTH_EPS)
        query, key = tl.split(both)

        state *= tl.exp(g)
        written = value - tl.sum(state * key[:, None], 0) if D.erases else value
        state += key[:, None] * (beta * written)
        if ends_span:
            tl.store(states + write * STATE + cells, state, in_state)
            for i in tl.static_range(len(PAST)):
                after = pasts + (write * len(PAST) + i) * D.channels
                tl.store(after + pair, pair_past[i], is_pair & keeps_pair)
                tl.store(after + own, own_past[i], is_value)
        result = tl.sum(state * query[:, None], 0) + skip * value
        tl.store(out + row * (D.heads * D.value_width), result, is_value)
        row = next_row


def step(
    device: Device,
    x: Tensor,
    heads: DeltaHeads | MambaHeads,
    cache: StateCache,
    batch: Batch,
    out: Tensor,
    count: int,
    channel_steps: Tensor | None,
) -> None:
    """Takes the batch's first `count` rows. The results have yet to pass the gate and norm."""
    shape = shape_of(heads.spec, x.stride(0))
    device.launch(
        _step_states,
        (ceil_div(shape.value_width, _COLUMNS), shape.heads, count),
        x,
        channel_steps,
        heads.taps,
        *biases_and_skips(heads),
        heads.decay,
        heads.step_bias,
        batch.positions,
        batch.slots,
        batch.state_reads,
        batch.state_writes,
        *cache.tensors,
        out,
        count,
        D=shape,
        **following(count, shape.taps),
        COLUMNS=_COLUMNS,
        num_warps=1,
    )
