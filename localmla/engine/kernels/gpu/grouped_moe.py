"""Many tokens through the dense MLP and their experts, each expert's weights read once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import begin, kernel
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.gemm import Groups, gemm
from localmla.engine.kernels.gpu.gemv import gemv
from localmla.engine.kernels.gpu.packed import MlpPacking, by_layout
from localmla.engine.kernels.gpu.rowwise import (
    Operand,
    Operands,
    operand_type,
    operand_width,
    to_operand,
)
from localmla.engine.kernels.weights import FeedForward, Mlps, Routing
from localmla.formats.matrix import Matrix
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


def dense_gates(device: Device, x: Tensor, block: FeedForward) -> Tensor | None:
    """The logit of each token's gate on the dense MLP, if that has one."""
    if block.dense_gate is None:
        return None
    logits = x.new_empty(len(x), 1)
    gemv(device, x, Matrix.plain(block.dense_gate[None]), block.dense_norm or block.norm, logits)
    return logits


def add_dense(
    device: Device,
    residual: Tensor,
    x: Operands,
    gates: Tensor | None,
    block: FeedForward,
    mlps: Mlps,
) -> None:
    """`x` is the normalised input, for the MLP's `input_formats`."""
    [(addresses, packing)] = by_layout(mlps)
    hidden = _hidden(device, x, block, addresses, packing, None, None)
    gemm(device, hidden, (addresses, packing.down), residual, block.scale, token_gates=gates)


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
    first_biases, down_biases = block.biases or (None, None)
    for addresses, packing in by_layout(mlps):
        device.launch(
            _group_picks, (experts,), routing.experts, addresses, picks, counts, count, top_k
        )
        hidden = _hidden(device, x, block, addresses, packing, groups, first_biases)
        gemm(device, hidden, (addresses, packing.down), outputs, groups=groups, biases=down_biases)
        device.launch(
            _add_picks, grid, residual, outputs, *routing, addresses, block.scale, width, top_k
        )


def _hidden(
    device: Device,
    x: Operands,
    block: FeedForward,
    addresses: Tensor,
    packing: MlpPacking,
    groups: Groups | None,
    biases: Tensor | None,
) -> Operand:
    """The input of the down matrices: a row for each token, or with `groups` for each pick."""
    gate, up, down = packing.gate, packing.up, packing.down
    operand = x[operand_type(device, gate.format)]
    count = groups.experts.numel() if groups else len(operand.values)
    hidden = operand.values.new_empty(
        count, operand_width(down.columns, down.format), dtype=torch.bfloat16
    )
    if up:
        gemm(device, operand, (addresses, gate), hidden, groups=groups, biases=biases, down=down)
        operand = x[operand_type(device, up.format)]
        biases = None if biases is None else biases[:, 1]
    last = addresses, up or gate
    gemm(device, operand, last, hidden, None, block.activation, groups, biases=biases, down=down)
    return Operand(hidden) if down.interleaved else to_operand(device, hidden, None, down.format)
