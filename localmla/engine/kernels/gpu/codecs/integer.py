"""int4 and int8: a code is its level plus `2^(bits - 1)`, and the low nibble comes first."""

import triton
import triton.language as tl

from localmla.engine.kernels.gpu.codecs.base import Codec, integer_tile
from localmla.engine.kernels.gpu.common import INTERPRETED


@triton.jit
def _int4_unpack(words: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return words >> 4 * PLANE & 0x0F0F0F0F


@triton.jit
def _int4_tile(
    octets: tl.tensor, scales: tl.tensor, zeros: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """`integer_tile` in fewer instructions: both weights of a byte go through one bf16 pair."""
    scales = scales.to(tl.bfloat16)
    if INTERPRETED:
        low, high = (octets & 15).to(tl.int32) - zeros, (octets >> 4).to(tl.int32) - zeros
        low, high = low.to(tl.bfloat16) * scales, high.to(tl.bfloat16) * scales
    else:  # under the bits 0x43, a nibble reads as the bf16 number 128 + nibble
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 pair, one, offset, scale, zero;
            mov.b32 one, 0x3f803f80; mov.b32 zero, 0x80008000;
            mov.b32 scale, {$3, $3}; mov.b32 offset, {$4, $4};
            mul.lo.u32 pair, $2, 0x1001;
            lop3.b32 pair, pair, 0x000f000f, 0x43004300, 0xea;
            fma.rn.bf16x2 pair, pair, one, offset;
            fma.rn.bf16x2 pair, pair, scale, zero;
            mov.b32 {$0, $1}, pair; }""",
            "=h,=h,r,h,h",
            [octets.to(tl.uint32), scales, (zeros | 0xC300).to(tl.uint16)],
            dtype=(tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    return tl.join(low, high)


@triton.jit
def _int8_unpack(words: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    return words


@triton.jit
def _signed(octets: tl.tensor) -> tl.tensor:
    return (octets ^ 128).to(tl.int8, bitcast=True)


@triton.jit
def _int8_tile(
    octets: tl.tensor, scales: tl.tensor, zeros: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    if W.zeros:
        weights = integer_tile(octets, scales, zeros, W)
    else:  # bf16 holds a signed byte exactly
        weights = _signed(octets).to(tl.bfloat16) * scales.to(tl.bfloat16)
    return weights


@triton.jit
def _int8_tensor_core_dot(octets: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.dot(_signed(octets), values, out_dtype=tl.int32)


INT4 = Codec(_int4_unpack, zero=8, tile=_int4_tile)
INT8 = Codec(_int8_unpack, zero=128, tile=_int8_tile, tensor_core_dot=_int8_tensor_core_dot)
