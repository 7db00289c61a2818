"""What a codec supplies, and the integer product that serves every codec with an `unpack`.

A word is four bytes of a row's codes. The activations that meet one word are packed into one or
two words of their own, called planes. For 4-bit integers, plane 0 meets the low nibbles and plane 1
the high ones. In each function, `W` is the matrix's `Packing`.
"""

import functools
import hashlib
from dataclasses import dataclass, fields
from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.common import INTERPRETED


@triton.jit
def dp4a(codes: tl.tensor, levels: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """Adds the products of four unsigned bytes by four signed ones."""
    if INTERPRETED:
        for shift in tl.static_range(0, 32, 8):
            sums += (codes >> shift & 255) * (levels << (24 - shift) >> 24)
    else:
        sums = tl.inline_asm_elementwise(
            "dp4a.u32.s32 $0, $1, $2, $3;",
            "=r,r,r,r",
            [codes, levels, sums],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    return sums


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two words, chosen by the low four nibbles of `places`.

    A nibble whose top bit is set gives its byte's sign, eight times.
    """
    if INTERPRETED:
        picked = tl.zeros_like(places)
        for i in tl.static_range(4):
            place = places >> 4 * i
            byte = tl.where((place & 4) == 0, low, high) >> (place & 3) * 8 & 255
            picked |= tl.where((place & 8) == 0, byte, (byte >> 7) * 255) << 8 * i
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


def byte_table(entries: bytes) -> tl.constexpr:
    """Sixteen bytes, as `look_up` takes them."""
    return tl.constexpr(tuple(memoryview(entries).cast("i")))


@triton.jit
def look_up(nibbles: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """A word of the table's bytes for the low four nibbles, without a load."""
    none, places = tl.zeros_like(nibbles), nibbles & 0x7777
    low = pick_bytes(none + TABLE[0], none + TABLE[1], places)
    high = pick_bytes(none + TABLE[2], none + TABLE[3], places)
    return pick_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def sum_planes(first: tl.tensor, second: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The sum of the int8 activations that meet each word. It takes a zero point out of a dot."""
    ones = tl.zeros_like(first) + 0x01010101
    total = dp4a(ones, first, tl.zeros_like(first))
    if W.planes == 2:
        total = dp4a(ones, second, total)
    return total


@triton.jit
def integer_dot(
    words: tl.tensor, first: tl.tensor, second: tl.tensor, zero: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    none = tl.zeros_like(words)
    total = sum_planes(first, second, W)
    first, second = first + none, second + none
    if W.planes == 2:
        sums = dp4a(W.codec.unpack(words, 1), second, dp4a(W.codec.unpack(words, 0), first, none))
    else:
        sums = dp4a(W.codec.unpack(words, 0), first, none)
    return (tl.sum(sums, 2) - tl.sum(total, 2) * zero).to(tl.float32)


@triton.jit
def integer_places(columns: tl.tensor, W: tl.constexpr) -> Any:
    return columns % W.planes, columns // W.planes


@triton.jit
def integer_decode(octets: tl.tensor, columns: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return W.codec.unpack(octets.to(tl.int32) >> (columns % W.planes * 4), 0) & 255


@triton.jit
def integer_tile(
    octets: tl.tensor, scales: tl.tensor, zero: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    codes = octets.to(tl.int32)
    weights = ((W.codec.unpack(codes, 0) & 255) - zero).to(tl.float32) * scales
    if W.planes == 2:
        weights = tl.join(
            weights, ((W.codec.unpack(codes, 1) & 255) - zero).to(tl.float32) * scales
        )
    return weights


def digest_of(*parts: Any) -> str:
    """Of a codec's `triton.jit` functions, by their code, and of its constants."""
    sources = [getattr(part, "cache_key", part) for part in parts]
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:16]


@dataclass(frozen=True, eq=False, repr=False)
class Codec:
    """An element's `triton.jit` functions. Kernels reach them as `W.codec`, at compile time.

    If the levels are small integers, `unpack` and `zero` are all that it needs. Any other element
    replaces the four functions that are built on them.
    """

    # (words, PLANE): in each byte, `zero` plus the level of that byte's PLANE-th code.
    unpack: Any = None
    zero: int = 0
    # Decode. (words, first, second, zero, W): for `[chunks, rows, 4]` words and two planes of
    # `[chunks, 1, 4]`, the float32 `[chunks, rows]` sums of level times activation.
    dot: Any = integer_dot
    # (columns, W): for the columns of one word, their activations' plane and place in it.
    places: Any = integer_places
    input_bytes: int = 1  # `dot` takes activations as int8 (1) or as fp16 (2)
    # Prefill. (octets, scales, zero, W): the weights of some bytes; of 4 bits on a new last axis.
    tile: Any = integer_tile
    # (octets, values): a product on 8-bit tensor cores, if the element's traits name one.
    tensor_core_dot: Any = None
    # Single weights. (octets, columns, W): `zero` plus the level of each column's code.
    decode: Any = integer_decode

    def __repr__(self) -> str:
        """Triton names a compiled kernel on disk by its constants' text, so this covers the code.

        Otherwise a kernel from before a change to a codec would be taken for the new one.
        """
        return f"Codec({self._digest})"

    @functools.cached_property
    def _digest(self) -> str:
        return digest_of(*(getattr(self, field.name) for field in fields(self)))
