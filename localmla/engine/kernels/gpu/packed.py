"""How kernels find a matrix's parts and read its numbers, whatever its format.

In a kernel a matrix is the pointers `(codes, scales, zeros, order)`, and a `Packing` describes it.
"""

import functools
from dataclasses import dataclass
from typing import Any, get_args

import triton
import triton.language as tl
from torch import Tensor

from localmla.checkpoint.layouts import MlpLayout
from localmla.engine.kernels.gpu.blocks import expand_blocks
from localmla.engine.kernels.gpu.codecs import CODECS, AnyCodec
from localmla.engine.kernels.gpu.common import pointer, prefetch
from localmla.engine.kernels.weights import Mlps
from localmla.formats.format import Float, Format, Layout, unsupported
from localmla.formats.matrix import Matrix
from localmla.sizes import ceil_div


@dataclass(frozen=True, eq=False)  # every launch hashes it, which is quickest by identity
class Packing:
    """A `Layout` as compile-time constants. Get one from `packing_of`, which makes each once."""

    rows: int
    columns: int
    format: Format
    element: str
    codec: AnyCodec | None  # None for floats
    bits: int
    row_bytes: int  # of its codes
    row_scale_bytes: int
    block_bytes: int  # of a block's codes, if the type is one of ggml's. Otherwise 0
    block_scale_bytes: int
    trellis: bool
    interleaved: bool
    chunk: int  # the columns that one thread takes at a time in decode
    planes: int  # the runs of 16 bytes of activations that meet a chunk
    group: int
    groups: int  # in a row
    scale: str
    band: int
    zeros: bool
    ordered: bool
    codes_at: int  # bytes from an MLP's address
    scales_at: int
    zeros_at: int
    order_at: int


def codec_for(element: str) -> AnyCodec | None:
    """None for floats, which Triton reads by itself."""
    if element not in CODECS and element not in get_args(Float):
        raise unsupported(element, "the Triton kernels")
    return CODECS.get(element)


def is_interleaved(format: Format) -> bool:
    """Whether a prompt's activations meet it in the order of `interleaved.py`."""
    return bool(format.block) or format.has_trellis


@functools.cache
def packing_of(layout: Layout, at: int = 0) -> Packing:
    rows, columns, format = layout
    codec, block = codec_for(format.element), format.block
    chunk = 32 if is_interleaved(format) else 128 // format.bits
    return Packing(
        rows,
        columns,
        format,
        format.element,
        codec,
        format.bits,
        *format.part_bytes(1, columns)[:2],
        *((len(block.codes), block.scale_bytes) if block else (0, 2 * format.has_trellis)),
        format.has_trellis,
        is_interleaved(format),
        chunk,
        chunk * codec.input_bytes // 16 if codec else 0,
        format.group,
        ceil_div(columns, format.group) if codec else 0,
        format.scale,
        format.band,
        format.zeros,
        format.ordered,
        *(at + offset for offset in layout.offsets[:4]),
    )


@dataclass(frozen=True, eq=False)
class MlpPacking:
    """An `MlpLayout` as compile-time constants.

    Without `up`, `gate` is the two stacked, or the up matrix of an MLP that has no gate.
    """

    gate: Packing
    up: Packing | None
    down: Packing


_NO_MATRIX = packing_of(Layout(0, 0, Format("int8", 32)))
NO_MLP = MlpPacking(_NO_MATRIX, None, _NO_MATRIX)


def by_layout(mlps: Mlps) -> list[tuple[Tensor, MlpPacking]]:
    """A kernel is compiled for one layout, so each gets an address table without the other MLPs."""
    packings = _mlp_packings(mlps.layouts.distinct)
    if mlps.members is None:
        return [(mlps.addresses, packings[0])]
    # With offloading, the table lists every expert twice: in VRAM and in pinned RAM.
    tables = mlps.members[:, None] * mlps.addresses.view(-1, len(mlps.slots))
    return list(zip(tables.flatten(1), packings, strict=True))


@functools.cache
def _mlp_packings(layouts: tuple[MlpLayout, ...]) -> list[MlpPacking]:
    packings = []
    for layout in layouts:
        gate, *up, down = map(packing_of, (*layout.gate_up, layout.down), layout.offsets)
        packings.append(MlpPacking(gate, up[0] if up else None, down))
    return packings


def parts_of(matrix: Matrix) -> tuple[Tensor, ...]:
    """A kernel's four pointers. The codes stand in for the parts that the matrix lacks."""
    return tuple(matrix.codes if part is None else part for part in matrix.parts)


@triton.jit
def _floats_at(address: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "bfloat16":
        floats = pointer(address, tl.bfloat16)
    elif NAME == "float16":
        floats = pointer(address, tl.float16)
    else:
        tl.static_assert(NAME == "float32")
        floats = pointer(address, tl.float32)
    return floats


@triton.jit
def matrix_at(address: tl.tensor, W: tl.constexpr) -> Any:
    """A matrix's four pointers, from the address of its MLP."""
    if W.group:
        codes = pointer(address + W.codes_at, tl.int32)
    else:
        codes = _floats_at(address + W.codes_at, tl.constexpr(W.element))
    if W.block_bytes:
        scales = pointer(address + W.scales_at, tl.uint8)
    else:
        scales = _floats_at(address + W.scales_at, tl.constexpr(W.scale))
    zeros, order = pointer(address + W.zeros_at, tl.uint8), pointer(address + W.order_at, tl.int32)
    return codes, scales, zeros, order


@triton.jit
def groups_before(rows: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return rows // W.band * W.groups


@triton.jit
def prefetch_rows(
    matrix: tl.tuple, first: tl.tensor, count: tl.tensor, W: tl.constexpr, EARLY: tl.constexpr
) -> None:
    first = first.to(tl.int64)
    prefetch(matrix[0].to(tl.int64) + first * W.row_bytes, count * W.row_bytes, EARLY)
    if W.group > 0 and W.band == 1:
        scales = matrix[1].to(tl.int64) + first * W.row_scale_bytes
        prefetch(scales, count * W.row_scale_bytes, EARLY)


@triton.jit
def expand(
    matrix: tl.tuple, rows: tl.tensor, first: tl.tensor, W: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The float32 weights of `rows`, which is `[n, 1]`, from the column `first` on.

    `first` is a multiple of COLUMNS. Weights past the last column are finite.
    """
    codes, scales, zeros, _ = matrix
    rows, columns = rows.to(tl.int64), first + tl.arange(0, COLUMNS)[None, :]
    if W.columns % COLUMNS:
        columns = tl.minimum(columns, W.columns - 1)
    if W.interleaved:
        weights = expand_blocks(matrix, tl.reshape(rows, (rows.shape[0],)), first, W, COLUMNS)
    elif W.group:
        octets = codes.to(tl.pointer_type(tl.uint8))
        octet = tl.load(octets + rows * W.row_bytes + columns // (8 // W.bits))
        group = groups_before(rows, W) + (first if W.group >= COLUMNS else columns) // W.group
        levels = W.codec.decode(octet, columns, W)
        levels -= tl.load(zeros + group).to(tl.int32) if W.zeros else W.codec.zero
        weights = levels.to(tl.float32) * tl.load(scales + group).to(tl.float32)
    else:
        weights = tl.load(codes + rows * W.columns + columns).to(tl.float32)
    return weights
