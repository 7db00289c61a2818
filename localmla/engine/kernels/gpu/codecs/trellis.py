"""int3 and int2, as `formats/trellis.py` lays them out. One thread unpacks one run.

Its words become four words of nibbles, the `k`-th with the columns from `8 * k` on, and a nibble
picks a level from a table in registers. Tensors have the shapes of `ggml/base.py`. The compiler
knows each register's `k`, and so leaves nothing of the choices that depend on it.
"""

import functools
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.codecs.base import digest_of, dp4a, pick_bytes, sum_planes
from localmla.engine.kernels.gpu.codecs.ggml.base import Place, from_half, load_number, word_numbers
from localmla.engine.kernels.gpu.common import INTERPRETED, along_first_axis
from localmla.formats.trellis import LEAST_MULTIPLE, UNIT, nibble_levels

_ZERO = 32  # with it every level is a byte from 0 to 127
_LEAST_SCALE = tl.constexpr(LEAST_MULTIPLE * UNIT)


@triton.jit
def _blend(others: tl.tensor, chosen: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The bits of `chosen` that the mask has. The compiler would take two instructions."""
    if INTERPRETED:
        blended = others & ~mask | chosen & mask
    else:
        none = tl.zeros_like(chosen)
        blended = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xd8;",
            "=r,r,r,r",
            [others + none, chosen, mask + none],
            dtype=tl.int32,
            is_pure=True,
            pack=1,
        )
    return blended


@triton.jit
def _upper_half(words: tl.tensor) -> tl.tensor:
    """By a dot product, since picks and logic keep the unit that shifts busy enough."""
    if INTERPRETED:
        half = words >> 16
    else:
        half = tl.inline_asm_elementwise(
            "dp2a.lo.u32.u32 $0, $1, 256, 0;", "=r,r", [words], dtype=tl.int32, is_pure=True, pack=1
        )
    return half


@triton.jit
def _word(place: Place, NUMBER: tl.constexpr, ONCE: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Decode reads a cache line `ONCE`. A prompt comes back to it for the next runs."""
    words = (place.codes + NUMBER * (W.row_bytes // W.bits)).to(tl.pointer_type(tl.int32))
    POLICY: tl.constexpr = "evict_first" if ONCE else ""
    return tl.load(along_first_axis(words), place.inside, 0, eviction_policy=POLICY)


@triton.jit
def _nibbles(place: Place, k: tl.tensor, ONCE: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    path = _word(place, 0, ONCE, W)
    first = _word(place, 1, ONCE, W)
    later = (path.to(tl.uint32, bitcast=True) >> 2).to(tl.int32, bitcast=True)
    pairs = path ^ tl.where(k % 2 == 0, path << 2 & ~0x55555555, later & 0x55555555)
    if W.bits == 3:
        second = _word(place, 2, ONCE, W)
        quarters = tl.where(k % 2 == 0, first, second)
        nibbles = _blend(quarters, pairs, tl.where(k < 2, 0x33333333, ~0x33333333))
    else:  # with the top bit clear, one pick finds any level
        quarters = (first >> k % 2 & 0x55555555) << (k & 2)
        nibbles = _blend(quarters, pairs >> (k & 2), 0x33333333)
    return nibbles


@triton.jit
def _scale(place: Place) -> tl.tensor:
    """The run's two bits become the top of a float's mantissa."""
    bits = load_number(place.scales, place, tl.uint16)
    least = tl.full((1, 1, 1), _LEAST_SCALE, tl.float32).to(tl.int32, bitcast=True)
    multiple = _blend(least, bits << 21 - 2 * place.group, 0x600000)
    return from_half(bits & 0xFF00) * multiple.to(tl.float32, bitcast=True)


@triton.jit
def _pick(
    nibbles: tl.tensor, k: tl.tensor, none: tl.tensor, FIRST: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """From two words of the table. A nibble whose top bit is set gives 0.

    `none` is 0. Unless the compiler cannot know that, each pick takes a move for its constants.
    """
    TABLES: tl.constexpr = W.codec.tables
    low, high = tl.zeros_like(nibbles), tl.zeros_like(nibbles)
    for each in tl.static_range(4):
        low = tl.where(k == each, TABLES[4 * each + FIRST], low)
        high = tl.where(k == each, TABLES[4 * each + FIRST + 1], high)
    return pick_bytes(low + none, high, nibbles)


@triton.jit
def _load(place: Place, W: tl.constexpr) -> Any:
    zero = tl.full((1, 1), W.codec.zero, tl.int32)
    return _nibbles(place, word_numbers(), True, W), tl.sum(_scale(place), 2), zero


@triton.jit
def _dot(
    words: tl.tensor, first: tl.tensor, second: tl.tensor, zero: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """Each half of int3's table has a product of its own, which saves joining their bytes."""
    sums, k = tl.zeros_like(words), word_numbers()
    total = sum_planes(first, second, W)
    none = (tl.sum(total, 2, keep_dims=True) + 2**15) >> 16
    first, second = first + sums, second + sums
    for half in tl.static_range(W.bits - 1):
        nibbles = words ^ ~0x77777777 if half else words
        sums = dp4a(_pick(nibbles, k, none, 2 * half, W), first, sums)
        sums = dp4a(_pick(_upper_half(nibbles), k, none, 2 * half, W), second, sums)
    return (tl.sum(sums, 2) - tl.sum(total, 2) * zero).to(tl.float32)


@triton.jit
def _places(columns: tl.tensor, W: tl.constexpr) -> Any:
    return columns // 4, columns % 4


@triton.jit
def _unpack(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    k = 2 * HALF + word_numbers() // 2
    nibbles = _nibbles(place, k, False, W) >> word_numbers() % 2 * 16
    numbers = _pick(nibbles, k, 0, 0, W)
    if W.bits == 3:
        numbers |= _pick(nibbles ^ 0x8888, k, 0, 2, W)
    return numbers, _scale(place)


@dataclass(frozen=True, eq=False, repr=False)
class TrellisCodec:
    """In decode it serves as a `Codec`, for the words of `load`. Elsewhere it is a `BlockCodec`."""

    element: str
    load: Any = _load
    dot: Any = _dot
    places: Any = _places
    unpack: Any = _unpack
    zero = _ZERO
    input_bytes = 1
    widen = None

    @functools.cached_property
    def tables(self) -> tl.constexpr:
        """Four words for each `k`. int2's nibbles all have their quarter on top."""
        ks = range(4) if self.element == "int3" else (0, 1, 0, 1)
        numbers = bytes(_ZERO + level for k in ks for level in nibble_levels(self.element, k))
        return tl.constexpr(tuple(memoryview(numbers).cast("i")))

    def __repr__(self) -> str:
        """Triton names a compiled kernel on disk by its constants, so this covers the code."""
        return f"TrellisCodec({self._digest})"

    @functools.cached_property
    def _digest(self) -> str:
        return digest_of(self.load, self.dot, self.places, self.unpack, self.tables)
