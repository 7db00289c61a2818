"""How each kernel's work is cut up. Chosen by rule, so nothing is tuned while a model runs."""

from typing import NamedTuple

from localmla.engine.kernels.gpu.card import Card
from localmla.engine.kernels.gpu.common import Packing, power_of_two


class RowTile(NamedTuple):
    rows: int
    chunks: int
    warps: int
    registers: int | None = None  # a cap for each thread, to fit more programs at once


class GemmTile(NamedTuple):
    tokens: int
    rows: int
    depth: int
    warps: int
    stages: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int = 1


def gemv(card: Card, packing: Packing, outputs: int) -> RowTile:
    chunks = min(256, power_of_two(packing.columns * packing.bits // 128, 2))
    warps = max(4, chunks // 32)
    rows = power_of_two(outputs // card.multiprocessors + 1) // 2
    return RowTile(max(1, min(rows, 8 * 32 * warps // chunks, 32)), chunks, warps)


def gates(card: Card, hidden: int) -> RowTile:
    return RowTile(64, 32, 8, 80)


def downs(card: Card, hidden: int, groups: int) -> RowTile:
    return RowTile(4, 128, 4)


def gemm(card: Card, packing: Packing, tokens: int, routed: bool) -> GemmTile:
    """`tokens` is how many a matrix can expect."""
    if tokens <= 16:
        return (
            GemmTile(16, 64, 128, 4, 4)
            if routed
            else GemmTile(16, 32, 256, 4, 4 if card.roomy else 3)
        )
    if tokens <= 128:
        return GemmTile(64, 64, 128, 4, 3)
    return GemmTile(128, 128, max(64, packing.group), 8, 4 if card.roomy else 2)


def decode_attention(card: Card, group: int, value_block: int, row_width: int) -> AttentionTile:
    queries = max(16, min(power_of_two(group), 64, 16384 // value_block))
    warps = 8 if queries * value_block > 8192 else 4
    if row_width > 256:
        return AttentionTile(queries, 32, warps, 5 if card.roomy else 2)
    return AttentionTile(queries, 64, warps, 3)


def prompt_attention(card: Card, query_width: int, value_block: int) -> AttentionTile:
    if card.roomy:
        return AttentionTile(128, 64, 8, 3 if query_width + value_block <= 320 else 2)
    return AttentionTile(64, 32, 4 if value_block <= 128 else 8, 2)
