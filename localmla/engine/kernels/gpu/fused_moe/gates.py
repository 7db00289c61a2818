"""The first launch: gate and up, the activation, and the rounding of its result."""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.chunks import multiply_rows, round_groups
from localmla.engine.kernels.gpu.common import gated, kernel, prefetch, release_next, wait
from localmla.engine.kernels.gpu.fused_moe.picks import address_of, number_of
from localmla.engine.kernels.gpu.packed import matrix_at, prefetch_rows


@triton.jit
def _prefetch_gates(
    address: tl.tensor, first: tl.tensor, MLP: tl.constexpr, EARLY: tl.constexpr
) -> None:
    GATE: tl.constexpr = MLP.gate
    UP: tl.constexpr = MLP.up
    prefetch_rows(matrix_at(address, GATE), first, 32, GATE, EARLY)
    if GATE.rows > MLP.down.columns:
        prefetch_rows(matrix_at(address, GATE), GATE.rows // 2 + first, 32, GATE, EARLY)
    elif UP is not None:
        prefetch_rows(matrix_at(address, UP), first, 32, UP, EARLY)


@triton.jit
def _store_planes(
    levels: tl.tensor, rounded: tl.tensor, columns: tl.tensor, W: tl.constexpr
) -> None:
    word = columns // (W.chunk // 4)
    plane, place = W.codec.places(columns % (W.chunk // 4), W)
    if W.codec.input_bytes == 2:
        halves = levels.to(tl.pointer_type(tl.uint16))
        tl.store(halves + word // 4 * 16 + plane * 8 + word % 4 * 2 + place, rounded.to(tl.uint16))
    else:
        tl.store(levels + plane * 16 + word * 4 + place, rounded.to(tl.uint8))


@triton.jit
def _dense_weight(
    x: tl.tensor, norm: tl.tensor, eps: tl.tensor, dense_gate: tl.tensor, HIDDEN: tl.constexpr
) -> tl.tensor:
    """Each of the dense MLP's programs computes its gate anew, which is quicker than a launch."""
    weight = 1.0
    if dense_gate is not None:
        columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
        inside = columns < HIDDEN
        values = tl.load(x + columns, inside, 0.0)
        factors = tl.load(norm + columns, inside, 0.0) * tl.load(dense_gate + columns, inside, 0.0)
        shrink = tl.rsqrt(tl.sum(values * values) / HIDDEN + eps)
        weight = tl.sigmoid(tl.sum(values * factors) * shrink)
    return weight


@triton.jit
def _halves(both: tl.tensor) -> Any:
    both, is_up = tl.reshape(both, (2, 32)), tl.arange(0, 2)[:, None] == 1
    return tl.sum(tl.where(is_up, 0.0, both), 0), tl.sum(tl.where(is_up, both, 0.0), 0)


@triton.jit
def _multiply_group(
    address: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    MLP: tl.constexpr,
    TILE: tl.constexpr,
) -> Any:
    """For each of the tile's tokens, gate and up of the 32 hidden columns from `first` on."""
    GATE: tl.constexpr = MLP.gate
    UP: tl.constexpr = MLP.up
    HIDDEN: tl.constexpr = GATE.columns
    gate = matrix_at(address, GATE)
    if GATE.rows > MLP.down.columns:
        rows = first + tl.arange(0, 64) % 32 + tl.arange(0, 64) // 32 * MLP.down.columns
        both = multiply_rows(gate, rows, x, norm, eps, GATE, TILE, False, HIDDEN)
        pairs = [_halves(both[t]) for t in TILE.each_token]
    else:
        rows = first + tl.arange(0, 32)
        gates = multiply_rows(gate, rows, x, norm, eps, GATE, TILE, False, HIDDEN)
        if UP is None:
            ups = gates
        else:
            ups = multiply_rows(matrix_at(address, UP), rows, x, norm, eps, UP, TILE, False, HIDDEN)
        pairs = [(gates[t], ups[t]) for t in TILE.each_token]
    return pairs


@triton.jit
def _store_group(
    hidden: tl.tensor, weight: tl.tensor, levels: tl.tensor, step: tl.tensor, MLP: tl.constexpr
) -> None:
    """Rounds 32 hidden columns for the down matrix."""
    DOWN: tl.constexpr = MLP.down
    rounded, group_step = round_groups(hidden[None, :], DOWN)
    columns = tl.arange(0, 32)[None, :]
    if DOWN.block_bytes:
        tl.store(levels + columns, rounded.to(tl.uint8))
    else:
        _store_planes(levels, rounded, columns, DOWN)
    tl.store(step + tl.zeros((1, 1), tl.int32), group_step * weight)


@triton.jit
def _open_dense(
    dense: tl.tensor,
    band: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    dense_gate: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    GROUPS: tl.constexpr,
    ROOM: tl.constexpr,
    MLP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The tile's tokens share the read. `x`, `levels` and `steps` are those of the first."""
    HIDDEN: tl.constexpr = MLP.gate.columns
    weights = [
        _dense_weight(x + t * HIDDEN, norm, eps, dense_gate, HIDDEN) for t in TILE.each_token
    ]
    pairs = _multiply_group(tl.load(dense), band * 32, x, norm, eps, MLP, TILE)
    for t in tl.static_range(len(pairs)):
        hidden = gated(pairs[t][0], pairs[t][1], ACTIVATION)
        _store_group(hidden, weights[t], levels + t * GROUPS * ROOM, steps + t * GROUPS, MLP)


@triton.jit
def _open_expert(
    address: tl.tensor,
    expert: tl.tensor,
    band: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    biases: tl.tensor,
    levels: tl.tensor,
    step: tl.tensor,
    MLP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = MLP.down.columns
    if biases is not None:
        biases += 2 * expert * WIDTH + band * 32 + tl.arange(0, 32)
        gate_bias, up_bias = tl.load(biases), tl.load(biases + WIDTH)
    gate, up = _multiply_group(address, band * 32, x, norm, eps, MLP, TILE)[0]
    if biases is not None:
        gate, up = gate + gate_bias, up + up_bias
    _store_group(gated(gate, up, ACTIVATION), weight, levels, step, MLP)


@triton.jit
def _follow(EARLY: tl.constexpr) -> None:
    """Releasing only after the wait lets `add_downs` read the routing before its own wait."""
    wait(EARLY)
    release_next(EARLY)


@kernel
def open_gates(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    dense_norm: tl.tensor,
    dense_gate: tl.tensor,
    biases: tl.tensor,
    dense: tl.tensor,
    addresses: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    count: tl.int32,
    HIDDEN: tl.constexpr,
    DENSE: tl.constexpr,
    EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROOM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DENSE_TILE: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program computes a band of 32 hidden columns. The dense MLP's come before the picks'."""
    DENSE_GROUPS: tl.constexpr = DENSE.down.columns // 32
    EXPERT_GROUPS: tl.constexpr = EXPERT.down.columns // 32
    GROUPS: tl.constexpr = DENSE_GROUPS + TOP_K * EXPERT_GROUPS
    program, turns = tl.program_id(0), count // DENSE_TILE.tokens
    task = program - DENSE_GROUPS * turns
    if program == 0:
        if norm is not None:
            prefetch(norm, HIDDEN * 4, EARLY)
        if dense_norm is not None:
            prefetch(dense_norm, HIDDEN * 4, EARLY)
        if dense_gate is not None:
            prefetch(dense_gate, HIDDEN * 4, EARLY)
        if TOP_K:
            prefetch(addresses, EXPERTS * 8, EARLY)
    if DENSE_GROUPS > 0 and task < 0:
        band, token = program // turns, program % turns * DENSE_TILE.tokens
        _prefetch_gates(tl.load(dense), band * 32, DENSE, EARLY and DENSE_TILE.prefetches)
        _follow(EARLY)
        group = token * GROUPS + band
        _open_dense(
            dense, band, x + token * HIDDEN, norm if dense_norm is None else dense_norm, eps,
            dense_gate, levels + group * ROOM, steps + group, GROUPS, ROOM, DENSE, ACTIVATION,
            DENSE_TILE,
        )  # fmt: skip
    if TOP_K > 0 and task >= 0:
        # All picks do the same band at the same time, so two tokens with one expert share the read.
        band, token, rank = task // count // TOP_K, task % count, task // count % TOP_K
        group = token * GROUPS + DENSE_GROUPS + rank * EXPERT_GROUPS + band
        _follow(EARLY)
        pick = tl.load(experts + token * TOP_K + rank)
        weight = tl.load(weights + token * TOP_K + rank)
        address = address_of(addresses, pick, band, EXPERT_GROUPS)
        if address != 0:
            if pick < EXPERTS:  # a higher one lies in RAM, and would cross PCIe twice
                _prefetch_gates(address, band * 32, EXPERT, EARLY and TILE.prefetches)
            _open_expert(
                address, number_of(pick, EXPERTS), band, x + token * HIDDEN, norm, eps, weight,
                biases, levels + group * ROOM, steps + group, EXPERT, ACTIVATION, TILE,
            )  # fmt: skip
