"""Kernels that make one row of activations from another."""

import torch
import triton.language as tl
from torch import Tensor

from localmla.checkpoint.matrix import Matrix
from localmla.engine.kernels.gpu.card import Card
from localmla.engine.kernels.gpu.common import (
    Packing,
    begin,
    expand,
    kernel,
    power_of_two,
    release_next,
    wait,
)
from localmla.engine.weights import Norm
from localmla.sizes import ceil_div


@kernel
def _embed(
    codes: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    scale: float,
    W: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    # The first of a step waits before it releases, so that the others may read its inputs early.
    wait(EARLY)
    release_next(EARLY)
    rows, first = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1) * 32
    x = expand(codes, scales, tl.load(tokens + rows, rows < count, 0), first, W, 32)
    tl.store(out + rows * W.columns + first + tl.arange(0, 32), x * scale, rows < count)


def embed(card: Card, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
    packing = Packing.of(table.layout)
    out = tokens.new_empty(len(tokens), packing.columns, dtype=torch.float32)
    grid = ceil_div(len(tokens), 16), packing.columns // 32
    card.launch(_embed, grid, table.codes, table.scales, tokens, out, len(tokens), scale, packing)
    return out


@kernel
def _to_bfloat16(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * STRIDE + columns, inside, 0.0)
    if norm is not None:
        values *= tl.load(norm + columns, inside) * tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, values, inside)


def to_bfloat16(card: Card, x: Tensor, norm: Norm | None) -> Tensor:
    count, width = x.shape
    out = x.new_empty(count, width, dtype=torch.bfloat16)
    norming = (norm.weight, norm.eps) if norm else (None, 0.0)
    block = power_of_two(width)
    warps = 4 if block <= 4096 else 16
    card.launch(
        _to_bfloat16, (count,), x, *norming, out, x.stride(0), width, block, num_warps=warps
    )
    return out
