"""The integer product, and the expansion to floats, that serve all of ggml's types."""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.codecs.base import dp4a
from localmla.engine.kernels.gpu.codecs.ggml.base import Place


@triton.jit
def locate_groups(
    matrix: tl.tuple, rows: tl.tensor, groups: tl.tensor, inside: tl.tensor, W: tl.constexpr
) -> Place:
    """These groups of 32 columns, of `[1 or groups, rows]`. Each may have a `matrix` of its own.

    Of int3 and int2, the codes are a run's first word, and a block is the runs with one base.
    """
    GROUPS: tl.constexpr = W.group // 32
    blocks, rows = groups // GROUPS, rows[:, :, None]
    words = groups if W.trellis else blocks * (W.block_bytes // 4)
    codes = (matrix[0] + words)[:, None, None] + rows * (W.row_bytes // 4)
    none = tl.minimum(groups, 0)  # were it a known 0, a row's own loads would lose their layout
    scales = matrix[1].to(tl.pointer_type(tl.uint8))
    row_scales = (scales + none)[:, None, None] + rows * W.row_scale_bytes
    return Place(
        codes.to(tl.pointer_type(tl.uint8)),
        row_scales + blocks[:, None, None] * W.block_scale_bytes,
        row_scales + W.row_scale_bytes,
        groups[:, None, None] % GROUPS,
        inside[:, None, None],
    )


@triton.jit
def unpack_groups(
    matrix: tl.tuple, rows: tl.tensor, groups: tl.tensor, inside: tl.tensor, W: tl.constexpr
) -> Any:
    """Both halves of each."""
    place = locate_groups(matrix, rows, groups, inside, W)
    return W.codec.unpack(place, 0, W), W.codec.unpack(place, 1, W)


@triton.jit
def multiply_half(half: tl.tuple, plane: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """`[groups, rows]` sums, for 16 int8 activations of each group as `[groups, 1, 4]` words."""
    none = tl.zeros_like(half[0])
    total = dp4a(tl.zeros_like(plane) + 0x01010101, plane, tl.zeros_like(plane))
    total = tl.sum(total, 2, keep_dims=True)
    sums = tl.sum(dp4a(half[0], plane + none, none), 2, keep_dims=True) - total * W.codec.zero
    sums = sums.to(tl.float32) * half[1]
    if len(half) == 3:
        sums -= total.to(tl.float32) * half[2]
    return tl.sum(sums, 2)


@triton.jit
def _weights_of_byte(half: tl.tuple, BYTE: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    weights = ((half[0] >> 8 * BYTE & 255) - W.codec.zero).to(tl.float32) * half[1]
    if len(half) == 3:
        weights -= half[2]
    return weights


@triton.jit
def _weights_of_half(half: tl.tuple, W: tl.constexpr) -> tl.tensor:
    even = tl.join(_weights_of_byte(half, 0, W), _weights_of_byte(half, 2, W))
    odd = tl.join(_weights_of_byte(half, 1, W), _weights_of_byte(half, 3, W))
    return tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1], 16))


@triton.jit
def expand_blocks(
    matrix: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """`[rows, COLUMNS]` float32 weights from the column `first` on, finite past the last."""
    groups = first // 32 + tl.arange(0, COLUMNS // 32)
    inside = (groups < W.columns // 32) | (W.columns % COLUMNS == 0)
    halves = unpack_groups(matrix, rows[None, :], groups, inside, W)
    weights = tl.join(_weights_of_half(halves[0], W), _weights_of_half(halves[1], W))
    return tl.reshape(tl.permute(weights, (1, 0, 3, 2)), (rows.shape[0], COLUMNS))
