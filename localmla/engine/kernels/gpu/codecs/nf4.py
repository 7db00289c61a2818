"""nf4: a code picks one of 16 levels, and the high nibble comes first.

The levels are no small integers, so they are held as 16-bit ones. Their high and low bytes are
looked up, and multiplied, separately.
"""

from typing import Any

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.codecs.base import Codec, byte_table, dp4a, look_up, sum_planes
from localmla.formats.codecs.nf4 import LEVELS

_ONE, _ZERO = tl.constexpr(2**15 - 1), tl.constexpr(2**15)  # a level is (wide - _ZERO) / _ONE
_WIDE = [round(level * _ONE.value) + _ZERO.value for level in LEVELS]
_HIGH, _LOW = (byte_table(bytes(wide >> shift & 255 for wide in _WIDE)) for shift in (8, 0))


@triton.jit
def _wide_bytes(nibbles: tl.tensor) -> Any:
    """For each of the low four nibbles, the high and the low byte of its 16-bit level."""
    return look_up(nibbles, _HIGH), look_up(nibbles, _LOW)


@triton.jit
def _level(nibble: tl.tensor) -> tl.tensor:
    high, low = _wide_bytes(nibble.to(tl.int32))
    return (((high & 255) << 8 | low & 255) - _ZERO).to(tl.float32) * (1 / _ONE)


@triton.jit
def _dot(
    words: tl.tensor, first: tl.tensor, second: tl.tensor, zero: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    none = tl.zeros_like(words)
    total = sum_planes(first, second, W)
    first, second = first + none, second + none
    high, low = _wide_bytes(words)
    next_high, next_low = _wide_bytes(words >> 16)
    sums = dp4a(next_high, second, dp4a(high, first, none)) << 8
    sums = dp4a(next_low, second, dp4a(low, first, sums))
    return (tl.sum(sums, 2) - tl.sum(total, 2) * _ZERO).to(tl.float32) * (1 / _ONE)


@triton.jit
def _places(columns: tl.tensor, W: tl.constexpr) -> Any:
    return columns // 4, columns % 4 ^ 1


@triton.jit
def _tile(octets: tl.tensor, scales: tl.tensor, zero: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return tl.join(_level(octets >> 4) * scales, _level(octets) * scales)


@triton.jit
def _decode(octets: tl.tensor, columns: tl.tensor, W: tl.constexpr) -> tl.tensor:
    return _level(octets.to(tl.int32) >> (1 - columns % 2) * 4)


CODEC = Codec(dot=_dot, places=_places, tile=_tile, decode=_decode)
