"""e4m3 numbers, made and read as bits, because cards before sm_89 have no type for them."""

import triton
import triton.language as tl

from localmla.engine.cache import pages
from localmla.engine.kernels.gpu.common import INTERPRETED

FP8_MAX = tl.constexpr(pages.FP8_MAX)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
    tiny = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum counts in 2^-9
    return (tl.where(tl.abs(x) < 0.015625, tiny, normal) | (bits >> 24 & 128)).to(tl.uint8)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """To bf16. Sign, exponent and mantissa move to their places, and 2^120 corrects the bias."""
    if INTERPRETED:
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << 4 & -0x7810  # 0x87f0
        values = bits.to(tl.bfloat16, bitcast=True) * tl.full((1,), 2.0**120, tl.bfloat16)
    else:
        values = tl.inline_asm_elementwise(
            """{ .reg .b32 a, b, gain, zero; mov.b32 gain, 0x7b807b80; mov.b32 zero, 0x80008000;
            prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xb3a2;
            shl.b32 a, a, 4; shl.b32 b, b, 4; and.b32 a, a, 0x87f087f0; and.b32 b, b, 0x87f087f0;
            fma.rn.bf16x2 $0, a, gain, zero; fma.rn.bf16x2 $1, b, gain, zero; }""",
            "=r,=r,r",
            [codes],
            dtype=tl.bfloat16,
            is_pure=True,
            pack=4,
        )
    return values
