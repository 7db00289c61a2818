"""The K types: blocks of 256, in which each 16 or 32 weights multiply its scale by an integer."""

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
    word_of,
)


@triton.jit
def _bit_field(
    place: Place, OFFSET: tl.constexpr, BITS: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """From runs of 32 bytes, each of which holds BITS bits of the codes of `8 / BITS` groups."""
    SHARING: tl.constexpr = 8 // BITS
    words = load_words(place.codes + OFFSET + place.group // SHARING * 32 + 16 * HALF, place)
    return words >> place.group % SHARING * BITS & (2**BITS - 1) * 0x01010101


@triton.jit
def _scale_and_minimum(place: Place) -> Any:
    """Six bits each. Groups 4 to 7 keep their top two bits above those of groups 0 to 3."""
    words, shift = load_words(place.scales, place), place.group % 4 * 8
    scale, minimum = word_of(words, 1) >> shift, word_of(words, 2) >> shift
    nibbles, early = word_of(words, 3) >> shift, place.group < 4
    scale = tl.where(early, scale & 63, nibbles & 15 | scale >> 2 & 48)
    minimum = tl.where(early, minimum & 63, nibbles >> 4 & 15 | minimum >> 2 & 48)
    halves = word_of(words, 0)
    return from_half(halves) * scale, from_half(halves >> 16) * minimum


@triton.jit
def _q2_k(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    nibbles = load_number(place.scales + 2 * place.group, place, tl.uint16) >> 8 * HALF
    halves = load_number(place.scales + 16, place, tl.int32)
    scale, minimum = from_half(halves), from_half(halves >> 16)
    return _bit_field(place, 0, 2, HALF), scale * (nibbles & 15), minimum * (nibbles >> 4 & 15)


@triton.jit
def _q3_k(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    group = place.group
    low = load_number(place.scales + group % 4 * 2, place, tl.uint16) >> group // 4 * 4
    high = load_number(place.scales + 8 + group % 2 * 2, place, tl.uint16) >> group // 2 * 2
    scale = (low & 0x0F0F | (high & 0x0303) << 4) >> 8 * HALF & 63
    codes = _bit_field(place, 32, 2, HALF) | _bit_field(place, 0, 1, HALF) << 2
    return codes, block_scale(place, 12) * (scale - 32)


@triton.jit
def _q4_k(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    """A high nibble stays where it is, which saves a shift, and its scale is divided by 16."""
    is_high = place.group % 2 == 1
    words = load_words(place.codes + place.group // 2 * 32 + 16 * HALF, place)
    scale, minimum = _scale_and_minimum(place)
    codes = words & tl.where(is_high, ~0x0F0F0F0F, 0x0F0F0F0F)
    return codes, scale * tl.where(is_high, 1 / 16, 1.0), minimum


@triton.jit
def _q5_k(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    scale, minimum = _scale_and_minimum(place)
    return _bit_field(place, 32, 4, HALF) | _bit_field(place, 0, 1, HALF) << 4, scale, minimum


@triton.jit
def _q6_k(place: Place, HALF: tl.constexpr, W: tl.constexpr) -> Any:
    """Its nibbles lie in runs of 64 bytes, for four groups each."""
    group = place.group
    words = load_words(place.codes + group // 4 * 64 + group % 2 * 32 + 16 * HALF, place)
    codes = words >> group % 4 // 2 * 4 & 0x0F0F0F0F | _bit_field(place, 128, 2, HALF) << 4
    pair = load_number(place.scales + 2 * group, place, tl.uint16)
    return codes, block_scale(place, 16) * (pair << 24 - 8 * HALF >> 24)


CODECS = [
    BlockCodec("q2_k", _q2_k),
    BlockCodec("q3_k", _q3_k, zero=4),
    BlockCodec("q4_k", _q4_k),
    BlockCodec("q5_k", _q5_k),
    BlockCodec("q6_k", _q6_k, zero=32),
]
