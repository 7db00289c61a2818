"""The first launch: gate and up, the activation, and the rounding of its result."""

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
def _multiply_token(
    address: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    W: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    return multiply_rows(matrix_at(address, W), rows, x, norm, eps, W, TILE, False, 0)[0]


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
def _open_group(
    address: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    biases: tl.tensor,
    expert: tl.tensor,
    levels: tl.tensor,
    step: tl.tensor,
    MLP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Computes 32 hidden columns from `first` on, and stores them rounded for the down matrix."""
    GATE: tl.constexpr = MLP.gate
    UP: tl.constexpr = MLP.up
    DOWN: tl.constexpr = MLP.down
    if biases is not None:
        biases += 2 * expert * DOWN.columns + first + tl.arange(0, 32)
        gate_bias, up_bias = tl.load(biases), tl.load(biases + DOWN.columns)
    if GATE.rows > DOWN.columns:
        rows = first + tl.arange(0, 64) % 32 + tl.arange(0, 64) // 32 * DOWN.columns
        both = _multiply_token(address, rows, x, norm, eps, GATE, TILE)
        both, is_up = tl.reshape(both, (2, 32)), tl.arange(0, 2)[:, None] == 1
        gate, up = tl.sum(tl.where(is_up, 0.0, both), 0), tl.sum(tl.where(is_up, both, 0.0), 0)
    else:
        rows = first + tl.arange(0, 32)
        gate = _multiply_token(address, rows, x, norm, eps, GATE, TILE)
        up = gate if UP is None else _multiply_token(address, rows, x, norm, eps, UP, TILE)
    if biases is not None:
        gate, up = gate + gate_bias, up + up_bias
    rounded, group_step = round_groups(gated(gate, up, ACTIVATION)[None, :], DOWN)
    columns = tl.arange(0, 32)[None, :]
    if DOWN.block_bytes:
        tl.store(levels + columns, rounded.to(tl.uint8))
    else:
        _store_planes(levels, rounded, columns, DOWN)
    tl.store(step + tl.zeros((1, 1), tl.int32), group_step * weight)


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
    HIDDEN: tl.constexpr,
    DENSE: tl.constexpr,
    EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROOM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    DENSE_GROUPS: tl.constexpr = DENSE.down.columns // 32
    EXPERT_GROUPS: tl.constexpr = EXPERT.down.columns // 32
    token, task = tl.program_id(0), tl.program_id(1)
    x += token * HIDDEN
    if task == 0:
        if norm is not None:
            prefetch(norm, HIDDEN * 4, EARLY)
        if dense_norm is not None:
            prefetch(dense_norm, HIDDEN * 4, EARLY)
        if dense_gate is not None:
            prefetch(dense_gate, HIDDEN * 4, EARLY)
        if TOP_K:
            prefetch(addresses, EXPERTS * 8, EARLY)
    if DENSE_GROUPS > 0 and task < DENSE_GROUPS:
        _prefetch_gates(tl.load(dense), task * 32, DENSE, EARLY and TILE.prefetches)
    # Releasing only after the wait lets `add_downs` read the routing before its own wait.
    wait(EARLY)
    release_next(EARLY)
    if DENSE_GROUPS > 0 and task < DENSE_GROUPS:
        group = token * tl.num_programs(1) + task
        gains = norm if dense_norm is None else dense_norm
        _open_group(
            tl.load(dense), task * 32, x, gains, eps,
            _dense_weight(x, gains, eps, dense_gate, HIDDEN), None, 0,
            levels + group * ROOM, steps + group, DENSE, ACTIVATION, TILE,
        )  # fmt: skip
    if TOP_K > 0 and task >= DENSE_GROUPS:
        # All picks do the same rows at the same time, so two tokens with one expert share the read.
        band, rank = (task - DENSE_GROUPS) // TOP_K, (task - DENSE_GROUPS) % TOP_K
        group = token * tl.num_programs(1) + DENSE_GROUPS + rank * EXPERT_GROUPS + band
        expert, weight = (
            tl.load(experts + token * TOP_K + rank),
            tl.load(weights + token * TOP_K + rank),
        )
        address = address_of(addresses, expert, band, EXPERT_GROUPS)
        if address != 0:
            if expert < EXPERTS:  # a higher one lies in RAM, and would cross PCIe twice
                _prefetch_gates(address, band * 32, EXPERT, EARLY and TILE.prefetches)
            _open_group(
                address, band * 32, x, norm, eps, weight, biases, number_of(expert, EXPERTS),
                levels + group * ROOM, steps + group, EXPERT, ACTIVATION, TILE,
            )  # fmt: skip
