"""As `prompt_recurrence.py`, for the delta rule with a decay for each channel of a key.

`G` now has a column for each channel, so it scales the queries and keys before their products:
`F * K @ K.T` becomes `(K * exp(G - H)) @ (K * exp(H - G)).T`, for any `H`. With runs of 16 tokens,
and half of a run's total as `H`, both factors stay within the range of tf32.
"""

import triton.language as tl
from torch import Tensor

from localmla.engine.cache.state import StateCache
from localmla.engine.kernels.batch import Batch, Span
from localmla.engine.kernels.gpu.common import begin, kernel
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.prompt_recurrence import convolved, invert
from localmla.engine.kernels.gpu.recurrent_heads import channel_gates_of, shape_of
from localmla.engine.kernels.weights import DeltaHeads
from localmla.sizes import ceil_div

_LEVELS = tl.constexpr(4)
_RUN = tl.constexpr(1 << _LEVELS.value)
_SCANNED_COLUMNS = 64  # of a head's values, in one program: 64 heads then fill a large card


@kernel
def _solve_channel_runs(
    x: tl.tensor,
    channel_steps: tl.tensor,
    qkv: tl.tensor,
    decays: tl.tensor,
    step_biases: tl.tensor,
    squares: tl.tensor,
    faded: tl.tensor,
    kept: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    D: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`squares` gets the matrices for writing and for reading, and `kept` the whole run's decay.

    `faded` gets queries and keys times the decay since the start, and keys times that to the end.
    """
    begin(EARLY)
    head, run = tl.program_id(0), tl.program_id(1)
    i, j, columns = tl.arange(0, _RUN)[:, None], tl.arange(0, _RUN)[None, :], tl.arange(0, D.block)
    tokens, channels = run * _RUN + i, head * D.key_width + columns[None, :]
    inside = (tokens < count) & (columns[None, :] < D.key_width)
    rows = first + tl.minimum(tokens, count - 1)
    steps = tl.load(channel_steps + rows * (D.heads * D.key_width) + channels, inside, 0.0)
    steps += tl.load(step_biases + channels, columns[None, :] < D.key_width, 0.0)
    beta, g = channel_gates_of(x + rows * D.stride, head, tl.load(decays + head), steps, D)
    g = tl.where(inside, g, 0.0)
    sums, total = tl.cumsum(g, 0), tl.sum(g, 0, keep_dims=True)
    starts = qkv + tokens * D.channels + channels
    queries = tl.load(starts + D.queries_at, inside, 0.0).to(tl.float32)
    keys = tl.load(starts + D.keys_at, inside, 0.0).to(tl.float32)

    number = run * D.heads + head
    later, earlier = tl.exp(sums - total / 2), tl.trans(keys * tl.exp(total / 2 - sums))
    lower = tl.where(j < i, tl.dot(keys * later, earlier) * beta, 0.0)
    cells = squares + (2 * number * _RUN + i) * _RUN + j
    tl.store(cells, invert(lower, _LEVELS) * tl.trans(beta))
    tl.store(cells + _RUN * _RUN, tl.where(j <= i, tl.dot(queries * later, earlier), 0.0))
    planes, fade = faded + (3 * number * _RUN + i) * D.block + columns[None, :], tl.exp(sums)
    tl.store(planes, queries * fade)
    tl.store(planes + _RUN * D.block, keys * fade)
    tl.store(planes + 2 * _RUN * D.block, keys * tl.exp(total - sums))
    tl.store(kept + number * D.block + columns[None, :], tl.exp(total))


@kernel
def _scan_channel_runs(
    qkv: tl.tensor,
    squares: tl.tensor,
    faded: tl.tensor,
    kept: tl.tensor,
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
    """Takes some of a head's value columns through all runs. Every product is transposed."""
    STATE: tl.constexpr = D.heads * D.key_width * D.value_width
    begin(EARLY)
    head, values = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    places, columns = tl.arange(0, _RUN), tl.arange(0, D.block)[None, :]
    in_state = (columns < D.key_width) & (values < D.value_width)
    states += (head * D.key_width + columns) * D.value_width + values
    state = tl.load(states + tl.load(state_reads + first).to(tl.int64) * STATE, in_state, 0.0)
    own = head * D.value_width + values
    for run in range(tl.cdiv(count, _RUN)):
        number, tokens = run * D.heads + head, run * _RUN + places[None, :]
        inside = (tokens < count) & (values < D.value_width)
        planes = faded + (3 * number * _RUN + places[:, None]) * D.block + columns
        cells = squares + (2 * number * _RUN + places[None, :]) * _RUN + places[:, None]
        targets = tl.load(qkv + tokens * D.channels + D.values_at + own, inside, 0.0)
        before = state.to(tl.float16)
        misses = targets.to(tl.float32) - tl.dot(before, tl.trans(tl.load(planes + _RUN * D.block)))
        updates = tl.dot(misses.to(tl.float16), tl.load(cells)).to(tl.float16)
        state *= tl.load(kept + number * D.block + columns)
        state = tl.dot(updates, tl.load(planes + 2 * _RUN * D.block), state)
        results = tl.dot(before, tl.trans(tl.load(planes)))
        results = tl.dot(updates, tl.load(cells + _RUN * _RUN), results)
        tl.store(out + (first + tokens) * (D.heads * D.value_width) + own, results, inside)
    tl.store(states + tl.load(state_writes + first).to(tl.int64) * STATE, state, in_state)


def scan(
    device: Device,
    x: Tensor,
    heads: DeltaHeads,
    cache: StateCache,
    batch: Batch,
    out: Tensor,
    span: Span,
    channel_steps: Tensor,
) -> None:
    """Takes the span's rows. The results have yet to pass the gate and norm."""
    shape, run = shape_of(heads.spec, x.stride(0)), _RUN.value
    qkv, runs = convolved(device, x, heads, cache, batch, span), ceil_div(span.size, run)
    solved = (
        qkv.new_empty(runs, shape.heads, 2, run, run),
        qkv.new_empty(runs, shape.heads, 3, run, shape.block),
        out.new_empty(runs, shape.heads, shape.block),
    )
    inputs, rows = (x, channel_steps, qkv, heads.decay, heads.step_bias), (span.row, span.size)
    device.launch(_solve_channel_runs, (shape.heads, runs), *inputs, *solved, *rows, shape)
    columns = min(_SCANNED_COLUMNS, shape.block)
    grid = ceil_div(shape.value_width, columns), shape.heads
    states = batch.state_reads, batch.state_writes, cache.tensors[1]
    operands = qkv, *solved, *states, out, *rows, shape, columns
    device.launch(_scan_channel_runs, grid, *operands, num_stages=3)
