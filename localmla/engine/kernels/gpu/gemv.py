"""A matrix times a few tokens. Norm, rounding and residual are folded in."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.chunks import multiply_rows
from localmla.engine.kernels.gpu.common import kernel, release_next
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.packed import packing_of, parts_of, prefetch_rows
from localmla.engine.kernels.weights import Norm
from localmla.formats.matrix import Matrix
from localmla.sizes import ceil_div


@triton.jit
def multiply_band(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    matrix: tl.tuple,
    skipped: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    W: tl.constexpr,
    TILE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> Any:
    """One program's outputs from `first` on, and each token's results for them.

    Of the `OUTPUTS`, number 0 is the matrix's row `skipped`.
    """
    outputs = first + tl.arange(0, TILE.rows)
    if TILE.prefetches:
        prefetch_rows(matrix, skipped + first, tl.minimum(TILE.rows, OUTPUTS - first), W, EARLY)
    rows = skipped + tl.minimum(outputs, OUTPUTS - 1)
    return outputs, multiply_rows(matrix, rows, x, norm, eps, W, TILE, EARLY, X_STRIDE)


@kernel
def _gemv(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    matrix: tl.tuple,
    out: tl.tensor,
    scale: float,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    W: tl.constexpr,
    HEADS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    token, head = tl.program_id(0) * TILE.tokens, tl.program_id(2)
    skipped, first = (head + 1) * (W.rows // HEADS) - OUTPUTS, tl.program_id(1) * TILE.rows
    x += token * X_STRIDE + head * W.columns
    outputs, results = multiply_band(
        x, norm, eps, matrix, skipped, first, OUTPUTS, W, TILE, X_STRIDE, EARLY
    )
    for t in tl.static_range(len(results)):
        places = out + ((token + t) * HEADS + head) * OUTPUTS + outputs
        if OUT_STRIDE > HEADS * OUTPUTS:  # `out` is some columns of a wider tensor
            places += (token + t) * (OUT_STRIDE - HEADS * OUTPUTS)
        if ADD:  # one writer each, so this is a plain sum that saves waiting for a load
            tl.atomic_add(places, results[t] * scale, outputs < OUTPUTS, sem="relaxed")
        else:
            tl.store(places, results[t], outputs < OUTPUTS)


def gemv(
    device: Device,
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None,
    out: Tensor,
    add_scale: float | None = None,
    heads: int = 1,
) -> None:
    """With `heads`, each head has its share of `x`, and uses the last of its share of the rows."""
    packing, outputs = packing_of(matrix.layout), out.shape[1] // heads
    tile = tiles.gemv(device, packing, out.shape[1], len(x))
    device.launch(
        _gemv,
        (len(x) // tile.tokens, ceil_div(outputs, tile.rows), heads),
        x,
        *((norm.weight, norm.eps) if norm else (None, 0.0)),
        parts_of(matrix),
        out,
        add_scale or 1.0,
        X_STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        W=packing,
        HEADS=heads,
        OUTPUTS=outputs,
        ADD=add_scale is not None,
        TILE=tile,
        num_warps=tile.warps,
    )
