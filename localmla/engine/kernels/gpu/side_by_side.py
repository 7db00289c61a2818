"""Several matrices times a few tokens, in one launch. Each has its own format, input and output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.common import kernel, power_of_two, release_next
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.gemv import multiply_band
from localmla.engine.kernels.gpu.packed import Packing, packing_of, parts_of
from localmla.engine.kernels.weights import Norm
from localmla.formats.matrix import Matrix
from localmla.sizes import ceil_div

_FEWEST_PROGRAMS = 16  # of one matrix: a short one in floats would otherwise end last
Product = tuple[Tensor, Matrix, Norm | None, Tensor]  # the last gets `norm(x) @ matrix.T`


@dataclass(frozen=True)
class _Share:
    """A matrix's programs, as compile-time constants."""

    packing: Packing
    first: int
    end: int
    tile: tiles.RowTile
    x_stride: int
    out_stride: int


@dataclass(frozen=True)
class _Shares:
    """Triton takes any object as a constant, but no tuple of objects."""

    each: tuple[_Share, ...]

    def at(self, number: int) -> _Share:
        return self.each[number]


@kernel
def _gemv_side_by_side(
    inputs: tl.tuple,
    norms: tl.tuple,
    epsilons: tl.tuple,
    matrices: tl.tuple,
    outs: tl.tuple,
    SHARES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    release_next(EARLY)
    program = tl.program_id(1)
    for i in tl.static_range(len(matrices)):
        if (program >= SHARES.at(i).first) & (program < SHARES.at(i).end):
            _multiply_share(
                inputs[i], norms[i], epsilons[i], matrices[i], outs[i], SHARES.at(i), EARLY
            )


@triton.jit
def _multiply_share(
    x: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    matrix: tl.tuple,
    out: tl.tensor,
    S: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    W: tl.constexpr = S.packing
    TILE: tl.constexpr = S.tile
    token, first = tl.program_id(0) * TILE.tokens, (tl.program_id(1) - S.first) * TILE.rows
    outputs, results = multiply_band(
        x + token * S.x_stride, norm, eps, matrix, 0, first, W.rows, W, TILE, S.x_stride, EARLY
    )
    for t in tl.static_range(len(results)):
        tl.store(out + (token + t) * S.out_stride + outputs, results[t], outputs < W.rows)


def gemv_side_by_side(device: Device, products: Sequence[Product]) -> None:
    inputs, matrices, norms, outs = zip(*products, strict=True)
    count, height = len(inputs[0]), sum(matrix.rows for matrix in matrices)
    shares, programs = [], 0
    for x, matrix, _, out in products:
        packing = packing_of(matrix.layout)
        tile = tiles.gemv(device, packing, height, count)
        rows = min(tile.rows, power_of_two(ceil_div(matrix.rows, _FEWEST_PROGRAMS)))
        first, programs = programs, programs + ceil_div(matrix.rows, rows)
        strides = x.stride(0), out.stride(0)
        shares.append(_Share(packing, first, programs, replace(tile, rows=rows), *strides))
    device.launch(
        _gemv_side_by_side,
        (count // tile.tokens, programs),
        inputs,
        tuple(norm.weight if norm else None for norm in norms),
        tuple(float(norm.eps) if norm else 0.0 for norm in norms),
        tuple(map(parts_of, matrices)),
        outs,
        SHARES=_Shares(tuple(shares)),
        num_warps=tile.warps,
    )
