"""Sampling with no sort, by the rules of `sampling_weights` in `kernels/reference/`.

Top-k and top-p each come down to a least weight. With a small top-k, both are read off a shortlist.
Otherwise their bits are found five at a time. The params are read on the device, and a step that a
row does not need ends at once. In every kernel each program sums up a block of the vocabulary, and
the last to finish draws the conclusion.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.engine import request
from localmla.engine.kernels import interface
from localmla.engine.kernels.gpu.common import begin, kernel, power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.sampler_state import SamplerState
from localmla.sizes import ceil_div

_BLOCK, _DIGIT_BITS, _DIGITS = tl.constexpr(1024), tl.constexpr(5), tl.constexpr(32)
_WEIGHT_BITS = tl.constexpr(30)  # the heaviest weight is 1.0, which is 0x3f800000
# The vocabulary is dealt into up to _HANDS hands, in runs of _RUN tokens. Likely tokens often have
# nearby numbers, and would crowd into one hand if it were cut into blocks.
_HANDS, _RUN, _SHORTLIST = tl.constexpr(256), tl.constexpr(8), tl.constexpr(256)
_WHOLE_WEIGHT = tl.constexpr(2**23)  # as an integer, of which a shortlist's sum fits 32 bits
_KNOBS, _NOT_FINITE = tl.constexpr(request.SAMPLING_PARAMS), tl.constexpr(interface.NOT_FINITE)
_BANNED = tl.constexpr(interface.BANNED)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION, _PRESENCE, _FREQUENCY, _DRAW = map(
    tl.constexpr, range(request.SAMPLING_PARAMS)
)
# A row's state.
_TOP, _TARGET, _LEAST_BY_RANK, _LEAST_BY_MASS, _LISTED, _IS_CUT = map(tl.constexpr, range(6))
_STATE = tl.constexpr(8)
_FILLED = tl.constexpr(128)  # tokens, by one program of `_fill_in`


@triton.jit
def _is_last(arrivals: tl.tensor) -> tl.tensor:
    """True in one program of a row, which can then read what all of them have written."""
    tl.debug_barrier()
    last = tl.atomic_add(arrivals, 1) == tl.num_programs(0) - 1
    if last:
        tl.store(arrivals, 0)
    return last


@triton.jit
def _weigh(logits: tl.tensor, sampling: tl.tensor, state: tl.tensor) -> tl.tensor:
    sharpness = tl.minimum(1 / tl.load(sampling + _TEMPERATURE), 1e30)
    return tl.exp((logits - tl.load(state + _TOP)) * sharpness)


@triton.jit
def _weights(
    logits: tl.tensor, sampling: tl.tensor, state: tl.tensor, block: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    numbers = block * _BLOCK + tl.arange(0, _BLOCK)
    return _weigh(tl.load(logits + numbers, numbers < V, -float("inf")), sampling, state)


@kernel
def _penalize(
    logits: tl.tensor,
    sampling: tl.tensor,
    slots: tl.tensor,
    seen: tl.tensor,
    bias: tl.tensor,
    allowed: tl.tensor,
    adjusted: tl.tensor,
    tops: tl.tensor,
    partials: tl.tensor,
    state: tl.tensor,
    arrivals: tl.tensor,
    drawn: tl.tensor,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    HANDS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Also leaves each hand's best logit in `tops`, and the greedy choice in `drawn`."""
    begin(EARLY)
    block, row = tl.program_id(0), tl.program_id(1)
    sampling, state = sampling + row * _KNOBS, state + row * _STATE
    tops, partials = tops + row * BLOCKS * HANDS, partials + row * BLOCKS * _DIGITS
    count = tl.num_programs(0) * HANDS
    hands, places = block * HANDS + tl.arange(0, HANDS), tl.arange(0, _BLOCK // HANDS)
    numbers = (hands[:, None] + places // _RUN * count) * _RUN + places % _RUN
    values = tl.load(logits + row * V + numbers, numbers < V, 0.0)
    slot = tl.load(slots + row)
    counts = tl.load(seen + slot * V + numbers, numbers < V, 0)
    offsets = tl.load(bias + slot * V + numbers, numbers < V, 0.0)
    bits = tl.load(allowed + slot * tl.cdiv(V, 32) + numbers // 32, numbers < V, 0)
    finite = tl.abs(values) < float("inf")
    repetition = tl.load(sampling + _REPETITION)
    repeated = tl.where(values > 0, values / repetition, values * repetition)
    frequency, presence = tl.load(sampling + _FREQUENCY), tl.load(sampling + _PRESENCE)
    values = tl.where(counts > 0, repeated, values)
    values -= frequency * (counts >> 1) + presence * (counts > 1)
    values = tl.where((bits >> numbers % 32 & 1) == 1, values + offsets, _BANNED)
    tl.store(adjusted + row * V + numbers, values, numbers < V)
    values = tl.where(numbers < V, tl.where(finite, values, float("inf")), -float("inf"))
    own_tops = tl.max(values, 1)
    tl.store(tops + hands, own_tops)
    firsts = tl.min(tl.where(values == own_tops[:, None], numbers, V), 1)
    tl.store(partials + hands, firsts.to(tl.float32))
    if _is_last(arrivals + row):
        every = tl.arange(0, BLOCKS * HANDS)
        all_tops = tl.load(tops + every, every < count, -float("inf"), volatile=True)
        tokens = tl.load(partials + every, every < count, V, volatile=True).to(tl.int32)
        top = tl.max(all_tops)
        token = tl.min(tl.where(all_tops == top, tokens, V))
        tl.store(drawn + row, tl.where((top < float("inf")) & (token < V), token, _NOT_FINITE))
        tl.store(state + tl.arange(0, _STATE), tl.where(tl.arange(0, _STATE) == _TOP, top, 0.0))


@triton.jit
def _total_from(
    bars: tl.tensor, values: tl.tensor, count: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    """For each bar, the number or the mass of the `count` values that reach it.

    Masses are integers, so that the values' order does not matter.
    """
    totals = tl.zeros(bars.shape, tl.uint32)
    for start in tl.range(0, count, 32, num_stages=1):
        places = start + tl.arange(0, 32)[:, None]
        some = tl.load(values + places, places < count, 0.0)
        amounts = tl.where(places < count, some * _WHOLE_WEIGHT + 0.5 if BY_MASS else 1, 0)
        totals += tl.sum(tl.where(some >= bars[None, :], amounts.to(tl.uint32), 0), 0)
    return totals


@kernel
def _cut_shortlist(
    logits: tl.tensor,
    sampling: tl.tensor,
    tops: tl.tensor,
    shortlist: tl.tensor,
    state: tl.tensor,
    arrivals: tl.tensor,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    HANDS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """No token of the top k is lighter than the k-th best of the hands' tops, and few others are
    as heavy. Unless those overflow the shortlist, this finds both least weights among them.
    """
    begin(EARLY)
    block, row = tl.program_id(0), tl.program_id(1)
    sampling, state = sampling + row * _KNOBS, state + row * _STATE
    tops, shortlist = tops + row * BLOCKS * HANDS, shortlist + row * _SHORTLIST
    top_k, count = tl.load(sampling + _TOP_K), tl.num_programs(0) * HANDS
    hands = tl.arange(0, BLOCKS * HANDS)
    bars = tl.load(tops + hands, hands < count, -float("inf"))
    weights = _weights(logits + row * V, sampling, state, block, V)
    if not (top_k > 0) & (top_k <= count) & (tl.load(sampling + _TEMPERATURE) > 0):
        return
    reaches = _total_from(bars, tops, count, False) >= top_k
    floor = _weigh(tl.max(tl.where(reaches, bars, -float("inf"))), sampling, state)
    is_listed = (weights >= floor) & (weights > 0)
    listed = (state + _LISTED).to(tl.pointer_type(tl.int32))
    places = tl.atomic_add(listed, tl.sum(is_listed.to(tl.int32)), sem="relaxed")
    places += tl.cumsum(is_listed.to(tl.int32)) - 1
    tl.store(shortlist + places, weights, is_listed & (places < _SHORTLIST))
    if _is_last(arrivals + row):
        entries, length = tl.arange(0, _SHORTLIST), tl.load(listed, volatile=True)
        heavy = tl.where(entries < length, tl.load(shortlist + entries, volatile=True), 0.0)
        if length <= _SHORTLIST:
            ranks = _total_from(heavy, shortlist, length, False)
            by_rank = tl.max(tl.where(ranks >= top_k, heavy, floor))
            tl.store(state + _LEAST_BY_RANK, by_rank)
            top_p = tl.load(sampling + _TOP_P)
            if top_p < 1:
                masses = _total_from(heavy, shortlist, length, True)
                target = top_p * tl.max(tl.where(heavy >= by_rank, masses, 0))
                tl.store(state + _LEAST_BY_MASS, tl.max(tl.where(masses >= target, heavy, 0.0)))
            tl.store(state + _IS_CUT, 1.0)


@kernel
def _narrow(
    logits: tl.tensor,
    sampling: tl.tensor,
    partials: tl.tensor,
    state: tl.tensor,
    arrivals: tl.tensor,
    shift: tl.int32,
    BY_MASS: tl.constexpr,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Finds the next digit of the largest weight that, with those above it, reaches the target."""
    begin(EARLY)
    block, row = tl.program_id(0), tl.program_id(1)
    sampling, state = sampling + row * _KNOBS, state + row * _STATE
    limit = tl.load(sampling + (_TOP_P if BY_MASS else _TOP_K))
    needed = limit < 1 if BY_MASS else (limit > 0) & (limit < V)
    if not needed & (tl.load(sampling + _TEMPERATURE) > 0) & (tl.load(state + _IS_CUT) == 0):
        return
    partials += row * BLOCKS * _DIGITS
    least = (state + (_LEAST_BY_MASS if BY_MASS else _LEAST_BY_RANK)).to(tl.pointer_type(tl.int32))
    digits = tl.arange(0, _DIGITS)
    bars = tl.load(least) + (digits << shift)
    weights = _weights(logits + row * V, sampling, state, block, V)
    if BY_MASS:
        weights = tl.where(weights >= tl.load(state + _LEAST_BY_RANK), weights, 0.0)
    reached = weights[:, None] >= bars.to(tl.float32, bitcast=True)[None, :]
    sums = tl.sum(tl.where(reached, weights[:, None] if BY_MASS else 1.0, 0.0), 0)
    tl.store(partials + block * _DIGITS + digits, sums)
    if _is_last(arrivals + row):
        blocks = tl.arange(0, BLOCKS)[:, None]
        places = partials + blocks * _DIGITS + digits
        totals = tl.sum(tl.load(places, blocks < tl.num_programs(0), 0.0, volatile=True), 0)
        if BY_MASS:
            if shift == _WEIGHT_BITS - _DIGIT_BITS:
                limit *= tl.max(totals)
                tl.store(state + _TARGET, limit)
            else:
                limit = tl.load(state + _TARGET)
        tl.store(least, tl.max(tl.where((totals >= limit) | (digits == 0), bars, 0)))


@triton.jit
def _kept_weights(
    logits: tl.tensor, sampling: tl.tensor, state: tl.tensor, block: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    least = tl.maximum(tl.load(state + _LEAST_BY_RANK), tl.load(state + _LEAST_BY_MASS))
    bar = tl.maximum(tl.minimum(least, 1.0), tl.load(sampling + _MIN_P))
    weights = _weights(logits, sampling, state, block, V)
    return tl.where(weights >= bar, weights, 0.0)


@triton.jit
def _find(weights: tl.tensor, target: tl.tensor) -> Any:
    """The last of some weight that starts at or before the target, and the target's place in it."""
    places = tl.arange(0, weights.shape[0])
    starts = tl.cumsum(weights) - weights
    first = tl.min(tl.where(weights > 0, places, weights.shape[0] - 1))
    place = tl.max(tl.where((weights > 0) & (starts <= target), places, first))
    return place, target - tl.sum(tl.where(places == place, starts, 0.0))


@kernel
def _draw(
    logits: tl.tensor,
    sampling: tl.tensor,
    slots: tl.tensor,
    seen: tl.tensor,
    partials: tl.tensor,
    state: tl.tensor,
    arrivals: tl.tensor,
    drawn: tl.tensor,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    block, row = tl.program_id(0), tl.program_id(1)
    logits, sampling, state = logits + row * V, sampling + row * _KNOBS, state + row * _STATE
    partials += row * BLOCKS * _DIGITS
    counts, best = seen + tl.load(slots + row) * V, tl.load(drawn + row)
    if best == _NOT_FINITE or tl.load(sampling + _TEMPERATURE) == 0:
        tl.atomic_add(counts + best, 2, (block == 0) & (best >= 0), sem="relaxed")
        return
    weights = _kept_weights(logits, sampling, state, block, V)
    tl.store(partials + block, tl.sum(weights))
    if _is_last(arrivals + row):
        blocks = tl.arange(0, BLOCKS)
        masses = tl.load(partials + blocks, blocks < tl.num_programs(0), 0.0, volatile=True)
        chosen, rest = _find(masses, tl.load(sampling + _DRAW) * tl.sum(masses))
        weights = _kept_weights(logits, sampling, state, chosen, V)
        place, _rest = _find(weights, rest)
        tl.store(drawn + row, chosen * _BLOCK + place)
        tl.atomic_add(counts + chosen * _BLOCK + place, 2, sem="relaxed")


def sample(
    device: Device,
    logits: Tensor,
    sampling: Tensor,
    slots: Tensor,
    state: SamplerState,
    arrivals: Tensor,
) -> Tensor:
    """`arrivals` has an int32 zero for each row, before and after."""
    count, vocabulary = logits.shape
    grid = ceil_div(vocabulary, _BLOCK.value), count
    sizes = vocabulary, power_of_two(grid[0])
    adjusted, drawn = torch.empty_like(logits), slots.new_empty(count)
    partials = logits.new_empty(count, sizes[1], _DIGITS.value)
    progress = logits.new_empty(count, _STATE.value), arrivals
    scratch = partials, *progress
    hands = min(max(1, _HANDS.value // sizes[1]), _DIGITS.value)  # in a block
    tops = logits.new_empty(count, sizes[1], hands)
    shortlist = logits.new_empty(count, _SHORTLIST.value)
    results = adjusted, tops, *scratch, drawn
    device.launch(_penalize, grid, logits, sampling, slots, *state, *results, *sizes, hands)
    operands = adjusted, sampling, tops, shortlist, *progress
    device.launch(_cut_shortlist, grid, *operands, *sizes, hands, num_warps=8)
    for by_mass in (False, True):
        for shift in reversed(range(0, _WEIGHT_BITS.value, _DIGIT_BITS.value)):
            device.launch(
                _narrow, grid, adjusted, sampling, *scratch, shift, by_mass, *sizes, num_warps=8
            )
    device.launch(_draw, grid, adjusted, sampling, slots, state.seen, *scratch, drawn, *sizes)
    return drawn


@kernel
def _fill_in(
    tokens: tl.tensor,
    slots: tl.tensor,
    sampled: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    rows = tl.program_id(0) * _FILLED + tl.arange(0, _FILLED)
    given, slot = tl.load(tokens + rows, rows < count, 0), tl.load(slots + rows, rows < count, 0)
    tl.store(out + rows, tl.maximum(tl.load(sampled + slot, given < 0, given), 0), rows < count)


def fill_in(device: Device, tokens: Tensor, slots: Tensor, sampled: Tensor) -> Tensor:
    out, grid = torch.empty_like(tokens), (ceil_div(len(tokens), _FILLED.value),)
    device.launch(_fill_in, grid, tokens, slots, sampled, out, len(tokens))
    return out
