"""Types whose levels are evenly spaced, with one fp16 scale for a whole block."""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.codecs.ggml.base import (
    BlockCodec,
    Place,
    block_scale,
    from_half,
    load_number,
    load_words,
    spread_bits,
    word_numbers,
)


@triton.jit
def _nibbles(place: Place, HALF: tl.constexpr) -> tl.tensor:
    """The low nibbles of a block are its first 16 codes, and the high ones the others."""
    return load_words(place.codes, place) >> 4 * HALF & 0x0F0F0F0F


@triton.jit
def _fifth_bits(place: Place, OFFSET: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    bits = load_number(place.scales + OFFSET + 2 * HALF, place, tl.uint16)
    return spread_bits(bits >> 4 * word_numbers()) << 4


@triton.jit
def _with_minimum(codes: tl.tensor, place: Place) -> Any:
    """These types add their second fp16."""
    halves = load_number(place.scales, place, tl.int32)
    return codes, from_half(halves), -from_half(halves >> 16)


@triton.jit
def _q1_0(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    bits = load_number(place.codes + 4 * place.group, place, tl.int32) >> 16 * HALF
    return 2 * spread_bits(bits >> 4 * word_numbers()), block_scale(place)


@triton.jit
def _q2_0(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    word = load_number(place.codes + 8 * place.group + 4 * HALF, place, tl.int32)
    octet = word >> 8 * word_numbers() & 255
    pairs = octet | octet << 12
    return (pairs | pairs << 6) & 0x03030303, block_scale(place)


@triton.jit
def _q4_0(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    return _nibbles(place, HALF), block_scale(place)


@triton.jit
def _q4_1(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    return _with_minimum(_nibbles(place, HALF), place)


@triton.jit
def _q5_0(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    return _nibbles(place, HALF) | _fifth_bits(place, 2, HALF), block_scale(place)


@triton.jit
def _q5_1(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    return _with_minimum(_nibbles(place, HALF) | _fifth_bits(place, 4, HALF), place)


@triton.jit
def _q8_0(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    top_bits: tl.constexpr = ~0x7F7F7F7F
    return load_words(place.codes + 16 * HALF, place) ^ top_bits, block_scale(place)


@triton.jit
def _tq2_0(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    words = load_words(place.codes + place.group // 4 * 32 + 16 * HALF, place)
    return words >> place.group % 4 * 2 & 0x03030303, block_scale(place)


@triton.jit
def _ternary_digits(words: tl.tensor, digit: tl.tensor) -> tl.tensor:
    """A byte is a fraction in base 3. A product with a power of 3 drops its leading digits."""
    power = tl.where(digit == 4, 81, 0x1B090301 >> digit % 4 * 8 & 255)
    even, odd = (words & 0x00FF00FF) * power, (words >> 8 & 0x00FF00FF) * power
    return (even & 0x00FF00FF) * 3 >> 8 & 0x00030003 | (odd & 0x00FF00FF) * 3 & 0x03000300


@triton.jit
def _tq1_0(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    """32 bytes hold the first 160 codes, 16 the next 80, and four among the scales the last 16."""
    run = 2 * place.group + HALF
    words = load_words(place.codes + tl.where(run < 10, 16 * HALF, 32), place)
    last = load_number(place.scales, place, tl.uint16)
    last |= load_number(place.scales + 2, place, tl.uint16) << 16
    digit = tl.where(run < 10, place.group, tl.where(run < 15, run - 10, word_numbers()))
    return _ternary_digits(tl.where(run < 15, words, last), digit), block_scale(place, 4)


CODECS = [
    BlockCodec("q1_0", _q1_0, zero=1),
    BlockCodec("q2_0", _q2_0, zero=1),
    BlockCodec("q4_0", _q4_0, zero=8),
    BlockCodec("q4_1", _q4_1),
    BlockCodec("q5_0", _q5_0, zero=16),
    BlockCodec("q5_1", _q5_1),
    BlockCodec("q8_0", _q8_0, zero=128),
    BlockCodec("tq1_0", _tq1_0, zero=1),
    BlockCodec("tq2_0", _tq2_0, zero=1),
]
