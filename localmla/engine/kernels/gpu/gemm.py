"""Many tokens on tensor cores: all times one matrix, or each times the experts that it picked.

The weights are the left operand, so that they go from unpacking to the product in registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from localmla.checkpoint.architecture import Activation
from localmla.engine.kernels.gpu import tiles
from localmla.engine.kernels.gpu.common import (
    INTERPRETED,
    gated,
    kernel,
    power_of_two,
    release_next,
    wait,
)
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.interleaved import (
    RUN,
    columns_at,
    loaded_lines,
    unpack_run,
    weights_of_run,
)
from localmla.engine.kernels.gpu.packed import (
    Packing,
    groups_before,
    matrix_at,
    packing_of,
    parts_of,
    prefetch_rows,
)
from localmla.engine.kernels.gpu.rowwise import Operand, sort_columns
from localmla.formats.matrix import Matrix
from localmla.sizes import ceil_div


class Groups(NamedTuple):
    """For each expert, the list of its picks. A pick is numbered `token * top_k + k`."""

    picks: Tensor  # int32 [experts, tokens]
    counts: Tensor  # int32 [experts]
    experts: Tensor  # int32 [tokens, top_k]


@triton.jit
def _load_groups(
    grid: tl.tensor, rows: tl.tensor, start: tl.tensor, W: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """`[rows, COUNT]` scales or zeros, from the column `start` on."""
    groups = start // W.group + tl.arange(0, COUNT)[None, :]
    return _load_columns(grid + groups_before(rows, W)[:, None], groups, W.groups)


@triton.jit
def _load_octets(
    codes: tl.tensor, rows: tl.tensor, start: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    PER_BYTE: tl.constexpr = 8 // W.bits
    places = start // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    octets = codes.to(tl.pointer_type(tl.uint8)) + rows[:, None] * (W.columns // PER_BYTE)
    return _load_columns(octets, places, W.columns // PER_BYTE)


@triton.jit
def _load_weights(
    matrix: tl.tuple, rows: tl.tensor, start: tl.tensor, W: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """`[rows, DEPTH]` weights in bf16. Those past the last column are finite."""
    codes, scales, zeros, _ = matrix
    if W.group:
        GROUPS: tl.constexpr = (DEPTH + W.group - 1) // W.group
        octets = _load_octets(codes, rows, start, W, DEPTH)
        octets = tl.reshape(octets, (rows.shape[0], GROUPS, DEPTH * W.bits // 8 // GROUPS))
        factors = _load_groups(scales, rows, start, W, GROUPS)[:, :, None]
        if W.zeros:
            zero = _load_groups(zeros, rows, start, W, GROUPS)[:, :, None].to(tl.int32)
        else:
            zero = tl.full((1, 1, 1), W.codec.zero, tl.int32)
        weights = W.codec.tile(octets, factors, zero, W)
        weights = tl.reshape(weights.to(tl.bfloat16), (rows.shape[0], DEPTH))
    else:
        columns = start + tl.arange(0, DEPTH)[None, :]
        weights = _load_columns(codes + rows[:, None] * W.columns, columns, W.columns)
    return weights.to(tl.bfloat16)


@triton.jit
def _multiply_bytes(
    matrix: tl.tuple, rows: tl.tensor, start: tl.tensor, values: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """One block of columns on 8-bit tensor cores, before the activations' steps."""
    octets = _load_octets(matrix[0], rows, start, W, values.shape[0])
    sums = W.codec.tensor_core_dot(octets, values)
    return sums.to(tl.float32) * _load_groups(matrix[1], rows, start, W, 1).to(tl.float32)


@triton.jit
def _settled(sums: tl.tensor) -> tl.tensor:
    """Makes the loop wait for each product.

    On sm_90 with Triton 3.6, a product that runs on into the next iteration can find the registers
    of its left operand reused, and gives garbage.
    """
    if not INTERPRETED:
        sums = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=f,f", [sums], dtype=tl.float32, is_pure=True, pack=1
        )
    return sums


