"""A few tokens through the dense MLP and their experts, in two launches."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.card import Card
from localmla.engine.kernels.gpu.common import (
    Packing,
    activate,
    kernel,
    pointer,
    prefetch,
    release_next,
    wait,
)
from localmla.engine.kernels.gpu.dp4a import (
    load_chunks,
    multiply_chunks,
    multiply_rows,
    prefetch_rows,
    round_groups,
)
from localmla.engine.weights import FeedForward, Routing
from localmla.sizes import ceil_div

# A token's hidden state is groups of 32 levels with a step: the dense MLP's, then each pick's.


@triton.jit
def _prefetch_gates(
    address: tl.tensor, first: tl.tensor, W: tl.constexpr, EARLY: tl.constexpr
) -> None:
    codes, scales = pointer(address, tl.int32), pointer(address + W.scales_at, tl.bfloat16)
    prefetch_rows(codes, scales, first, 32, W, EARLY)
    prefetch_rows(codes, scales, W.rows // 2 + first, 32, W, EARLY)


@triton.jit
def _open_group(
    address: tl.tensor,
    first: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    weight: tl.tensor,
    levels: tl.tensor,
    step: tl.tensor,
    W: tl.constexpr,
    DOWN_BITS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    codes, scales = pointer(address, tl.int32), pointer(address + W.scales_at, tl.bfloat16)
    rows = first + tl.arange(0, 64) % 32 + tl.arange(0, 64) // 32 * (W.rows // 2)
    both = multiply_rows(codes, scales, rows, x, norm, eps, W, CHUNKS, False)
    both, is_up = tl.reshape(both, (2, 32)), tl.arange(0, 2)[:, None] == 1
    gate, up = tl.sum(tl.where(is_up, 0.0, both), 0), tl.sum(tl.where(is_up, both, 0.0), 0)
    rounded, own_step = round_groups((activate(gate, ACTIVATION) * up)[None, :])
    places = tl.arange(0, 32)[None, :]
    if DOWN_BITS == 4:
        places = places // 2 + places % 2 * 16
    tl.store(levels + places, rounded.to(tl.uint8))
    tl.store(step + tl.zeros((1, 1), tl.int32), own_step * weight)


@kernel
def _open_gates(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    dense: tl.tensor,
    addresses: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    HIDDEN: tl.constexpr,
    DENSE: tl.constexpr,
    DENSE_DOWN: tl.constexpr,
    EXPERT: tl.constexpr,
    EXPERT_DOWN: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHUNKS: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    DENSE_GROUPS: tl.constexpr = DENSE.rows // 64
    EXPERT_GROUPS: tl.constexpr = EXPERT.rows // 64
    token, task = tl.program_id(0), tl.program_id(1)
    x += token * HIDDEN
    if task == 0:
        prefetch(norm, HIDDEN * 4, EARLY)
        if TOP_K:
            prefetch(addresses, EXPERTS * 8, EARLY)
    if DENSE_GROUPS > 0 and task < DENSE_GROUPS:
        _prefetch_gates(tl.load(dense), task * 32, DENSE, EARLY and PREFETCH)
    # Waiting first lets the next kernel read the routing early.
    wait(EARLY)
    release_next(EARLY)
    if DENSE_GROUPS > 0 and task < DENSE_GROUPS:
        group = token * tl.num_programs(1) + task
        _open_group(
            tl.load(dense), task * 32, x, norm, eps, 1.0, levels + group * 32, steps + group,
            DENSE, DENSE_DOWN.bits, ACTIVATION, CHUNKS,
        )  # fmt: skip
    if TOP_K > 0 and task >= DENSE_GROUPS:
        # All picks do the same rows at the same time, so that two of one expert share the read.
        band, rank = (task - DENSE_GROUPS) // TOP_K, (task - DENSE_GROUPS) % TOP_K
        group = token * tl.num_programs(1) + DENSE_GROUPS + rank * EXPERT_GROUPS + band
        expert, weight = (
            tl.load(experts + token * TOP_K + rank),
            tl.load(weights + token * TOP_K + rank),
        )
        address = tl.load(addresses + expert, expert >= 0, 0)
        if address != 0:
            if expert < EXPERTS:  # the others lie in RAM, and would cross the bus twice
                _prefetch_gates(address, band * 32, EXPERT, EARLY and PREFETCH)
            _open_group(
                address, band * 32, x, norm, eps, weight, levels + group * 32, steps + group,
                EXPERT, EXPERT_DOWN.bits, ACTIVATION, CHUNKS,
            )  # fmt: skip


@triton.jit
def _prefetch_downs(
    addresses: tl.tensor,
    experts: tl.tensor,
    first: tl.tensor,
    W: tl.constexpr,
    EXPERTS: tl.constexpr,
    PICKS: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    for pick in tl.static_range(PICKS if EARLY else 0):
        expert = 0 if experts is None else tl.load(experts + pick)
        address = tl.load(addresses + expert, (expert >= 0) & (expert < EXPERTS), 0)
        scales = pointer(address + W.scales_at, tl.bfloat16)
        prefetch_rows(
            address + W.codes_at, scales, first, tl.where(address != 0, ROWS, 0), W, EARLY
        )


@triton.jit
def _sum_downs(
    addresses: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    W: tl.constexpr,
    PICKS: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> tl.tensor:
    """The picks' rows are taken as one long row, which keeps all threads busy at any width."""
    ROW_CHUNKS: tl.constexpr = W.columns * W.bits // 128
    sums = tl.zeros((CHUNKS, rows.shape[0]), tl.float32)
    for start in tl.static_range(0, PICKS * ROW_CHUNKS, CHUNKS):
        chunks = start + tl.arange(0, CHUNKS)
        expert = tl.where(chunks < PICKS * ROW_CHUNKS, 0, -1)
        if experts is not None:
            expert = tl.load(experts + chunks // ROW_CHUNKS, expert == 0, -1)
        address = tl.load(addresses + expert, expert >= 0, 0)
        held = address != 0
        codes = pointer(address + W.codes_at, tl.int32)
        scales = pointer(address + W.scales_at, tl.bfloat16)
        words, factors = load_chunks(codes, scales, rows, chunks % ROW_CHUNKS, held, W)
        places = levels + chunks[:, None] * (32 // W.bits) + tl.arange(0, 4)
        even = tl.load(places, held[:, None], 0)
        odd = tl.load(places + 4, held[:, None], 0) if W.bits == 4 else even
        step = tl.load(steps + chunks // (W.bits // 4), held, 0.0)
        sums += multiply_chunks(words, even, odd, W.bits) * (factors.to(tl.float32) * step[:, None])
    return sums


@kernel
def _add_downs(
    residual: tl.tensor,
    scale: float,
    dense: tl.tensor,
    addresses: tl.tensor,
    experts: tl.tensor,
    levels: tl.tensor,
    steps: tl.tensor,
    HIDDEN: tl.constexpr,
    DENSE: tl.constexpr,
    EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    token, first = tl.program_id(0), tl.program_id(1) * ROWS
    rows = first + tl.arange(0, ROWS)
    if DENSE.columns:
        _prefetch_downs(dense, None, first, DENSE, 1, 1, ROWS, EARLY)
    if TOP_K:
        experts += token * TOP_K
        _prefetch_downs(addresses, experts, first, EXPERT, EXPERTS, TOP_K, ROWS, EARLY)
    wait(EARLY)
    group = token * ((DENSE.columns + TOP_K * EXPERT.columns) // 32)
    words = levels.to(tl.pointer_type(tl.int32))
    sums = tl.zeros((CHUNKS, ROWS), tl.float32)
    if DENSE.columns:
        sums += _sum_downs(dense, None, rows, words + group * 8, steps + group, DENSE, 1, CHUNKS)
        group += DENSE.columns // 32
    if TOP_K:
        words += group * 8
        sums += _sum_downs(addresses, experts, rows, words, steps + group, EXPERT, TOP_K, CHUNKS)
    tl.atomic_add(residual + token * HIDDEN + rows, tl.sum(sums, 0) * scale, sem="relaxed")


def add_feed_forward(
    card: Card, residual: Tensor, block: FeedForward, routing: Routing | None
) -> None:
    count, hidden = residual.shape
    absent = Packing(0, 0, 0, 0), Packing(0, 0, 0, 0)
    dense_gates, dense_down = Packing.of_mlps(block.dense) if block.dense else absent
    expert_gates, expert_down = Packing.of_mlps(block.experts) if block.experts else absent
    tables = [mlps.addresses if mlps else None for mlps in (block.dense, block.experts)]
    experts, weights = routing if routing and block.experts else (None, None)
    count_of_experts = len(block.experts.slots) if block.experts else 0
    top_k = 0 if experts is None else experts.shape[1]
    groups = (dense_down.columns + top_k * expert_down.columns) // 32
    levels = residual.new_empty(count, groups, 32, dtype=torch.uint8)
    steps = residual.new_empty(count, groups)
    tile = tiles.GATES
    card.launch(
        _open_gates,
        (count, groups),
        residual,
        block.norm.weight,
        block.norm.eps,
        *tables,
        experts,
        weights,
        levels,
        steps,
        HIDDEN=hidden,
        DENSE=dense_gates,
        DENSE_DOWN=dense_down,
        EXPERT=expert_gates,
        EXPERT_DOWN=expert_down,
        EXPERTS=count_of_experts,
        TOP_K=top_k,
        ACTIVATION=block.activation,
        PREFETCH=all(tiles.prefetches(gates, tile.rows) for gates in (dense_gates, expert_gates)),
        CHUNKS=tile.chunks,
        num_warps=tile.warps,
    )
    tile = tiles.downs(count)
    card.launch(
        _add_downs,
        (count, ceil_div(hidden, tile.rows)),
        residual,
        block.scale,
        *tables,
        experts,
        levels,
        steps,
        HIDDEN=hidden,
        DENSE=dense_down,
        EXPERT=expert_down,
        EXPERTS=count_of_experts,
        TOP_K=top_k,
        ROWS=tile.rows,
        CHUNKS=tile.chunks,
        num_warps=tile.warps,
    )
