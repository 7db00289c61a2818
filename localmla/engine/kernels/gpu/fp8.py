"""e4m3, made and read as bits: cards before sm_89 have no fp8 type."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from localmla.engine.cache import pages
from localmla.engine.kernels.gpu.common import INTERPRETED

FP8_MAX = tl.constexpr(pages.FP8_MAX)
LARGEST_HALF = tl.constexpr(16)  # so that four products with fp8 weights add up within fp16

# Each leaves the first two weights of $1 in `a` and the last two in `b`, as pairs of fp16.
_CONVERT = "mov.b32 {x, y}, $1; cvt.rn.f16x2.e4m3x2 a, x; cvt.rn.f16x2.e4m3x2 b, y;"
_SHIFT = """prmt.b32 a, $1, 0, 0x9180; prmt.b32 b, $1, 0, 0xb3a2; mov.b32 gain, 0x5c005c00;
    shl.b32 a, a, 7; shl.b32 b, b, 7; and.b32 a, a, 0xbf80bf80; and.b32 b, b, 0xbf80bf80;
    mul.f16x2 a, a, gain; mul.f16x2 b, b, gain;"""
_CONVERTED_PRODUCTS, _SHIFTED_PRODUCTS = (
    tl.constexpr(
        f"""{{ .reg .b32 a, b, gain; .reg .b16 x, y; {widen}
        mul.f16x2 a, a, $2; fma.rn.f16x2 a, b, $3, a;
        mov.b32 {{x, y}}, a; add.f16 x, x, y; cvt.f32.f16 $0, x; }}"""
    )
    for widen in (_CONVERT, _SHIFT)
)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    normal = ((size + 0x7FFFF + (size >> 20 & 1)) >> 20) - (120 << 3)
    tiny = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum counts in 2^-9
    return (tl.where(tl.abs(x) < 0.015625, tiny, normal) | (bits >> 24 & 128)).to(tl.uint8)


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """Sign, exponent and mantissa move to their places in bf16, and 2^120 mends the exponent."""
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


@triton.jit
def multiply_word(words: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Four weights times two pairs of fp16, summed."""
    if INTERPRETED:
        sums = tl.zeros(words.shape, tl.float32)
        for i in tl.static_range(4):
            half = ((first if i < 2 else second) >> i % 2 * 16).to(tl.int16)
            weight = from_fp8((words >> 8 * i).to(tl.uint8))
            sums += weight.to(tl.float32) * half.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        sums = tl.inline_asm_elementwise(
            _CONVERTED_PRODUCTS if cuda_capability_geq(8, 9) else _SHIFTED_PRODUCTS,
            "=f,r,r,r",
            [words, first, second],
            dtype=tl.float32,
            is_pure=True,
            pack=1,
        )
    return sums