@triton.jit
def _multiply_blocks(
    sums: tl.tensor,
    matrix: tl.tuple,
    rows: tl.tensor,
    inputs: tl.tensor,
    present: tl.tensor,
    W: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """For interleaved inputs. Each run of weights is loaded into registers a turn ahead."""
    LAST: tl.constexpr = (W.columns - 1) // RUN * RUN
    halves = unpack_run(matrix, rows, 0, W)
    for start in range(0, W.columns, RUN):
        weights = weights_of_run(halves, W, WARPS)
        halves = unpack_run(matrix, rows, tl.minimum(start + RUN, LAST), W)
        values = tl.load(inputs + start + tl.arange(0, RUN)[:, None], present, 0)
        sums = _settled(tl.dot(weights, values, sums))
    return sums


@triton.jit
def _load_columns(rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH % columns.numel == 0:
        values = tl.load(rows + columns)
    else:
        values = tl.load(rows + columns, columns < WIDTH, 0)
    return values


@triton.jit
def _find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> Any:
    """A tile's expert, its first place among that expert's picks, and their count.

    The count is 0 for a tile past the last.
    """
    numbers = tl.arange(0, triton.next_power_of_2(EXPERTS))
    lengths = tl.load(counts + numbers, numbers < EXPERTS, 0)
    tile_counts = tl.cdiv(lengths, TOKENS)
    ends = tl.cumsum(tile_counts)
    found = (ends - tile_counts <= tile) & (tile < ends)
    first = tl.sum(tl.where(found, tile - ends + tile_counts, 0)) * TOKENS
    return tl.sum(tl.where(found, numbers, 0)), first, tl.sum(tl.where(found, lengths, 0))


@triton.jit
def _rows_of(
    lines: tl.tensor,
    first_column: tl.tensor,
    OUTPUTS: tl.constexpr,
    STACKED: tl.constexpr,
    INTERLEAVES: tl.constexpr,
) -> tl.tensor:
    """The matrix's rows for these lines of a tile.

    Stacked gate and up rows take turns by eights, which puts each pair into one thread.
    """
    places = first_column + (lines // 16 * 8 + lines % 8 if STACKED else lines)
    rows = tl.minimum(columns_at(places) if INTERLEAVES else places, OUTPUTS - 1)
    if STACKED:
        rows += lines // 8 % 2 * OUTPUTS
    return rows


@kernel
def _gemm(
    x: tl.tensor,
    steps: tl.tensor,
    matrix: tl.tuple,
    addresses: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    token_gates: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    scale: float,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    W: tl.constexpr,
    EXPERTS: tl.constexpr,
    PICKS_PER_INPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STACKED: tl.constexpr,
    INTERLEAVES: tl.constexpr,
    ADD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WARPS: tl.constexpr,
    PREFETCH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = W.rows // 2 if STACKED else W.rows
    COLUMNS: tl.constexpr = ROWS // 2 if STACKED else ROWS
    release_next(EARLY)
    first_column, tile = tl.program_id(0) * COLUMNS, tl.program_id(1)
    expert = 0
    if picks is None:
        targets = tile * TOKENS + tl.arange(0, TOKENS)
        present = targets < count
    else:
        wait(EARLY)
        expert, first, length = _find_tile(counts, tile, EXPERTS, TOKENS)
        if length == 0:
            return
        places = first + tl.arange(0, TOKENS)
        present = places < length
        targets = tl.load(picks + expert * count + places, present, 0)
    if addresses is not None:
        matrix = matrix_at(tl.load(addresses + expert), W)
    if PREFETCH:
        height = tl.minimum(COLUMNS, OUTPUTS - first_column)
        for half in tl.static_range(ROWS // COLUMNS):
            prefetch_rows(matrix, half * OUTPUTS + first_column, height, W, EARLY)
    wait(EARLY and picks is None)
    rows = _rows_of(tl.arange(0, ROWS), first_column, OUTPUTS, STACKED, INTERLEAVES)
    # An absent token is masked. Were all to read one row, they would queue for its cache lines.
    tokens, present = (targets // PICKS_PER_INPUT)[None, :], present[None, :]
    inputs = x + tokens * X_STRIDE
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    if W.interleaved:
        loaded = _rows_of(loaded_lines(ROWS, WARPS), first_column, OUTPUTS, STACKED, INTERLEAVES)
        sums = _multiply_blocks(sums, matrix, loaded, inputs, present, W, WARPS)
    else:
        for start in range(0, W.columns, DEPTH):
            depths = start + tl.arange(0, DEPTH)[:, None]
            inside = present & ((depths < W.columns) | (W.columns % DEPTH == 0))
            if steps is None:
                weights = _load_weights(matrix, rows, start, W, DEPTH)
                sums = _settled(tl.dot(weights, tl.load(inputs + depths, inside, 0), sums))
            else:
                step = tl.load(
                    steps + tokens * tl.cdiv(W.columns, DEPTH) + start // DEPTH, present, 0
                )
                values = tl.load(inputs + depths, inside, 0)
                sums += _multiply_bytes(matrix, rows, start, values, W) * step
    if biases is not None:
        sums += tl.load(biases + expert * BIAS_STRIDE + rows)[:, None]
    if token_gates is not None:
        sums *= tl.sigmoid(tl.load(token_gates + tokens, present, 0))
    if STACKED:
        gate, up = tl.split(tl.permute(tl.reshape(sums, (ROWS // 16, 2, 8, TOKENS)), (0, 2, 3, 1)))
        sums = tl.reshape(gated(gate, up, ACTIVATION), (COLUMNS, TOKENS))
    columns = first_column + tl.arange(0, COLUMNS)[:, None]
    results = out + targets.to(tl.int64)[None, :] * OUT_STRIDE + columns
    inside = present & ((columns < OUTPUTS) | INTERLEAVES)
    if ACTIVATION is not None and not STACKED:
        sums = gated(tl.load(results, inside).to(tl.float32), sums, ACTIVATION)
    if ADD:
        sums = tl.load(results, inside) + sums * scale
    if INTERLEAVES:
        sums = tl.where(columns_at(columns) < OUTPUTS, sums, 0.0)
    tl.store(results, sums, inside)


def gemm(
    device: Device,
    operand: Operand,
    weights: Matrix | tuple[Tensor, Packing],
    out: Tensor,
    add_scale: float | None = None,
    activation: Activation | None = None,
    groups: Groups | None = None,
    expected: int | None = None,
    biases: Tensor | None = None,
    token_gates: Tensor | None = None,
    down: Packing | None = None,
) -> None:
    """`weights` may be a table of MLPs' addresses, with the packing of one matrix.

    With `activation`, the result is `gated(gate, up)`. Either the matrix is gate and up
    stacked, or it is the up matrix and `out` holds the output of any gate.

    With `groups`, `out` has a row for each pick, and the operand one for each token or for each
    pick. Tiles suit the `expected` tokens.

    `biases`, `[experts, rows]`, join the product. The sigmoids of `token_gates` multiply it.

    `out` is laid out as the operand of `down`, if that is given.
    """
    if isinstance(weights, Matrix):
        parts, addresses, packing = parts_of(weights), None, packing_of(weights.layout)
    else:
        parts, (addresses, packing) = None, weights
    x, steps = operand
    if packing.ordered:
        x = sort_columns(device, x, parts, addresses, groups.experts if groups else None, packing)
    experts, count = groups.picks.shape if groups else (1, len(x))
    top_k = groups.experts.shape[1] if groups else 1
    expected = expected or power_of_two(count) * top_k // experts
    tile = tiles.gemm(device, packing, expected, groups is not None, steps is not None)
    token_tiles = min(len(out), ceil_div(len(out), tile.tokens) + experts - 1)
    outputs = out.shape[1]
    stacked = down is not None and packing.rows > down.columns
    device.launch(
        _gemm,
        (ceil_div(outputs, tile.rows // 2 if stacked else tile.rows), token_tiles),
        x,
        steps,
        parts,
        addresses,
        *(groups[:2] if groups else (None, None)),
        biases,
        token_gates,
        out,
        count,
        add_scale or 1.0,
        X_STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        BIAS_STRIDE=0 if biases is None else biases.stride(0),
        W=packing,
        EXPERTS=experts,
        PICKS_PER_INPUT=len(out) // len(x),
        ACTIVATION=activation,
        STACKED=stacked,
        INTERLEAVES=bool(down and down.interleaved),
        ADD=add_scale is not None,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        WARPS=tile.warps,
        PREFETCH=tile.prefetches,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
