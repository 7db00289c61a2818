"""How kernels find a matrix's parts and read its numbers, whatever its format.

In a kernel a matrix is the pointers `(codes, scales, zeros, order)`, and a `Packing` describes it.
"""

import functools
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import INTERPRETED, pointer, prefetch
from localmla.engine.kernels.gpu.fp8 import from_fp8
from localmla.engine.kernels.weights import Mlps
from localmla.formats.codecs.nf4 import LEVELS as NF4_LEVELS
from localmla.formats.format import Layout
from localmla.formats.matrix import Matrix
from localmla.sizes import ceil_div

# nf4's levels as 16-bit codes, whose bytes are looked up in tables of four words each.
NF4_STEPS = tl.constexpr(2**15 - 1)
_NF4_CODES = [round(level * NF4_STEPS.value) + 2**15 for level in NF4_LEVELS]
_NF4_HIGH, _NF4_LOW = (
    tl.constexpr(tuple(memoryview(bytes(code >> shift & 255 for code in _NF4_CODES)).cast("i")))
    for shift in (8, 0)
)


@dataclass(frozen=True)
class Packing:
    """A `Layout`, as compile-time numbers. With no rows it stands for a matrix that is absent."""

    rows: int = 0
    columns: int = 0
    element: str = "int8"
    bits: int = 8
    group: int = 0
    groups: int = 0  # in a row
    scale: str = "bfloat16"
    band: int = 1
    zeros: bool = False
    ordered: bool = False
    codes_at: int = 0  # bytes from an MLP's address
    scales_at: int = 0
    zeros_at: int = 0
    order_at: int = 0


@functools.cache
def packing_of(layout: Layout, at: int = 0) -> Packing:
    rows, columns, format = layout
    groups = ceil_div(columns, format.group) if format.quantized else 0
    starts = (at + offset for offset in layout.offsets[:4])
    element, group, *rest = format[:6]
    return Packing(rows, columns, element, format.bits, group, groups, *rest, *starts)  # type: ignore[arg-type]


def packings_of(mlps: Mlps | None) -> tuple[Packing, Packing]:
    """Gate and up, then down."""
    if not mlps:
        return Packing(), Packing()
    return packing_of(mlps.gate_up), packing_of(mlps.down, _nbytes(mlps.gate_up))


@functools.cache
def _nbytes(layout: Layout) -> int:
    return layout.nbytes


def parts_of(matrix: Matrix) -> tuple[Tensor, ...]:
    """The codes stand in for the parts that it lacks."""
    return tuple(matrix.codes if part is None else part for part in matrix.parts)


@triton.jit
def _floats_at(address: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "bfloat16":
        floats = pointer(address, tl.bfloat16)
    elif NAME == "float16":
        floats = pointer(address, tl.float16)
    else:
        floats = pointer(address, tl.float32)
    return floats


@triton.jit
def matrix_at(address: tl.tensor, W: tl.constexpr) -> Any:
    """From the address of its MLP."""
    if W.group:
        codes = pointer(address + W.codes_at, tl.int32)
    else:
        codes = _floats_at(address + W.codes_at, tl.constexpr(W.element))
    zeros, order = pointer(address + W.zeros_at, tl.uint8), pointer(address + W.order_at, tl.int32)
    return codes, _floats_at(address + W.scales_at, tl.constexpr(W.scale)), zeros, order


@triton.jit
def groups_before(rows: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return rows // W.band * W.groups


@triton.jit
def prefetch_rows(
    matrix: tl.tuple, first: tl.tensor, count: tl.tensor, W: tl.constexpr, EARLY: tl.constexpr
) -> None:
    ROW_BYTES: tl.constexpr = W.columns * W.bits // 8
    prefetch(matrix[0].to(tl.int64) + first.to(tl.int64) * ROW_BYTES, count * ROW_BYTES, EARLY)
    if W.group > 0 and W.band == 1:
        SCALE_BYTES: tl.constexpr = 4 if W.scale == "float32" else 2
        prefetch(matrix[1] + first * W.groups, count * W.groups * SCALE_BYTES, EARLY)


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two words, by the low four nibbles of `places`."""
    if INTERPRETED:
        picked = tl.zeros_like(places)
        for i in tl.static_range(4):
            place = places >> 4 * i
            picked |= (tl.where((place & 4) == 0, low, high) >> (place & 3) * 8 & 255) << 8 * i
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [low, high, places],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    return picked


@triton.jit
def _look_up(nibbles: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    none, places = tl.zeros_like(nibbles), nibbles & 0x7777
    low = _pick_bytes(none + TABLE[0], none + TABLE[1], places)
    high = _pick_bytes(none + TABLE[2], none + TABLE[3], places)
    return _pick_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def nf4_bytes(nibbles: tl.tensor) -> Any:
    """For each of the low four nibbles, the high and the low byte of its 16-bit code."""
    return _look_up(nibbles, _NF4_HIGH), _look_up(nibbles, _NF4_LOW)


@triton.jit
def nf4_level(nibble: tl.tensor) -> tl.tensor:
    high, low = nf4_bytes(nibble.to(tl.int32))
    return (((high & 255) << 8 | low & 255) - 2**15).to(tl.float32) * (1 / NF4_STEPS)


@triton.jit
def expand(
    matrix: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """float32 `[rows, COLUMNS]`, within one scale's group. `rows` is `[n, 1]`."""
    codes, scales, zeros, _ = matrix
    rows, columns = rows.to(tl.int64), first + tl.arange(0, COLUMNS)[None, :]
    if W.group:
        octets = codes.to(tl.pointer_type(tl.uint8))
        octet = tl.load(octets + rows * (W.columns * W.bits // 8) + columns // (8 // W.bits))
        group = groups_before(rows, W) + first // W.group
        if W.element == "fp8":
            levels = from_fp8(octet)
        elif W.element == "nf4":
            levels = nf4_level(octet.to(tl.int32) >> (1 - columns % 2) * 4)
        else:
            code = octet.to(tl.int32) >> (columns % (8 // W.bits) * 4) & (2**W.bits - 1)
            levels = code - (tl.load(zeros + group).to(tl.int32) if W.zeros else 2 ** (W.bits - 1))
        weights = levels.to(tl.float32) * tl.load(scales + group).to(tl.float32)
    else:
        weights = tl.load(codes + rows * W.columns + columns).to(tl.float32)
    return weights
