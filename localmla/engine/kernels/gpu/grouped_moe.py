"""Many tokens through the dense MLP and their experts, each expert's weights read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import begin, kernel
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.gemm import Groups, gemm
from localmla.engine.kernels.gpu.packed import MlpPacking, by_layout
from localmla.engine.kernels.gpu.rowwise import Operands, operand_type, to_operand
from localmla.engine.kernels.weights import FeedForward, Mlps, Routing
from localmla.sizes import ceil_div

_BLOCK = tl.constexpr(512)


@kernel
def _group_picks(
    experts: tl.tensor,
    addresses: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    count: tl.int32,
    TOP_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    expert, ranks = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TOP_K))[None, :]
    held = tl.load(addresses + expert) != 0
    found = 0
    for start in range(0, tl.where(held, count, 0), _BLOCK):
        rows = start + tl.arange(0, _BLOCK)[:, None]
        numbers = rows * TOP_K + ranks
        chosen = tl.load(experts + numbers, (rows < count) & (ranks < TOP_K), -1)
        pick = tl.max(tl.where(chosen == expert, numbers, -1), 1)
        hits = (pick >= 0).to(tl.int32)
        tl.store(picks + expert * count + found + tl.cumsum(hits) - 1, pick, pick >= 0)
        found += tl.sum(hits)
    tl.store(counts + expert, found)


@kernel
def _add_picks(
    residual: tl.tensor,
    outputs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    addresses: tl.tensor,
    scale: float,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    token, columns = tl.program_id(0), tl.program_id(1) * 2 * _BLOCK + tl.arange(0, 2 * _BLOCK)
    inside = columns < HIDDEN
    sums = tl.load(residual + token * HIDDEN + columns, inside)
    for rank in tl.static_range(TOP_K):
        pick = token * TOP_K + rank
        expert = tl.load(experts + pick)
        held = tl.load(addresses + expert, expert >= 0, 0) != 0
        output = tl.load(outputs + pick * HIDDEN + columns, inside & held, 0.0)
        sums += output.to(tl.float32) * (tl.load(weights + pick) * scale)
    tl.store(residual + token * HIDDEN + columns, sums, inside)


def add_dense(
    device: Device, residual: Tensor, x: Operands, block: FeedForward, mlps: Mlps
) -> None:
    """`x` is the normalised input, for the MLP's `input_formats`."""
    [(addresses, packing)] = by_layout(mlps)
    _run_mlps(device, x, block, addresses, packing, residual, block.scale, None)


def add_experts(
    device: Device, residual: Tensor, x: Operands, block: FeedForward, mlps: Mlps, routing: Routing
) -> None:
    """`x` is the normalised input, for the experts' `input_formats`."""
    (count, top_k), experts, width = routing.experts.shape, len(mlps.slots), residual.shape[1]
    picks, counts = (routing.experts.new_empty(size) for size in ((experts, count), (experts,)))
    outputs = residual.new_empty(count * top_k, width, dtype=torch.bfloat16)
    groups, grid = (
        Groups(picks, counts, routing.experts),
        (count, ceil_div(width, 2 * _BLOCK.value)),
    )
    for addresses, packing in by_layout(mlps):
        device.launch(
            _group_picks, (experts,), routing.experts, addresses, picks, counts, count, top_k
        )
        _run_mlps(device, x, block, addresses, packing, outputs, None, groups)
        device.launch(
            _add_picks, grid, residual, outputs, *routing, addresses, block.scale, width, top_k
        )


def _run_mlps(
    device: Device,
    x: Operands,
    block: FeedForward,
    addresses: Tensor,
    packing: MlpPacking,
    out: Tensor,
    add_scale: float | None,
    groups: Groups | None,
) -> None:
    gate, up, down = packing.gate, packing.up, packing.down
    hidden = out.new_empty(len(out), down.columns, dtype=torch.bfloat16)
    if up:
        gemm(device, x[operand_type(device, gate.format)], (addresses, gate), hidden, groups=groups)
    last = up or gate
    operand = x[operand_type(device, last.format)]
    gemm(device, operand, (addresses, last), hidden, activation=block.activation, groups=groups)
    operand = to_operand(device, hidden, None, down.format)
    gemm(device, operand, (addresses, down), out, add_scale, groups=groups)
