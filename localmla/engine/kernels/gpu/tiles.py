"""How each kernel's work is cut up. Chosen by rule, so nothing is tuned while a model runs.

The sizes are the best of those tried on sm_90. A desktop card's follow from its shared memory.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton.language as tl

from localmla.engine.kernels.gpu.common import numbers_below, power_of_two
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.packed import Packing
from localmla.engine.kernels.interface import ROUNDING_BLOCK
from localmla.sizes import KIB, ceil_div

# Up to this many picks for the average expert, reading an expert again for each beats grouping.
MOST_PICKS_EACH = 2
GATE_REGISTERS = 128  # of a thread, so that a multiprocessor holds two programs of eight warps
MOST_PREFETCHED_BYTES = 160 * KIB  # by one program: all that run at once must fit the L2 cache


@dataclass(frozen=True)
class RowTile:
    """For a few tokens. Kernels take it whole, as one constant."""

    rows: int
    chunks: int
    warps: int
    tokens: int = 1
    ahead: int = 1  # tiles of a row whose loads are in flight together
    prefetches: bool = False  # the program's rows, into the L2 cache
    rereads: bool = False  # programs for other tokens are likely to read the same weights

    @property
    def each_token(self) -> tl.tuple:
        return tl.tuple(numbers_below(self.tokens))

    @property
    def each_ahead(self) -> tl.tuple:
        return tl.tuple(numbers_below(self.ahead))


class GemmTile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int
    prefetches: bool = False


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int = 1


def gates(packing: Packing, dense: Packing, tokens: int) -> tuple[RowTile, RowTile]:
    """The gate and up rows of one rounding group: of the dense MLP, and of an expert.

    A chunk of nf4 or of a ggml type takes twice the registers. A third token's would spill.
    """
    prefetches = _fits_l2(packing, 64) and _fits_l2(dense, 64)
    is_heavy = packing.block_bytes > 0 or packing.element == "nf4"
    rereads = tokens > 4 and not packing.block_bytes
    tile = RowTile(64, 16 if is_heavy else 32, 8, prefetches=prefetches, rereads=rereads)
    dense_tile = replace(tile, tokens=2 if tokens in (2, 4) and dense.rows else 1)
    if not is_heavy and packing.columns == 64 * packing.chunk:
        tile = replace(tile, ahead=2, prefetches=False)  # a prefetch would hold up its own loads
    return dense_tile, tile


def _fits_l2(packing: Packing, rows: int) -> bool:
    return rows * packing.row_bytes <= MOST_PREFETCHED_BYTES


def gemv(device: Device, packing: Packing, outputs: int, tokens: int) -> RowTile:
    row_chunks = packing.columns // packing.chunk
    chunks, rows = min(256, power_of_two(row_chunks, 2)), ceil_div(outputs, device.multiprocessors)
    if tokens in (2, 4) and rows >= 24:  # enough programs even if the tokens share their reads
        if rows <= 32 and row_chunks == 128 and not packing.block_bytes:
            return RowTile(32, 64, 8, tokens, ahead=2)  # all run at once, and load before they wait
        rows, chunks = 32, min(32, chunks)
    else:
        rows, tokens = min(16, power_of_two(rows)), 1
    prefetches = row_chunks > chunks and _fits_l2(packing, rows)
    return RowTile(rows, chunks, 8, tokens, prefetches=prefetches)


def downs(device: Device, packing: Packing, groups: int, tokens: int) -> RowTile:
    """A row has `groups` of 32 columns, in all of a token's MLPs."""
    if tokens > 2:
        return RowTile(8, 128, 4, ahead=0, prefetches=True, rereads=True)
    rows = min(16, power_of_two(ceil_div(packing.rows, device.multiprocessors), 4))
    ahead = 2 if packing.block_bytes else 8 if packing.trellis else 4
    tiles = groups * 32 / (64 * packing.chunk)
    return RowTile(rows, 64, 8, ahead=ahead, prefetches=tiles > min(2 * ahead, 8))


def gemm(device: Device, packing: Packing, tokens: int, routed: bool, rounded: bool) -> GemmTile:
    """`tokens` is how many one matrix can expect, and `rounded` says that they have 8 bits."""
    few = 16 if tokens <= 16 else 32 if tokens <= 32 else 64
    if rounded:  # a block's sums are kept apart, which takes twice the registers
        if tokens <= 128:
            return GemmTile(few, 64, ROUNDING_BLOCK, 4, 4, few == 16)
        return GemmTile(128, 128, ROUNDING_BLOCK, 8, 3)
    if packing.bits > 16:
        return GemmTile(few, 64, 64, 4, 2, few == 16)
    if routed:
        return _routed_gemm(device, packing, tokens)
    *larger, smallest = (t for t in _dense_gemms(device, packing) if t.tokens <= max(tokens, 16))
    for tile in larger:
        programs = ceil_div(packing.rows, tile.rows) * ceil_div(tokens, tile.tokens)
        if 4 * programs >= 3 * device.multiprocessors:
            return tile
    return smallest


def _routed_gemm(device: Device, packing: Packing, tokens: int) -> GemmTile:
    if not packing.interleaved:
        if tokens <= 16:
            return GemmTile(16, 64, 256, 4, 3, True)
        return GemmTile(64, 64, 128, 4, 3) if tokens <= 128 else _largest_gemm(device, packing)
    if tokens <= 16:
        return GemmTile(16 if tokens <= 8 else 32, 64, 128, 4, 3, True)
    if tokens <= 128:
        return GemmTile(64, 128, 128, 4, 3)
    return GemmTile(128, 128, 128, 8, 3 if device.roomy else 2)


def _dense_gemms(device: Device, packing: Packing) -> list[GemmTile]:
    """From the most efficient to the one with the most programs."""
    if not packing.interleaved:
        stages = 4 if device.roomy else 3
        narrow = [GemmTile(tokens, 32, 256, 4, stages, True) for tokens in (32, 16)]
        return [_largest_gemm(device, packing), GemmTile(64, 64, 128, 4, 3), *narrow]
    large = [GemmTile(256, 128, 128, 8, 3), GemmTile(128, 64, 128, 4, 2)]
    return [
        *(large if device.roomy else [GemmTile(128, 128, 128, 8, 2)]),
        GemmTile(64, 64, 128, 4, 3, True),
        GemmTile(32, 32, 128, 2, 4, True),
        GemmTile(16, 16, 128, 1, 4, True),
    ]


def _largest_gemm(device: Device, packing: Packing) -> GemmTile:
    depth = 128 if packing.group == 128 and packing.bits == 4 else 64
    return GemmTile(128, 128, depth, *((4, 3) if device.roomy else (8, 2)))


def decode_attention(device: Device, group: int, value_block: int, row_width: int) -> AttentionTile:
    queries = max(16, min(power_of_two(group), 64, 16384 // value_block))
    # The page's number is a load too, so five stages give two buffers of keys.
    if device.roomy and 128 < row_width <= 256:  # larger tiles leave later kernels too little L1
        return AttentionTile(queries, 32, 4, 5, 3)
    if row_width <= 256:
        return AttentionTile(queries, 64, 4, 5, 2 if device.roomy else 1)
    if device.roomy:
        return AttentionTile(queries, 64, 8, 5)
    return AttentionTile(queries, 32, 4, 5) if queries == 16 else AttentionTile(queries, 16, 8, 5)


def prompt_attention(device: Device, query_width: int, value_block: int) -> AttentionTile:
    if device.roomy:
        return AttentionTile(128, 64, 8, 3 if query_width + value_block <= 320 else 2)
    return AttentionTile(64, 32, 4 if value_block <= 128 else 8, 2)
