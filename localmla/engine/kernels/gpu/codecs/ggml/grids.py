"""IQ1, IQ2 and IQ3: an index picks eight levels at once from a grid, or in IQ3 four.

A group has four *octads* of eight weights. IQ2's and IQ3's grids hold magnitudes, and each octad
has its signs apart.
"""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.codecs.ggml.base import (
    BlockCodec,
    Place,
    block_scale,
    codebook_words,
    from_half,
    load_number,
    spread_bits,
    word_numbers,
)


@triton.jit
def _octads(HALF: tl.constexpr) -> tl.tensor:
    """The octad that each word of a half belongs to."""
    return 2 * HALF + word_numbers() // 2


@triton.jit
def _code_word(place: Place, offset: tl.tensor) -> tl.tensor:
    return load_number(place.codes + offset, place, tl.int32)


@triton.jit
def _grid_of_eights(index: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return codebook_words(2 * index + word_numbers() % 2, W)


@triton.jit
def _signed(magnitudes: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """`signs` are those of each word's octad. Negating the byte `128 + m` gives `128 - m`."""
    ones = spread_bits(signs >> word_numbers() % 2 * 4)
    return (magnitudes ^ ones * 255) + ones


@triton.jit
def _with_parity(bits: tl.tensor) -> tl.tensor:
    """Seven signs are stored, and the eighth makes the count of negative ones even."""
    signs = bits & 127
    return signs | 0x6996 >> ((signs ^ signs >> 4) & 15) << 7


@triton.jit
def _odd_multiple(scale: tl.tensor, number: tl.tensor) -> tl.tensor:
    return scale * (2 * number + 1)


@triton.jit
def _iq2_xxs(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    index = _code_word(place, 8 * place.group) >> 8 * _octads(HALF) & 255
    rest = _code_word(place, 8 * place.group + 4)
    codes = _signed(_grid_of_eights(index, W), _with_parity(rest >> 7 * _octads(HALF)))
    return codes, _odd_multiple(block_scale(place) / 8, rest >> 28 & 15)


@triton.jit
def _iq2_xs(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    bits = _code_word(place, 8 * place.group + 4 * HALF) >> word_numbers() // 2 * 16
    nibbles = load_number(place.scales + 2 + place.group, place, tl.uint8)
    codes = _signed(_grid_of_eights(bits & 511, W), _with_parity(bits >> 9))
    return codes, _odd_multiple(block_scale(place) / 8, nibbles >> 4 * HALF & 15)


@triton.jit
def _iq2_s(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    low = _code_word(place, 4 * place.group) >> 8 * _octads(HALF) & 255
    high = load_number(place.scales + 2 + place.group, place, tl.uint8) >> 2 * _octads(HALF) & 3
    signs = _code_word(place, 32 + 4 * place.group) >> 8 * _octads(HALF)
    nibbles = load_number(place.scales + 10 + place.group, place, tl.uint8)
    codes = _signed(_grid_of_eights(low | high << 8, W), signs)
    return codes, _odd_multiple(block_scale(place) / 8, nibbles >> 4 * HALF & 15)


@triton.jit
def _iq3_xxs(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    index = _code_word(place, 8 * place.group + 4 * HALF) >> 8 * word_numbers() & 255
    rest = _code_word(place, 64 + 4 * place.group)
    codes = _signed(codebook_words(index, W), _with_parity(rest >> 7 * _octads(HALF)))
    return codes, _odd_multiple(block_scale(place) / 4, rest >> 28 & 15)


@triton.jit
def _iq3_s(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    low = _code_word(place, 8 * place.group + 4 * HALF) >> 8 * word_numbers() & 255
    high = load_number(place.codes + 64 + place.group, place, tl.uint8)
    index = low | (high >> 4 * HALF + word_numbers() & 1) << 8
    signs = _code_word(place, 72 + 4 * place.group) >> 8 * _octads(HALF)
    nibbles = load_number(place.scales + 2 + place.group // 2, place, tl.uint8)
    codes = _signed(codebook_words(index, W), signs)
    return codes, _odd_multiple(block_scale(place), nibbles >> place.group % 2 * 4 & 15)


@triton.jit
def _ternary_grid(
    place: Place, high: tl.tensor, lowered: tl.tensor, HALF: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """IQ1's levels are -1, 0 and 1, raised or lowered by an eighth. A code is 9 plus eighths."""
    low = _code_word(place, 4 * place.group) >> 8 * _octads(HALF) & 255
    digits = _grid_of_eights(low | (high & 7) << 8, W) - 0x7F7F7F7F
    return 8 * digits + tl.where(lowered != 0, 0, 0x02020202)


@triton.jit
def _iq1_s(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    rest = load_number(place.codes + 32 + 2 * place.group, place, tl.uint16)
    codes = _ternary_grid(place, rest >> 3 * _octads(HALF), rest >> 15, HALF, W)
    return codes, _odd_multiple(block_scale(place) / 8, rest >> 12 & 7)


@triton.jit
def _iq1_m(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    """Its scales are four shorts. Their top nibbles together are the block's fp16."""
    rest = load_number(place.codes + 32 + 2 * place.group, place, tl.uint16) >> 4 * _octads(HALF)
    low = load_number(place.scales, place, tl.int32)
    high = load_number(place.scales + 4, place, tl.int32)
    half = low >> 12 & 0xF | low >> 24 & 0xF0 | high >> 4 & 0xF00 | high >> 16 & 0xF000
    shift = place.group % 4 // 2 * 16 + place.group % 2 * 6 + 3 * HALF
    number = tl.where(place.group < 4, low, high) >> shift & 7
    return _ternary_grid(place, rest, rest & 8, HALF, W), _odd_multiple(from_half(half) / 8, number)


CODECS = [
    BlockCodec("iq1_s", _iq1_s, zero=9, has_codebook=True),
    BlockCodec("iq1_m", _iq1_m, zero=9, has_codebook=True),
    BlockCodec("iq2_xxs", _iq2_xxs, zero=128, has_codebook=True),
    BlockCodec("iq2_xs", _iq2_xs, zero=128, has_codebook=True),
    BlockCodec("iq2_s", _iq2_s, zero=128, has_codebook=True),
    BlockCodec("iq3_xxs", _iq3_xxs, zero=128, has_codebook=True),
    BlockCodec("iq3_s", _iq3_s, zero=128, has_codebook=True),
]
