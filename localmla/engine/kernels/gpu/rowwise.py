"""Kernels that make one row of activations from another."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from localmla.engine.kernels.gpu.common import (
    begin,
    kernel,
    largest_size,
    power_of_two,
    release_next,
    wait,
)
from localmla.engine.kernels.gpu.device import Device
from localmla.engine.kernels.gpu.fp8 import FP8_MAX, to_fp8
from localmla.engine.kernels.gpu.interleaved import RUN, interleave
from localmla.engine.kernels.gpu.packed import (
    Packing,
    expand,
    is_interleaved,
    matrix_at,
    packing_of,
    parts_of,
)
from localmla.engine.kernels.interface import ROUNDING_BLOCK, tensor_core_type
from localmla.engine.kernels.weights import Norm
from localmla.formats.format import Format
from localmla.formats.matrix import Matrix
from localmla.sizes import ceil_div, round_up

_BLOCK, _SORTED = tl.constexpr(ROUNDING_BLOCK), tl.constexpr(2048)
_OPERAND_TYPES = {"int8": torch.int8, "e4m3": torch.uint8, None: torch.bfloat16}


class Operand(NamedTuple):
    """Activations as tensor cores take them: bf16, or bytes with a step for each block."""

    values: Tensor
    steps: Tensor | None = None


class OperandType(NamedTuple):
    dtype: torch.dtype  # e4m3 is held as uint8
    interleaved: bool


Operands = dict[OperandType, Operand]  # the same activations, by `operand_type`


@kernel
def _embed(
    table: tl.tuple,
    tokens: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    scale: float,
    W: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    # A step's first kernel waits before it releases, so later ones may read its inputs early.
    wait(EARLY)
    release_next(EARLY)
    rows, first = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.program_id(1) * 32
    x = expand(table, tl.load(tokens + rows, rows < count, 0), first, W, 32)
    tl.store(out + rows * W.columns + first + tl.arange(0, 32), x * scale, rows < count)


def embed(device: Device, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
    packing = packing_of(table.layout)
    out = tokens.new_empty(len(tokens), packing.columns, dtype=torch.float32)
    grid = ceil_div(len(tokens), 16), packing.columns // 32
    device.launch(_embed, grid, parts_of(table), tokens, out, len(tokens), scale, packing)
    return out


@kernel
def _to_operand(
    x: tl.tensor,
    norm: tl.tensor,
    eps: float,
    out: tl.tensor,
    steps: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)[:, None]
    columns = blocks * _BLOCK + tl.arange(0, _BLOCK)
    inside = columns < WIDTH
    values = tl.load(x + row * STRIDE + columns, inside, 0.0).to(tl.float32)
    if norm is not None:
        squares = tl.sum(tl.sum(values * values, 1))
        values *= tl.load(norm + columns, inside, 0.0) * tl.rsqrt(squares / WIDTH + eps)
    if steps is not None:
        step = largest_size(values) / (127 if out.dtype.element_ty == tl.int8 else FP8_MAX)
        tl.store(steps + row * tl.cdiv(WIDTH, _BLOCK) + blocks, step, blocks * _BLOCK < WIDTH)
        if out.dtype.element_ty == tl.int8:
            values = (values / step + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        else:
            values = to_fp8(values / step)
    if INTERLEAVED:
        PADDED: tl.constexpr = (WIDTH + RUN - 1) // RUN * RUN
        tl.store(out + row * PADDED + columns, interleave(values.to(tl.bfloat16)), columns < PADDED)
    else:
        tl.store(out + row * WIDTH + columns, values, inside)


@functools.cache
def operand_type(device: Device, format: Format) -> OperandType:
    """How activations meet these weights on tensor cores."""
    dtype = _OPERAND_TYPES[tensor_core_type(format, device.capability)]
    return OperandType(dtype, interleaved=is_interleaved(format))


def operand_width(columns: int, format: Format) -> int:
    return round_up(columns, RUN.value) if is_interleaved(format) else columns


def to_operand(device: Device, x: Tensor, norm: Norm | None, format: Format) -> Operand:
    """`norm(x)`, for weights in this format."""
    (count, width), (dtype, interleaved) = x.shape, operand_type(device, format)
    if x.dtype == dtype and not norm and not interleaved:
        return Operand(x)
    blocks, steps = ceil_div(width, ROUNDING_BLOCK), None
    if dtype != torch.bfloat16:
        steps = x.new_empty(count, blocks, dtype=torch.float32)
    out = Operand(x.new_empty(count, operand_width(width, format), dtype=dtype), steps)
    _convert(device, x, norm, out, interleaved)
    return out


def _convert(
    device: Device, x: Tensor, norm: Norm | None, out: Operand, interleaved: bool = False
) -> None:
    (count, width), norming = x.shape, (norm.weight, norm.eps) if norm else (None, 0.0)
    sizes = x.stride(0), width, power_of_two(ceil_div(width, ROUNDING_BLOCK))
    warps = 4 if width <= 4096 else 16
    device.launch(_to_operand, (count,), x, *norming, *out, *sizes, interleaved, num_warps=warps)


def normalize(device: Device, x: Tensor, norm: Norm) -> Tensor:
    out = x.new_empty(x.shape)
    _convert(device, x, norm, Operand(out))
    return out


def to_operands(
    device: Device, x: Tensor, norm: Norm | None, formats: Iterable[Format]
) -> Operands:
    """`norm(x)`, once in each type that these formats need."""
    operands: Operands = {}
    for format in formats:
        if (kind := operand_type(device, format)) not in operands:
            operands[kind] = to_operand(device, x, norm, format)
    return operands


@kernel
def _sort_columns(
    x: tl.tensor,
    matrix: tl.tuple,
    addresses: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    W: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    begin(EARLY)
    pick, columns = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * _SORTED + tl.arange(0, _SORTED),
    )
    inside = columns < W.columns
    if addresses is not None:
        expert = 0 if experts is None else tl.load(experts + pick)
        address = tl.load(addresses + expert, expert >= 0, 0)
        matrix = matrix_at(address, W)
        inside &= address != 0
    order = tl.load(matrix[3] + columns, inside, 0)
    values = tl.load(x + pick // TOP_K * W.columns + order, inside)
    tl.store(out + pick * W.columns + columns, values, inside)


def sort_columns(
    device: Device,
    x: Tensor,
    parts: tuple[Tensor, ...] | None,
    addresses: Tensor | None,
    experts: Tensor | None,
    packing: Packing,
) -> Tensor:
    """`x` in a matrix's column order. With `experts`, a row for each pick in its expert's."""
    top_k = 1 if experts is None else experts.shape[1]
    out = x.new_empty(len(x) * top_k, packing.columns)
    grid = len(out), ceil_div(packing.columns, _SORTED.value)
    device.launch(_sort_columns, grid, x, parts, addresses, experts, out, top_k, packing)
    return out
