"""Sampling with no sort, by the rules of `sampling_weights` in `kernels/reference/`.

Top-k and top-p each come down to a least weight, whose bits are found five at a time. The params
are read on the device, and a step that a row does not need ends at once. In every kernel each
program sums up a block of the vocabulary, and the last to finish draws the conclusion.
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
_KNOBS, _NOT_FINITE = tl.constexpr(request.SAMPLING_PARAMS), tl.constexpr(interface.NOT_FINITE)
_BANNED = tl.constexpr(interface.BANNED)
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION, _PRESENCE, _FREQUENCY, _DRAW = map(
    tl.constexpr, range(request.SAMPLING_PARAMS)
)
# A row's state.
_TOP, _TARGET, _LEAST_BY_RANK, _LEAST_BY_MASS, _STATE = map(tl.constexpr, range(5))


@triton.jit
def _is_last(arrivals: tl.tensor) -> tl.tensor:
    """True in one program of a row, which can then read what all of them have written."""
    tl.debug_barrier()
    last = tl.atomic_add(arrivals, 1) == tl.num_programs(0) - 1
    if last:
        tl.store(arrivals, 0)
    return last


@triton.jit
def _weights(
    logits: tl.tensor, sampling: tl.tensor, state: tl.tensor, block: tl.tensor, V: tl.constexpr
) -> Any:
    numbers = block * _BLOCK + tl.arange(0, _BLOCK)
    own = tl.load(logits + numbers, numbers < V, -float("inf"))
    sharpness = tl.minimum(1 / tl.load(sampling + _TEMPERATURE), 1e30)
    return numbers, tl.exp((own - tl.load(state + _TOP)) * sharpness)


@kernel
def _penalize(
    logits: tl.tensor,
    sampling: tl.tensor,
    slots: tl.tensor,
    seen: tl.tensor,
    bias: tl.tensor,
    allowed: tl.tensor,
    adjusted: tl.tensor,
    partials: tl.tensor,
    state: tl.tensor,
    arrivals: tl.tensor,
    drawn: tl.tensor,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Also leaves the best token in `drawn`, which is the greedy choice."""
    begin(EARLY)
    block, row = tl.program_id(0), tl.program_id(1)
    sampling, state = sampling + row * _KNOBS, state + row * _STATE
    partials += row * BLOCKS * _DIGITS
    numbers = block * _BLOCK + tl.arange(0, _BLOCK)
    own = tl.load(logits + row * V + numbers, numbers < V, 0.0)
    slot = tl.load(slots + row)
    counts = tl.load(seen + slot * V + numbers, numbers < V, 0)
    offsets = tl.load(bias + slot * V + numbers, numbers < V, 0.0)
    bits = tl.load(allowed + slot * tl.cdiv(V, 32) + numbers // 32, numbers < V, 0)
    finite = tl.abs(own) < float("inf")
    repetition = tl.load(sampling + _REPETITION)
    own = tl.where(counts > 0, tl.where(own > 0, own / repetition, own * repetition), own)
    own -= tl.load(sampling + _FREQUENCY) * (counts >> 1) + tl.load(sampling + _PRESENCE) * (
        counts > 1
    )
    own = tl.where((bits >> numbers % 32 & 1) == 1, own + offsets, _BANNED)
    tl.store(adjusted + row * V + numbers, own, numbers < V)
    own = tl.where(numbers < V, tl.where(finite, own, float("inf")), -float("inf"))
    top, place = tl.max(own, 0, return_indices=True)
    tl.store(partials + block * 2, top)
    tl.store(partials + block * 2 + 1, (block * _BLOCK + place).to(tl.float32))
    if _is_last(arrivals + row):
        blocks = tl.arange(0, BLOCKS)
        tops = tl.load(
            partials + blocks * 2, blocks < tl.num_programs(0), -float("inf"), volatile=True
        )
        top, best = tl.max(tops, 0, return_indices=True)
        token = tl.load(partials + best * 2 + 1, volatile=True).to(tl.int32)
        tl.store(drawn + row, tl.where(top < float("inf"), token, _NOT_FINITE))
        tl.store(state + tl.arange(0, _STATE), tl.where(tl.arange(0, _STATE) == _TOP, top, 0.0))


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
    if not needed or tl.load(sampling + _TEMPERATURE) == 0:
        return
    partials += row * BLOCKS * _DIGITS
    least = (state + (_LEAST_BY_MASS if BY_MASS else _LEAST_BY_RANK)).to(tl.pointer_type(tl.int32))
    digits = tl.arange(0, _DIGITS)
    bars = tl.load(least) + (digits << shift)
    _, weights = _weights(logits + row * V, sampling, state, block, V)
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
) -> Any:
    least = tl.maximum(tl.load(state + _LEAST_BY_RANK), tl.load(state + _LEAST_BY_MASS))
    bar = tl.maximum(tl.minimum(least, 1.0), tl.load(sampling + _MIN_P))
    numbers, weights = _weights(logits, sampling, state, block, V)
    return numbers, tl.where(weights >= bar, weights, 0.0)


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
    _, weights = _kept_weights(logits, sampling, state, block, V)
    tl.store(partials + block, tl.sum(weights))
    if _is_last(arrivals + row):
        blocks = tl.arange(0, BLOCKS)
        masses = tl.load(partials + blocks, blocks < tl.num_programs(0), 0.0, volatile=True)
        chosen, rest = _find(masses, tl.load(sampling + _DRAW) * tl.sum(masses))
        _, weights = _kept_weights(logits, sampling, state, chosen, V)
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
    scratch = partials, logits.new_empty(count, _STATE.value), arrivals
    device.launch(
        _penalize, grid, logits, sampling, slots, *state, adjusted, *scratch, drawn, *sizes
    )
    for by_mass in (False, True):
        for shift in reversed(range(0, _WEIGHT_BITS.value, _DIGIT_BITS.value)):
            device.launch(
                _narrow, grid, adjusted, sampling, *scratch, shift, by_mass, *sizes, num_warps=8
            )
    device.launch(_draw, grid, adjusted, sampling, slots, state.seen, *scratch, drawn, *sizes)
    return drawn
